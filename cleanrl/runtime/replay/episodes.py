"""Replay that knows how each episode went on, and keeps each step's info."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cleanrl.runtime.envs.envs import Envs, Step, as_array
from cleanrl.runtime.envs.goals import StoredInfos, info_as_text
from cleanrl.runtime.replay.transitions import Replay


class EpisodeEnds:
    """For each row of a ring, the number of its episode's last transition. Transition n is env n % num_envs's.

    The ring overwrites an episode from its start, so whatever followed a row that is still there is there too.
    """

    def __init__(self, capacity: int, num_envs: int) -> None:
        self.capacity, self.num_envs = capacity, num_envs
        self.last = np.full(capacity, -1)  # a number below the row's own is stale: its episode is still running
        self.first = list(range(num_envs))  # of each env's running episode

    def mark(self, start: int, ended: np.ndarray, added: int) -> None:
        """`ended` says which of the transitions from number `start` on were their episodes' last."""
        for last in (start + np.flatnonzero(ended)).tolist():
            first = max(self.first[last % self.num_envs], added - self.capacity)
            self.last[np.arange(last, first - 1, -self.num_envs) % self.capacity] = last
            self.first[last % self.num_envs] = last + self.num_envs

    def steps_left(self, rows: np.ndarray, added: int) -> np.ndarray:
        numbers, last = added - 1 - (added - 1 - rows) % self.capacity, self.last[rows]
        return (np.where(last < numbers, added - 1, last) - numbers) // self.num_envs


class EpisodeRing(Replay):
    """A Replay that can look ahead within an episode, and keeps each step's info."""

    def __init__(self, capacity: int, envs: Envs) -> None:
        super().__init__(capacity, envs)
        self.ends, self.info_texts = EpisodeEnds(capacity, envs.num_envs), np.empty(capacity, object)

    def add(self, step: Step, infos: Sequence[dict[str, Any]] = ()) -> None:
        """Store one step of every env, with each env's `info`."""
        start = self.added
        super().add(step)
        for number, info in enumerate(infos or [{}] * self.num_envs, start):
            self.info_texts[number % self.capacity] = info_as_text(info)
        self.ends.mark(start, as_array(step.terminated | step.truncated), self.added)

    def steps_left(self, rows: Tensor) -> Tensor:
        """How many later steps of each row's episode are stored: 0 for its last, or its newest so far."""
        return torch.from_numpy(self.ends.steps_left(as_array(rows), self.added)).to(self.device)

    def later(self, rows: Tensor, steps: Tensor) -> Step:
        """What each row's env did `steps` steps after it."""
        return self[(rows + steps * self.num_envs) % self.capacity]

    def infos(self, rows: Tensor) -> StoredInfos:
        """The info that was added with each row."""
        return StoredInfos(self.info_texts[as_array(rows)])


class EpisodeReplay(EpisodeRing):
    """A Replay that can look ahead within an episode, and keeps each step's info.

    Files hold the infos. Where episodes end is found again from the flags, which mark those that a resume cut.
    """

    def cut_episodes(self) -> None:
        super().cut_episodes()
        self.find_ends()

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        super().load(folder, state)
        self.find_ends()

    def find_ends(self) -> None:
        oldest = self.added - len(self)
        rows = self.rows_between(oldest, self.added)
        self.ends = EpisodeEnds(self.capacity, self.num_envs)
        self.ends.mark(oldest, as_array(self.rows.terminated[rows] | self.rows.truncated[rows]), self.added)

    def segment(self, start: int, end: int) -> dict[str, Any]:
        return super().segment(start, end) | {"infos": "\n".join(self.infos(self.rows_between(start, end)).texts)}

    def load_segment(self, start: int, saved: dict[str, Any]) -> None:
        super().load_segment(start, saved)
        for number, text in enumerate(saved["infos"].split("\n"), start):
            self.info_texts[number % self.capacity] = text
