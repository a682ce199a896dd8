"""The env of a script that learns from data, which may have no simulator."""

import gymnasium as gym

from cleanrl.runtime.envs.logged import NO_ENV, SpacesOnly
from cleanrl.runtime.plain.envs import make_gym
from cleanrl.runtime.plain.settings import CommonArgs


def make_for_data(args: CommonArgs, *kinds: str) -> gym.Env:
    return SpacesOnly(args) if args.env_id == NO_ENV else make_gym(args, *kinds)
