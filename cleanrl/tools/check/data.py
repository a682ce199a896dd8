"""Episodes of a task, for a script that learns from data."""

from typing import Any

import numpy as np

from cleanrl.runtime.envs.logged import GivenData, LoggedEpisodes
from cleanrl.tools.check.tasks import Task

EPISODES = 1_500


def random_episodes(task: Task, only_right: bool, seed: int) -> GivenData:
    """Random play. Its episodes without a wrong decision serve as demonstrations."""
    episodes: list[dict[str, Any]] = []
    task.action_space.seed(seed)
    for _ in range(EPISODES):
        task.record.answers.clear()
        observations, steps, has_ended = [task.reset(seed=seed)[0]], [], False
        while not has_ended:
            obs, reward, terminated, truncated, _ = task.step(action := task.action_space.sample())
            observations.append(obs)
            steps.append((action, reward, terminated))
            has_ended = terminated or truncated
        if all(task.record.answers) or not only_right:
            columns = map(np.array, (observations, *zip(*steps, strict=True)))
            episodes.append(dict(zip(("observations", "actions", "rewards", "terminations"), columns, strict=True)))
    data, step_count = GivenData("check"), sum(len(episode["rewards"]) for episode in episodes)
    data.episodes = LoggedEpisodes(task.observation_space, task.action_space, len(episodes), step_count, episodes.copy)
    return data
