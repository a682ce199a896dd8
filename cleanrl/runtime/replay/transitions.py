"""Raw replay storage, as a ring of transitions or a phase of observations, saved a few new rows at a time."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl.runtime.compute.device import memory_bytes, upload
from cleanrl.runtime.envs.envs import Envs, Step, as_array
from cleanrl.runtime.errors import require
from cleanrl.runtime.tensorfiles import load_tensors, save_tensors

SEGMENT_BYTES = 64_000_000  # the most that saving copies at once


class Replay:
    """The newest `capacity` transitions. The n-th ever added is in row n % capacity."""

    def __init__(self, capacity: int, envs: Envs, obs_shape: tuple[int, ...] | None = None) -> None:
        self.capacity, self.num_envs, self.device = capacity, envs.num_envs, envs.device
        require(capacity >= envs.num_envs, f"--buffer-size {capacity} cannot hold one step of {envs.num_envs} envs.")
        obs = (obs_shape or tuple(envs.obs.shape[1:]), envs.obs.dtype)
        action_shape = (math.prod(envs.action_space.shape),) if envs.is_continuous else envs.action_space.shape
        action = (action_shape, torch.float32 if envs.is_continuous else torch.int64)
        columns = [obs, action, ((), torch.float32), obs, ((), torch.bool), ((), torch.bool)]

        self.row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns)
        require_memory(capacity, self.row_bytes, self.device)
        self.rows_per_file = max(1, SEGMENT_BYTES // self.row_bytes)
        # Not zeroed, so the system lends memory only as rows are filled.
        self.rows = Step(
            *(torch.empty((capacity, *shape), dtype=dtype, device=self.device) for shape, dtype in columns)
        )
        # NumPy copies a few rows with less overhead than torch.
        self.arrays: list[np.ndarray] = [column.numpy() for column in self.rows] if self.device.type == "cpu" else []
        self.added = 0
        self.segments: list[tuple[int, int]] = []  # the [start, end) in `added` of each file on disk
        self.cuts: list[int] = []  # the values of `added` at which every episode was abandoned

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, step: Step) -> None:
        """Store one step of every env, over the oldest rows once it is full."""
        self.write(self.added, step)
        self.added += step.reward.shape[0]

    def write(self, start: int, step: Step) -> None:
        first, count = start % self.capacity, step.reward.shape[0]
        if self.arrays and first + count <= self.capacity:
            rows_filled = slice(first, first + count)
            for array, values in zip(self.arrays, step, strict=True):
                array[rows_filled] = as_array(values)
        elif first + count <= self.capacity:
            for column, values in zip(self.rows, step, strict=True):
                column[first : first + count].copy_(values.detach())
        else:
            rows = self.rows_between(start, start + count)
            for column, values in zip(self.rows, step, strict=True):
                column[rows] = values.detach().to(column)

    def rows_between(self, start: int, end: int) -> Tensor:
        """The rows of the transitions that were added from the `start`-th up to the `end`-th."""
        return torch.arange(start, end, device=self.device) % self.capacity

    def random_rows(self, count: int) -> Tensor:
        """`count` filled rows, drawn uniformly with replacement."""
        return torch.randint(len(self), (count,), device=self.device)

    def __getitem__(self, rows: Tensor) -> Step:
        """The transitions at `rows`, which may have any shape."""
        if self.arrays:
            indices = rows.numpy()
            return Step(*(torch.from_numpy(array.take(indices, 0)) for array in self.arrays))
        return Step(*(column[rows] for column in self.rows))

    def sample(self, count: int) -> Step:
        """`count` transitions, drawn uniformly with replacement."""
        return self[self.random_rows(count)]

    def sample_sequences(self, count: int, length: int) -> Step:
        """The `sequences` that begin at `count` random rows."""
        return self.sequences(self.random_rows(count), length)

    def sequences(self, rows: Tensor, length: int) -> Step:
        """Each row and the `length` - 1 steps that its env took next, as (length, len(rows), ...).

        A sequence runs on through the end of an episode, so mind the flags. One that reaches its env's newest step
        before its own last is marked as truncated there.
        """
        if length == 1:
            return self[rows[None]]
        later_steps = (self.added - 1 - rows) % self.capacity // self.num_envs
        offsets = torch.arange(length, device=self.device)[:, None]
        followers = (rows + torch.minimum(offsets, later_steps) * self.num_envs) % self.capacity
        steps = self[followers]
        return steps._replace(truncated=steps.truncated | ((offsets >= later_steps) & (offsets < length - 1)))

    def cut_episodes(self) -> None:
        """The envs started anew, so the newest rows are the last of their episodes."""
        self.cuts.append(self.added)
        self.mark_cuts()

    def mark_cuts(self) -> None:
        oldest = self.added - len(self)
        self.cuts = [cut for cut in self.cuts if cut > oldest]
        for cut in self.cuts:
            self.rows.truncated[self.rows_between(max(cut - self.num_envs, oldest), cut)] = True

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns the state that refers to the files."""
        return {"added": self.added, "segments": save_new_rows(self, folder), "cuts": list(self.cuts)}

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self.added, self.segments, self.cuts = state["added"], state["segments"], state["cuts"]
        for start, end in self.segments:  # oldest first, so that newer rows overwrite as they once did
            self.load_segment(start, load_tensors(folder / segment_name(start, end)))
        self.mark_cuts()

    def segment(self, start: int, end: int) -> dict[str, Any]:
        return self[self.rows_between(start, end)]._asdict()

    def load_segment(self, start: int, saved: dict[str, Any]) -> None:
        self.write(start, Step(*(saved[name] for name in Step._fields)))

    def files(self) -> set[str]:
        return {segment_name(start, end) for start, end in self.segments}


