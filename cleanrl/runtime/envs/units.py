"""Converting an env's observations and rewards to numbers of about size 1, which networks learn from best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl.runtime.envs.actions import RandomAgent
from cleanrl.runtime.envs.envs import Step

MEASURED_STEPS = 4_000
MAX_MEASURED_NUMBERS = 20_000_000
# Numbers within these are of ordinary size, and are left exactly as they are. A size is a root mean square.
LARGEST_OBSERVATION, LEAST_SPREAD, LEAST_TYPICAL_SPREAD = 20, 1e-3, 1e-2
LARGEST_REWARD, LEAST_PEAK_REWARD, LARGEST_RARE_REWARD = 30, 0.02, 300
LARGEST_OFFSET, DROWNING_OFFSET = 3, 20  # a larger mean must be within so many spreads of 0
SURPRISING_REWARD = 30  # times the largest so far
ROUNDING_NOISE = 1e-13  # beside numbers of size 1
OUT_OF_RANGE = 1e30  # a sensor reads this or more to say that it has no reading
LINEAR_RANGE, FARTHEST = 4, 1e5  # in deviations from the mean
REWARD_BUFFERS = ("reward_offset", "reward_scale", "unshifted_scale", "largest_reward", "episode_length")


class Units(nn.Module):
    """A new one changes nothing. `run.measure_units` gives one that fits the env, and the model holds it."""

    obs_offset: Tensor | None
    obs_scale: Tensor
    reward_offset: Tensor | None
    reward_scale: Tensor
    unshifted_scale: Tensor  # for when the offset has to be put back
    largest_reward: Tensor  # so far, whatever its sign
    episode_length: Tensor  # of every episode so far; 0 until one has ended

    def __init__(self) -> None:
        super().__init__()
        self.on_device = nn.Buffer(torch.zeros(0), persistent=False)
        for name in ("obs_offset", "obs_scale", *REWARD_BUFFERS):
            self.register_buffer(name, None)

    def forward(self, obs: Tensor) -> Tensor:
        """Standardised observations. Far beyond what was measured, they grow only as a logarithm does."""
        if self.obs_offset is None:
            return obs
        obs = obs.float()
        deviations = ((obs - self.obs_offset) / self.obs_scale).clamp(-FARTHEST, FARTHEST)
        near = deviations.clamp(-LINEAR_RANGE, LINEAR_RANGE)
        return torch.where(obs.abs() < OUT_OF_RANGE, near + (deviations - near).asinh(), near)

    def reward(self, reward: Tensor) -> Tensor:
        """The rewards in the agent's units."""
        return reward if self.reward_offset is None else (reward - self.reward_offset) / self.reward_scale

    def convert(self, step: Step) -> Step:
        """The step, with its observations and rewards in the agent's units."""
        obs, action, reward, next_obs, terminated, truncated = step
        return Step(self(obs), action, self.reward(reward), self(next_obs), terminated, truncated)

    def note_step(self, step: Step, infos: Sequence[dict[str, Any]]) -> bool:
        """Adapt to a reward that random play did not show. Returns whether the conversion has changed."""
        if self.reward_offset is None:
            return False
        rewards = [info["agent_reward"] for info in infos] if "agent_infos" in infos[0] else step.reward.tolist()
        reward, largest, scale = float(np.abs(rewards).max()), self.largest_reward.item(), self.reward_scale.item()
        if reward > SURPRISING_REWARD * largest:
            self.largest_reward.fill_(reward)
            self.unshifted_scale.fill_(1 if LEAST_PEAK_REWARD <= reward <= LARGEST_RARE_REWARD else reward / 10)
        elif scale == 1 and 0 < largest < LEAST_PEAK_REWARD and (reward > largest or step.terminated.any()):
            # The prize is as small as the cost of a step, or is only the ending.
            self.unshifted_scale.fill_(largest)
        else:
            return False
        return self.drop_offset()

    def note_episode(self, length: int, info: dict[str, Any]) -> bool:
        """Once episodes differ in length, a constant reward makes living longer better, or worse."""
        if self.reward_offset is None or not self.reward_offset:
            return False
        length = int(np.sum(info.get("agent_steps", length)))  # a team's agents may leave before its episode ends
        if not self.episode_length:
            self.episode_length.fill_(length)
        return length != self.episode_length and self.drop_offset()

    def drop_offset(self) -> bool:
        assert self.reward_offset is not None
        is_change = bool(self.reward_offset or self.reward_scale != self.unshifted_scale)
        self.reward_offset.zero_()
        self.reward_scale.copy_(self.unshifted_scale)
        return is_change

    def keep(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, torch.tensor(np.array(value, np.float32), device=self.on_device.device))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A model has buffers only for what it converts, so make room for those."""
        for name, buffer in list(self._buffers.items()):
            if buffer is None and prefix + name in state_dict:
                self.keep(**{name: np.zeros(state_dict[prefix + name].shape)})
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def in_words(self) -> str:
        """Empty if it changes nothing."""
        changes = [] if self.obs_offset is None else ["observations are standardised"]
        if self.reward_offset is not None and (self.reward_offset or self.reward_scale != 1):
            shift = f"shifted by {-self.reward_offset.item():.4g} and " if self.reward_offset else ""
            changes.append(f"rewards are {shift}divided by {self.reward_scale.item():.3g}")
        return ", and ".join(changes)


def measuring_plan(total_timesteps: int) -> tuple[int, int]:
    """The steps of random play, and the most of them that one episode may take."""
    steps = min(MEASURED_STEPS, max(total_timesteps // 4, 32))
    return steps, steps // 4


def units_of(envs: Any, steps: int, longest: int, reward_factor: float) -> Units:
    """Play one env at random, and fit units to what it gives. `reward_factor` is the user's own scaling of rewards."""
    agent, units = RandomAgent(envs.observation_space, envs.action_space), Units()
    pixels = sum(getattr(envs.observation_space, "sizes", [])[:-2])  # a PackedBox's images are scaled already
    rows, rewards, endings, length = [], [], [], 0
    for _ in range(min(steps, MAX_MEASURED_NUMBERS // max(envs.obs.numel() - pixels, 1))):
        try:
            step = envs.step(agent.act(envs.obs)[0])
        except Exception:  # training says so, should it come to the same point
            break
        obs, info, length = step.obs[0, ..., pixels:].numpy(), envs.step_infos[0], length + 1
        is_team = "agent_infos" in info
        rows.append(obs[info["acted"]] if is_team else obs.reshape(-1, obs.shape[-1] or 1).copy())
        rewards += info["agent_reward"][info["acted"]].tolist() if is_team else step.reward.tolist()
        if step.terminated | step.truncated:
            endings += [(length, info)] if length < longest else []
            length = 0
    if not rewards:
        return units

    if conversion := observation_conversion(np.concatenate(rows, dtype=float)):
        offset, scale = conversion
        units.keep(obs_offset=np.pad(offset, (pixels, 0)), obs_scale=np.pad(scale, (pixels, 0), constant_values=1))
    has_endings = len({length for length, _ in endings}) > 1
    if conversion := reward_conversion(np.array(rewards), reward_factor, has_endings):
        units.keep(**dict(zip(REWARD_BUFFERS, (*conversion, 0), strict=True)))
    for length, info in endings:
        units.note_episode(length, info)
    return units


def observation_conversion(rows: np.ndarray, always: bool = False) -> tuple[Any, ...]:
    """The offset and the scale of each column, or nothing if all are of ordinary size, unless `always`."""
    is_reading = np.abs(rows) < OUT_OF_RANGE
    counts = np.maximum(is_reading.sum(0), 1)
    mean = np.where(is_reading, rows, 0).sum(0) / counts
    spread = np.sqrt(np.where(is_reading, (rows - mean) ** 2, 0).sum(0) / counts)
    size = np.hypot(mean, spread)

    is_flag = np.isin(rows, (0, 1)).all(0)  # as in a one-hot vector or a mask
    is_kept = is_flag | (size <= ROUNDING_NOISE * min(1, size.max()))
    varies = ~is_kept & (spread > 1e-8 * size)
    spreads = spread[varies] if varies.any() else np.ones(1)
    is_small = spreads.min() < LEAST_SPREAD or np.median(spreads) < LEAST_TYPICAL_SPREAD
    is_drowned = np.any(varies & (size > LARGEST_OFFSET) & (size > DROWNING_OFFSET * spread))
    if is_reading.all() and size.max() <= LARGEST_OBSERVATION and not (is_small or is_drowned or always):
        return ()
    return np.where(is_kept, 0, mean), np.where(is_kept, 1, np.where(varies, spread, size))


def reward_conversion(rewards: np.ndarray, factor: float, has_endings: bool) -> tuple[Any, ...]:
    """The first four of REWARD_BUFFERS, or nothing if the rewards are of ordinary size."""
    largest, spread = np.abs(rewards).max(), rewards.std()
    varies = np.ptp(rewards) > 1e-6 * largest
    if largest < LEAST_PEAK_REWARD and not (varies or (largest and has_endings)):
        # No reward, or only a small cost for each step. The prize is yet to be found, and may be of any size.
        return (0, 1, 1, largest) if factor == 1 else ()

    def has_ordinary_size(values: np.ndarray) -> bool:
        return root_mean_square(values) <= LARGEST_REWARD and np.abs(values).max() >= LEAST_PEAK_REWARD

    is_flat = np.ptp(rewards) < LEAST_SPREAD and np.ptp(factor * rewards) < LEAST_SPREAD
    is_drowned = abs(rewards.mean()) > max(LARGEST_OFFSET, DROWNING_OFFSET * spread)
    is_ordinary = has_ordinary_size(rewards) or has_ordinary_size(factor * rewards)
    if is_ordinary and not (varies and (is_flat or is_drowned) and not has_endings):
        return ()
    # Where a constant part drowns the rest, the best reward becomes 0, so a good policy's values are small.
    offset = rewards.max() if varies and abs(rewards.mean()) > 2 * spread else 0
    unshifted_scale = 1 if is_ordinary else factor * root_mean_square(rewards)
    scale = factor * root_mean_square(rewards - offset) if offset else unshifted_scale
    return offset, scale, unshifted_scale, largest if factor == 1 else np.inf


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
