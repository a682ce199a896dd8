"""SlowCartPole-v0, which stands for a user's simulator in Python. This file is also imported in the peers' venv."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

ADDITIONS = 25_000  # about a millisecond. Work, and not a sleep, which any number of envs could share a core for


class SlowCartPole(CartPoleEnv):
    def step(self, action: Any) -> Any:
        sum(number for number in range(ADDITIONS))
        return super().step(action)


gym.register("SlowCartPole-v0", "benchmark.speed.slow_env:SlowCartPole", max_episode_steps=500)
