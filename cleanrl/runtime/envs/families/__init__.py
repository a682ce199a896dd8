"""The table of simulators. A new one is a file in this folder, with a `Family`, and a row here."""

from cleanrl.runtime.envs.families.atari import Atari
from cleanrl.runtime.envs.families.envpool import Envpool
from cleanrl.runtime.envs.families.games import Games
from cleanrl.runtime.envs.families.gymnasium import Gymnasium
from cleanrl.runtime.envs.families.no_env import NoEnv
from cleanrl.runtime.envs.families.pettingzoo import PettingZoo
from cleanrl.runtime.envs.families.playground import Playground
from cleanrl.runtime.envs.families.procgen import Procgen
from cleanrl.runtime.envs.families.vector import VectorEnvs
from cleanrl.runtime.envs.protocol import AnyEnv, Family

# The first row that fits is taken.
FAMILIES: list[Family] = [
    NoEnv(),  # no-env
    Playground(),  # playground/Name
    Envpool(),  # envpool/Name
    PettingZoo(),  # pettingzoo/name
    Games(),  # openspiel/name, or a class with legal_moves
    Procgen(),  # a game's name
    Atari(),  # registered with ale-py's env
    VectorEnvs(),  # registered with only a vector entry point
    Gymnasium(),  # anything else
]


def family_of(env_id: str) -> Family:
    return next(family for family in FAMILIES if family.names(env_id))


def owner_of(env: AnyEnv) -> Family:
    return next(family for family in FAMILIES if family.owns(env))
