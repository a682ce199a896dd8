"""What a part works with: its results, its processes, and training a script while watching its parameters."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmark.gpu.processes import Child, Processes
from benchmark.gpu.results import Results, expect
from benchmark.gpu.settings import MODES, Settings, as_flags, needs_data
from benchmark.gpu.watched import Trained

REHEARSED_SCRIPTS = ["ppo", "sac_continuous_action", "rainbow_atari"]
SPEED_SETTINGS = ("device", "precision", "compile", "cuda_graphs")


@dataclass
class Proof:
    results: Results
    processes: Processes
    workers: int
    rehearsal: bool
    chosen_scripts: Sequence[str]

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def scripts(self, usual: Sequence[str], rehearsed: Sequence[str] = REHEARSED_SCRIPTS) -> Sequence[str]:
        scripts = list(dict.fromkeys(self.chosen_scripts)) or (rehearsed if self.rehearsal else usual)
        if left_out := [script for script in usual if script not in scripts]:
            reason = "Not named in --scripts." if self.chosen_scripts else "A rehearsal takes only a few."
            self.results.skip(f"{len(left_out)} other scripts", reason)
        from_data = list(filter(needs_data, scripts))  # this imports them now, or several threads would at once
        if from_data and not find_spec("minari"):
            self.results.skip(", ".join(from_data), "They learn from a dataset, and minari is not installed.")
            return [script for script in scripts if script not in from_data]
        return scripts

    def modes(self) -> dict[str, Settings]:
        if not self.rehearsal:
            return MODES
        self.results.skip("graphs, compiled+graphs", "CUDA graphs need a GPU.")
        if "CLEANRL_COMPILE_BACKEND" not in os.environ:
            self.results.skip("Inductor", "A rehearsal only traces, unless CLEANRL_COMPILE_BACKEND=inductor.")
        return {name: mode for name, mode in MODES.items() if mode["cuda_graphs"] == "off"}

    def check_each(self, names: Sequence[str], check: Callable[[str], dict[str, Any]]) -> None:
        """Side by side. A check returns what it found, or raises."""

        def record(name: str) -> None:
            with self.results.catching(name):
                self.results.add(name, "passed", **check(name))

        with ThreadPoolExecutor(self.workers) as pool:
            try:
                list(pool.map(record, names))
            except BaseException:  # Ctrl-C
                pool.shutdown(wait=False, cancel_futures=True)
                self.processes.end_all()
                raise

    def path(self, name: str) -> Path:
        """In the part's temporary folder."""
        return self.processes.folder / name

    def start(self, name: str, arguments: Sequence[object], settings: Settings, **variables: str) -> Child:
        if self.rehearsal:
            variables["CLEANRL_COMPILE_BACKEND"] = os.environ.get("CLEANRL_COMPILE_BACKEND", "aot_eager")
        return self.processes.start([*arguments, *as_flags(settings)], self.path(f"{name}.log"), **variables)

    def train(self, name: str, script: str, settings: Settings, status: int = 0, **variables: str) -> Trained:
        """By default on the proof's device, in a new run folder."""
        settings, notes = {"device": self.device, "run_dir": self.path(name)} | settings, self.path(f"{name}.pt")
        child = self.start(name, ["-m", "benchmark.gpu.watched", notes, script], settings, **variables)
        self.processes.finish(child, status)
        trained = Trained(**torch.load(notes, weights_only=True))
        notes.unlink()
        expect_as_asked(trained.resolved, settings)
        expect(trained.last.isfinite().all(), "A parameter is not finite.")
        expect(not torch.equal(trained.first, trained.last), "Training changed no parameter.")
        return trained


def speed_choices(resolved: Settings) -> Settings:
    return {name: resolved.get(name) for name in SPEED_SETTINGS}


def expect_as_asked(resolved: Settings, asked: Settings) -> None:
    for name, used in speed_choices(resolved).items():
        expect(asked.get(name, used) == used, f"The run was asked for {name} {asked.get(name)}, and recorded {used}.")
