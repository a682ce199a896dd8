"""benchmark/gpu.sh, as far as a CPU can run it. Above all, each of its checks must be able to fail."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

from benchmark.gpu import wheels
from benchmark.gpu.__main__ import PARTS, main
from benchmark.gpu.parts import agree, pong, resume, speed
from benchmark.gpu.parts import tests as gpu_tests
from benchmark.gpu.processes import Processes
from benchmark.gpu.proof import Proof, expect_as_asked
from benchmark.gpu.results import Results
from benchmark.gpu.settings import MODES, as_flags, brief_settings
from benchmark.gpu.watched import NUDGE, Trained, watch
from cleanrl.runtime import parse
from cleanrl.runtime.errors import Failure
from cleanrl.tools.scripts import import_script
from tests.support import ROOT, SCRIPTS, run_process, tiny_flags


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def proof(tmp_path):
    with Processes(tmp_path / "scratch", seconds=300) as processes:
        yield Proof(Results(tmp_path, "part"), processes, workers=2, rehearsal=True, chosen_scripts=[])


@pytest.fixture
def command(monkeypatch):
    """Runs the command in this process, and gives its exit status."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpu", *words])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.delenv("OUT", raising=False)
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    return run


def test_training_and_the_gpu_tests_need_no_sharing_tuning_filming_or_extras():
    absent = [
        "wandb",
        "requests",
        "huggingface_hub",
        "optuna",
        "scipy",
        "matplotlib",
        "imageio_ffmpeg",
        "pygame",
        "grpc",
        "ray",
        "jax",
        "envpool",
    ]
    runs = {
        script: tiny_flags(script, total_timesteps=64, save_model=True, eval_episodes=1)
        for script in ("ppo", "ppo_atari")
    }
    Path("bare.py").write_text(f"""
import importlib, runpy, sys
sys.modules.update(dict.fromkeys({absent}))
from cleanrl.runtime import parse
scripts = {{name: importlib.import_module("cleanrl." + name) for name in {SCRIPTS}}}
for name in {PARTS}:
    importlib.import_module("benchmark.gpu.parts." + name)
for path in {[str(ROOT / path) for path in gpu_tests.files_with_gpu_tests()]}:
    runpy.run_path(path)
for name, flags in {runs}.items():
    scripts[name].train(parse(scripts[name].Args, flags))
""")
    result = run_process([sys.executable, "bare.py"])
    assert (result.returncode, len(list(Path("runs").glob("*/model.safetensors")))) == (0, 2), result.stderr


