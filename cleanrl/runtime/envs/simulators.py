"""What a script's `make_env` calls to build the env that the flags name, and the trial that it gets before a run."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from cleanrl.runtime.envs.actions import flatten_actions
from cleanrl.runtime.envs.contract import WholeNumbers, play_one_step, refusing, whole_number_parts
from cleanrl.runtime.envs.families import family_of, owner_of
from cleanrl.runtime.envs.families.gymnasium import spec_or_none
from cleanrl.runtime.envs.families.mjx import OnDivergence
from cleanrl.runtime.envs.families.pettingzoo import LoneAgent, Team, make_parallel
from cleanrl.runtime.envs.families.playground import PlaygroundEnv
from cleanrl.runtime.envs.families.procgen import PROCGEN_GAMES, procgen_games, small_colour_frames
from cleanrl.runtime.envs.masks import gives_masks, mask_refusal, mask_size_of
from cleanrl.runtime.envs.observations import (
    has_mission,
    largest_picture,
    minigrid_as_symbols,
    require_fixed_size,
    symbols_of,
)
from cleanrl.runtime.envs.protocol import AnyEnv, MakeEnv
from cleanrl.runtime.envs.right_script import (
    MAX_FLATTENED_PICTURE,
    EnvKind,
    exact_kind_of,
    kind_of,
    require_kind,
    script_for,
    script_for_masks,
    with_objection,
)
from cleanrl.runtime.envs.state import EnvAccess
from cleanrl.runtime.envs.wrappers import add_wrappers, is_benchmark, make_wrapped, stack_grey_frames
from cleanrl.runtime.errors import BadInput, did_you_mean, require
from cleanrl.runtime.seeding import separate_randomness
from cleanrl.runtime.settings.flags import CommonArgs, with_settings


def make_gym(args: CommonArgs, *kinds: EnvKind) -> gym.Env:
    """The env that `--env-id` and `--env-kwargs` name. `kinds` are those that the calling script can learn."""
    env = flatten_actions(add_wrappers(family_of(args.env_id).make(args, kinds), args))
    is_single = not hasattr(env.unwrapped, "adapted_env")  # a vector env's rows are cast by nothing
    if is_single and whole_number_parts(env.observation_space) and not is_benchmark(env):
        env = WholeNumbers(env)
    kind = kind_of(env)
    # Small images can also be flattened into a vector, and a discrete choice is a multi-discrete one with one part.
    if kind not in ("discrete", "pixel") or not {"discrete", "multi-discrete"} & set(kinds):
        require_kind(args, kind, kinds, env)
    return env


def make_for_data(args: CommonArgs, *kinds: EnvKind) -> gym.Env:
    """As `make_gym`, for a script that learns from data. If --env-id is NO_ENV, the env has only the data's spaces."""
    return make_gym(args, *kinds)


def make_atari(args: Any) -> AnyEnv:
    """Stacks of grey uint8 frames, raw rewards and whole games, with `life_lost` in each step's info.

    `args` has `frame_stack` and the parts of an AtariProtocol. An image env that is not a game is only resized and
    stacked. Atari's games come as one vector env, or singly if `make_env` adds an ordinary wrapper.
    """
    if (games := family_of(args.env_id).make_frames(args)) is not None:
        return games
    env = make_gym(args, "pixel")
    frames = stack_grey_frames(env, args.screen_size, args.frame_stack)
    space = minigrid_as_symbols(env).observation_space
    if symbols_of(space) and (space.shape or ())[2:] == (3,):
        problem = f"{args.env_id} gives a grid of symbols, and making it grey would make different objects equal."
        return with_objection(frames, f"{problem} Use {script_for(exact_kind_of(env), args.traits.other_scripts)}.")
    return frames


def make_procgen(
    args: CommonArgs,
    *,
    distribution_mode: Literal["easy", "hard"],
    num_levels: int,
    start_level: int,
    eval_levels: Literal["unseen", "training"],
) -> AnyEnv:
    """Colour uint8 frames, (3, H, W), and raw rewards. `num_levels` 0 means as many as there are.

    An image env that is not a Procgen game has no levels, and is only shrunk to at most Procgen's size.
    """
    if args.env_id not in PROCGEN_GAMES:
        hint = args.env_id.isalpha() and did_you_mean(args.env_id, PROCGEN_GAMES)
        require(not hint or spec_or_none(args.env_id), f"There is no game named {args.env_id}.{hint}")
        return small_colour_frames(make_gym(args, "pixel"))
    return procgen_games(args, distribution_mode, num_levels, start_level, eval_levels)


def make_team(args: CommonArgs) -> gym.Env:
    """The `Team` that a PettingZoo id names. A Gymnasium env gives a team of one."""
    parallel = make_parallel(args)
    if parallel is None:
        parallel = LoneAgent(make_gym(args, "discrete", "multi-discrete", "continuous"))
    return Team(parallel, args.env_id)


