"""Stepping single Gymnasium envs as a batch: one after another, or in threads."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import psutil

from cleanrl.runtime.envs.failures import EnvFailure, TooManyEnvs, blame_env, error_in_words, one_too_many, require_room
from cleanrl.runtime.envs.protocol import Batch, Episode, Infos, Outcome, observation_dtype
from cleanrl.runtime.envs.state import EnvAccess, state_as_text
from cleanrl.runtime.envs.wrappers import raw_score
from cleanrl.runtime.errors import notify
from cleanrl.runtime.seeding import derive_seed

MAX_REMEMBERED_ACTIONS = 100_000  # a longer episode starts anew on resume, which keeps memory flat
TELLING_BYTES = 50_000_000  # once the envs have taken this much memory, their mean says what the rest will take


def snapshot(info: Any) -> Any:
    """An episode's last info, which the reset that follows might otherwise write over."""
    if isinstance(info, dict):
        return {key: snapshot(value) for key, value in info.items()}
    if type(info) in (list, tuple):
        return type(info)(map(snapshot, info))
    return info.copy() if isinstance(info, np.ndarray) else info


class Player(gym.Wrapper):
    """Plays one env without end. Each episode has a seed of its own, so that seed and the actions since rebuild it."""

    def __init__(self, env: gym.Env, seed: int, index: int) -> None:
        super().__init__(env)
        self.seed, self.index = seed, index
        self.dtype, self.access = observation_dtype(env.observation_space), EnvAccess(env, index)

    def begin(self, episode: int = 0) -> np.ndarray:
        self.episode, self.score, self.length = episode, 0.0, 0
        self.actions: list[Any] = []
        self.first_state = self.access.snapshot()
        obs, self.info = self.env.reset(seed=derive_seed(self.seed, self.index, episode))
        return np.array(obs, self.dtype)  # a copy, since some envs write every observation into the same array

    def reach(self, method: str, *arguments: Any) -> Any:
        return getattr(self.access, method)(*arguments)

    def newest_info(self) -> dict[str, Any]:
        return self.info

    def advance(self, actions: Any) -> tuple[Any, ...]:
        """This env's row of an `Outcome`, with its finished episode or None."""
        action = actions[self.index]
        if self.length < MAX_REMEMBERED_ACTIONS:
            self.actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        self.length += 1
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        next_obs = np.array(next_obs, self.dtype)
        reward, self.info = float(reward), info
        self.score += reward
        if not (terminated or truncated):
            return next_obs, next_obs, reward, terminated, truncated, info, info, None
        episode = Episode(raw_score(self.env, self.score), self.length, snapshot(info), self.index)
        obs = self.begin(self.episode + 1)
        return obs, next_obs, reward, terminated, truncated, {**episode.info, **self.info}, episode.info, episode

    def history(self) -> dict[str, Any]:
        complete = self.length == len(self.actions)
        actions = np.array(self.actions).tolist() if complete else None
        state = state_as_text(self.first_state)
        return {"episode": self.episode, "actions": actions, "score": self.score, "state": state}

    def rebuild(self, histories: list[dict[str, Any]]) -> np.ndarray | None:
        """The observation that the history leads to, or None if it cannot be followed."""
        history = histories[self.index]
        self.access.load(history.get("state", ""))
        obs = self.begin(history["episode"])
        if history["actions"] is None:
            return None
        for action in history["actions"]:
            is_discrete = isinstance(self.action_space, gym.spaces.Discrete)
            obs, *_, ended = self.advance(
                {self.index: action if is_discrete else np.array(action, self.action_space.dtype)}
            )
            if ended:
                return None
        # Earlier releases rounded the last bit of some MuJoCo rewards otherwise.
        is_same = math.isclose(self.score, history["score"], rel_tol=1e-12, abs_tol=1e-12)
        self.score = history["score"]
        return obs if is_same else None

    def skip_episode(self, histories: list[dict[str, Any]]) -> np.ndarray:
        return self.begin(histories[self.index]["episode"] + 1)

    def close(self) -> None:
        try:
            self.env.close()
        except Exception as error:  # it must hide neither a finished run nor the error that ended one
            notify(f"The env cannot be closed: {error_in_words(error)}")


