"""Cue-v0, a test of long memory: the first observation says left or right, and the choice comes many steps later."""

from typing import Any

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """The agent sees the cue (-1 or 1, and then 0), and whether it is time to choose.

    Only the last action counts. It pays 1 if it matches the cue, and -1 if not, so guessing scores 0.
    """

    def __init__(self, delay: int = 50) -> None:
        self.delay = delay
        self.observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        is_choice = self.time == self.delay
        self.time += 1
        return self.observe(), float(is_choice * self.cue * (2 * action - 1)), is_choice, False, {}

    def observe(self) -> np.ndarray:
        return np.array([self.cue * (self.time == 0), self.time == self.delay], np.float32)


gym.register("Cue-v0", "benchmark.cue:Cue")
