import ast
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import shlex
import shutil
import site
import sys
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest
import torch

from cleanrl import runtime
from cleanrl.runtime import plain
from cleanrl.runtime.settings.flags import flag_name
from cleanrl.runtime.settings.source import source_hash
from cleanrl.tools import cli
from cleanrl.tools.export.scopes import bound_names, global_names
from cleanrl.tools.loading import load_agent
from cleanrl.tools.scripts import find_script, import_script
from tests.other_device import OTHER, OtherDevice
from tests.support import (
    OFFLINE,
    ROOT,
    SCRIPTS,
    assert_same_run,
    config_of,
    edited_copy,
    episodes_of,
    family_of,
    run_process,
    scalars_of,
    tiny_flags,
    train_with,
    weights_of,
)

NOT_PLAIN = ["apex_dqn_atari", "ppo_atari_multigpu", "ppo_pettingzoo", "ppo_playground"]
EAGER = {"compile": "off", "precision": "fp32", "threads": 1}
CATCH = {"env_id": "tests.envs:Catch-v0"}
MAIN = 'if __name__ == "__main__":'


def export(script, out="plain.py"):
    cli.main(["export", str(script), "--plain", "--out", str(out)])
    return Path(out).resolve()


def train_plain(path, *flags):
    module = import_script(path)
    return module.train(module.parse(module.Args, flags))


def step_sizes(script, size):
    names = [flag.name for flag in dataclasses.fields(import_script(script).Args)]
    return {name: size for name in ("learning_rate", "policy_lr", "q_lr", "init_lr", "final_lr") if name in names}


def train_both(script, **settings):
    flags = tiny_flags(script, **EAGER | step_sizes(script, 0.01) | settings)
    return train_with(script, *flags), train_plain(export(script), *flags)


def failure(capsys, action, *arguments):
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        action(*arguments)
    assert stop.value.code == 2
    assert {path for path in set(Path().rglob("*")) - before if "__pycache__" not in path.parts} == set()
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return export("ppo", tmp_path_factory.mktemp("plain") / "plain_ppo.py")


@pytest.fixture
def command(monkeypatch):
    def run(path, *flags):
        module = import_script(path)
        monkeypatch.setattr(sys, "argv", [str(path), *flags])
        module.main(module.Args, module.train)

    return run


QUICK = ["ppo", "sac_continuous_action", "ddqn_per"]
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in SCRIPTS if name not in QUICK + NOT_PLAIN]
SETTINGS_THAT_TELL = {
    "ppo_trxl": {"init_lr": 0.05},
    "qrdqn": {"learning_rate": 0.1, "batch_size": 64, "n_quantiles": 2},
    "ppo_atari_lstm": {"learning_rate": 0.1, "num_steps": 8, "anneal_lr": False},
    "a2c_atari": {"learning_rate": 0.001, "num_steps": 4},
}


@pytest.fixture
def ordinary_layers(monkeypatch):
    """The full runtime's convolutions add in another order, and training soon magnifies the difference."""
    monkeypatch.setattr(runtime.Run, "accelerate", lambda run, *networks: None)


@pytest.mark.parametrize("script", QUICK + OTHERS)
def test_every_script_gives_the_same_episodes_and_weights(script, request, monkeypatch):
    # These two round differently from torch's, by an amount that depends on the CPU. test_optim.py compares them.
    for optimizer in {"RAdam", "RMSprop"} & vars(import_script(script)).keys():
        monkeypatch.setattr(import_script(script), optimizer, getattr(torch.optim, optimizer))
    settings = SETTINGS_THAT_TELL.get(script, {}) | (CATCH if family_of(script) == "pixel" else {})
    if family_of(script) in ("pixel", "game"):
        request.getfixturevalue("ordinary_layers")
    original, exported = train_both(script, **settings)
    untrained = train_plain("plain.py", *tiny_flags(script, **EAGER | settings | step_sizes(script, 1e-12)))

    assert episodes_of(exported) == episodes_of(original)
    assert script in OFFLINE or episodes_of(exported) != episodes_of(untrained), "the updates must reach the episodes"
    torch.testing.assert_close(weights_of(exported), weights_of(original), rtol=0, atol=0)
    ours, theirs = (
        {tag: [step for step, _ in rows] for tag, rows in scalars_of(run).items() if not re.search("SPS|eval/", tag)}
        for run in (exported, original)
    )
    assert ours == theirs


