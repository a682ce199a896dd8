"""Envs with goals: where the goals lie in an observation, and what the env would have paid for another goal."""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from cleanrl.runtime.envs.observations import largest_picture
from cleanrl.runtime.envs.right_script import MAX_FLATTENED_PICTURE, exact_kind_of, script_for
from cleanrl.runtime.errors import BadInput, require

GOAL_KEYS = ("achieved_goal", "desired_goal")
MAX_INFO_ARRAY = 256  # numbers; a larger array, such as an image, is not kept
GOAL_PROBE_STEPS = 11
ARRIVAL_PROBE_STEPS = 300  # for an env that does not say when an episode ends
TELLING_ARRIVALS = 3


class GoalVectors(gym.ObservationWrapper):
    """One vector: every other part of the observation, then the achieved goal, then the desired goal."""

    keeps_units = True

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        parts: Any = env.observation_space
        self.goal_space = parts["desired_goal"]
        self.keys = [*(key for key in parts if key not in GOAL_KEYS), *GOAL_KEYS]
        self.parts = spaces.Tuple([parts[key] for key in self.keys])
        self.observation_space = spaces.flatten_space(self.parts)

    def observation(self, observation: Any) -> Any:
        return spaces.flatten(self.parts, [observation[key] for key in self.keys])


def flatten_goals(env: gym.Env) -> gym.Env:
    """A goal env's observation as one vector that ends with the two goals. Any other env is refused."""
    other_script = script_for(exact_kind_of(env), {"continuous": "sac_continuous_action"}).removesuffix(".py")
    flattened = goal_vectors(env, other_script)
    require(
        largest_picture(env.observation_space) <= MAX_FLATTENED_PICTURE,
        f"The env shows an image, and this script has no convolutions. Leave the image out, or use {other_script}.py.",
    )
    return flattened


def goal_vectors(env: gym.Env, other_script: str) -> gym.Env:
    parts: Any = env.observation_space
    instead = f"or use {other_script}.py."
    require(
        isinstance(parts, spaces.Dict) and set(GOAL_KEYS) <= set(parts),
        f"The env has no goals. Give it a Dict observation with achieved_goal and desired_goal, {instead}",
    )
    require(
        env.has_wrapper_attr("compute_reward"),
        f"The env has no compute_reward(achieved_goal, desired_goal, info). Give it one, {instead}",
    )
    achieved, desired = (parts[key] for key in GOAL_KEYS)
    are_arrays = all(isinstance(goal, spaces.Box | spaces.MultiBinary) for goal in (achieved, desired))
    require(
        are_arrays and achieved.shape == desired.shape,
        f"achieved_goal and desired_goal must be Boxes of one shape. Make them so, {instead}",
    )
    require(parts.is_np_flattenable, f"The observation space {parts} has no fixed size, so it cannot be flattened.")
    return GoalVectors(env)


