"""Playing a Python function of the user's, with noise if that is asked for."""

import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, get_args

import gymnasium as gym
import numpy as np
import torch

from cleanrl.runtime.envs.actions import CHOICE_SPACES, is_float_box
from cleanrl.runtime.envs.families import family_of
from cleanrl.runtime.envs.observations import parts_of
from cleanrl.runtime.envs.right_script import EnvKind
from cleanrl.runtime.errors import BadInput, did_you_mean, require
from cleanrl.runtime.run.playing import MAX_EVALUATION_STEPS
from cleanrl.runtime.seeding import derive_seed, separate_randomness
from cleanrl.runtime.settings.env_flags import convert_dict, import_env_module, settled_env_kwargs
from cleanrl.runtime.settings.flags import CommonArgs
from cleanrl.tools.record.playing import Recorder, played, require_one_agent
from cleanrl.tools.record.writing import Recording


@contextmanager
def recording(options: Namespace) -> Iterator[Recording]:
    rule, env_id, seed = find_rule(options.rule), options.env_id, derive_seed(options.seed, "record command")
    require_one_agent(env_id)
    env_kwargs = settled_env_kwargs(convert_dict(options.env_kwargs, "--env-kwargs"), env_id)
    args = CommonArgs(env_id=env_id, env_kwargs=env_kwargs)
    episode_seeds = (derive_seed(seed, episode) for episode in itertools.count())
    obs: Any = None

    def take_step() -> None:
        nonlocal obs
        action = with_noise(as_action(rule(obs), space, options.rule), space, options.noise)
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset(seed=next(episode_seeds))

    with separate_randomness(seed, torch.device("cpu")):  # the rule and the env may draw from the global generators
        simulator = family_of(env_id).make(args, get_args(EnvKind))
        with closing(Recorder(gym.wrappers.TimeLimit(simulator, MAX_EVALUATION_STEPS))) as env:
            space = env.action_space
            require_fitting_noise(options.noise, space)
            space.seed(derive_seed(seed, "noise"))
            obs, _ = env.reset(seed=next(episode_seeds))
            metadata = {"algorithm_name": options.rule, "env_id": env_id, "noise": options.noise}
            metadata["had_action_masks"] = env.tape.had_masks
            yield Recording(env.observation_space, space, played(env.tape, take_step, options), metadata)


def find_rule(text: str) -> Callable[[Any], Any]:
    module_name, _, name = text.rpartition(":")
    is_well_formed = module_name and not module_name.endswith(".py")
    require(is_well_formed, f"Name the rule as module:function, not {text}. For balance in rules.py: rules:balance")
    module = import_env_module(module_name, "the rule")
    rule: Any = getattr(module, name, None)
    require(callable(rule), f"{module_name} has no function named {name}.{did_you_mean(name, dir(module))}")
    return rule


def require_fitting_noise(noise: float, space: Any) -> None:
    require(0 <= noise < math.inf, f"--noise must be 0 or more, not {noise}.")
    if all(isinstance(part, CHOICE_SPACES) for _, part in parts_of(space)):
        require(noise <= 1, f"For discrete actions --noise is a chance, from 0 to 1, and not {noise}.")
    elif noise:
        has_range = is_float_box(space) and space.is_bounded()
        require(has_range, f"--noise needs discrete actions or a bounded Box, not {space}. Add noise in the rule.")


def as_action(value: Any, space: Any, rule: str) -> Any:
    with suppress(TypeError, ValueError):
        if space.shape is None and space.contains(value):
            return value
        numbers = np.asarray(value, float).reshape(space.shape)
        if is_float_box(space) and np.isfinite(numbers).all():
            return numbers.clip(space.low, space.high).astype(space.dtype)
        if space.shape is not None and (numbers % 1 == 0).all() and numbers.astype(space.dtype)[()] in space:
            return numbers.astype(space.dtype)[()]
    raise BadInput(f"{rule} returned {value!r:.100}, which is no action of this env. Return one in {space}.")


def with_noise(action: Any, space: Any, noise: float) -> Any:
    if not noise:
        return action
    if not is_float_box(space):
        return space.sample() if space.np_random.random() < noise else action
    noisy = space.np_random.normal(action, noise * (space.high / 2 - space.low / 2))
    return np.clip(noisy, space.low, space.high).astype(space.dtype)
