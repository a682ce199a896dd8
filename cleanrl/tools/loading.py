"""Loading a stored run's agent. The code comes from the installed package or from the user, never from the run."""

import functools
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from cleanrl.runtime import BadInput, CommonArgs, Envs
from cleanrl.runtime.envs.simulators import rehearse
from cleanrl.runtime.errors import did_you_mean, notify, require
from cleanrl.runtime.migrations import settings_of
from cleanrl.runtime.run.spaces import require_same_spaces, stored_env_spaces, stored_spaces, with_spaces
from cleanrl.runtime.seeding import separate_randomness
from cleanrl.runtime.settings.env_flags import settled_env_kwargs
from cleanrl.runtime.settings.flags import flag_kinds, with_settings
from cleanrl.runtime.settings.parsing import build_args, convert_value, laid_over_stored, stored_values
from cleanrl.runtime.settings.source import changed_modules, own_modules, shipped_script, source_hash
from cleanrl.runtime.settings.stored import read_config
from cleanrl.runtime.settings.trust import modules_named, require_trusted
from cleanrl.runtime.tensorfiles import load_model, model_metadata
from cleanrl.tools.predicting import Predictor, Spaces
from cleanrl.tools.scripts import find_script, import_script

MAX_LISTED_STEPS = 5
PERMISSIONS = ("allow_import", "allow_script_change")  # which hold for a plain export too, although it lacks the flags


class LoadedRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    script: ModuleType
    args: CommonArgs
    agent: Any
    protocol: dict[str, Any] | None  # the rules by which its env is played, if it has any
    spaces: Spaces  # as the Agent's constructor got them


class SavedAgent(NamedTuple):
    """A run's agent with no env."""

    config: dict[str, Any]
    args: CommonArgs
    agent: Any
    step: int  # at which its model was saved
    spaces: Spaces  # as the Agent's constructor got them
    own_spaces: Spaces | None  # beneath the script's wrappers


def load_agent(
    run: str | Path,
    script: str | Path | None = None,
    best: bool = False,
    step: int | None = None,
    allow_import: Sequence[str] = (),
    allow_script_change: bool = False,
) -> Any:
    """The run's `Agent`, on the CPU and frozen, with a `predict` for one NumPy observation.

    `script` is needed if the run was made by your own script. `best` and `step` choose a model that an evaluation kept.
    The last two arguments are the flags of those names.
    """
    allowed = {"allow_import": allow_import, "allow_script_change": allow_script_change}
    return load_saved(run, script, best, step, allowed).agent


def load_saved(
    run: str | Path,
    script: str | Path | None = None,
    best: bool = False,
    step: int | None = None,
    allowed: Mapping[str, Any] | None = None,
) -> SavedAgent:
    """An env is built only if the run does not record its spaces, as those of the first release do not."""
    folder = local_folder(run)
    config, name = read_config(folder), model_name(folder, best, step)
    module, args, admit_env = script_and_args(folder, config, script, allowed or {})
    spaces, own_spaces = stored_spaces(config), stored_env_spaces(config)
    if spaces is None:
        admit_env()
        with one_env(module, args) as envs:
            require_same_spaces(config, envs)
            spaces, own_spaces = (envs.observation_space, envs.action_space), tuple(envs.own_spaces)
    agent = frozen_agent(module, args, spaces, load_model(folder, name))
    vars(args)["gives_masks"] = bool(config.get("spaces", {}).get("has_masks"))
    if not hasattr(agent, "predict"):
        agent.predict = Predictor(agent, module.make_env, args, spaces, own_spaces, admit_env)
    return SavedAgent(config, args, agent, saved_step(folder, name), spaces, own_spaces)


def load_run(
    run: str | Path, script: str | Path | None = None, overrides: Mapping[str, Any] | None = None, model: str = "model"
) -> LoadedRun:
    """The agent, for an env that it fits. `overrides` replaces stored settings, such as `env_id`."""
    folder = local_folder(run)
    config, weights = read_config(folder), load_model(folder, model)
    module, args, admit_env = script_and_args(folder, config, script, overrides or {})
    admit_env()
    rehearse(module.make_env, args)
    with one_env(module, args) as envs:
        require_same_spaces(with_spaces(config, folder, module.make_env, args) if overrides else config, envs)
    spaces = envs.observation_space, envs.action_space
    agent = frozen_agent(module, args, spaces, weights)
    args = with_settings(args, saved_env_state=model_metadata(folder, model).get("env_state", ""))
    return LoadedRun(folder, config, module, args, agent, envs.metadata.get("protocol"), spaces)


def local_folder(run: str | Path) -> Path:
    """`run` is a folder or an hf:// address."""
    if str(run).startswith("hf://"):
        from cleanrl.tools.hub import fetch

        return fetch(str(run), one_run=True)
    return Path(run)


