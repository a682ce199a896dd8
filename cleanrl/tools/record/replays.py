"""Putting a run's kept replay back into episodes. Only its files are read, and none of its code runs."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl.runtime.envs.envs import Step
from cleanrl.runtime.envs.masks import mask_size_of
from cleanrl.runtime.envs.simulators import action_bounds
from cleanrl.runtime.errors import notify, require
from cleanrl.runtime.replay.transitions import segment_name
from cleanrl.runtime.run.spaces import stored_env_spaces, stored_spaces
from cleanrl.runtime.settings.stored import read_config
from cleanrl.runtime.tensorfiles import load_tensors
from cleanrl.tools.record.writing import Recording, Trajectory
from cleanrl.tools.report.sources.csv_files import csv_text, episode_table

INSTEAD = "Use `cleanrl record run` to play its model instead."
COMPARED_EPISODES = 20  # the newest, whose returns must be those that the run logged


@contextmanager
def recording(options: Namespace) -> Iterator[Recording]:
    folder, config = options.run, read_config(options.run)
    seen, own = stored_spaces(config), stored_env_spaces(config)
    require(seen and own, f"{folder} does not record its spaces. {INSTEAD}")
    assert seen and own
    name, state = replay_state(folder)
    require(
        len(seen[0].shape) == 1,
        f"This run's replay holds shrunken frames and clipped rewards, not what the env gave. {INSTEAD}",
    )
    require(seen[1] == own[1], f"This run's script changed the env's actions, {own[1]}, into others. {INSTEAD}")

    settings = config["settings"]
    steps = newest_steps(folder / "replay" / name, state, settings.get("buffer_size", state["added"]))
    width = seen[0].shape[0] - mask_size_of(seen[0])
    steps = steps._replace(
        obs=steps.obs[:, :width], next_obs=steps.next_obs[:, :width], action=env_actions(steps.action, own[1])
    )
    if isinstance(own[1], gym.spaces.Box) and not config.get("script_is_shipped"):
        notify("The run's script is your own. Its replay is taken to hold actions scaled to [-1, 1], as ours do.")
    episodes, whole = split_into_episodes(steps, state, settings["num_envs"])
    require_logged_returns(folder, whole[-COMPARED_EPISODES:])
    low, high = (torch.tensor(bound[:width]).float().numpy() for bound in (seen[0].low, seen[0].high))
    metadata = {"algorithm_name": f"replay of {config['script']}", "env_id": settings["env_id"]}
    metadata["had_action_masks"] = mask_size_of(seen[0]) > 0
    yield Recording(gym.spaces.Box(low, high), own[1], episodes, metadata)


def replay_state(folder: Path) -> tuple[str, dict[str, Any]]:
    require((folder / "checkpoint.pt").is_file(), f"{folder} has no checkpoint, and so no replay. {INSTEAD}")
    parts = load_tensors(folder / "checkpoint.pt").get("parts", {})
    names = [name for name, part in parts.items() if isinstance(part, dict) and {"added", "segments"} <= part.keys()]
    require(
        names and parts[names[0]]["segments"],
        f"{folder} holds no replay of transitions: its algorithm has none, it has not saved one yet, or it ran with "
        f"--no-keep-replay. {INSTEAD}",
    )
    return names[0], parts[names[0]]


def newest_steps(folder: Path, state: dict[str, Any], capacity: int) -> Step:
    """Oldest first. The first file may begin with rows that the ring has since overwritten."""
    segments = [load_tensors(folder / segment_name(start, end)) for start, end in state["segments"]]
    return Step(*(torch.cat([segment.pop(name) for segment in segments])[-capacity:] for name in Step._fields))


def env_actions(stored: torch.Tensor, space: Any) -> torch.Tensor:
    if not isinstance(space, gym.spaces.Box):
        return stored + torch.tensor(space.start)
    require(stored.abs().max() <= 1, f"This replay's actions are not scaled to [-1, 1], as ours are. {INSTEAD}")
    low, high = action_bounds(space)
    actions = low.lerp(high, (stored + 1) / 2).clamp(low, high)  # as the scripts' to_bounds
    return torch.from_numpy(actions.numpy().astype(space.dtype).reshape(-1, *space.shape))


def split_into_episodes(steps: Step, state: dict[str, Any], num_envs: int) -> tuple[list[Trajectory], list[Trajectory]]:
    """All episodes in the order of their ends, and those of them that are whole. Row n is env n % num_envs's."""
    obs, action, reward, next_obs, terminated, truncated = (column.numpy() for column in steps)
    oldest = state["added"] - len(reward)
    is_cut = np.zeros(len(reward), bool)
    for cut in (*state.get("cuts", ()), state["added"]):  # the files were written before the cuts were marked
        is_cut[max(cut - oldest - num_envs, 0) : max(cut - oldest, 0)] = True

    episodes, whole, first_rows = [], [], list(range(num_envs))
    for last in np.flatnonzero(terminated | truncated | is_cut).tolist():
        first, first_rows[last % num_envs] = first_rows[last % num_envs], last + num_envs
        rows = slice(first, last + 1, num_envs)
        require(
            np.array_equal(obs[rows][1:], next_obs[rows][:-1]),
            f"The steps in this run's replay do not follow one another, so they make no episodes. {INSTEAD}",
        )
        observations = np.concatenate([obs[rows], next_obs[last, None]])
        episodes.append(Trajectory(observations, action[rows], reward[rows].astype(float), bool(terminated[last])))
        if not is_cut[last] and (first >= num_envs or oldest == 0):
            whole.append(episodes[-1])
    return episodes, whole


def require_logged_returns(folder: Path, episodes: list[Trajectory]) -> None:
    """The log has raw returns, so this finds rewards that a wrapper or the script changed before they were stored."""
    logged = episode_table("episodes.csv", csv_text(folder / "episodes.csv"), ["return"], may_be_cut=True)["return"]
    for episode in episodes:
        score, rounding = episode.rewards.sum(), 1e-5 * np.abs(episode.rewards).sum()
        require(
            (abs(logged - score) <= rounding).any(),
            f"An episode in this replay has the return {score:.6g}, which episodes.csv lacks, so the replay's rewards "
            f"are not the env's own. {INSTEAD}",
        )
