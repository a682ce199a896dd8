"""One way to step every simulator: tensors in, tensors out, and every row a real transition."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl.runtime.compute.device import upload
from cleanrl.runtime.envs.families import family_of, owner_of
from cleanrl.runtime.envs.masks import MASK_KEY
from cleanrl.runtime.envs.protocol import Episode, Infos, MakeEnv
from cleanrl.runtime.envs.state import keepers_of, normalizer_notices
from cleanrl.runtime.envs.wrappers import make_wrapped, spaces_of
from cleanrl.runtime.errors import BadInput, NonFinite, require
from cleanrl.runtime.settings.flags import CommonArgs

FEW_NUMBERS = 64  # Python adds up this many sooner than NumPy gets started


class Step(NamedTuple):
    """Transitions, one row for each env."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # what the action led to: at an episode's end its last observation, not the next one's first
    terminated: Tensor  # the episode reached a true end, after which there is no more reward
    truncated: Tensor  # the episode was only cut short, as by a time limit


def stack_steps(steps: Sequence[Step]) -> Step:
    """T steps of N envs as one Step whose tensors are (T, N, ...)."""
    return Step(*(torch.stack(column) for column in zip(*steps, strict=True)))


def as_array(tensor: Tensor) -> np.ndarray:
    """force=True takes three times as long, even when there is nothing to force."""
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)