BREAKOUT = {"env_id": "ALE/Breakout-v5", "max_episode_frames": 400, "noop_max": 5}  # a life lasts about 25 steps


def test_atari_gives_the_same_games_beside_the_fast_convolutions():
    original, exported = train_both("ppo_atari", **BREAKOUT, total_timesteps=448, learning_rate=0.001)
    assert episodes_of(exported) == episodes_of(original)
    assert any(score for _, score, _ in episodes_of(exported))
    assert config_of(exported)["resolved"]["protocol"] == config_of(original)["resolved"]["protocol"]
    torch.testing.assert_close(weights_of(exported), weights_of(original), rtol=0, atol=1e-3)


def test_fire_is_pressed_alike(ordinary_layers):
    original, exported = train_both("ppo_atari", **BREAKOUT, protocol="baselines", total_timesteps=448)
    assert episodes_of(exported) == episodes_of(original) != []
    assert config_of(exported)["resolved"]["protocol"] == config_of(original)["resolved"]["protocol"]


def test_a_privileged_critic_learns_alike(ordinary_layers):
    settings = {"env_id": "tests.envs:Privileged-v0", "privileged_critic": True}
    assert_same_run(*train_both("flashsac_continuous_action", **settings))


@pytest.mark.skipif(not find_spec("envpool"), reason='pip install -e ".[procgen]"')
def test_procgen_gives_the_same_games(ordinary_layers):
    settings = {"env_id": "miner", "env_kwargs": {"max_episode_steps": 20}, "num_levels": 5, "total_timesteps": 128}
    original, exported = train_both("ppg_procgen", **settings)
    assert_same_run(exported, original)
    assert config_of(exported)["resolved"]["protocol"] == config_of(original)["resolved"]["protocol"]


def test_ordinary_wrappers_around_atari(ordinary_layers):
    wrapped = "gym.wrappers.TimeLimit(gym.wrappers.StickyAction(make_atari(args), 0.3), 60)"
    fork = edited_copy("dqn_atari", "dqn_atari.py", ("return make_atari(args)", f"return {wrapped}"))
    original, exported = train_both(fork, **BREAKOUT, n_step=3, train_frequency=16)
    assert [length for *_, length in episodes_of(exported)] == [60] * 4
    assert_same_run(exported, original)


@pytest.mark.parametrize(
    ("script", "spaces"),
    [
        ("ppo", {"observations": "dict", "actions": "multi"}),
        ("dqn", {"observations": "matrix", "actions": "shifted"}),
        ("td3_continuous_action", {"observations": "binary", "actions": "float64"}),
    ],
)
def test_odd_spaces(script, spaces):
    assert_same_run(*train_both(script, env_id="tests.envs:Spaces-v0", env_kwargs=spaces | {"max_episode_steps": 9}))


def test_frame_replay_gives_the_same_transitions_and_keeps_each_frame_once():
    args = runtime.parse(import_script("dqn_atari").Args, tiny_flags("dqn_atari", **CATCH))
    envs = plain.Envs(plain.make_atari, args, seed=1)
    frames, whole = plain.FrameReplay(101, envs), plain.Replay(101, envs)
    for _ in range(150):
        step = envs.step(torch.randint(3, (2,)))
        frames.add(step)
        whole.add(step)
    torch.testing.assert_close(frames.sequences(torch.arange(101), 3), whole.sequences(torch.arange(101), 3))
    assert len({id(frame) for window in frames.windows.values() for frame in window}) < 2 * 101
    with pytest.raises(plain.BadInput, match="moved on by a frame"):
        frames.add(step._replace(next_obs=step.next_obs + 1))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ppo_continuous_action", "rainbow_atari"])
