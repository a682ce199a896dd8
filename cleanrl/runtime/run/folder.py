"""The run folder: its name, its lock, its config.json, and writing files that are never half there."""

import os
import secrets
import time
from pathlib import Path

import filelock

from cleanrl.runtime.errors import BadInput, require
from cleanrl.runtime.files import path_component
from cleanrl.runtime.settings.flags import CommonArgs

# What a process killed before it wrote config.json may have left.
START_UP_FILES = frozenset({"run.lock", "script.py", "script.py.partial", "config.json.partial"})
OTHER_PLACE = "Choose another place with --runs-dir or --run-dir."


def run_name(args: CommonArgs, exp_name: str) -> str:
    unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    return f"{path_component(args.env_id)}__{path_component(exp_name)}__{args.seed}__{unique}"


def unused_folder(args: CommonArgs, name: str) -> Path:
    """Where a new run goes, checked without making anything."""
    folder = Path(args.run_dir) if args.run_dir else Path(args.runs_dir, name)
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    require(nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK), f"Cannot write to {folder}. {OTHER_PLACE}")
    names = {path.name for path in folder.iterdir()} if nearest == folder else set()
    others = names - START_UP_FILES if "run.lock" in names else names  # without our lock, a script.py is the user's
    require(not others, f"{folder} holds other files ({min(others, default='')}). Give --run-dir a new folder.")
    return folder


def create_folder(folder: Path) -> filelock.BaseFileLock:
    """Make a new run's folder, and lock it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. {OTHER_PLACE}") from error
    lock = lock_folder(folder)
    if (folder / "config.json").exists():
        lock.release()
        raise BadInput(f"Another process has just started a run in {folder}.")
    return lock


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """The operating system holds this lock for the process, so it ends with the process however that dies."""
    lock = filelock.FileLock(folder / "run.lock", blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BadInput(f"{folder} is in use by a live run. Stop that process first.") from None
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Use a writable folder.") from error
    return lock
