"""How many processor cores a process may use."""

import contextlib
import os
from pathlib import Path


def allowed_cores() -> int:
    """The cores that this process may use, after affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def available_cores() -> int:
    """The cores for one run, which OMP_NUM_THREADS may limit further."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed_cores(), int(limit)) if limit.isdigit() and int(limit) else allowed_cores()
