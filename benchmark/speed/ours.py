"""Time one of our scripts, with its logging and checkpoints.

python -m benchmark.speed.ours WORK SECONDS [DEVICE [PRECISION [COMPILE]]]
"""

import importlib
import os
import sys
import tempfile
from unittest.mock import patch

from benchmark.speed.works import BUDGET, SLOW_ENV, WORKS, Stopwatch
from cleanrl.runtime import Run
from cleanrl.runtime.compute.speed import parameter_count
from cleanrl.runtime.settings.parsing import spare_garbage_collector


def time_script(name: str, seconds: float, device: str = "cpu", precision: str = "auto", compile: str = "auto") -> None:
    work = WORKS[name]
    script = importlib.import_module(f"cleanrl.{work.script}")
    stopwatch, checkpoint = Stopwatch(work, seconds), Run.checkpoint

    def timed_checkpoint(run: Run) -> None:
        checkpoint(run)
        if not stopwatch.facts:
            stopwatch.facts = {"resolved": run.resolved, "parameters": parameter_count(run.networks)}
        stopwatch.tick(run.step)

    with tempfile.TemporaryDirectory() as runs_dir, patch.object(Run, "checkpoint", timed_checkpoint):
        common = {"env_id": work.env_id, "num_envs": work.num_envs, "total_timesteps": BUDGET, "compile": compile}
        if work.env_id == SLOW_ENV and (cores := len(os.sched_getaffinity(0))) > 1:
            common |= {"subprocess_envs": True, "env_processes": cores}
        script.train(script.Args(runs_dir=runs_dir, device=device, precision=precision, **(common | work.settings)))


if __name__ == "__main__":
    spare_garbage_collector()  # as a script does when it is run as a command
    time_script(sys.argv[1], float(sys.argv[2]), *sys.argv[3:])
