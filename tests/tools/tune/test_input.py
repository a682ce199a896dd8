"""Spaces and options: what is accepted, and what is refused before any run."""

import math
import os
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest

from cleanrl.runtime import parse
from cleanrl.runtime.settings.flags import flag_kinds
from cleanrl.tools.scripts import import_script
from cleanrl.tools.tune import problem as problem_module
from cleanrl.tools.tune.asha import spec_text
from cleanrl.tools.tune.finals import MAX_WINNERS
from cleanrl.tools.tune.options import MAX_SEEDS, MAX_TRIALS, read_options
from cleanrl.tools.tune.scoring import choose_scale
from cleanrl.tools.tune.space import Dimension, read_space, shipped_space, suggested_trials, values_at
from tests.support import SCRIPTS, edited_copy, train_tiny
from tests.tools.tune.helpers import TOY, problem_of, space


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate = { log = [1e-4, 1e-2] }", "unknown key lerning_rate. Did you mean learning_rate?"),
        ("gamma = { linear = [0.99, 0.9] }", "empty range"),
        ("gamma = { linear = [0.9, 0.9] }", "empty range"),
        ("gamma = { choice = [] }", "no choices"),
        ("gamma = { choice = [0.9, '0.9'] }", "twice"),
        ("gamma = { linear = [0.9, 1.5] }", "--gamma must be from 0 to 1"),
        ("gamma = { linear = [0.9, nan] }", "finite number"),
        ("gamma = { linear = [0.9] }", "two ends"),
        ("gamma = { linear = 0.9 }", "square brackets"),
        ("gamma = [0.9, 0.99]", "one kind of range"),
        ("gamma = { liner = [0.9, 0.99] }", "Did you mean linear?"),
        ("ent_coef = { log = [0, 0.1] }", "start above 0"),
        ("update_epochs = { integer = [1.5, 4] }", "whole number"),
        ("norm_adv = { linear = [0, 1] }", "only a choice"),
        ("seed = { integer = [1, 9] }", "cannot be tuned"),
        ("total-timesteps = { choice = [1e5, 1e6] }", "cannot be tuned"),
        ("env_kwargs = { choice = [{ api_key = 'abc' }] }", "looks like a secret"),
        ("num_minibatches = { choice = [3, 5] }", "--num-minibatches must divide"),
        ("# nothing", "leaves no flag"),
        ("gamma = { linear = [0.9, 0.99]", "not valid TOML"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(text, message, tune, monkeypatch):
    monkeypatch.setattr(problem_module, "SAMPLED_SETTINGS", 4)
    assert message in tune(f"ppo {space(text)}", status=2)
    assert os.listdir() == ["space.toml"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env-id CartPoll-v1", "Did you mean CartPole-v1?"),
        ("--env-id Pendulum-v1", "Use ppo_continuous_action.py"),
        ("--gama 0.9", "Did you mean --gamma?"),
        ("--trials 0", "--trials must be from 1 to 10,000"),
        ("--trials many", "--trials must be a finite number"),
        ("--reduction-factor 1", "--reduction-factor must be from 2"),
        ("--space absent.toml", "Cannot read absent.toml"),
        ("--run-dir here", "The study sets --run-dir"),
        ("--upload-model", "would publish every trial"),
        ("--device tpu", "--device must be"),
        ("--study-dir mine", "holds other files"),
        ("--study-dir mine/notes.txt/study", "Cannot write"),
        ("--rounds 3", "--rounds is for --scheduler pb2"),
        ("--scheduler pb2 --trials 3", "--trials is for --scheduler asha"),
        ("--scheduler pb2 --env-ids CartPole-v1 Acrobot-v1", "takes one env"),
        ("--scheduler pb2 --space space.toml", "--hidden-size, which cannot change within a run"),
        ("--env-ids CartPole-v1 Acrobot-v1 --score-range Acrobot-v1 -100 -500", "LOW must be below HIGH"),
        ("--env-ids tests.envs:Counter-v0 CartPole-v1", "--score-range tests.envs:Counter-v0 LOW HIGH"),
        ("--storage studies.db", "takes a URL"),
        ("dqn", "Name one script"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, tune):
    space("hidden_size = { choice = [32, 64] }")
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert message in tune(f"ppo {options}", status=2)
    assert sorted(map(str, Path().rglob("*"))) == ["mine", "mine/notes.txt", "space.toml"]


def test_pb2_without_ray_gives_the_install_command(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install -e ".[ray]"' in tune("ppo --scheduler pb2", status=2)


def test_a_space_as_people_save_and_type_it():
    text = '\ufeff[learning-rate]\r\nlog = ["1e-4", 0.01]\r\n\r\n["--num_steps"]\r\nchoice = [64.0, "128"]\r\n'
    assert problem_of(f"ppo {space(text)}").space == [
        Dimension("learning_rate", "log", [1e-4, 0.01]),
        Dimension("num_steps", "choice", [64, 128]),
    ]


def test_positions_cover_each_kind_of_range_evenly():
    positions = [(index + 0.5) / 300 for index in range(300)]
    for dimension in (Dimension("a", "integer", [1, 3]), Dimension("a", "choice", [1, 2, 3])):
        assert Counter(map(dimension.at, positions)) == {1: 100, 2: 100, 3: 100}
    assert [Dimension("a", "log", [1e-4, 1e-2]).at(position) for position in (0, 0.25, 1)] == [1e-4, 3.16e-4, 1e-2]
    assert Dimension("a", "linear", [0.999, 0.9999]).at(1 / 3) == 0.9993
    assert Dimension("a", "log", [0.999, 0.9999]).at(0.5) == 0.99945


def test_the_suggested_trials_grow_with_the_space_but_not_beyond_it():
    wide, switch = Dimension("a", "log", [0.1, 1.0]), Dimension("b", "choice", [False, True])
    assert [suggested_trials(parts) for parts in ([wide], [wide] * 4, [wide, switch], [switch] * 2)] == [15, 30, 17, 4]


@pytest.mark.parametrize("scheduler", ["asha", "pb2"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_has_a_space_whose_corners_it_accepts(script, scheduler):
    args_class = import_script(script).Args
    kinds = flag_kinds(args_class)
    parts = read_space(shipped_space(args_class.traits.based_on, scheduler), kinds)
    assert sum(not kinds[part.name].fixed for part in parts) >= (2 if script == "bc" else 3)
    for corner in ([0] * len(parts), [1] * len(parts), [0, 1] * len(parts), [1, 0] * len(parts)):
        args_class(**values_at(parts, corner[: len(parts)]))


def test_a_renamed_copy_gets_its_originals_space_less_what_it_lacks_or_is_given():
    edited_copy("dqn", "ppo.py", ("    n_step: ", "    lookahead: "))
    expected = [part for part in problem_of("dqn").space if part.name not in ("n_step", "gamma")]
    assert problem_of("./ppo.py --gamma 0.9").space == expected


def test_a_script_with_nothing_of_its_parent_but_a_flag_gets_the_space_that_it_or_the_user_names(tune):
    assert 'Traits(based_on="ppo")' in tune(TOY, status=2)
    source = Path(shlex.split(TOY)[0]).read_text().replace("    x: ", "    gamma: Fraction = 0.9\n    x: ")
    Path("silent.py").write_text(source)
    Path("heir.py").write_text(source.replace("Traits(", 'Traits(based_on="dqn", '))
    expected = [part for part in problem_of("dqn").space if part.name == "gamma"]
    assert problem_of("heir.py").space == problem_of("silent.py --space dqn").space == expected


def test_a_study_that_starts_from_a_run_takes_its_env():
    run = train_tiny("ppo", env_id="Acrobot-v1")
    assert problem_of(f"ppo --init-from {run}").env_ids == ["Acrobot-v1"]


def test_the_stages_cannot_share_a_seed_even_at_the_limits():
    first, second = (problem_of(f"{TOY} {space()} --seed {seed}") for seed in (0, 1))
    assert first.seed("search", 2 * MAX_TRIALS) < first.seed("confirm", 0)
    assert first.seed("confirm", MAX_SEEDS) < first.seed("validate", 0)
    assert first.seed("validate", MAX_WINNERS * MAX_SEEDS) < second.seed("search", 0)


def test_short_runs_are_eager_unless_asked():
    assert problem_of("ppo").for_short_runs(30_000) == {"compile": "off"}
    assert problem_of("ppo").for_short_runs(math.inf) == problem_of("ppo --compile on").for_short_runs(30_000) == {}


def test_scales_come_from_the_user_from_human_play_or_from_random_play_and_published_scores():
    scale = choose_scale(problem_of("ppo --env-ids CartPole-v1,Acrobot-v1"), {"Acrobot-v1": [-500, -80]})
    assert scale == {"CartPole-v1": [pytest.approx(22, abs=6), 500], "Acrobot-v1": [-500, -80]}
    scale = choose_scale(problem_of("ppo_atari --env-ids ALE/Pong-v5 ALE/Boxing-v5"), {})
    assert scale["ALE/Pong-v5"] == [-20.7, 14.6]


def test_the_spec_gives_back_awkward_values_exactly():
    label, kwargs = 'a "b" \\ $(c) \n é 🙂 \x7f', {"a b": None, "c": [1.5, "d"]}
    Path("start.toml").write_text('seed = 7\ntrack = true\n["Toy"]\nwidth = 3\ntotal_timesteps = 50')
    problem = problem_of(f"{TOY} {space()} --spec start.toml")
    values = {"x": 1e-7, "label": label, "cap": None, "env_kwargs": kwargs}
    Path("best.toml").write_text(spec_text(problem, values, 4), encoding="utf-8")
    assert parse(problem.command.args_class, ["--spec", "best.toml"]) == problem.command.args_class(
        spec="best.toml", width=3, total_timesteps=50, **values
    )


def test_options_take_the_spellings_of_the_scripts_flags():
    options = read_options(["ppo", "--env_id=A", "--grace_period", "5e4", "--gamma", "0.9", "--seed", "3", "--no-cuda"])
    assert (options.env_ids, options.grace_period, options.seed) == (["A"], 50_000, 3)
    assert options.script_flags == ["--gamma", "0.9", "--no-cuda"]
