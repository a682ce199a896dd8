"""The shell scripts that run each env family."""

import csv
import json
import os
import sys
from pathlib import Path

import pytest

from cleanrl.runtime.settings.specs import read_toml
from cleanrl.tools.jobs.planning import plan_jobs
from cleanrl.tools.report.output.atari_5 import atari_5_games
from cleanrl.tools.report.sources.run_folders import read_run_folder
from cleanrl.tools.sweep import read_options
from tests.support import ROOT, SCRIPTS, config_of, doc_commands, edited_copy, run_process

BENCHMARK = ROOT / "benchmark"
IN_SCALING = {"apex_dqn_atari", "ppo_atari_multigpu"}  # they take a whole machine, so no sweep has them
FAMILIES = ["classic", "box2d", "mujoco", "atari"]


def sweep_arguments(family, *options):
    """What the shell script hands to `cleanrl sweep`, caught by a stand-in for Python."""
    catcher = Path("my python").resolve()
    catcher.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))")
    catcher.chmod(0o755)
    result = run_process(["bash", BENCHMARK / f"{family}.sh", *options], env=os.environ | {"PYTHON": str(catcher)})
    words = json.loads(result.stdout)
    assert words[:3] == ["-m", "cleanrl", "sweep"]
    return words[3:]


def pairs_of(family, *options):
    experiments = read_options(sweep_arguments(family, *options)).experiments
    return {(experiment.command.name, experiment.env_id) for experiment in experiments}


def test_every_shipped_script_has_a_place():
    families = [*FAMILIES, "procgen", "exploration", "playground", "memory", "multi_input", "pettingzoo", "goals"]
    families += ["offline", "textbook"]
    assert {script for family in families for script, _ in pairs_of(family)} == set(SCRIPTS) - IN_SCALING


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_the_reference_envs_on_four_seeds_with_the_budgets_of_its_specs(family):
    with (BENCHMARK / "reference" / "slm_lab_scores.csv").open(encoding="utf-8") as file:
        published = {row["env"] for row in csv.DictReader(file) if row["family"] == family}
    options = read_options(sweep_arguments(family))
    assert list(options.seeds) == [1, 2, 3, 4]
    jobs = plan_jobs(options.experiments, [1])
    assert {job.settings["env_id"] for job in jobs} - {"MountainCar-v0"} == published
    for job in jobs:
        assert job.spec.origin == BENCHMARK / "specs" / f"{job.source.name}.toml"
        spec = read_toml(job.spec.origin)
        assert job.settings["total_timesteps"] == (spec | spec.get(job.settings["env_id"], {}))["total_timesteps"]


def test_narrowing_works_across_both_kinds_of_action():
    narrow = ["--algorithms", "sac", "td3", "--env-ids", "Acrobot-v1", "Pendulum-v1"]
    expected = {
        ("sac", "Acrobot-v1"),
        ("sac_continuous_action", "Pendulum-v1"),
        ("td3_continuous_action", "Pendulum-v1"),
    }
    assert pairs_of("classic", *narrow) == expected
    assert pairs_of("box2d", "--algorithms", "ppo_continuous_action") == {
        ("ppo_continuous_action", "LunarLanderContinuous-v3")
    }
    assert pairs_of("atari", "--algorithms", "ppo", "--env-ids", "ALE/Pong-v5") == {("ppo_atari", "ALE/Pong-v5")}
    assert list(read_options(sweep_arguments("mujoco", "--num-seeds", "2")).seeds) == [1, 2]


def test_atari_5_keeps_the_games_of_the_estimate():
    expected = {("ppo_atari", f"ALE/{game}-v5") for game in atari_5_games()}
    assert pairs_of("atari", "--algorithms", "ppo", "--atari-5", "--seeds", "1") == expected


def test_the_final_evaluation_can_be_left_out():
    (job,) = plan_jobs(read_options(sweep_arguments("goals", "--no-save-model")).experiments, [1])
    assert not job.settings["save_model"]


def test_the_protocol_benchmark_runs_each_preset_under_a_name_of_its_own():
    jobs = plan_jobs(read_options(sweep_arguments("atari_protocols", "--env-ids", "ALE/Pong-v5")).experiments, [1])
    protocols = ["ale-v5", "dqn-2015", "machado-2018", "dreamer-v3"]
    assert {job.settings["exp_name"]: job.settings["protocol"] for job in jobs} == {
        f"ppo_atari-{p}": p for p in protocols
    }


def test_the_precision_benchmark_pairs_each_run_with_one_that_differs_only_in_precision():
    jobs = plan_jobs(read_options(sweep_arguments("precision")).experiments, [1])
    assert [job.settings["precision"] for job in jobs] == ["fp32", "bf16"] * 3
    for fp32, bf16 in zip(jobs[::2], jobs[1::2], strict=True):
        assert {key for key, value in fp32.settings.items() if value != bf16.settings[key]} == {"precision", "exp_name"}
        assert fp32.settings["total_timesteps"] <= 50_000


def test_the_comparisons_with_other_libraries_have_specs_of_their_own():
    jobs = plan_jobs(read_options(sweep_arguments("classic_500k")).experiments, [1])
    assert [job.settings["total_timesteps"] for job in jobs] == [500_000] * 9


def test_crossq_and_sac_are_compared_on_the_same_data_updates_and_step_sizes():
    options = read_options(sweep_arguments("crossq_vs_sac"))
    assert list(options.seeds) == [1, 2, 3]
    crossq, sac = (job.settings for job in plan_jobs(options.experiments, [1]))
    differences = {key for key in crossq.keys() & sac.keys() if crossq[key] != sac[key]}
    assert differences == {"spec", "exp_name", "policy_frequency"}
    assert (sac["env_id"], sac["total_timesteps"], sac["updates_per_step"]) == ("HalfCheetah-v5", 100_000, 1)


def test_rpo_and_ppo_differ_only_in_alpha():
    ppo, rpo = (job.settings for job in plan_jobs(read_options(sweep_arguments("rpo")).experiments, [1]))
    assert {key: rpo[key] for key in ppo if ppo[key] != rpo[key] and key != "exp_name"} == {"rpo_alpha": 0.5}


def test_a_narrowed_and_shortened_benchmark_runs_from_any_folder():
    Path("a link").symlink_to(ROOT)
    options = "--algorithms ppo --env-ids CartPole-v1 --seeds 3 --total-timesteps 128 --num-envs 2 --num-steps 64"
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": ""}
    result = run_process(["bash", "a link/benchmark/classic.sh", *options.split()], env=environment)
    assert result.returncode == 0, result.stderr
    (run,) = Path("runs").glob("CartPole-v1__ppo__3__*")
    config = config_of(run)
    assert (config["status"], config["steps"], config["script_is_shipped"]) == ("finished", 128, True)
    assert (Path(config["settings"]["spec"]).name, config["settings"]["keep_replay"]) == ("ppo.toml", False)
    assert read_run_folder(run).evaluation.method == "10 episodes with greedy actions"


def test_the_sweeps_in_the_docs_are_accepted():
    edited_copy("ppo", "my_ppo.py")
    sweeps = [
        sweep_arguments(Path(words[1]).stem, *words[2:]) if words[0] == "bash" else words[2:]
        for words in doc_commands("docs/benchmarking.md")
        if (words[0] == "bash" or words[1] == "sweep") and "--variant" not in words
    ]
    assert len(sweeps) >= 5
    for words in sweeps:
        options = read_options(words)
        assert plan_jobs(options.experiments, options.seeds[:1])
