"""What the scripts import: everything that does not decide what is learned.

Each name is loaded when it is first used, so a tool that only reads files does not wait for PyTorch.
"""

import ast
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cleanrl.runtime.compute.optim import Adam, RAdam, RMSprop, gradient_step, set_learning_rate
    from cleanrl.runtime.distributed.actors import Actors
    from cleanrl.runtime.distributed.ranks import join_ranks, mean_over_ranks, rank_count, shared_run
    from cleanrl.runtime.envs.actions import HybridBox
    from cleanrl.runtime.envs.envs import Envs, Step, stack_steps
    from cleanrl.runtime.envs.families.games import (
        GameBox,
        GameEnv,
        Position,
        make_game,
        match_points,
        observe_positions,
        play_games,
        playout_player,
        terminal_player,
    )
    from cleanrl.runtime.envs.families.gymnasium import register_envs_without_velocities
    from cleanrl.runtime.envs.goals import Goals, flatten_goals
    from cleanrl.runtime.envs.logged import NO_ENV
    from cleanrl.runtime.envs.masks import append_action_mask, mask_size_of
    from cleanrl.runtime.envs.packing import PackedBox, pack_observations
    from cleanrl.runtime.envs.simulators import (
        PrivilegedBox,
        action_bounds,
        flatten_observations,
        flatten_privileged,
        make_atari,
        make_for_data,
        make_gym,
        make_playground,
        make_procgen,
        make_team,
    )
    from cleanrl.runtime.envs.units import Units
    from cleanrl.runtime.envs.wrappers import repeat_actions
    from cleanrl.runtime.errors import BadInput, notify, require
    from cleanrl.runtime.replay.datasets import Dataset
    from cleanrl.runtime.replay.episodes import EpisodeReplay
    from cleanrl.runtime.replay.frames import FrameReplay
    from cleanrl.runtime.replay.priorities import SumTree
    from cleanrl.runtime.replay.transitions import PhaseReplay, Replay
    from cleanrl.runtime.run.logs import Metrics
    from cleanrl.runtime.run.run import Run
    from cleanrl.runtime.settings.flags import (
        CommonArgs,
        Count,
        Fixed,
        Fraction,
        Natural,
        NonNegative,
        Positive,
        PositiveFraction,
        Shaping,
        Width,
        up_to,
    )
    from cleanrl.runtime.settings.parsing import main, parse
    from cleanrl.runtime.settings.protocols import ProtocolName, fill_in_protocol
    from cleanrl.runtime.settings.traits import Needs, Traits

__all__ = [
    "NO_ENV",
    "Actors",
    "Adam",
    "BadInput",
    "CommonArgs",
    "Count",
    "Dataset",
    "Envs",
    "EpisodeReplay",
    "Fixed",
    "Fraction",
    "FrameReplay",
    "GameBox",
    "GameEnv",
    "Goals",
    "HybridBox",
    "Metrics",
    "Natural",
    "Needs",
    "NonNegative",
    "PackedBox",
    "PhaseReplay",
    "Position",
    "Positive",
    "PositiveFraction",
    "PrivilegedBox",
    "ProtocolName",
    "RAdam",
    "RMSprop",
    "Replay",
    "Run",
    "Shaping",
    "Step",
    "SumTree",
    "Traits",
    "Units",
    "Width",
    "action_bounds",
    "append_action_mask",
    "fill_in_protocol",
    "flatten_goals",
    "flatten_observations",
    "flatten_privileged",
    "gradient_step",
    "join_ranks",
    "main",
    "make_atari",
    "make_for_data",
    "make_game",
    "make_gym",
    "make_playground",
    "make_procgen",
    "make_team",
    "mask_size_of",
    "match_points",
    "mean_over_ranks",
    "notify",
    "observe_positions",
    "pack_observations",
    "parse",
    "play_games",
    "playout_player",
    "rank_count",
    "register_envs_without_velocities",
    "repeat_actions",
    "require",
    "set_learning_rate",
    "shared_run",
    "stack_steps",
    "terminal_player",
    "up_to",
]


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each name, read from the imports above so that they are the only list of them."""
    imports = [node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def __getattr__(name: str) -> Any:
    if name in __all__:
        globals()[name] = getattr(importlib.import_module(_homes()[name]), name)
        return globals()[name]
    if importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
