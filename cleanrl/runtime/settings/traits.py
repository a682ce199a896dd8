"""What a script tells the runtime and the tools about itself, as `Args.traits`. A copy of the script takes it along."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Needs(NamedTuple):
    """What one run takes of a machine, by which sweeps and studies place their jobs."""

    width: int = 0  # of the widest hidden layer, in a network without convolutions
    vectors: int = 0  # steps of vector observations that are on the device at once: the rollout or the replay
    images: int = 0  # steps of images that are on the device at once: the rollout or the batch
    memory: int = 0  # bytes of main memory for a replay of images
    processes: int = 0  # that it starts besides its envs'


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a script declares to the tools, as `Args.traits`."""

    based_on: str | None = None
    """the shipped script whose specs and tuning space suit this one"""
    algorithm: str = ""
    """the name under which published scores list it"""
    replaces: Mapping[str, str] = field(default_factory=dict)
    """optional flags, each with the flag that has no effect while it is set"""
    other_scripts: Mapping[str, str] = field(default_factory=dict)
    """for each kind of env that this script refuses, the script to use instead"""
    needs: Callable[[Any], Needs] | None = None
    """what a run with these `args` takes of a machine"""

    data: Literal["none", "prior", "only", "demonstrations"] = "none"
    """whether it learns from --dataset: beside its own play, from that alone, or from that alone by imitating it"""
    clone_for: Callable[[Any], str] | None = None
    """if it trains only an actor: the `algorithm` whose scripts have that actor under these `args`"""
    after_cloning: Mapping[str, Any] | None = None
    """its defaults when --init-from names such an actor, which it refuses without them"""

    check_flags: str = ""
    """flags with which it learns the tiny tasks of `cleanrl check` quickly; {steps} stands for the budget"""
    check_steps: Callable[[int], int] | None = None
    """the budget in which it makes so many updates, with those flags and 8 envs"""
    one_step_flags: str = ""
    """flags that make its targets look only one step ahead, if they can look further"""
    bootstraps: Callable[[Any], bool] = field(default=lambda args: True)
    """whether it learns a value under these `args`, and so can make up for a time limit"""

    @property
    def is_offline(self) -> bool:
        """Whether it never plays while it learns, so that a step is one update."""
        return self.data in ("only", "demonstrations")
