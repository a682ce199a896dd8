"""The runtime's interface in ordinary eager PyTorch and Gymnasium, which `cleanrl export --plain` copies from.

Nothing imports this package. A name that is not imported here is refused by the export. Those that come from outside
this folder are plain already, so both runtimes share one definition.
"""

# ruff: noqa: F401

from cleanrl.runtime.envs.actions import HybridBox
from cleanrl.runtime.envs.envs import Step, stack_steps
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
from cleanrl.runtime.envs.goals import Goals
from cleanrl.runtime.envs.logged import NO_ENV
from cleanrl.runtime.envs.masks import append_action_mask, mask_size_of
from cleanrl.runtime.envs.packing import PackedBox, pack_observations
from cleanrl.runtime.envs.simulators import action_bounds
from cleanrl.runtime.envs.units import Units
from cleanrl.runtime.envs.wrappers import repeat_actions
from cleanrl.runtime.plain.compute import Adam, RAdam, RMSprop, gradient_step, set_learning_rate
from cleanrl.runtime.plain.data import make_for_data
from cleanrl.runtime.plain.envs import Envs, flatten_goals, flatten_observations, flatten_privileged, make_gym
from cleanrl.runtime.plain.games import make_atari, make_procgen
from cleanrl.runtime.plain.replay import EpisodeReplay, FrameReplay, PhaseReplay, Replay
from cleanrl.runtime.plain.run import Run
from cleanrl.runtime.plain.settings import (
    BadInput,
    CommonArgs,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    PositiveFraction,
    ProtocolName,
    Width,
    main,
    notify,
    parse,
    require,
    up_to,
)
from cleanrl.runtime.replay.datasets import Dataset
from cleanrl.runtime.replay.priorities import SumTree
from cleanrl.runtime.run.logs import Metrics
from cleanrl.runtime.settings.flags import Fixed, Shaping
from cleanrl.runtime.settings.protocols import fill_in_protocol
from cleanrl.runtime.settings.traits import Needs, Traits