def info_as_text(info: dict[str, Any]) -> str:
    """A snapshot that is small, and safe to load. It keeps numbers, text, small arrays, and lists and dicts of them."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size <= MAX_INFO_ARRAY and value.dtype.kind in "biuf":
            return {"__array__": value.tolist(), "dtype": value.dtype.name}
        return value.item() if isinstance(value, np.integer | np.floating | np.bool_) else None

    return json.dumps(info, default=plain, skipkeys=True, separators=(",", ":"))


def with_arrays(entries: dict[str, Any]) -> Any:
    return np.array(entries["__array__"], entries["dtype"]) if "__array__" in entries else entries


class StoredInfos(Sequence):
    """Infos that become dicts again only when they are read, which most envs never do."""

    decode = json.JSONDecoder(object_hook=with_arrays).decode

    def __init__(self, texts: np.ndarray) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        texts = self.texts[index]
        return self.decode(texts) if isinstance(texts, str) else StoredInfos(texts)


class Goals:
    """Reads and replaces the goals in observations, (B, ...), and asks `env` what a goal would pay.

    Give it a spare env: a few random steps are played first, to see whether its methods take a whole batch.
    """

    def __init__(self, env: gym.Env) -> None:
        flattened = env
        while isinstance(flattened, gym.Wrapper) and not isinstance(flattened, GoalVectors):
            flattened = flattened.env
        if not isinstance(flattened, GoalVectors) or env.observation_space != flattened.observation_space:
            raise BadInput("In make_env, flatten_goals must be the last wrapper that changes the observations.")
        self.space = flattened.goal_space
        self.size = math.prod(self.space.shape)

        try:
            count = GOAL_PROBE_STEPS if env.has_wrapper_attr("compute_terminated") else ARRIVAL_PROBE_STEPS
            probe = random_goal_steps(env, count)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"The env fails in its first steps with {error!r}. Mend it, or its --env-kwargs.") from error
        next_obs, rewards, infos, *_ = (column[:GOAL_PROBE_STEPS] for column in probe)
        achieved, desired = self.as_goals(self.achieved(next_obs)), self.as_goals(self.desired(next_obs))
        # Reached goals are tried too, or a wrong answer for a batch could pass as a row of failures.
        mixed = np.stack([(desired, achieved, achieved[::-1])[row % 3][row] for row in range(len(desired))])
        self.compute_reward = for_batches(env, "compute_reward", achieved, mixed, infos)
        self.compute_terminated = for_batches(env, "compute_terminated", achieved, mixed, infos)
        if not np.allclose(self.compute_reward(achieved, desired, infos), rewards, atol=1e-4):
            warning = "The env's rewards are not what its compute_reward gives, so hindsight teaches another task."
            print(f"{warning} A wrapper that changes rewards must change compute_reward too.", file=sys.stderr)

        self.hindsight_reward = np.min(self.compute_reward(achieved, achieved, infos))
        self.best_running_reward, self.lengths = -math.inf, Counter[int]()
        self.arrivals: list[tuple[float, int]] = []  # the last reward and the length of episodes that may have arrived
        for reward, terminated, truncated in zip(probe[1], *probe[3:], strict=True):
            self.watch_row(-1, reward, terminated, truncated)

    def watch(self, step: Any) -> None:
        """Stop if reaching the goal ends an episode, but no compute_terminated says so for a goal in hindsight."""
        if self.compute_terminated is never:
            columns = step.reward.tolist(), step.terminated.tolist(), step.truncated.tolist()
            for index, row in enumerate(zip(*columns, strict=True)):
                self.watch_row(index, *row)

    def watch_row(self, index: int, reward: float, terminated: bool, truncated: bool) -> None:
        self.lengths[index] += 1
        if not terminated:
            self.best_running_reward = max(self.best_running_reward, reward)
        elif self.compute_terminated is never and self.hindsight_reward > self.best_running_reward:
            arrivals = [*self.arrivals[-100:], (reward, self.lengths[index])]
            self.arrivals = [(paid, length) for paid, length in arrivals if paid > self.best_running_reward]
            is_timed = len({length for _, length in self.arrivals}) == 1
            require(
                len(self.arrivals) < TELLING_ARRIVALS or is_timed,
                "Reaching the goal ends this env's episodes, so it must end those in hindsight too, or values would "
                "grow beyond any return. Give the env a method compute_terminated(achieved_goal, desired_goal, info).",
            )
        if terminated or truncated:
            self.lengths[index] = 0

    def achieved(self, obs: Tensor) -> Tensor:
        """The goal that each observation has reached."""
        return obs[:, -2 * self.size : -self.size]

    def desired(self, obs: Tensor) -> Tensor:
        """The goal that each observation asks for."""
        return obs[:, -self.size :]

    def with_desired(self, obs: Tensor, goal: Tensor) -> Tensor:
        """The observations, asking for `goal` instead."""
        return torch.cat([obs[:, : -self.size], goal], 1)

    def reward(self, achieved: Tensor, desired: Tensor, infos: StoredInfos) -> Tensor:
        """What the env would have paid for reaching `achieved` when asked for `desired`."""
        rewards = self.compute_reward(self.as_goals(achieved), self.as_goals(desired), infos)
        return torch.from_numpy(np.array(rewards, np.float32)).to(achieved.device)

    def terminated(self, achieved: Tensor, desired: Tensor, infos: StoredInfos) -> Tensor:
        """Never, if the env has no compute_terminated."""
        ended = self.compute_terminated(self.as_goals(achieved), self.as_goals(desired), infos)
        return torch.from_numpy(np.array(ended, bool)).to(achieved.device)

    def as_goals(self, rows: Tensor) -> np.ndarray:
        """A copy, in the shape and type that the env gave them."""
        return rows.numpy(force=True).astype(self.space.dtype).reshape(len(rows), *self.space.shape)


def random_goal_steps(env: gym.Env, count: int) -> tuple[Any, ...]:
    """Their next observations, rewards, infos, terminations and truncations."""
    steps = []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(count):
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        steps.append((np.array(obs, np.float32), float(reward), info_as_text(info), terminated, truncated))
        if terminated or truncated:
            env.reset()
    next_obs, rewards, infos, *endings = zip(*steps, strict=True)
    return torch.from_numpy(np.array(next_obs)), rewards, StoredInfos(np.array(infos, object)), *endings


def never(achieved: np.ndarray, desired: np.ndarray, infos: StoredInfos) -> np.ndarray:
    return np.zeros(len(achieved))


def for_batches(env: gym.Env, name: str, *examples: Any) -> Callable[[np.ndarray, np.ndarray, StoredInfos], Any]:
    """The env's method itself, if on `examples` it answers a batch as it does each row. Otherwise a loop around it."""
    if not env.has_wrapper_attr(name):
        return never
    method = env.get_wrapper_attr(name)

    def row_by_row(*columns: Any) -> np.ndarray:
        return np.array([method(*row) for row in zip(*columns, strict=True)], float).reshape(len(columns[0]))

    try:
        expected = row_by_row(*examples)
    except NotImplementedError:  # as a base class leaves it
        require(name == "compute_terminated", f"The env's {name} is not implemented. Write it.")
        return never
    except Exception as error:
        raise BadInput(
            f"The env's {name}(achieved_goal, desired_goal, info) fails on one stored step with {error!r}. It must "
            f"return one number, and its info holds only numbers, text, and arrays of up to {MAX_INFO_ARRAY} numbers."
        ) from error
    try:
        answer = method(*examples)
        return method if np.shape(answer) == expected.shape and np.allclose(answer, expected) else row_by_row
    except Exception:
        return row_by_row