class Players(Protocol):
    """Calls a method of every env's Player, wherever that is."""

    def call(self, method: str, *arguments: Any) -> Sequence[Any]: ...

    def close(self) -> None: ...


class LocalPlayers:
    def __init__(self, envs: Sequence[gym.Env], seed: int) -> None:
        self.players = [Player(env, seed, index) for index, env in enumerate(envs)]

    def call(self, method: str, *arguments: Any) -> Sequence[Any]:
        try:
            return [getattr(player, method)(*arguments) for player in self.players]
        except Exception as error:
            blame_env(error)
            raise

    def close(self) -> None:
        self.call("close")


class ThreadedPlayers(LocalPlayers):
    """Each thread steps its share of the envs. Only for simulators that release the GIL and share no state."""

    def __init__(self, envs: Sequence[gym.Env], seed: int, threads: int) -> None:
        super().__init__(envs, seed)
        bounds = [len(envs) * share // threads for share in range(threads + 1)]
        self.shares = [self.players[start:end] for start, end in itertools.pairwise(bounds)]
        self.pool = ThreadPoolExecutor(threads - 1)

    def call(self, method: str, *arguments: Any) -> Sequence[Any]:
        if method != "advance":
            return super().call(method, *arguments)

        def advance(share: list[Player]) -> list[Any]:
            return [player.advance(*arguments) for player in share]

        others = self.pool.map(advance, self.shares[1:])
        try:
            return list(itertools.chain(advance(self.shares[0]), *others))
        except Exception as error:
            blame_env(error)
            raise

    def close(self) -> None:
        self.pool.shutdown()
        super().close()


def side_by_side(first: gym.Env, make_env: Callable[[], gym.Env], count: int) -> list[gym.Env]:
    envs, process = [first], psutil.Process()
    try:
        while len(envs) < count:
            envs.append(make_env())
            if len(envs) == 2:  # the first two may load what the rest share
                memory_before = process.memory_info().rss
            elif (taken := process.memory_info().rss - memory_before) > TELLING_BYTES:
                require_room(count, taken / (len(envs) - 2), "env")
    except Exception as error:
        LocalPlayers(envs, seed=0).close()
        if isinstance(error, TooManyEnvs):
            raise
        raise one_too_many(error) from error
    return envs


class GymBatch(Batch):
    def __init__(self, players: Players) -> None:
        self.players = players

    def reset(self) -> np.ndarray:
        first = self.players.call("begin")
        self.shape = (len(first), *first[0].shape)
        return self.stacked(first)

    def stacked(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        try:
            if (rows := np.array(observations)).shape == self.shape:
                return rows
        except ValueError:
            pass
        odd = next(obs.shape for obs in observations if obs.shape != self.shape[1:])
        raise EnvFailure(f"The env returned an observation of shape {odd}, after ones of shape {self.shape[1:]}.")

    def step(self, actions: np.ndarray) -> Outcome:
        is_discrete = actions.ndim == 1 and actions.dtype.kind != "f"
        results = self.players.call("advance", actions.tolist() if is_discrete else actions)
        obs, next_obs, reward, terminated, truncated, infos, step_infos, endings = zip(*results, strict=True)
        episodes = [episode for episode in endings if episode]
        stacked = self.stacked(obs)
        return Outcome(
            stacked,
            self.stacked(next_obs) if episodes else stacked,
            np.array(reward, np.float32),
            np.array(terminated, bool),
            np.array(truncated, bool),
            infos,
            step_infos,
            episodes,
        )

    def first_infos(self) -> Infos:
        return self.players.call("newest_info")

    def reach(self, method: str, *arguments: Any) -> list[Any]:
        return list(self.players.call("reach", method, *arguments))

    def render(self) -> np.ndarray:
        return self.players.call("render")[0]

    def history(self) -> Any:
        return list(self.players.call("history"))

    def rebuild(self, history: Any, expected_obs: np.ndarray) -> bool:
        rebuilt = self.players.call("rebuild", history)
        return all(np.array_equal(obs, expected) for obs, expected in zip(rebuilt, expected_obs, strict=True))

    def restart(self, history: Any) -> np.ndarray:
        return np.array(self.players.call("skip_episode", history))

    def close(self) -> None:
        self.players.close()
