"""Keeping what passes in and out of an env while a policy plays it."""

import copy
import math
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from cleanrl.runtime.envs.actions import choices_of
from cleanrl.runtime.envs.families import family_of
from cleanrl.runtime.envs.families.pettingzoo import PettingZoo
from cleanrl.runtime.envs.masks import MaskReader
from cleanrl.runtime.envs.wrappers import raw_score
from cleanrl.runtime.errors import NonFinite, require
from cleanrl.tools.record.writing import Trajectory


class Tape:
    """The episodes that have ended and are not yet written, and the one in progress."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.finished: deque[Trajectory] = deque()
        self.steps, self.max_steps = 0, math.inf
        self.had_masks = False
        self.observations: list[Any] = []
        self.actions: list[Any] = []
        self.rewards: list[float] = []

    def begin(self, obs: Any) -> None:
        self.end(terminated=False)  # a wrapper further out may have cut the last one
        self.observations = [copy.deepcopy(obs)]  # some envs write every observation into the same array

    def add(self, action: Any, obs: Any, reward: float, terminated: bool, truncated: bool) -> None:
        if self.steps == self.max_steps:  # in the middle of a repeated action
            return
        self.steps += 1
        self.observations.append(copy.deepcopy(obs))
        self.actions.append(action)
        self.rewards.append(reward)
        if terminated or truncated or self.steps == self.max_steps:
            self.end(terminated)

    def end(self, terminated: bool) -> None:
        if self.rewards:
            observations = stacked(self.observation_space, self.observations)
            actions = stacked(self.action_space, self.actions)
            self.finished.append(Trajectory(observations, actions, finite(np.array(self.rewards)), terminated))
        self.observations, self.actions, self.rewards = [], [], []


class Recorder(gym.Wrapper):
    keeps_units = True

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.tape = Tape(env.observation_space, env.action_space)
        self.mask_reader = MaskReader(env) if choices_of(env.action_space) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self.tape.begin(obs)
        self.tape.had_masks |= bool(self.mask_reader and self.mask_reader.given(obs, info) is not None)
        return obs, info

    def step(self, action: Any) -> Any:
        taken, score_before = copy.deepcopy(action), raw_score(self.env, 0.0)
        obs, reward, terminated, truncated, info = self.env.step(action)
        # The simulator's own reward, if one of --wrappers has changed it.
        score = raw_score(self.env, score_before + float(reward))
        raw_reward = float(reward) if score == score_before + float(reward) else score - score_before
        self.tape.add(taken, obs, raw_reward, bool(terminated), bool(truncated))
        return obs, reward, terminated, truncated, info


def stacked(space: gym.Space, values: Sequence[Any]) -> Any:
    """One array for each part of the space."""
    if isinstance(space, gym.spaces.Dict):
        return {key: stacked(part, [value[key] for value in values]) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(stacked(part, [value[index] for value in values]) for index, part in enumerate(space))
    if space.shape is None:
        return list(values)
    return finite(np.array(values, space.dtype).reshape(len(values), *space.shape))


def finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise NonFinite("The env returned an observation or a reward that is not finite, so nothing was written.")
    return values


def require_one_agent(env_id: str) -> None:
    is_team = isinstance(family_of(env_id), PettingZoo)
    require(not is_team, f"{env_id} has several agents, and a dataset holds the steps of one. Record a Gymnasium env.")


def played(tape: Tape, take_step: Callable[[], None], options: Namespace) -> Iterator[Trajectory]:
    """Each episode as it ends, so that only one is in memory, until there are --episodes or --steps."""
    tape.max_steps = options.steps or math.inf
    unit = "step" if options.steps else "episode"
    left = options.steps or options.episodes
    with tqdm(total=left, unit=unit, disable=None, leave=False) as progress:
        while left:
            while not tape.finished:
                take_step()
            episode = tape.finished.popleft()
            done = len(episode.rewards) if options.steps else 1
            left -= done
            progress.update(done)
            yield episode
