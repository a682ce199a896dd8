"""Simple rules that stand for an operator, for `cleanrl record rule benchmark.rules:NAME`."""

from types import SimpleNamespace

import numpy as np


def lander(obs: np.ndarray) -> int:
    """Gymnasium's own controller for LunarLander."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return int(heuristic(SimpleNamespace(unwrapped=SimpleNamespace(continuous=False)), obs))


def mountain_car(obs: np.ndarray) -> np.ndarray:
    """Push the way that the car is rolling."""
    return np.where(obs[1:] < 0, -0.7, 0.7)


def furnace(obs: np.ndarray) -> np.ndarray:
    """A cautious operator, who makes up for the lost heat and for an eighth of the error."""
    temperature, wanted, _ = obs
    return np.array([2 * (temperature - 300) + 3 * (wanted - temperature)])
