"""Launching one timed process, pinned to its cores, and keeping what it measured."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanrl.runtime.errors import BadInput, Failure

Trial = dict[str, Any]


def run_timed(command: Sequence[object], cores: int, cache: Path) -> Trial:
    """The facts that the process printed, its last number as `figure`, and the seconds from its launch to `done_at`."""
    cache.mkdir(exist_ok=True)
    # PyTorch keeps precompiled headers in the temporary folder, whatever its own cache is set to.
    caches = {"TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache / "torch", "JAX_COMPILATION_CACHE_DIR": cache / "jax"}
    settings = caches | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0, "OMP_NUM_THREADS": cores}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    if "cuda" not in command:
        environment["JAX_PLATFORMS"] = "cpu"
    words, allowed = [str(word) for word in command], os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])  # the child inherits it
    try:
        launch = time.perf_counter()
        result = subprocess.run(words, env=environment, capture_output=True, text=True)
    finally:
        os.sched_setaffinity(0, allowed)
    if result.returncode:
        raise Failure(f"{' '.join(words[2:])} failed:\n{result.stderr}")
    *_, facts_line, figure = result.stdout.splitlines()
    facts = json.loads(facts_line)
    return {"figure": round(float(figure), 2), "seconds": round(facts.pop("done_at") - launch, 1)} | facts


def read_trials(path: Path) -> list[Trial]:
    try:
        trials = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as one line of JSON for each process: {error}") from error
    if not all(isinstance(trial, dict) and {"work", "side", "figure"} <= trial.keys() for trial in trials):
        raise BadInput(f"{path} was not written by the speed benchmark. Choose another file.")
    return trials


def matching(trials: Sequence[Trial], **wanted: Any) -> list[Trial]:
    return [trial for trial in trials if all(trial.get(key) == value for key, value in wanted.items())]
