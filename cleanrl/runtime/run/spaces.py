"""The spaces that an agent was trained on, as config.json records them, and whether another env's mean the same."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from cleanrl.runtime.envs.envs import Envs
from cleanrl.runtime.envs.logged import NO_ENV
from cleanrl.runtime.envs.protocol import MakeEnv
from cleanrl.runtime.envs.spaces import describe_space, rebuild_space
from cleanrl.runtime.errors import BadInput, notify
from cleanrl.runtime.seeding import separate_randomness
from cleanrl.runtime.settings.flags import CommonArgs, with_settings
from cleanrl.runtime.settings.trust import require_trusted


def record_spaces(envs: Envs) -> dict[str, Any]:
    """`agent` is what the script's Agent is built from, and `env` what lies beneath the script's own wrappers."""
    return {
        "agent": [describe_space(envs.observation_space), describe_space(envs.action_space)],
        "env": [describe_space(space) for space in envs.own_spaces],
        "action_names": envs.metadata.get("action_names"),
        **({"observation_names": names} if (names := envs.metadata.get("observation_names")) else {}),
        "has_masks": envs.has_masks,
    }


def with_spaces(config: dict[str, Any], folder: Path, make_env: MakeEnv, args: CommonArgs) -> dict[str, Any]:
    """For a run from a release that did not record its spaces, they are taken from the env that it names."""
    if "spaces" in config:
        return config
    stored = {"env_id": config["settings"].get("env_id"), "env_kwargs": config["settings"].get("env_kwargs", {})}
    original = with_settings(args, **stored, wrappers=(), num_envs=1, subprocess_envs=False)
    try:
        require_trusted(stored, folder, vars(args))
        with separate_randomness(0, torch.device("cpu")), contextlib.closing(Envs(make_env, original, 0)) as envs:
            return config | {"spaces": record_spaces(envs)}
    except BadInput as error:
        notify(f"Only the sizes of this env's spaces can be checked, since the run's own cannot be built: {error}")
        return config


def rebuilt_spaces(level: str, config: dict[str, Any]) -> tuple[Any, Any] | None:
    """The observation space and the action space. None if the run does not record them in full."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AssertionError, AttributeError):
        observations, actions = map(rebuild_space, config["spaces"][level])
        return observations, actions
    return None


stored_spaces = functools.partial(rebuilt_spaces, "agent")
stored_env_spaces = functools.partial(rebuilt_spaces, "env")


def require_same_spaces(config: dict[str, Any], envs: Envs) -> None:
    """Refuse an env whose observations or actions the model of `config` would misread, although their sizes may fit."""
    if not (then := config.get("spaces")):
        return
    try:
        difference = next(space_differences(then, record_spaces(envs)), None)
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput("The spaces in the run's config.json are damaged. Restore it from a copy.") from error
    if difference:
        settings = config["settings"]
        source = (
            f"the dataset {settings.get('dataset')}" if settings.get("env_id") == NO_ENV else settings.get("env_id")
        )
        raise BadInput(
            f"The model was trained on {source}, and would misread this env: {difference}. "
            "Use an env with the same observations and actions, or train a new model."
        )


def space_differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for level in ("env", "agent"):
        (old_obs, old_actions), (new_obs, new_actions) = then[level], now[level]
        # Scripts resize images, so an image's size need only agree where the agent sees it.
        if level == "agent" or not (is_image(old_obs) and is_image(new_obs)):
            yield from part_differences("the observation", old_obs, new_obs, ())
        yield from part_differences("the action", old_actions, new_actions, ("low", "high"))
        if then["action_names"] and now["action_names"] and then["action_names"] != now["action_names"]:
            yield f"the actions were {', '.join(then['action_names'])}, and are {', '.join(now['action_names'])}"


def is_image(record: dict[str, Any]) -> bool:
    return record.get("dtype") == "uint8" and len(record["shape"]) > 1 and record["high"][0].endswith("×255.0")


def part_differences(where: str, old: dict[str, Any], new: dict[str, Any], bounds: tuple[str, ...]) -> Iterator[str]:
    """An observation's bounds say how far it goes, and not what it means. An action is scaled or clipped to them."""
    words = {"n": "number of choices", "start": "first number", "low": "lower bound", "high": "upper bound"}
    for aspect in ("kind", "shape", "n", "start", "keys", *bounds, "class"):
        if old.get(aspect) != new.get(aspect):
            yield f"{where}'s {words.get(aspect, aspect)} was {old.get(aspect)}, and is {new.get(aspect)}"
    if old["kind"] == "Box" and len(old["shape"]) > 1 and (old["dtype"] == "uint8") != (new["dtype"] == "uint8"):
        yield f"{where}'s type was {old['dtype']}, and is {new['dtype']}"
    if without_bounds(old.get("attributes")) != without_bounds(new.get("attributes")):
        yield f"{where} has other parts"
    for key, old_part, new_part in zip(old.get("keys", []), old.get("parts", []), new.get("parts", []), strict=True):
        yield from part_differences(f"{where}[{key!r}]", old_part, new_part, bounds)


def without_bounds(record: Any) -> Any:
    if isinstance(record, dict):
        return {key: without_bounds(item) for key, item in record.items() if key not in ("low", "high")}
    return list(map(without_bounds, record)) if isinstance(record, list) else record