def test_no_tensor_is_left_on_the_cpu(script):
    module = import_script(export(script))

    class Elsewhere(module.Run):
        def __enter__(self):
            self.device = OTHER
            return super().__enter__()

    flags = tiny_flags(script, total_timesteps=72, **CATCH if family_of(script) == "pixel" else {})
    with patch.multiple(module, Run=Elsewhere, Adam=torch.optim.Adam), OtherDevice():  # the stand-in cannot fuse
        folder = module.train(module.parse(module.Args, flags))
    assert any(tag.endswith("loss") for tag in scalars_of(folder))


@pytest.mark.gpu
@pytest.mark.parametrize("script", [*QUICK, "a2c_atari", "rainbow_atari"])
def test_it_trains_on_cuda(script):
    folder = train_plain(export(script), *tiny_flags(script, device="auto"))
    assert config_of(folder)["resolved"]["device"] == "cuda:0"
    assert any(tag.endswith("loss") for tag in scalars_of(folder))
    assert all(weights.isfinite().all() for weights in load_agent(folder).parameters())


def test_a_gradient_step_is_the_full_runtimes():
    """Autograd gives the first two one shared tensor for a gradient, and the third has none."""
    results = []
    for package in (runtime, plain):
        params = [torch.nn.Parameter(torch.arange(3.0)) for _ in range(3)]
        optimizer = package.Adam(params, lr=0.1, eps=0.5)
        norms = [package.gradient_step(optimizer, (params[0] + params[1]).square().sum(), limit) for limit in (1, None)]
        results.append((params, norms))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[1][1][0] == pytest.approx(160**0.5)


def test_a_frozen_parameter_stays_and_a_hook_fires_once_in_a_step():
    params, calls = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)], []
    torch.optim.Adam(params)  # which wraps that class's `step` in the hooks too
    optimizer = plain.Adam(params, lr=0.1)
    optimizer.register_step_post_hook(lambda *_: calls.append(params[0].clone()))
    for _ in range(2):
        plain.gradient_step(optimizer, (params[0] * params[1]).sum())
        params[0].requires_grad_(False)
    assert len(calls) == 2 and torch.equal(*calls) and params[1][0] < params[0][0] < 1


def test_an_agent_that_the_loop_replaces_is_the_one_that_is_saved():
    reset = "agent = copy.deepcopy(agent); [torch.nn.init.zeros_(weights) for weights in agent.parameters()]"
    edits = ("\nimport math\n", "\nimport copy\nimport math\n"), ("run.checkpoint()", reset)
    fork = edited_copy("ppo", "fork.py", *edits)
    folder = train_plain(export(fork), *tiny_flags("ppo", total_timesteps=64))
    assert not any(weights.any() for name, weights in weights_of(folder).items() if name.endswith("weight"))


def test_the_script_comes_first_and_as_written(ppo):
    source, exported = find_script("ppo").read_text("utf-8"), ppo.read_text("utf-8")
    assert ast.get_docstring(ast.parse(exported)) == ast.get_docstring(ast.parse(source))
    algorithm = source[source.index("@dataclass") : source.index(MAIN)]
    above, below = exported.split(algorithm)
    assert "class Run" not in above and "class Run" in below
    assert below.endswith(source[source.index(MAIN) :])
    assert not {"Replay", "make_atari", "action_bounds"} & {getattr(node, "name", "") for node in ast.parse(below).body}
    packages = re.findall(r'^#     "([\w-]+)', above, re.M)
    assert packages == ["box2d", "gymnasium", "numpy", "safetensors", "tensorboard", "torch", "tyro"]


