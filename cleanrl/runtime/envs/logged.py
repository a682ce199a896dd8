"""Opening a Minari dataset without running anything that it names, and an env that has only its spaces."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym

from cleanrl.runtime.envs.failures import needs_extra
from cleanrl.runtime.errors import BadInput, require

NO_ENV = "no-env"  # the id of a run that has only data


class LoggedEpisodes(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    episode_count: int
    step_count: int
    read: Callable[[], Iterable[dict[str, Any]]]  # each episode's arrays under Minari's names
    columns: Any = None  # the names of an observation's numbers, if they came from a table
    had_masks: bool = False  # the env gave action masks, which `cleanrl record` does not store


class GivenData(str):
    """A name for episodes that are in memory."""

    episodes: LoggedEpisodes

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def open_dataset(name: str) -> LoggedEpisodes:
    """`name` is a dataset's folder, or its id among Minari's local datasets. Nothing is downloaded."""
    if isinstance(name, GivenData):
        return name.episodes
    require(name, "This script learns from data. Name it with --dataset; `cleanrl record` writes one.")
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")
    folders = [folder for folder in (Path(name, "data"), root / name / "data") if (folder / "metadata.json").is_file()]
    require(
        folders,
        f"--dataset {name} is neither a folder that holds data/metadata.json, nor the id of a local Minari dataset. "
        "`cleanrl record` writes one, also from a table, and `minari download` fetches a published one.",
    )
    with needs_extra("offline"):
        from minari.dataset.minari_storage import MinariStorage
    with reading(name):
        # Without the spaces, Minari would import the env that the dataset names to find them.
        metadata = json.loads((folders[0] / "metadata.json").read_bytes())
        missing = {"observation_space", "action_space"} - metadata.keys()
        require(not missing, f"The dataset {name} does not state its {min(missing, default='')}. Record it again.")
        storage = MinariStorage.read(folders[0])
        counts = int(storage.total_episodes), int(storage.total_steps)

    def read() -> Iterator[dict[str, Any]]:
        with reading(name):
            yield from storage.get_episodes(range(counts[0]))

    require(0 < counts[0] <= counts[1], f"The dataset {name} holds no steps.")
    notes = metadata.get("observation_names"), bool(metadata.get("had_action_masks"))
    return LoggedEpisodes(storage.observation_space, storage.action_space, *counts, read, *notes)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise BadInput(f"The dataset {name} is damaged ({type(error).__name__}: {error}). Restore it.") from error


class SpacesOnly(gym.Env):
    """Stands for the system that a dataset was logged on. An agent can be built for it, but cannot play it."""

    def __init__(self, args: Any) -> None:
        logged = open_dataset(args.dataset)
        self.observation_space, self.action_space = logged.observation_space, logged.action_space
        self.metadata = {"observation_names": logged.columns}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}
