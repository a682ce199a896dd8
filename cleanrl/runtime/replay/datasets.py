"""Logged episodes as tensors that a script samples transitions from. Each observation is stored once."""

import math
import zlib
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium import spaces
from torch import Tensor

from cleanrl.runtime.envs.envs import Step
from cleanrl.runtime.envs.logged import LoggedEpisodes, open_dataset
from cleanrl.runtime.envs.masks import MASK_KEY
from cleanrl.runtime.envs.units import REWARD_BUFFERS, Units, observation_conversion, reward_conversion
from cleanrl.runtime.errors import BadInput, notify, require
from cleanrl.runtime.settings.stored import existing_run

MEASURED_NUMBERS = 2_000_000  # of the observations, for their means and deviations
MAX_HELD_OUT_STEPS = 5_000
MIN_EPISODES_TO_HOLD_OUT = 5


class Dataset:
    """The transitions of `--dataset`, one in each row. Observations are flat, and actions are in the env's units.

    Give it to `run.start`, so that a resume notices if the data have changed.
    """

    def __init__(self, args: Any, envs: Any) -> None:
        name, logged = args.dataset, open_dataset(args.dataset)
        require_fit(logged, args, envs)
        episodes, steps, width = logged.episode_count, logged.step_count, envs.observation_space.shape[0]
        is_discrete = isinstance(logged.action_space, spaces.Discrete)
        action_size = 2 if is_discrete else spaces.flatdim(logged.action_space)
        needed, memory = 4 * (steps + episodes) * (width + action_size + 5), psutil.virtual_memory().total
        require(needed < memory, f"The dataset {name} needs {needed / 1e9:,.1f} GB; there are {memory / 1e9:,.1f} GB.")

        obs, reward = np.empty((steps + episodes, width), np.float32), np.empty(steps, np.float32)
        action = np.empty(steps, np.int64) if is_discrete else np.empty((steps, action_size), np.float32)
        ends, episode_of = np.zeros((2, steps), bool), np.empty(steps, np.int32)
        self.lengths, self.returns, start = torch.zeros(episodes, dtype=torch.int64), torch.zeros(episodes).double(), 0
        for number, episode in enumerate(logged.read()):
            try:
                end = start + len(episode["rewards"])
                rows = slice(start, end)
                obs[start + number : end + number + 1], action[rows], reward[rows] = checked_episode(episode, logged)
                # Whatever its flags say, an episode that has not terminated was cut off.
                ends[0 if episode["terminations"][-1] else 1, end - 1] = True
            except (ValueError, IndexError, KeyError, TypeError) as error:
                raise BadInput(f"Episode {number} of the dataset {name} is damaged: {error}.") from error
            episode_of[rows], start = number, end
            self.lengths[number], self.returns[number] = len(reward[rows]), float(reward[rows].sum(dtype=float))
        require(start == steps, f"The dataset {name} has {start:,} of the {steps:,} steps that it states. Restore it.")

        self.name, self.device, self.checksum = name, envs.device, 0
        for column in (obs, action, reward, ends):
            self.checksum = zlib.crc32(column.data, self.checksum)
        self.units = units_of_data(obs, reward, self.lengths.tolist(), ends[0].any()).to(self.device)
        columns = (torch.from_numpy(column).to(self.device) for column in (obs, action, reward, *ends, episode_of))
        self.obs, self.action, self.reward, self.terminated, self.truncated, self.episode_of = columns
        self.training_rows = torch.arange(steps, device=self.device)
        notify(f"{name} has {steps:,} steps in {episodes:,} episodes, with a mean return of {self.returns.mean():.6g}.")

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: Tensor) -> Step:
        at = rows + self.episode_of[rows]  # an episode has one more observation than steps
        outcome = self.reward[rows], self.obs[at + 1], self.terminated[rows], self.truncated[rows]
        return Step(self.obs[at], self.action[rows], *outcome)

    def random_rows(self, count: int) -> Tensor:
        return self.training_rows[torch.randint(len(self.training_rows), (count,), device=self.device)]

    def sample(self, count: int) -> Step:
        """`count` of the `training_rows`, drawn uniformly with replacement."""
        return self[self.random_rows(count)]

    def hold_out(self, share: float, among: Tensor | None = None) -> Tensor:
        """Set aside this share of the episodes, the same for every seed, and return up to 5,000 of their rows.

        `among` numbers the only episodes to use at all. Of fewer than five, the last steps are set aside.
        """
        used = np.arange(len(self.returns)) if among is None else np.sort(among.numpy())
        rows = np.flatnonzero(np.isin(episode_of := self.episode_of.numpy(force=True), used))
        if len(used) < MIN_EPISODES_TO_HOLD_OUT:
            is_held_out = np.arange(len(rows))[::-1] < min(int(share * len(rows)), len(rows) - 1)
        else:
            count = min(math.ceil(share * len(used) - 1e-9), len(used) - 1)
            is_held_out = np.isin(episode_of[rows], np.random.default_rng(0).permutation(used)[:count])
        held_out, training = rows[is_held_out], rows[~is_held_out]
        self.training_rows = torch.from_numpy(training).to(self.device)
        return torch.from_numpy(held_out[:: -(-len(held_out) // MAX_HELD_OUT_STEPS) or 1].copy()).to(self.device)

    def state_dict(self) -> dict[str, int]:
        return {"checksum": self.checksum}

    def load_state_dict(self, state: dict[str, int]) -> None:
        require(state == self.state_dict(), f"The dataset {self.name} is not the one that this run has learned from.")


def require_fit(logged: LoggedEpisodes, args: Any, envs: Any) -> None:
    observations, actions, ours = logged.observation_space, logged.action_space, envs.action_space
    where, parts = f"The dataset {args.dataset}", list(getattr(observations, "keys", list)())
    require(
        isinstance(actions, spaces.Discrete | spaces.Box),
        f"{where} has the actions {actions}. A script that learns from data takes only Discrete or Box actions.",
    )
    if args.action_masks and not existing_run(vars(args).get("resume"), vars(args).get("run_dir")):
        first_infos = next(iter(logged.read())).get("infos") or {}
        require(
            not (logged.had_masks or MASK_KEY in parts or MASK_KEY in first_infos),
            f"{where} comes from an env with action masks, which the agent would ignore. If that does no harm, add "
            "--no-action-masks.",
        )
    require(actions == ours or has_same_bounds(actions, ours), f"{where} has the actions {actions}, and not {ours}.")
    own = getattr(envs, "own_spaces", [observations])[0]
    has_same_size = observations.is_np_flattenable and spaces.flatdim(observations) == envs.observation_space.shape[0]
    require(
        has_same_size and parts in ([], list(getattr(own, "keys", list)())),
        f"{where} has the observations {observations}, which are not those of {args.env_id}.",
    )


def has_same_bounds(first: spaces.Space, second: spaces.Space) -> bool:
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box) and first.low.size == second.low.size):
        return False
    return np.allclose([first.low.ravel(), first.high.ravel()], [second.low.ravel(), second.high.ravel()], 1e-6, 0)


def checked_episode(episode: dict[str, Any], logged: LoggedEpisodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its observations, actions and rewards. A ValueError says what is wrong with them."""
    obs, reward = flat_rows(logged.observation_space, episode["observations"]), np.ravel(episode["rewards"])
    action = flat_rows(logged.action_space, episode["actions"])
    if not len(obs) - 1 == len(action) == len(reward) == len(episode["terminations"]) > 0:
        raise ValueError(f"it has {len(obs)} observations, {len(action)} actions and {len(reward)} rewards")
    if np.any(episode["terminations"][:-1]):
        raise ValueError("it goes on after it has terminated")
    for what, values in {"observation": obs, "action": action, "reward": reward}.items():
        if not (is_finite := np.abs(values.reshape(len(values), -1)) <= np.finfo(np.float32).max).all():
            raise ValueError(f"its {what} at step {is_finite.all(1).argmin()} is not a finite number")
    return obs, action.argmax(1) if isinstance(logged.action_space, spaces.Discrete) else action, reward


def flat_rows(space: Any, values: Any) -> np.ndarray:
    """What Gymnasium's `flatten` gives, for all the steps of an episode at once."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([flat_rows(part, values[key]) for key, part in parts], 1)
    rows = np.reshape(values, (len(values), -1))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        choices = (rows - np.ravel(space.start)).T
        rows = np.concatenate([chosen[:, None] == np.arange(n) for chosen, n in zip(choices, counts, strict=True)], 1)
        if np.any(rows.sum(1) != len(counts)):
            raise ValueError(f"a value lies outside {space}")
    if rows.shape[1] != spaces.flatdim(space):
        raise ValueError(f"{rows.shape[1]} numbers do not fit {space}")
    return rows


def units_of_data(obs: np.ndarray, reward: np.ndarray, lengths: list[int], has_terminations: bool) -> Units:
    """Observations are always standardised, as in the papers. Rewards are converted if they are far from size 1."""
    units, picks = Units(), np.random.default_rng(0).integers(len(obs), size=max(100, MEASURED_NUMBERS // obs.shape[1]))
    offset, scale = observation_conversion((obs if len(obs) <= len(picks) else obs[picks]).astype(float), always=True)
    units.keep(obs_offset=offset, obs_scale=scale)
    has_endings = bool(has_terminations) and len(set(lengths)) > 1
    if conversion := reward_conversion(reward.astype(float), 1, has_endings):
        units.keep(**dict(zip(REWARD_BUFFERS, (*conversion, 0), strict=True)))
        if has_endings:  # a constant reward would make living longer better, or worse
            units.drop_offset()
    return units