def test_exports_have_no_undefined_name_or_unused_import():
    files = [export(script, f"{script}.py") for script in SCRIPTS if script not in NOT_PLAIN]
    result = run_process([sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", *files])
    assert result.returncode == 0, result.stdout


def test_it_trains_where_this_project_cannot_be_imported(ppo):
    """-S skips the .pth file through which an editable install is found."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    assert "No module named 'cleanrl'" in run_process([sys.executable, "-S", "-c", "import cleanrl"], env=env).stderr
    flags = tiny_flags("ppo", **EAGER)
    result = run_process([sys.executable, "-S", ppo, *flags, "--runs-dir", "mine"], env=env)
    assert result.returncode == 0, result.stderr
    (folder,) = Path("mine").iterdir()
    assert folder.name.startswith("CartPole-v1__plain_ppo__1__") and folder.name in result.stdout
    assert (folder / "script.py").read_text("utf-8") == ppo.read_text("utf-8")
    assert_same_run(folder, train_with("ppo", *flags))


def evaluation(capsys, *arguments):
    capsys.readouterr()
    cli.main(["evaluate", *map(str, arguments), "--episodes=2", "--json"])
    return json.loads(capsys.readouterr().out)["returns"]


def test_evaluate_and_report_read_its_runs(ppo, capsys):
    from cleanrl.tools.report.sources.run_folders import read_run_folder  # the GPU proof has no Matplotlib

    flags = tiny_flags("ppo", **EAGER)
    original, exported = train_with("ppo", *flags, "--runs-dir=full"), train_plain(ppo, *flags)
    by_the_export = evaluation(capsys, exported, "--script", ppo)
    (exported / "script.py").write_text("raise SystemExit('code in a run must not run')")
    assert evaluation(capsys, exported) == evaluation(capsys, original) == by_the_export

    train_plain(ppo, *flags, "--seed=2")
    loaded = read_run_folder(exported)
    assert (loaded.status, loaded.steps, loaded.script, loaded.exp_name) == ("finished", 256, "ppo", "plain_ppo")
    assert loaded.learning_settings == read_run_folder(original).learning_settings
    cli.main(["report", "runs", "--out=report"])
    assert "plain_ppo" in capsys.readouterr().out


def test_an_edited_export_no_longer_counts_as_our_script(ppo, capsys):
    Path("edited.py").write_text(ppo.read_text("utf-8").replace("nn.Tanh()", "nn.ReLU()"), "utf-8")
    folder = train_plain("edited.py", *tiny_flags("ppo"))
    assert "Add --script" in failure(capsys, cli.main, ["evaluate", str(folder)])
    assert len(evaluation(capsys, folder, "--script=edited.py")) == 2
    assert config_of(folder)["script_sha256"] == source_hash((folder / "script.py").read_bytes())


def test_the_usual_spellings():
    module = import_script(export("ppo_atari"))
    for line in (
        "--total-timesteps 1e6 --gamma 1/4 --max-grad-norm None --target_kl=2e-2 --env-kwargs a=1 b=x c=True",
        """--env-kwargs a=0.5 b=false 'c="off"' --seed 2 --env_kwargs=d=[1,2] --env-kwargs e=007 '{"a": 1}'""",
        "--cuda False --no-anneal-lr --norm_adv false --clip-vloss --no_torch_deterministic --device cpu --threads 2",
        """--env-kwargs '{"a": [1, "b c"]}' --exp-name 1e6 --seed 0 --seed 3 --norm-obs=True""",
        "--full-action-space --no-terminal-on-life-loss --protocol dqn-2015 --noop-max 0",
        "--full-action-space None --terminal-on-life-loss False --env-id PongNoFrameskip-v4",
    ):
        words = shlex.split(f"{line} --compile off --cuda-graphs off --precision fp32")
        found, expected = (
            vars(module.parse(module.Args, words)),
            vars(runtime.parse(import_script("ppo_atari").Args, words)),
        )
        assert found.items() <= expected.items()


@pytest.mark.parametrize(
    "kind", ["Count", "Natural", "Width", "Positive", "NonNegative", "Fraction", "PositiveFraction"]
)
def test_a_flags_type_allows_the_same_values(kind):
    (base, (_, allows)), (full_base, limits) = (get_args(getattr(package, kind)) for package in (plain, runtime))
    assert base is full_base
    for value in (-1, 0, 1, 16_384, 16_385) if base is int else (-1e-9, 0, 1e-9, 1, 1.1):
        assert allows(value) == (limits.low <= value <= limits.high)


def test_help_survives_a_pipe_that_has_no_greek(ppo, command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit) as stop:
        command(ppo, "--help")
    assert stop.value.code == 0
    assert b"the discount" in sys.stdout.buffer.getvalue()


def test_every_common_flag_is_kept_or_refused_by_name(ppo, command, capsys):
    full, kept = ({flag.name for flag in dataclasses.fields(package.CommonArgs)} for package in (runtime, plain))
    assert {"resume", "track", "upload_model"} <= full - kept
    for flag in map(flag_name, full - kept):
        assert f"no {flag}." in failure(capsys, command, ppo, flag, "1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--compile on", "--compile"),
        ("--cuda-graphs on", "--cuda-graphs"),
        ("--precision bf16", "--precision"),
        ("--subprocess-envs", "--subprocess-envs"),
        ("--no-exp-name", "no --no-exp-name"),
        ("--gama 1", "no --gama"),
        ("--gamma 2", "--gamma must be from 0 to 1"),
        ("--gamma nan", "--gamma"),
        ("--gamma 1/0", "--gamma"),
        ("--max-grad-norm -1", "--max-grad-norm must be above 0"),
        ("--num-envs 1.5", "--num-envs"),
        ("--cuda maybe", "--cuda"),
        ("--num-minibatches 7", "--num-minibatches must divide"),
        ("--device cuda:99", "--device must be"),
        ("--env-id Nothing-v0", "Cannot make Nothing-v0"),
        ("--env-id Pendulum-v1", "which this script does not take"),
        ("--env-id minigrid:MiniGrid-Empty-5x5-v0", "Use the full export"),
        ("--env-kwargs colour=red", "colour"),
        ("--env-kwargs colour", "--env-kwargs"),
        *((f"--env-kwargs g={text}", f"g={text} is unclear") for text in ("Off", "FALSE", ".5", "9,81")),
        ("--env-kwargs hf_token=abc", "secret"),
        ("--env-kwargs password=123456", "secret"),
        ("--env-kwargs url=https://example.org?token=abc", "secret"),
        ("--num-envs 1e6", "limit of 65,536"),
        ("--env-kwargs url=https://me:abc@example.org", "secret"),
        ("--run-dir taken", "cannot resume"),
        ("--runs-dir taken/config.json", "Cannot write to"),
    ],
)
def test_bad_input_is_refused(line, message, ppo, command, capsys):
    Path("taken").mkdir()
    Path("taken/config.json").touch()
    assert message in failure(capsys, command, ppo, *tiny_flags("ppo"), *line.split())


def test_infos_hold_the_resets_as_in_the_full_runtime():
    args = runtime.CommonArgs(env_id="Taxi-v4", env_kwargs={"max_episode_steps": 2}, num_envs=2)
    ours, theirs = (package.Envs(package.make_gym, args, seed=1) for package in (plain, runtime))
    for _ in range(20):
        assert torch.equal(ours.info("action_mask"), theirs.info("action_mask"))
        for envs in (ours, theirs):
            envs.step(torch.zeros(2))


def test_packed_observations_and_masks_give_the_same_episodes(ordinary_layers):
    for env_id in ("minigrid:MiniGrid-Empty-5x5-v0", "tests.masked_env:Doors-v0"):
        assert_same_run(*train_both("ppo_multi_input", env_id=env_id, total_timesteps=64))
        Path("plain.py").unlink()


def test_a_run_that_breaks_says_so(ppo):
    flags = tiny_flags("ppo", env_id="tests.envs:Counter-v0", env_kwargs={"breaks": "reward", "at": 40})
    with pytest.raises(SystemExit, match="non-finite"):
        train_plain(ppo, *flags, "--run-dir=broken")
    assert config_of("broken")["status"] == "failed"
    assert scalars_of("broken")["episode/is_success"][0] == (6, 1.0)


def test_a_fork_may_take_every_name_that_the_runtime_has(ppo):
    script, exported = (ast.parse(path.read_bytes()) for path in (find_script("ppo"), ppo))
    names = {node.id for node in global_names(exported)} | bound_names(exported.body)
    names -= {node.id for node in global_names(script)} | bound_names(script.body) | {"super", "parse"}
    assert {"Envs", "time", "getattr"} <= names
    taken = "".join(f"{name} = None\n" for name in sorted(names) if not name.startswith("__"))
    fork, flags = edited_copy("ppo", "fork.py", (MAIN, taken + MAIN)), tiny_flags("ppo")
    assert_same_run(train_plain(export(fork), *flags), train_plain(ppo, *flags))


def test_log_takes_histograms_images_and_text():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    media = "{'weights': torch.tensor([4, 6, torch.nan]), 'view': np.zeros((3, 4, 6), np.uint8), 'note': 'hello'}"
    fork = edited_copy("ppo", "fork.py", ("run.checkpoint()", f"run.log({media})"))
    events = EventAccumulator(str(train_plain(export(fork), *tiny_flags("ppo")))).Reload()
    assert events.Histograms("weights")[0].histogram_value.sum == 10
    assert (events.Images("view")[0].height, events.Images("view")[0].width) == (4, 6)
    assert events.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"hello"]


def test_a_refusal_in_mid_run_is_a_failure(command):
    fork = edited_copy("ppo", "fork.py", ("run.checkpoint()", "require(False, 'too late')"))
    with pytest.raises(SystemExit, match="error: too late"):
        command(export(fork), *tiny_flags("ppo"))


def test_a_fork_with_flags_wrappers_and_an_optimiser_of_its_own():
    fork = edited_copy(
        "ppo",
        "fork.py",
        ("    Run,\n", "    Run as Session,\n"),
        ("with Run(", "with Session("),
        (
            "\nimport math\n",
            "\nimport math\nimport cleanrl.runtime as rt\nfrom cleanrl.runtime import Adam as Old\n",
        ),
        ("(stack_steps(", "(rt.stack_steps("),
        ("class Args(CommonArgs):\n", "class Args(CommonArgs):\n    scales: tuple[float, ...] = (1.0,)\n"),
        ("import dataclass\n", "import dataclass, field\n"),
        ("    def __post_init__(", "    worked_out: int = field(init=False)\n\n    def __post_init__("),
        ("super().__post_init__()\n", "super().__post_init__()\n        self.worked_out = 3\n"),
        (
            "def make_env(args: Args) -> gym.Env:\n",
            "class Mine(Old):\n    pass\n\n\ntime = RawScore = Args().gamma\n\n\n"
            "def make_env(args):\n"
            "    return gym.wrappers.TransformReward(inner_env(args), lambda reward: time * sum(args.scales))\n\n\n"
            "def inner_env(args, make_gym=make_gym):\n",
        ),
        ("= Adam(", "= Mine("),
        (
            "        run.start(",
            "        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)\n        run.start(",
        ),
        ("set_learning_rate(optimizer, learning_rate)", "pass"),
        ("run.checkpoint()", "schedule.step()"),
    )
    flags = [*tiny_flags(fork, **EAGER), "--scales", "2", "3"]
    exported = train_plain(export(fork), *flags)
    assert_same_run(exported, train_with(fork, *flags))
    assert all(score == length for _, score, length in episodes_of(exported))
    assert config_of(exported)["script_is_shipped"] is False


@pytest.mark.parametrize(
    "source",
    [
        "from cleanrl.runtime import *\nfound = BadInput",
        "from __future__ import annotations\nfrom cleanrl.runtime import errors\nfound = errors.BadInput",
        "from cleanrl.runtime.errors import BadInput as found\ndef later(): pass",
        "from cleanrl import runtime\ndef pick(BadInput): return runtime.BadInput\nfound = pick(1)",
        "import cleanrl.runtime.errors; found = cleanrl.runtime.errors.BadInput",
        "try:\n    from cleanrl.runtime import BadInput as found\nexcept ImportError:\n    found = None",
        "from cleanrl.runtime import BadInput\nclass BadInput(BadInput): pass\nfound = BadInput",
        "def pick():\n    from cleanrl.runtime import BadInput\n    return BadInput\nfound = pick()\nclass Later: pass",
    ],
)
def test_every_way_to_import(source):
    Path("mine.py").write_text(source)
    names = runpy.run_path(str(export("mine.py")), run_name="exported")
    assert issubclass(names["found"], Exception) and names["found"].__module__ == "exported"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo.py", "sac_continuous_action.py", "dqn_atari.py"])
def test_copies_of_released_scripts(name):
    assert_same_run(*train_both(shutil.copy(ROOT / "tests/fixtures/scripts-0.1" / name, name), hidden_size=16))


@pytest.mark.parametrize("script", NOT_PLAIN)
def test_other_simulators_and_several_processes_are_refused(script, capsys):
    assert "one process on Gymnasium, ALE or Procgen" in failure(capsys, export, script)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Args(CommonArgs):\n", "class Args(CommonArgs):\n    track: bool = True\n", "cannot set track"),
        ("class Args(CommonArgs):\n", "class Args(CommonArgs):\n    compile: str = 'on'\n", "cannot set compile"),
        ("run.checkpoint()", "print(args.eval_episodes)", "has no args.eval_episodes"),
        ("run.checkpoint()", "envs.state_dict()", "has no envs.state_dict"),
        ("make_gym(args,", "gym.wrappers.vector.ClipReward(args,", "only wrappers of single envs"),
        (MAIN, f"from cleanrl.runtime.errors import did_you_mean\n{MAIN}", "has no did_you_mean"),
        (MAIN, f"from cleanrl import runtime\nruntime.Adam = None\n{MAIN}", "changed or passed around"),
        (MAIN, f"from numpy import *\n{MAIN}", "Name what you import"),
        (MAIN, f"import os, cleanrl\n{MAIN}", "a statement of its own"),
    ],
)
def test_a_fork_that_needs_the_full_runtime_is_refused(old, new, message, capsys):
    assert message in failure(capsys, export, edited_copy("ppo", "fork.py", (old, new)))


def test_the_full_export_has_nothing_of_the_plain_runtime():
    cli.main(["export", "ppo", "--out=full.py"])
    assert "UNEDITED_SHA256" not in Path("full.py").read_text("utf-8")


LEFT_OUT = {"Actors", "PrivilegedBox", "make_playground", "make_team"}
LEFT_OUT |= {"join_ranks", "mean_over_ranks", "rank_count", "shared_run"}
METHODS = {
    "Run": "__init__ make_envs compile accelerate start has_budget due log checkpoint",
    "Envs": "__init__ step info",
    "Replay": "__init__ __getitem__ add rows_between random_rows sample sample_sequences sequences",
    "FrameReplay": "__init__ add",
    "PhaseReplay": "__init__ __getitem__ add clear",
}
# Parameters that only the runtime itself and scripts with several processes give.
INNER_PARAMETERS = {"combine", "kind", "obs_shape"}


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(item.name, item.kind, item.default) for item in parameters if item.name not in INNER_PARAMETERS]


def test_the_two_runtimes_have_one_interface():
    pairs = [(getattr(plain, name), getattr(runtime, name)) for name in set(runtime.__all__) - LEFT_OUT]
    pairs = [pair for pair in pairs if inspect.isfunction(pair[0])]
    for owner, names in METHODS.items():
        pairs += [tuple(map(attrgetter(f"{owner}.{name}"), (plain, runtime))) for name in names.split()]
    for ours, theirs in pairs:
        assert parameters_of(ours) == parameters_of(theirs), ours.__qualname__

    ours, theirs = vars(plain.CommonArgs()), vars(runtime.CommonArgs())
    assert {name for name in ours if ours[name] != theirs.get(name)} == {"compile", "cuda_graphs", "precision"}