class Envs:
    """`args.num_envs` envs that restart by themselves. `obs` is what to act on next; the spaces are one env's.

    Discrete actions count from 0 whatever the space's `start`, and actions may be flat whatever its shape.
    """

    def __init__(self, make_env: MakeEnv, args: CommonArgs, seed: int, device: torch.device | str = "cpu") -> None:
        self.num_envs, self.device = args.num_envs, torch.device(device)
        self.steps = 0
        self.busy_cores = 0  # those that other processes keep playing on while this one learns
        self.infos: Infos = []
        """each env's own info for `obs`; where an episode has just begun, the reset's is laid over the last step's"""
        self.step_infos: Infos = []  # the last step's infos alone, which go with its `next_obs`
        self.on_episode: Callable[[Episode], None] = lambda episode: None
        self.on_step: Callable[[Step], None] | None = None

        make_env = partial(make_wrapped, make_env)
        first, args = family_of(args.env_id).first_env(make_env, args)
        self.own_spaces, self.metadata = vars(first.unwrapped)["own_spaces"], first.metadata
        self.observation_space, action_space = spaces_of(first)
        self.has_masks, self.has_state = vars(args).get("gives_masks", False), bool(keepers_of(first))
        self.unexpected_mask: BadInput | None = None  # what to raise if a step brings a mask
        self.batch = owner_of(first).batch(first, make_env, args, seed, self.device)
        # What a run should tell its user.
        self.notices = [*self.metadata.get("notices", ()), *normalizer_notices(first), *self.batch.notices]

        self.action_space = copy.deepcopy(action_space)
        self.action_space.seed(seed)  # a stream of its own, for scripts that explore with action_space.sample()
        self.is_continuous = isinstance(self.action_space, gym.spaces.Box)
        self.action_start = getattr(self.action_space, "start", 0)
        self.has_action_start = bool(np.any(self.action_start))
        self.action_shape = (self.num_envs, *self.action_space.shape)
        self.to_tensor: Callable[[np.ndarray], Tensor] = torch.from_numpy if self.device.type == "cpu" else self.upload
        try:
            if state := vars(args).get("saved_env_state"):  # for an evaluation, which meets the env that training did
                self.batch.reach("load", state, True)
            self.obs = self.to_tensor(self.finite(self.batch.reset(), "observation"))
            self.infos = self.batch.first_infos()
        except BaseException:
            self.close()
            raise

    def step(self, action: Tensor) -> Step:
        """Take one action in each env, and return the transitions. An env whose episode ends starts another."""
        if self.batch.steps_tensors:
            return self.step_on_device(action)
        # A copy, since some envs change their action in place.
        actions = as_array(action).astype(self.action_space.dtype).reshape(self.action_shape)
        if self.is_continuous:
            self.finite(actions, "action")
        elif self.has_action_start:
            actions += self.action_start
        outcome = self.batch.step(actions)
        self.steps += self.num_envs
        self.infos, self.step_infos = outcome.infos, outcome.step_infos
        if self.unexpected_mask and self.infos[0].get(MASK_KEY) is not None:
            raise self.unexpected_mask

        to_tensor, obs = self.to_tensor, self.obs
        reward = to_tensor(self.finite(outcome.reward, "reward"))
        self.obs = next_obs = to_tensor(self.finite(outcome.obs, "observation"))
        if outcome.episodes:
            next_obs = to_tensor(self.finite(outcome.next_obs, "observation"))
            for episode in outcome.episodes:
                self.on_episode(episode)
        step = Step(obs, action, reward, next_obs, to_tensor(outcome.terminated), to_tensor(outcome.truncated))
        if self.on_step:
            self.on_step(step)
        return step

    def step_on_device(self, action: Tensor) -> Step:
        if self.device.type == "cpu":  # on a GPU, looking would mean waiting; the loss shows it a moment later
            self.finite(as_array(action), "action")
        obs, outcome = self.obs, self.batch.step(action)
        self.steps += self.num_envs
        self.obs, self.infos, self.step_infos = outcome.obs, outcome.infos, outcome.step_infos
        for episode in outcome.episodes:
            self.on_episode(episode)
        return Step(obs, action, outcome.reward, outcome.next_obs, outcome.terminated, outcome.truncated)

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def report_episodes(self) -> None:
        """Hand `on_episode` the finished episodes that a simulator still holds on its device."""
        for episode in self.batch.held_episodes():
            self.on_episode(episode)

    def info(self, key: str) -> Tensor:
        """What each env has under `key` in `infos`."""
        column = self.batch.info_column(self.infos, key)
        return self.to_tensor(column) if isinstance(column, np.ndarray) else column

    def call(self, name: str, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of every env or of one of its wrappers, in whichever process it is."""
        return self.batch.reach("call", name, arguments, keywords)

    def get_attr(self, name: str) -> list[Any]:
        """An attribute of every env or of one of its wrappers."""
        return self.batch.reach("get_attr", name)

    def set_attr(self, name: str, values: Any) -> None:
        """One value for all envs, or a list with one for each. A resume and an evaluation get them too."""
        require(
            not isinstance(values, list | tuple) or len(values) == self.num_envs,
            f"set_attr takes a list as one value for each of the {self.num_envs} envs, and that of {name} has not.",
        )
        self.batch.reach("set_attr", name, values)
        self.has_state = True

    def saved_states(self) -> list[str]:
        """What each env keeps from one episode to the next, as text."""
        return self.batch.reach("save") if self.has_state else [""]

    def finite(self, values: np.ndarray, what: str) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        # Nearly always one sum settles it, at a fraction of the cost of np.isfinite.
        total = sum(values.ravel().tolist()) if values.size <= FEW_NUMBERS else np.vdot(values, values)
        if not math.isfinite(total) and not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0]
            source = "The policy gave env" if what == "action" else "Env"
            verb = "a" if what == "action" else "returned a"
            raise NonFinite(
                f"{source} {index[0]} {verb} non-finite {what} ({values[tuple(index)]}) at step {self.steps}."
            )
        return values

    def state_dict(self) -> dict[str, Any]:
        self.report_episodes()
        sampler = self.action_space.np_random.bit_generator.state
        state = {"steps": self.steps, "obs": self.obs, "history": self.batch.history(), "action_sampler": sampler}
        return state | ({"states": self.saved_states()} if self.has_state else {})

    def restore(self, state: dict[str, Any]) -> bool:
        """Rebuild the episodes in progress. If that does not give the saved observations, start new ones: False."""
        self.steps = state["steps"]
        self.action_space.np_random.bit_generator.state = state["action_sampler"]
        saved_obs = state["obs"].cpu().numpy()
        rebuilt = self.batch.rebuild(state["history"], saved_obs)
        if "states" in state:
            self.batch.reach("load", state["states"])
            self.has_state = True
        self.obs = self.to_tensor(saved_obs if rebuilt else self.batch.restart(state["history"]))
        self.infos = self.batch.first_infos()
        return rebuilt

    def close(self) -> None:
        """End the envs and their processes. A run closes its own."""
        self.batch.close()