class PrivilegedBox(spaces.Box):
    """Vectors whose first `state_size` numbers are all that an actor may see. The rest is for a critic."""

    def __init__(self, state_size: int, privileged_size: int) -> None:
        super().__init__(-np.inf, np.inf, (state_size + privileged_size,), np.float32)
        self.state_size = state_size


def make_playground(args: CommonArgs, on_divergence: OnDivergence | None = None) -> gym.Env:
    """A Playground env, or any other with continuous actions, observed through a PrivilegedBox.

    `on_divergence` takes the place of the flag of that name.
    """
    args = with_settings(args, on_divergence=on_divergence) if on_divergence else args
    return flatten_privileged(make_gym(args, "continuous"))


def flatten_privileged(env: gym.Env) -> gym.Env:
    """Any observation as one vector of a PrivilegedBox. In a Dict, the privileged part is `privileged_state`."""
    if isinstance(env, PlaygroundEnv):  # its batch gives as much of an observation as the space has room for
        env.observation_space = PrivilegedBox(env.program.state_size, env.program.privileged_size)
        return env
    return privileged_vectors(env, flatten_observations)


def privileged_vectors(env: gym.Env, flatten: Callable[[gym.Env], gym.Env]) -> gym.Env:
    space, privileged_size = env.observation_space, 0
    if isinstance(space, spaces.Dict) and "privileged_state" in space.spaces:
        keys = sorted(space.spaces, key=lambda key: key == "privileged_state")
        reordered = spaces.Tuple([space[key] for key in keys])
        env = gym.wrappers.TransformObservation(env, lambda obs: tuple(obs[key] for key in keys), reordered)
        privileged_size = spaces.flatdim(space["privileged_state"])
    env = flatten(env)
    outer: gym.Env = gym.Wrapper(env)  # the inner ones still need their own spaces
    outer.observation_space = PrivilegedBox(spaces.flatdim(env.observation_space) - privileged_size, privileged_size)
    return outer


def flatten_observations(env: gym.Env) -> gym.Env:
    """Any observation as one vector: one-hot for a Discrete part, the parts of a Dict or Tuple joined."""
    if has_mission(env.observation_space):
        env = minigrid_as_symbols(env)
    space = env.observation_space
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return env
    require_fixed_size(space)
    env = gym.wrappers.FlattenObservation(env)
    if (size := largest_picture(space)) > MAX_FLATTENED_PICTURE:
        problem = f"This script has no convolutions, and the env's image is {size:,} numbers."
        return with_objection(env, f"{problem} Use {script_for('picture', {})}.")
    return env


def action_bounds(space: spaces.Box, must_be_finite: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest and highest action, as flat float32 vectors that lie inside `space`."""
    low, high = torch.tensor(space.low).flatten().double(), torch.tensor(space.high).flatten().double()
    unbounded = (high - low).float().isfinite().logical_not().nonzero().flatten().tolist()
    if must_be_finite and unbounded:
        dimension = unbounded[0]
        raise BadInput(
            f"Action dimension {dimension} is unbounded ({low[dimension]:g} to {high[dimension]:g}), and this "
            "algorithm needs finite bounds. Bound it in the env, or use ppo_continuous_action.py."
        )
    # A float64 bound such as 0.1 may round outward.
    inner_low = torch.where(low.float() < low, low.float().nextafter(high.float()), low.float())
    inner_high = torch.where(high.float() > high, high.float().nextafter(low.float()), high.float())
    return inner_low, inner_high


def rehearse(make_env: MakeEnv, args: CommonArgs) -> bool:
    """Reset and step an env that is then thrown away, so that a broken one is refused before a run begins.

    The envs that are played are never touched, so they give the same episodes with this as without it.
    Returns whether the env is a benchmark in its own units.
    """
    family = family_of(args.env_id)  # this also imports the env's module, which may seed the global generators
    family.complete_settings(args)
    vars(args).pop("gives_masks", None)
    if family.is_proven:
        vars(args)["gives_masks"] = False
        return not args.wrappers
    with separate_randomness(0, torch.device("cpu")):
        with refusing(args, "when it is built", " If the script keeps a spare env, it must allow two instances."):
            env = make_wrapped(make_env, args)
        try:
            if isinstance(env, gym.Env):
                if gives_masks(env, args) and not mask_size_of(env.observation_space):
                    raise mask_refusal(args.env_id, script_for_masks(env, args))
                play_one_step(env, args)
            with refusing(args, "in its state_dict"):
                EnvAccess(env).save()
            return is_benchmark(env)
        finally:
            with contextlib.suppress(Exception):  # it must not hide why the step failed
                env.close()


def make_for_evaluation(make_env: MakeEnv, max_steps: int, args: CommonArgs) -> AnyEnv:
    """An env to play for a score or a video, whose episodes last at most `max_steps` unless it has its own limit."""
    env = make_env(args)
    return owner_of(env).for_evaluation(env, args, max_steps)