def model_name(folder: Path, best: bool, step: int | None) -> str:
    """The model's file in the run's folder, without its suffix."""
    if step is None:
        return "best" if best else "model"
    require(not best, "Choose the best model or the one of a step, not both.")
    kept = {path.stem.removeprefix("step-"): path.stem for path in sorted(folder.glob("models/step-*.safetensors"))}
    names = {int(digits): f"models/{stem}" for digits, stem in kept.items() if digits.isdecimal()}
    require(names, f"{folder} holds no models from its evaluations. A run with --keep-models writes them.")
    nearest = sorted(sorted(names, key=lambda other: abs(other - step))[:MAX_LISTED_STEPS])
    require(step in names, f"No model was kept at step {step}. The nearest are {', '.join(map(str, nearest))}.")
    return names[step]


def saved_step(folder: Path, name: str) -> int:
    step = model_metadata(folder, name).get("global_step", "")
    return int(step) if step.isdecimal() else 0


def script_and_args(
    folder: Path, config: dict[str, Any], script: str | Path | None, overrides: Mapping[str, Any]
) -> tuple[ModuleType, CommonArgs, Callable[[], None]]:
    """Call the third before the env is built. It refuses modules that are not trusted, or not as they were."""
    path = script_for(folder, config, script, bool(overrides.get("allow_script_change")))
    if path == (folder / "script.py").resolve():
        sys.path.insert(0, str(path.with_name("modules")))
    if not overrides.get("allow_script_change"):
        require_same_modules(folder, config, path, [])
    module = import_script(path)
    kinds = flag_kinds(module.Args)
    for name in overrides:
        require(
            name in kinds or name in PERMISSIONS,
            f"{config['script']}.py has no setting {name}.{did_you_mean(name, kinds)}",
        )
    given = {name: convert_value(kinds[name], value, name) for name, value in overrides.items() if name in kinds}
    # As a continued run, whose stored settings are taken as they are.
    stored = stored_values(settings_of(config), kinds) | {"resume": str(folder)}
    stored |= {"subprocess_envs": False, "env_processes": None}
    values = laid_over_stored(stored, given, kinds)
    admit_env = functools.partial(require_env_code, folder, config, path, values, {**overrides, **given})
    if "env_kwargs" in given:
        admit_env()
        values["env_kwargs"] = settled_env_kwargs(values["env_kwargs"], values.get("env_id", module.Args.env_id))
    return module, build_args(module.Args, {name: values[name] for name in values if name in kinds}), admit_env


def require_env_code(
    folder: Path, config: dict[str, Any], script: Path, settings: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    require_trusted(settings, folder, given, config)
    if not given.get("allow_script_change"):
        require_same_modules(folder, config, script, modules_named(settings))


def require_same_modules(folder: Path, config: dict[str, Any], script: Path, named: list[str]) -> None:
    hashes = {name: source_hash(path.read_bytes()) for name, path in own_modules(script, named).items()}
    edited = changed_modules(config, hashes)
    require(not edited, f"{' and '.join(edited)} changed since this run was trained. {how_to_play_as_trained(folder)}")


def how_to_play_as_trained(folder: Path) -> str:
    return (
        f"To use the code that ran, if you trust it, add --script {shlex.quote(str(folder / 'script.py'))}. "
        "To use today's, add --allow-script-change."
    )


@contextmanager
def one_env(module: ModuleType, args: CommonArgs) -> Iterator[Envs]:
    with (
        separate_randomness(0, torch.device("cpu")),
        closing(Envs(module.make_env, with_settings(args, num_envs=1), seed=0)) as envs,
    ):
        yield envs


def frozen_agent(module: ModuleType, args: CommonArgs, spaces: Spaces, weights: dict[str, torch.Tensor]) -> Any:
    with separate_randomness(0, torch.device("cpu")):
        agent = module.Agent(*spaces, args)
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip() if "\n" in str(error) else str(error)
        raise BadInput(
            f"The model does not fit {Path(str(module.__file__)).name}'s Agent for {args.env_id}: {detail} "
            "Use the script that trained it, and an env with the same observations and actions."
        ) from error
    return agent.eval().requires_grad_(False)


def script_for(folder: Path, config: dict[str, Any], given: str | Path | None, may_differ: bool) -> Path:
    shipped = shipped_script(config["script"]) if config.get("script_is_shipped") else None
    path = shipped if given is None else find_script(given)
    if path is None:
        raise BadInput(
            f"This run was made by a script of the user's own ({config['script']}.py), and code in a run folder never "
            f"runs unasked. Add --script with that script's path; {folder / 'script.py'} is a copy, if you trust it."
        )
    copy = folder / "script.py"  # a plain export's run has the hash of the script that was exported
    if source_hash(path.read_bytes()) in (config["script_sha256"], copy.is_file() and source_hash(copy.read_bytes())):
        return path
    is_later_release = shipped is not None and shipped.resolve() == path.resolve()
    require(
        may_differ or is_later_release,
        f"{given} did not make this run, or has changed since. {how_to_play_as_trained(folder)}",
    )
    notify(f"{path.name} has changed since this run. If you edited it, give the old source with --script.")
    return path
