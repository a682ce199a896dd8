"""--init-from: giving a new run the networks, critics and normalisers of another."""

from pathlib import Path
from typing import Any

from torch import nn

from cleanrl.runtime.envs.envs import Envs
from cleanrl.runtime.envs.protocol import MakeEnv
from cleanrl.runtime.errors import BadInput, notify, require
from cleanrl.runtime.migrations import settings_of
from cleanrl.runtime.run.spaces import require_same_spaces, with_spaces
from cleanrl.runtime.settings.flags import CommonArgs, flag_kinds, flag_name
from cleanrl.runtime.settings.stored import plain_settings, read_config
from cleanrl.runtime.tensorfiles import load_model, load_tensors


def start_from(args: CommonArgs, make_env: MakeEnv, envs: Envs, parts: dict[str, Any]) -> dict[str, Any]:
    """Copy the learned parts of the other run, and return what config.json says about that."""
    folder = Path(str(args.init_from))
    config = with_spaces(read_config(folder), folder, make_env, args)
    require_same_spaces(config, envs)
    kinds = flag_kinds(type(args))
    for name, value in plain_settings(args).items():
        old = settings_of(config).get(name, value)
        require(
            old == value or not (name in kinds and kinds[name].shaping),
            f"The networks of {folder} were built with {flag_name(name)} {old}, not {value}. Leave that flag out.",
        )
    learned = {name: part for name, part in parts.items() if is_learned(part, envs.num_envs)}
    if config.get("clone_for") and not args.traits.clone_for:
        require_clone_fits(config, args)
        learned, clone = {"agent": parts["agent"]}, load_model(folder)
        saved: dict[str, Any] = {"agent": parts["agent"].state_dict() | clone}  # the rest, such as a critic, is new
    elif learned.keys() == {"agent"}:
        saved = {"agent": load_model(folder)}
    else:
        saved = load_tensors(folder / "checkpoint.pt").get("parts", {})
    for name, part in learned.items():
        try:
            if name not in saved:
                raise RuntimeError("it has no such part")
            if isinstance(part, nn.Module):
                part.load_state_dict(saved[name])
            else:
                part.detach().copy_(saved[name].view_as(part))
        except (RuntimeError, TypeError, AttributeError) as error:
            raise BadInput(
                f"--init-from {folder}, a run of {config['script']}.py, does not fit this script's {name}: "
                f"{' '.join(str(error).split())[:300].rstrip('.')}. Use the script that trained it."
            ) from error
    notify(f"Starting with {', '.join(learned)} from step {config.get('steps', 0):,} of {folder}.")
    return {"id": config.get("id"), "steps": config.get("steps"), "parts": list(learned)}


def require_clone_fits(config: dict[str, Any], args: CommonArgs) -> None:
    """Two actors may have weights of the same shapes, and still compute otherwise."""
    require(
        args.traits.after_cloning is not None,
        f"This script cannot start from a run of {config['script']}.py. PPO's and SAC's scripts for vectors can.",
    )
    require(
        config["clone_for"] == args.traits.algorithm,
        f"{args.init_from} holds an actor for {config['clone_for']}. Clone again for {args.traits.algorithm}, "
        f"as `{config['script']}.py --help` explains.",
    )


def is_learned(part: Any, num_envs: int) -> bool:
    """Not the optimisers, the replay, or a module that only holds each env's state in its episode."""
    if not isinstance(part, nn.Module):
        return isinstance(part, nn.Parameter)
    return any(True for _ in part.parameters()) or any(buffer.shape[:1] != (num_envs,) for buffer in part.buffers())
