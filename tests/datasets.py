"""Small datasets, written by Minari itself."""

import hashlib
import json
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from filelock import FileLock


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    return tuple(map(stacked, zip(*values, strict=True))) if isinstance(values[0], tuple) else np.array(values)


def write_dataset(folder, observation_space, action_space, episodes):
    """Each episode is its observations, its actions, its rewards, and whether it terminated."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    Path(folder).mkdir(parents=True)
    storage = MinariStorage.new(Path(folder, "data").resolve(), observation_space, action_space, jpeg_encoding=False)
    storage.update_metadata({"dataset_id": "test-v0", "minari_version": minari.__version__})
    buffers = []
    for observations, actions, rewards, terminated in episodes:
        is_last = np.arange(len(rewards)) == len(rewards) - 1
        ends = {"terminations": is_last & terminated, "truncations": is_last & (not terminated)}
        arrays = {"observations": stacked(observations), "actions": stacked(actions), "rewards": np.array(rewards)}
        buffers.append(EpisodeBuffer(**arrays, **ends))
    storage.update_episodes(buffers)
    return str(folder)


def played(env, policy, count):
    for seed in range(count):
        observations, actions, rewards, terminated, truncated = [env.reset(seed=seed)[0]], [], [], False, False
        while not (terminated or truncated):
            actions.append(policy(observations[-1]))
            obs, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(obs)
            rewards.append(reward)
        yield observations, actions, rewards, bool(terminated)


def random_dataset(env_id, env_kwargs):
    """Ten episodes of random play, written once for all tests and workers."""
    name = hashlib.sha256(json.dumps([env_id, env_kwargs, Path(__file__).read_text()]).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), "onefile-rl-tests", "datasets", name)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            env = gym.make(env_id, disable_env_checker=True, **env_kwargs)
            env.action_space.seed(0)
            episodes = list(played(env, lambda obs: env.action_space.sample(), 10))
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                Path(write_dataset(f"{scratch}/new", env.observation_space, env.action_space, episodes)).rename(folder)
    return str(folder)
