"""What holds for all scripts, so that a new one is tested as soon as it is in the package."""

import ast
import contextlib
import functools
import re
import shutil
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from cleanrl.runtime import BadInput, CommonArgs, Envs, parse
from cleanrl.runtime.settings.flags import flag_kinds, flag_name, with_settings
from cleanrl.runtime.settings.specs import read_spec
from cleanrl.tools.loading import load_run
from cleanrl.tools.scripts import import_script
from tests.pages import explained_tags, page_of
from tests.support import (
    OFFLINE,
    RECURRENT_SCRIPTS,
    ROOT,
    SCRIPTS,
    SHORT,
    assert_same_final_state,
    checkpoint_of,
    config_of,
    crash_tiny,
    episodes_of,
    family_of,
    scalars_of,
    tiny_flags,
    train_tiny,
    train_with,
    weights_of,
)

CLEANRL = tomllib.loads((ROOT / "tests/fixtures/cleanrl_interface.toml").read_text())
DISCRETE, CONTINUOUS, PIXEL = (
    [script for script in SCRIPTS if family_of(script) == family] for family in ("discrete", "continuous", "pixel")
)
SQUASHED = [script for script in CONTINUOUS if not script.startswith(("ppo", "a2c", "trpo"))]
WITH_NETWORKS = [script for script in SCRIPTS if family_of(script) != "table"]
# Each script has its own version of these. Any other name means the same code everywhere.
OWN_NAMES = {"Args", "Agent", "Batch", "Critics", "make_env", "make_batch", "train"}
OTHER_SIZES = {"num_envs", "num_steps", "batch_size", "n_step", "update_epochs", "e_policy", "e_auxiliary", "noop_max"}
SPACES = "tests.envs:Spaces-v0"
FREE_FLAGS = tomllib.loads((ROOT / "tests/scripts/free_flags.toml").read_text())


def source_of(script):
    return (ROOT / "cleanrl" / f"{script}.py").read_text(encoding="utf-8")


