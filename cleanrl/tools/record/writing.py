"""Writing episodes through Minari, into a folder that gets the whole dataset or nothing."""

import importlib.util
import os
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl.runtime.errors import BadInput, require
from cleanrl.runtime.files import score_text


class Trajectory(NamedTuple):
    """One episode, with one more observation than it has actions."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: bool  # or else it was only cut


class Recording(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    episodes: Iterable[Trajectory]
    metadata: dict[str, Any]  # people share datasets, so no path and no --env-kwargs


def require_extra(*modules: str) -> None:
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    require(
        not missing,
        f"This needs the offline extra ({', '.join(missing)} not found). "
        'In the project\'s folder: pip install -e ".[offline]"',
    )


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if os.path.lexists(place))


def require_free(out: Path) -> None:
    nearest = nearest_existing(out)
    is_taken = os.path.lexists(out) and (not out.is_dir() or (os.access(out, os.R_OK) and any(out.iterdir())))
    require(not is_taken, f"{out} already exists, and nothing is overwritten. Give --out a new folder.")
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write {out}. Give --out another folder.")


def write_dataset(recording: Recording, out: Path) -> str:
    """Returns what the dataset holds, in words."""
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=nearest_existing(out)) as scratch:
        data = Path(scratch, "data")
        summary = store(recording, data, dataset_id(out))
        try:
            out.mkdir(parents=True, exist_ok=True)
            data.rename(out / "data")  # this fails if another dataset has arrived there meanwhile
        except OSError as error:
            raise BadInput(f"Cannot write {out}: {error.strerror}. Give --out another folder.") from error
    return summary


def dataset_id(out: Path) -> str:
    """The folder's name, in the form that Minari demands."""
    name = re.sub(r"[^-\w]", "-", out.resolve().name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def store(recording: Recording, data: Path, name: str) -> str:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    returns = []

    def buffers() -> Iterator[EpisodeBuffer]:
        for observations, actions, rewards, terminated in recording.episodes:
            returns.append(float(rewards.sum()))
            is_last = np.arange(len(rewards)) == len(rewards) - 1
            columns: dict[str, Any] = {"observations": observations, "actions": actions, "rewards": rewards}
            columns |= {"terminations": is_last & terminated, "truncations": is_last & (not terminated)}
            yield EpisodeBuffer(**columns, infos={})

    try:
        storage = MinariStorage.new(data, recording.observation_space, recording.action_space, jpeg_encoding=False)
    except NotImplementedError as error:
        raise BadInput(f"Minari cannot store this env's spaces. {error}. Leave that part out of the env.") from error
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **recording.metadata})
    storage.update_episodes(buffers())
    episodes = f"{len(returns):,} episode{'s' * (len(returns) != 1)}"
    return f"{episodes}, {storage.total_steps:,} steps, mean return {score_text(statistics.fmean(returns))}"
