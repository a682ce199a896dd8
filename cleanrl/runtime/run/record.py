"""What config.json says about a run: its script, settings and machine, and every change made on resuming."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import secrets
import subprocess
from pathlib import Path
from typing import Any

import psutil
import torch

from cleanrl.runtime.errors import notify, require
from cleanrl.runtime.files import FORMAT_VERSION
from cleanrl.runtime.migrations import settings_of
from cleanrl.runtime.settings.flags import OPERATIONAL_FLAGS, CommonArgs, flag_kinds, flag_name
from cleanrl.runtime.settings.source import Source, changed_modules, script_record
from cleanrl.runtime.settings.stored import PER_COMMAND_FLAGS, UNUSED_SETTINGS, plain_settings

RECORDED_PACKAGES = (
    *("onefile-rl", "torch", "numpy", "gymnasium", "ale-py", "mujoco", "box2d"),
    *("envpool", "playground", "jax", "mujoco-mjx", "warp-lang"),
)


def new_config(args: CommonArgs, source: Source) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "id": secrets.token_hex(8),
        **script_record(source),
        "based_on": args.traits.based_on,
        "algorithm": getattr(args.traits, "algorithm", ""),
        **({"clone_for": args.traits.clone_for(args)} if args.traits.clone_for else {}),
        "status": "running",
        "steps": 0,
        "seconds": 0.0,
        "settings": UNUSED_SETTINGS | plain_settings(args) | {"exp_name": args.exp_name or source.path.stem},
        "resolved": {},
        "changes": [],
        "versions": dict(package_versions()),
        "git": git_state(Path(os.environ.get("CLEANRL_SOURCE_DIR") or source.path.parent)),  # a sweep runs a copy
        "hardware": hardware_summary(),
        **({"tuning": role} if (role := os.environ.get("CLEANRL_TUNING")) else {}),  # reports leave such runs out
    }


def changed_settings(config: dict[str, Any], args: CommonArgs, source: Source) -> dict[str, Any]:
    """The settings in which `args` differs from a stored run. Refuses the changes that cannot work."""
    require(
        source.sha256 == config["script_sha256"] or args.allow_script_change,
        f"{source.path.name} differs from the {config['script']}.py that started this run (kept in it as script.py). "
        "Resume with that script, or add --allow-script-change.",
    )
    edited = changed_modules(config, source.module_hashes)
    require(
        not edited or args.allow_script_change,
        f"{' and '.join(edited)} changed since this run started (its modules folder keeps what ran). "
        "Undo that, or add --allow-script-change.",
    )
    stored, kinds = UNUSED_SETTINGS | settings_of(config), flag_kinds(type(args))
    settings = UNUSED_SETTINGS | plain_settings(args) | {"exp_name": args.exp_name or stored.get("exp_name")}
    changed = {
        name: value
        for name, value in settings.items()
        if name in kinds and name not in PER_COMMAND_FLAGS and (name not in stored or value != stored[name])
    }
    for name in changed.keys() & stored.keys():
        require(
            not kinds[name].fixed,
            f"{flag_name(name)} cannot change from {stored[name]} to {changed[name]} within a run. "
            "Start a new run, or continue this one with --resume alone.",
        )
    # A flag that the script has gained since, left at its default, asks for nothing.
    gained = {name for name in changed.keys() - stored.keys() if changed[name] == getattr(type(args), name, None)}
    has_new_target = "reached_return" in config and "stop_at_return" in changed  # it may have steps left
    if (
        config["status"] == "finished"
        and not has_new_target
        and (unused := changed.keys() - OPERATIONAL_FLAGS - gained)
    ):
        require(
            args.total_timesteps > stored["total_timesteps"],
            f"This run has finished, so a new {flag_name(min(unused))} would change nothing. "
            f"Extend it with --total-timesteps above {stored['total_timesteps']}, or start a new run.",
        )
    return changed


def record_changes(config: dict[str, Any], changed: dict[str, Any], source: Source, step: int) -> None:
    for name, new in changed.items():
        old = config["settings"].get(name)
        config["changes"].append({"step": step, "setting": name, "old": old, "new": new})
        config["settings"][name] = new
        notify(f"{flag_name(name)} changes from {old} to {new} at step {step:,}.")
    if (old := config["script_sha256"]) != source.sha256:
        config["changes"].append({"step": step, "setting": "script", "old": old, "new": source.sha256})
    for name in changed_modules(config, source.module_hashes):
        old, new = config["modules"].get(name), source.module_hashes[name]
        config["changes"].append({"step": step, "setting": f"modules/{name}", "old": old, "new": new})
    if config["script_sha256"] != source.sha256:
        config |= script_record(source)
    config["modules"] = source.module_hashes


@functools.cache
def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def git_state(folder: Path) -> dict[str, Any]:
    """The commit of the repository around the script, if there is one."""
    if handed_on := os.environ.get("CLEANRL_GIT_STATE"):  # a cluster's node has only a copy of the script
        return json.loads(handed_on)
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "dirty": None}
    commit, _, dirty = described.strip().partition("-")
    return {"commit": commit, "dirty": bool(dirty)}


def hardware_summary() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processor,
        "cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    }