class PhaseReplay:
    """Up to `capacity` observations and their targets, in main memory and in the order in which they were added."""

    def __init__(self, capacity: int, envs: Envs) -> None:
        self.capacity, self.device, shape = capacity, envs.device, envs.obs.shape[1:]
        self.row_bytes = math.prod(shape) * envs.obs.dtype.itemsize + torch.float32.itemsize
        self.rows_per_file = max(1, SEGMENT_BYTES // self.row_bytes)
        needed, memory = capacity * self.row_bytes, memory_bytes(torch.device("cpu"))
        require(
            needed <= memory,
            f"A phase of {capacity:,} steps needs {needed / 1e9:,.1f} GB, and there are {memory / 1e9:,.1f} GB of "
            "memory. Lower --n-iteration, --num-envs or --num-steps.",
        )
        # Not zeroed, so the system lends memory only as rows are filled.
        self.obs, self.target = torch.empty((capacity, *shape), dtype=envs.obs.dtype), torch.empty(capacity)
        # Counted over all phases, so that a new file never takes the name of one that the last checkpoint needs.
        self.added = self.cleared = 0
        self.segments: list[tuple[int, int]] = []  # the [start, end) in `added` of each file on disk

    def __len__(self) -> int:
        return self.added - self.cleared

    def add(self, obs: Tensor, target: Tensor) -> None:
        """Store a batch of observations, each with its target."""
        rows = slice(len(self), len(self) + len(obs))
        self.obs[rows].copy_(obs)
        self.target[rows].copy_(target.detach())
        self.added += len(obs)

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The observations and targets at `rows`, on the run's device."""
        return upload(self.obs[rows].numpy(), self.device), upload(self.target[rows].numpy(), self.device)

    def clear(self) -> None:
        """Begin a new phase, with no rows."""
        self.cleared, self.segments = self.added, []

    def save(self, folder: Path) -> dict[str, Any]:
        return {"cleared": self.cleared, "segments": save_new_rows(self, folder)}

    def segment(self, start: int, end: int) -> dict[str, Any]:
        """Copies, since a view would be saved with all of its storage."""
        rows = slice(start - self.cleared, end - self.cleared)
        return {"obs": self.obs[rows].clone(), "target": self.target[rows].clone()}

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self.added, self.cleared, self.segments = state["cleared"], state["cleared"], state["segments"]
        for start, end in self.segments:
            saved = load_tensors(folder / segment_name(start, end))
            self.add(saved["obs"], saved["target"])

    def files(self) -> set[str]:
        return {segment_name(start, end) for start, end in self.segments}


def save_new_rows(replay: Replay | PhaseReplay, folder: Path) -> list[tuple[int, int]]:
    """Write the rows added since the last save, and return the segments that hold all the present ones."""
    folder.mkdir(parents=True, exist_ok=True)
    oldest = replay.added - len(replay)
    replay.segments = [(start, end) for start, end in replay.segments if end > oldest]
    for start in range(replay.segments[-1][1] if replay.segments else oldest, replay.added, replay.rows_per_file):
        end = min(start + replay.rows_per_file, replay.added)
        save_tensors(folder / segment_name(start, end), replay.segment(start, end))
        replay.segments.append((start, end))
    return list(replay.segments)


def require_memory(capacity: int, row_bytes: int, device: torch.device) -> None:
    needed, memory = capacity * row_bytes, memory_bytes(device)
    require(
        needed <= memory,
        f"--buffer-size {capacity} needs {needed / 1e9:,.1f} GB, and the {device.type} has "
        f"{memory / 1e9:,.1f} GB of memory. Use fewer than {memory // row_bytes:,} transitions.",
    )


def segment_name(start: int, end: int) -> str:
    return f"{int(start):012d}-{int(end):012d}.pt"
