"""Turning logged rows, from a table or from arrays, into episodes."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np

from cleanrl.runtime.errors import BadInput, notify, require
from cleanrl.tools.record.cells import Cells, first_row
from cleanrl.tools.record.ends import episode_ends
from cleanrl.tools.record.writing import Recording, Trajectory

MAX_FILE_BYTES = 2_000_000_000


def require_file(path: Path) -> None:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is larger than the limit of 2 GB. Split it.")


def names_used(options: Namespace) -> list[str]:
    names = [*options.observations, *options.actions, options.reward, *(options.next_observations or ())]
    names += [options.episode, options.terminated, options.truncated, options.time]
    return list(dict.fromkeys(filter(None, names)))


def logged_recording(cells: Cells, options: Namespace) -> Recording:
    is_last, terminated = episode_ends(cells, options)
    # Nothing tells where a cut episode's last action led, so its row gives only the final observation.
    is_unused = is_last & ~terminated & (not options.next_observations)
    require(not is_unused.all(), "Every episode is one row that was cut, which makes no step. Add --next-observations.")

    columns = [cells.columns[name] for name in options.observations]
    are_images = len(columns) == 1 and columns[0].dtype == np.uint8 and columns[0].ndim > 2
    dtype, low, high = (np.uint8, 0, 255) if are_images else (np.float32, -np.inf, np.inf)
    observations = cells.numbers(options.observations, dtype)
    # After a termination no algorithm looks at the observation, so the last one may stand in for it.
    following = next_observations(cells, options, observations, is_last) if options.next_observations else observations
    action_space, actions = read_actions(cells, options, is_unused)
    cells.single(options.reward)
    rewards = cells.numbers([options.reward], float, is_unused).ravel()

    lasts = np.flatnonzero(is_last)
    firsts = np.append(0, lasts[:-1] + 1)
    if empty := int((is_unused[lasts] & (firsts == lasts)).sum()):
        notify(f"Episodes that were cut after one row hold no step, and are left out: {empty:,} of {len(lasts):,}.")

    def episodes() -> Iterator[Trajectory]:
        for first, last in zip(firsts, lasts, strict=True):
            rows = slice(first, last if is_unused[last] else last + 1)
            if rows.stop > first:
                seen = np.concatenate([observations[rows], following[last, None]])
                yield Trajectory(seen, actions[rows], rewards[rows], bool(terminated[last]))

    observation_space = gym.spaces.Box(low, high, observations.shape[1:], dtype)
    metadata = {"observation_names": options.observations, "action_names": options.actions}
    return Recording(observation_space, action_space, episodes(), metadata)


def next_observations(cells: Cells, options: Namespace, observations: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    following = cells.numbers(options.next_observations, observations.dtype.type)
    require(
        following.shape == observations.shape,
        f"A next observation has the shape {following.shape[1:]}, and an observation {observations.shape[1:]}. "
        "Give --next-observations one name for each of --observations.",
    )
    differs = (following[:-1] != observations[1:]).any(tuple(range(1, observations.ndim)))
    for row in first_row(differs & ~is_last[:-1]):
        raise BadInput(
            f"The next observation of {cells.row(row)} is not the observation of {cells.row(row + 1)}. Sort the rows "
            "by episode and time, restore missing ones or end the episode there, and name both in the same order."
        )
    return following


def read_actions(cells: Cells, options: Namespace, is_unused: np.ndarray) -> tuple[gym.Space, np.ndarray]:
    bounds = options.action_low, options.action_high
    require(
        not any(bounds) if options.choices else all(bounds),
        "Say which actions are possible: either --action-low and --action-high for continuous ones, or --choices N.",
    )
    actions = cells.numbers(options.actions, np.float32, is_unused)
    actions = actions.reshape(len(actions), -1)
    width, is_used = actions.shape[1], ~is_unused[:, None]
    if options.choices:
        require(
            width == 1, f"--choices is for one action in each row, and these have {width}. Number the combinations."
        )
        actions = np.where(is_used, actions, 0)
        for row in first_row((actions % 1 != 0) | (actions < 0) | (actions >= options.choices)):
            wanted = f"a whole number from 0 to {options.choices - 1}. Number the actions from 0, or raise --choices."
            raise cells.refusal(options.actions[0], row, wanted)
        return gym.spaces.Discrete(options.choices), actions.ravel().astype(np.int64)

    are_counted = {len(bound) for bound in bounds} <= {1, width}
    require(are_counted, f"Give --action-low and --action-high one number, or one for each of the {width} actions.")
    low, high = (np.full(width, bound, np.float32) for bound in bounds)
    require(
        np.all(np.isfinite(high - low) & (low < high)), "--action-low must be below --action-high, and both finite."
    )
    is_beyond = is_used & ((actions < low) | (actions > high))
    for row in first_row(is_beyond):
        part = is_beyond[row].argmax()
        name = options.actions[part] if len(options.actions) == width else f"action {part}"
        raise BadInput(
            f"In {cells.row(row)}, {name} is {actions[row, part]!s}, beyond its bounds of {low[part]:g} to "
            f"{high[part]:g}. Correct it, or widen --action-low and --action-high."
        )
    return gym.spaces.Box(low, high), actions