@functools.cache
def definitions(script):
    return [node for node in ast.parse(source_of(script)).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def test_functions_of_one_name_are_the_same_in_every_script():
    versions = defaultdict(lambda: defaultdict(list))
    for script in SCRIPTS:
        lines = source_of(script).splitlines()
        for node in definitions(script):
            start = min(part.lineno for part in (node, *node.decorator_list))
            versions[node.name]["\n".join(lines[start - 1 : node.end_lineno])].append(script)
    drifted = {name: list(own.values()) for name, own in versions.items() if len(own) > 1 and name not in OWN_NAMES}
    assert not drifted
    assert len(next(iter(versions["generalized_advantages"].values()))) > 3


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_the_runtimes_public_names(script):
    tree = ast.parse(source_of(script))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {module for module in imported if module.startswith("cleanrl")} == {"cleanrl.runtime"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_flags_and_tags_are_cleanrls_and_every_tag_is_in_the_manual(script, short_run):
    tags = scalars_of(short_run(script)).keys()
    known = CLEANRL.get(script, {"flags": "", "tags": ""})
    assert set(known["flags"].split()) <= set(map(flag_name, flag_kinds(import_script(script).Args)))
    assert set(known["tags"].split()) <= tags

    unexplained = tags - explained_tags(page_of(script))
    assert [tag for tag in unexplained if not tag.startswith(("eval/", "episode/"))] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_table_of_its_spec_is_valid(script):
    path, args_class = ROOT / "benchmark/specs" / f"{script}.toml", import_script(script).Args
    spec = read_spec(path, flag_kinds(args_class))
    for env_id in spec.envs or [args_class.env_id]:
        args = parse(args_class, ["--spec", str(path), "--env-id", env_id])
        assert args.total_timesteps == spec.values_for(env_id)["total_timesteps"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_flag_is_fixed_unless_it_is_known_to_be_safe_to_change_on_resume(script):
    kinds = flag_kinds(import_script(script).Args)
    free = {name for name, kind in kinds.items() if not kind.fixed} - flag_kinds(CommonArgs).keys()
    known = {name for names in FREE_FLAGS.values() for name in names.split()}
    assert free - known == set(), "Mark each as Fixed, or list it in tests/scripts/free_flags.toml, which says which."


@pytest.mark.parametrize("script", SCRIPTS)
def test_its_traits_name_itself_and_scripts_that_exist(script):
    """A new script begins as a copy, and would otherwise get the specs of the one that it was copied from."""
    args = import_script(script).Args()
    assert args.traits.based_on == script
    assert set(args.traits.other_scripts.values()) <= set(SCRIPTS) - {script}
    assert all(size >= 0 for size in args.traits.needs(args))


@pytest.mark.parametrize("script", WITH_NETWORKS)
def test_only_a_shaping_flag_changes_the_shapes_of_the_agents_weights(script):
    def shapes(**changes):
        agent = module.Agent(envs.observation_space, envs.action_space, with_settings(args, **changes))
        return {name: weights.shape for name, weights in agent.state_dict().items()}

    module = import_script(script)
    args = parse(module.Args, tiny_flags(script))
    with contextlib.closing(Envs(module.make_env, args, seed=0)) as envs:
        others = {
            name: not value if kind.base is bool else value + 1
            for name, kind in flag_kinds(module.Args).items()
            if kind.base in (bool, int) and not kind.shaping and (value := getattr(args, name)) is not None
        }
        assert shapes(**others) == shapes() != shapes(hidden_size=args.hidden_size + 1)


@pytest.mark.parametrize("script", WITH_NETWORKS)
def test_a_huge_size_is_refused_with_its_limit_before_anything_is_built(script):
    """Every whole number that shapes the model is a size."""
    args_class, flags = import_script(script).Args, tiny_flags(script, total_timesteps=10**12)
    kinds = flag_kinds(args_class)
    sizes = {name for name, kind in kinds.items() if kind.shaping and kind.base is int}
    assert "hidden_size" in sizes
    for name in sizes | (kinds.keys() & OTHER_SIZES):
        with pytest.raises(BadInput, match=flag_name(name)) as refusal:
            parse(args_class, [*flags, flag_name(name), "1e6" if name in sizes else "1e8"])
        assert re.search(r"(to|limit of|at most --num-steps,) \d", str(refusal.value))


@pytest.mark.parametrize("script", SCRIPTS)
def test_resuming_after_crashes_and_evaluating_on_the_way_change_nothing(script):
    env = {"env_id": "tests.envs:Catch-v0"} if script in PIXEL else {}
    whole = train_tiny(script, **env)
    for step in (100, 230):
        crashed = crash_tiny(script, step, eval_frequency=128, eval_episodes=1, **env)
    train_with(script, "--resume", crashed)
    assert_same_final_state(crashed, whole)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_finished_run_can_be_extended_and_goes_on_learning(script, short_run):
    folder = shutil.copytree(short_run(script), "run")
    before, episodes = weights_of(folder), episodes_of(folder)
    train_with(script, "--resume", folder, "--total-timesteps", 256, "--no-save-model")
    assert config_of(folder)["steps"] == 256
    assert episodes_of(folder)[: len(episodes)] == episodes
    assert any(not torch.equal(weights, before[name]) for name, weights in weights_of(folder).items())


@pytest.mark.parametrize("script", ["ppo", "dqn_atari", "td3_continuous_action"])
def test_it_traces_as_one_graph_and_agrees_with_eager(script, short_run):
    """A slow test does this for every script, with the real compiler."""
    eager = short_run(script)
    traced = train_tiny(script, **SHORT, compile="on")
    assert [config_of(run)["resolved"]["compile"] for run in (eager, traced)] == ["off", "on"]
    torch.testing.assert_close(episodes_of(traced), episodes_of(eager), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(weights_of(traced), weights_of(eager), rtol=1e-3, atol=3e-4)


@pytest.mark.parametrize("script", SCRIPTS)
def test_act_has_one_form_and_changes_nothing(script, short_run):
    run = load_run(short_run(script))
    first = checkpoint_of(run.folder)["envs"]["obs"][0]
    obs = first.expand(50, *first.shape)
    greedy, state = run.agent.act(obs, None, True)
    sampled, _ = run.agent.act(obs)
    assert len(state) == len(obs) if script in RECURRENT_SCRIPTS else state is None
    has_parts = script in CONTINUOUS or script == "ppo_pettingzoo"  # one lever, or a team of one
    shape = (2,) if family_of(script) == "goal" else (1,) if has_parts else ()
    assert greedy.shape == sampled.shape == (len(obs), *shape)
    torch.testing.assert_close(greedy, greedy[:1].expand_as(greedy))
    assert any(len(run.agent.act(obs)[0].unique(dim=0)) > 1 for _ in range(500))  # ε may be as small as 0.001
    torch.testing.assert_close(dict(run.agent.state_dict()), weights_of(run.folder), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("script", "observations", "actions"),
    [(script, "dict", "shifted") for script in DISCRETE]
    + [(script, "dict", "lopsided") for script in CONTINUOUS]
    + [(script, "scalar", "matrix") for script in CONTINUOUS]
    + [(script, "vector", "scalar") for script in CONTINUOUS]
    + [(script, "matrix", "float64") for script in CONTINUOUS]
    + [
        ("ppo", "binary", "multi"),
        ("ppo", "matrix", "multi-matrix"),
        ("ppo_continuous_action", "discrete", "infinite"),
    ],
)
def test_unusual_spaces_train_and_every_action_is_in_its_space(script, observations, actions):
    env_kwargs = {"observations": observations, "actions": actions}
    folder = train_tiny(script, env_id=SPACES, env_kwargs=env_kwargs, total_timesteps=128, save_model=True)
    assert len(episodes_of(folder)) == (0 if script in OFFLINE else 12)


@pytest.mark.parametrize("actions", ["infinite", "half-infinite", "largest"])
@pytest.mark.parametrize("script", SQUASHED)
def test_unbounded_actions_are_refused_by_dimension(script, actions):
    with pytest.raises(BadInput, match="Action dimension 1 is unbounded"):
        train_tiny(script, env_id=SPACES, env_kwargs={"actions": actions})
    assert not Path("runs").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_number_may_be_nan_or_negative_and_the_budget_must_cover_an_update(script):
    args_class, flags = import_script(script).Args, tiny_flags(script)
    for name, kind in flag_kinds(args_class).items():
        if kind.base in (int, float):
            for value in ["nan"] if name in ("target_entropy", "v_min", "v_max", "stop_at_return") else ["nan", "-1"]:
                with pytest.raises(BadInput, match=flag_name(name)):
                    parse(args_class, [*flags, flag_name(name), value])
    with pytest.raises(BadInput, match="--total-timesteps"):  # some make an update at every step
        parse(args_class, [*flags, "--total-timesteps", "1" if script in [*OFFLINE, "q_learning"] else "8"])