def test_the_command_starts_before_any_package_is_installed():
    result = run_process([sys.executable, "-S", "-m", "benchmark.gpu", "--rehearse"], cwd=ROOT)
    assert (result.returncode, "or give --wheels" in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sped", "There is no part sped"),
        ("--wheels .", "holds no wheels"),
        ("--workers 0", "1 or more"),
        ("--rehearse --scripts ppo_atary", "Did you mean ppo_atari?"),
        ("train", "add --rehearse"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(words, message, command, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (command(*words.split()), message in capsys.readouterr().err, os.listdir()) == (2, True, [])


def test_a_failed_part_fails_the_command_and_the_next_part_still_runs(command, monkeypatch, capsys):
    monkeypatch.setattr(pong, "prove", lambda proof: 1 / 0)
    monkeypatch.setattr(speed, "prove", lambda proof: proof.results.skip("all", "Not today."))
    assert command("pong", "speed", "--rehearse") == 1
    assert "These parts FAILED: pong." in capsys.readouterr().err
    machine, failure, total = rows_of("gpu-proof/pong.jsonl")
    assert (machine["torch"], "ZeroDivisionError" in failure["reason"], total["failed"]) == (torch.__version__, True, 1)
    assert rows_of("gpu-proof/speed.jsonl")[1]["reason"] == "Not today."


def test_a_failing_process_fails_its_own_check_with_its_output(proof):
    def check(name):
        proof.processes.finish(proof.start(name, ["-c", f"assert '{name}' == 'good', 'planted'"], {}))
        return {"answer": 42}

    proof.check_each(["good", "bad"], check)
    rows = {row["name"]: row for row in rows_of("part.jsonl")}
    assert (rows["good"]["outcome"], rows["good"]["answer"], rows["bad"]["outcome"]) == ("passed", 42, "failed")
    assert "AssertionError: planted" in rows["bad"]["reason"]


def test_when_time_is_up_checks_fail_and_even_stubborn_processes_end(proof, monkeypatch):
    monkeypatch.setattr("benchmark.gpu.processes.SECONDS_TO_STOP", 0)
    code = "import os, signal; signal.signal(2, signal.SIG_IGN); os.fork() or print(os.getpid()); signal.pause()"
    child = proof.start("stubborn", ["-c", code], {})
    proof.processes.wait(child, until=lambda: child.output().endswith("\n"))
    grandchild, proof.processes.deadline = psutil.Process(int(child.output())), 0
    for attempt in (lambda: proof.processes.finish(child), lambda: proof.start("late", ["-V"], {})):
        with pytest.raises(Failure, match="ran out of time"):
            attempt()
    proof.processes.end_all()
    _, alive = psutil.wait_procs([grandchild], timeout=2)
    assert (child.returncode, {process.status() for process in alive} - {psutil.STATUS_ZOMBIE}) == (-9, set())


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_takes_the_settings_of_every_part(script):
    for rehearsal in (False, True):
        timed, warm_up_steps = speed.timed_settings(script, rehearsal)
        for settings in (brief_settings, agree.calm_settings):
            parse(import_script(script).Args, as_flags(settings(script, rehearsal)))
        assert parse(import_script(script).Args, as_flags(timed)).total_timesteps > 2 * warm_up_steps


def watched_ppo(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["ppo", *as_flags(agree.calm_settings("ppo", True)), "--device=cpu", *flags])
    watch("notes.pt", "ppo")
    return Trained(**torch.load("notes.pt", weights_only=True))


def test_the_comparison_notices_a_frozen_learning_rate_and_another_start(monkeypatch):
    reference = watched_ppo(monkeypatch)
    assert agree.compare(watched_ppo(monkeypatch), reference) == {"gap": 0, "limit": 0.1}
    with pytest.raises(Failure, match="gap to the eager run"):
        agree.compare(watched_ppo(monkeypatch, "--no-anneal-lr"), reference)
    with pytest.raises(Failure, match="starts from other parameters"):
        agree.compare(reference._replace(first=reference.last), reference)


def test_only_a_script_that_amplifies_rounding_errors_is_allowed_a_wider_gap(monkeypatch):
    reference = watched_ppo(monkeypatch)
    monkeypatch.setenv(NUDGE, "1")
    assert 0 < agree.gap(watched_ppo(monkeypatch), reference) < 1e-3
    astray = reference._replace(last=reference.last.lerp(reference.first, 0.3))
    assert agree.compare(astray, reference, rounding_gap=0.2) == {"gap": 0.3, "limit": 0.4}
    with pytest.raises(Failure, match=r"may be 0\.1"):
        agree.compare(astray, reference, rounding_gap=1e-3)


def test_a_resume_that_loses_its_step_or_parameters_is_noticed():
    before = Trained(torch.zeros(2), torch.ones(2), 0, 256, {})
    after = Trained(torch.ones(2), torch.zeros(2), 256, 512, {})
    resume.expect_continued(before, after)
    for wrong in ({"first_step": 0}, {"first": torch.zeros(2)}):
        with pytest.raises(Failure):
            resume.expect_continued(before, after._replace(**wrong))


def test_a_run_that_fell_back_does_not_count_as_its_mode():
    resolved = {"device": "cuda", "precision": "bf16", "compile": "off", "cuda_graphs": "off"}
    expect_as_asked(resolved, MODES["eager"] | {"device": "cuda"})
    with pytest.raises(Failure, match="asked for cuda_graphs on, and recorded off"):
        expect_as_asked(resolved, MODES["graphs"])


def test_pongs_curve_is_read_from_whole_lines_and_a_low_score_fails():
    episodes = Path("episodes.csv")
    assert pong.newest_point(episodes) == {}
    episodes.write_text("global_step,return,length,seconds\n800,-21.0,800,1.0\n1700,-18.0,900,2.0\n2500,-1")
    assert pong.newest_point(episodes) == {"step": 1700, "seconds": 2, "mean_return": -19.5}
    pong.expect_learned({"step": 600_000, "mean_return": 3})
    for step, message in ((200_000, "Too slow to tell"), (2_000_000, "did not learn")):
        with pytest.raises(Failure, match=message):
            pong.expect_learned({"step": step, "mean_return": -19})


@pytest.mark.slow
def test_the_part_for_tests_names_those_that_failed_or_skipped(proof, monkeypatch):
    assert "tests/runtime/compute/test_compiling.py" in gpu_tests.files_with_gpu_tests()
    bodies = {"good": "pass", "bad": "assert 0", "absent": "pytest.skip('needs two')"}
    source = "import pytest\npytestmark = getattr(pytest.mark, 'gpu')\n"
    Path("test_toy.py").write_text(source + "".join(f"def test_{name}(): {body}\n" for name, body in bodies.items()))
    monkeypatch.setattr(gpu_tests, "files_with_gpu_tests", lambda: [Path("test_toy.py").resolve()])
    with pytest.raises(Failure, match="status 1"):
        gpu_tests.prove(proof)
    failed, skipped = rows_of("part.jsonl")
    assert failed["name"].endswith("::test_bad")
    assert skipped["reason"].endswith("needs two")


@pytest.mark.slow
def test_a_rehearsal_trains_resumes_and_times_a_script_and_says_what_it_left_out():
    parts = ["train", "agree", "resume", "speed", "pong"]
    variables = os.environ | {"PYTHON": sys.executable, "OUT": "out"}
    result = run_process(["bash", ROOT / "benchmark/gpu.sh", *parts, "--rehearse", "--scripts", "a2c"], env=variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [rows_of(f"out/{part}.jsonl")[-1]["passed"] for part in parts] == [1, 3, 1, 3, 1]
    timed = {row["name"]: row for row in rows_of("out/speed.jsonl")}
    assert (timed["a2c compiled"]["compile"], timed["graphs, compiled+graphs"]["outcome"]) == ("on", "skipped")
    assert timed["a2c eager"]["steps_per_second"] > 0


def test_gathering_replaces_old_wheels_leaves_out_numpy_and_keeps_to_its_size(monkeypatch):
    assert "tyro>=1.0" in wheels.requirements()
    for path in map(Path, ("new/tyro-2-any.whl", "new/numpy-2-any.whl", "kept/tyro-1-any.whl")):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(1000))
    assert (wheels.keep_needed(Path("new"), Path("kept")), os.listdir("kept")) == (0.001, ["tyro-2-any.whl"])
    monkeypatch.setattr(wheels, "MAX_MEGABYTES", 0.001)
    with pytest.raises(SystemExit, match="must stay under"):
        wheels.keep_needed(Path("new"), Path("kept"))


def test_no_script_needs_an_extra_for_its_brief_run():
    from benchmark.gpu.settings import brief_settings
    from cleanrl.tools.scripts import import_script, shipped_scripts

    for script in shipped_scripts():
        env_id = brief_settings(script, True).get("env_id", import_script(script).Args.env_id)
        is_gymnasiums = env_id.replace("-v", "").isalnum() and "-v" in env_id
        assert is_gymnasiums or env_id.startswith(("ALE/", "tests.envs:", "tests.games:")), script
