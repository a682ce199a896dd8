"""The flags that every script has, and the types that say which values a flag may take."""

import copy
import functools
import math
import sys
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from cleanrl.runtime.errors import require
from cleanrl.runtime.migrations import settings_of
from cleanrl.runtime.settings.env_flags import given_env, read_wrapper, wrappers_over
from cleanrl.runtime.settings.protocols import ReplacedBy
from cleanrl.runtime.settings.secrets import refuse_secrets
from cleanrl.runtime.settings.stored import (
    PER_COMMAND_FLAGS,
    UNUSED_SETTINGS,
    existing_run,
    from_json,
    plain_settings,
    read_config,
)
from cleanrl.runtime.settings.traits import Traits
from cleanrl.runtime.settings.trust import require_trusted


class Limits(NamedTuple):
    low: float
    high: float
    in_words: str


ABOVE_ZERO = sys.float_info.min
Count = Annotated[int, Limits(1, 2**62, "a whole number, 1 or more")]
Natural = Annotated[int, Limits(0, 2**62, "a whole number, 0 or more")]
Positive = Annotated[float, Limits(ABOVE_ZERO, math.inf, "above 0")]
NonNegative = Annotated[float, Limits(0, math.inf, "0 or more")]
Fraction = Annotated[float, Limits(0, 1, "from 0 to 1")]
PositiveFraction = Annotated[float, Limits(ABOVE_ZERO, 1, "above 0 and at most 1")]

FlagValue = TypeVar("FlagValue")
Fixed = Annotated[FlagValue, "fixed"]  # marks a flag that cannot change when a run is resumed
Shaping = Annotated[FlagValue, "fixed", "shaping"]  # a Fixed flag that shapes the weights; --init-from keeps it


def up_to(most: int, least: int = 1) -> Limits:
    """The limits of a whole number, as in `Annotated[int, up_to(100)]`."""
    return Limits(least, most, f"a whole number from {least} to {most:,}")


Width = Annotated[int, up_to(16_384)]  # of a layer; one square layer of this width takes 4 GB to train
MAX_ENVS = 65_536
MAX_EPISODES = 1_000_000  # in one evaluation


@dataclass
class CommonArgs:
    """The flags of every script. A script's `Args` inherits them."""

    traits: ClassVar[Traits] = Traits()

    env_id: Fixed[str] = "CartPole-v1"
    """a Gymnasium id, or module:Name-v0 for your own env"""
    total_timesteps: Count = 1_000_000
    """the budget, in transitions summed over all envs"""
    num_envs: Fixed[Count] = 1
    """envs stepped side by side"""
    seed: Fixed[Natural] = 1
    """the seed from which every random stream is derived"""
    env_kwargs: Fixed[dict[str, Any]] = field(default_factory=dict)
    """arguments for the env, as key=value pairs or one JSON object; they add to a spec's, unless {} comes first"""
    wrappers: Fixed[tuple[str, ...]] = field(default=(), kw_only=True)
    """Gymnasium wrappers to put around the env, each as module:Class or 'module:Class(name=value)'"""
    action_masks: Fixed[bool] = field(default=True, kw_only=True)
    """never take an action that the env's mask forbids; a script that cannot ensure it refuses such an env"""
    subprocess_envs: bool = False
    """step each env in a process of its own, which pays when a step takes a millisecond or more"""
    env_processes: Count | None = field(default=None, kw_only=True)
    """share the envs of --subprocess-envs among so many processes, such as one for each core"""
    on_divergence: Literal["stop", "terminate", "truncate"] = field(default="stop", kw_only=True)
    """when a Playground env's physics blows up: stop, or learn on, from a true ending worth 0 or from a cut"""
    spec: str | None = None
    """a TOML file of flag values, or tuned, paper or laptop for ours; the command line overrides it"""
    allow_import: tuple[str, ...] = field(default=(), kw_only=True)
    """modules that you trust, which a spec or somebody else's run may then name for its env or wrappers"""

    exp_name: Fixed[str] = ""
    """the name in the run folder and in reports; the script's name by default"""
    runs_dir: str = "runs"
    """where a new run folder is made"""
    run_dir: str | None = None
    """use exactly this folder, and continue the run in it if there is one"""
    resume: str | None = None
    """continue the run in this folder, with its settings"""
    init_from: Fixed[str | None] = field(default=None, kw_only=True)
    """start a new run with the settings, networks and normalisers of the run in this folder"""
    allow_script_change: bool = False
    """continue a run although the script, or a module of your own, has changed since it started"""
    checkpoint_frequency: Count | None = None
    """steps between checkpoints; by default they are timed to cost at most 1% of the run"""
    keep_replay: bool = True
    """keep the replay buffer on disk when the run finishes, so that it can be extended as the same run"""
    stop_at: Count | None = None
    """save and stop at this step, as on SIGTERM; schedules still follow --total-timesteps"""
    stop_at_return: float | None = field(default=None, kw_only=True)
    """finish once an evaluation, or without --eval-frequency the mean of recent episodes, reaches this return"""

    log_frequency: Count = 1_000
    """least steps between two rows of losses; every episode is logged"""
    eval_frequency: Count | None = None
    """steps between evaluations on separate envs; none by default"""
    eval_episodes: Annotated[int, up_to(MAX_EPISODES)] = 10
    """episodes in each evaluation"""
    eval_greedy: bool = False
    """evaluate and film the most likely actions, not sampled ones"""
    keep_models: bool = field(default=False, kw_only=True)
    """keep the model of every evaluation, and not only the best one"""
    save_model: bool = False
    """also evaluate the final model; the model itself is always saved"""
    capture_video: bool = False
    """film one episode on a separate env now and then, and at the end"""
    video_frequency: Count | None = None
    """steps between videos; a quarter of the budget by default"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "onefile-rl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    upload_model: bool = False
    """push the finished run to the Hugging Face Hub"""
    public: bool = field(default=False, kw_only=True)
    """let everyone see the upload; by default it is private"""
    hf_entity: str = ""
    """the Hub user or organisation; by default the one that is logged in"""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N; auto is CUDA when there is a GPU"""
    cuda: bool = True
    """whether --device auto may choose CUDA"""
    threads: Count | None = None
    """CPU threads; by default one, or several for a large network or a slow simulator"""
    compile: Literal["auto", "on", "off"] = "auto"
    """auto compiles when the run is long enough to repay it"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """of matrix products; auto is bf16 for wide layers on hardware that has it, and otherwise TF32 on a GPU"""
    torch_deterministic: bool = True
    """ask cuDNN for deterministic kernels"""
    cuda_graphs: Literal["auto", "on", "off"] = field(default="auto", kw_only=True)
    """on a GPU, launch each update's kernels with one call; auto does so wherever it can"""

    def __new__(cls, *values: Any, **named: Any) -> Self:
        """Notes which settings were given in Python, so that the others can come from a stored run."""
        args = super().__new__(cls)
        if named.get("resume") or named.get("run_dir") or named.get("init_from"):
            positional = [flag.name for flag in fields(cls) if flag.init and not flag.kw_only]
            vars(args)["given_in_python"] = {*positional[: len(values)], *named}
        return args

    def __post_init__(self) -> None:
        if not isinstance(self.env_id, str):
            self.env_id = given_env(self.env_id)
        if given := vars(self).pop("given_in_python", None):
            self.take_stored_settings(given)
        self.wrappers = (self.wrappers,) if isinstance(self.wrappers, str) else tuple(self.wrappers)
        for wrapper in self.wrappers:
            require(isinstance(wrapper, str), f"wrappers takes import paths such as module:Class, not {wrapper}.")
            read_wrapper(wrapper)
        for name, kind in flag_kinds(type(self)).items():
            check_value(name, kind, getattr(self, name))
        folder = existing_run(self.resume, self.run_dir)
        stored = read_config(folder)["settings"] if folder else {}  # a stored run opens, whatever it holds
        refuse_secrets({name: value for name, value in plain_settings(self).items() if value != stored.get(name)})
        require(self.subprocess_envs or not self.env_processes, "--env-processes needs --subprocess-envs.")
        require(self.num_envs <= MAX_ENVS, f"--num-envs {self.num_envs:,} is beyond the limit of {MAX_ENVS:,}.")
        require(
            self.total_timesteps >= self.num_envs,
            f"--total-timesteps {self.total_timesteps} is less than one step of {self.num_envs} envs. Raise it.",
        )

    def take_stored_settings(self, given: set[str]) -> None:
        kinds = flag_kinds(type(self))
        if given >= kinds.keys():
            return
        named = {name: getattr(self, name) for name in given & kinds.keys()}
        stored = settings_to_inherit(type(self), named)
        vars(self).update({name: from_json(kinds[name].base, stored[name]) for name in stored.keys() - given})
        if self.env_kwargs and "env_kwargs" in stored:
            self.env_kwargs = stored["env_kwargs"] | self.env_kwargs
        self.wrappers = wrappers_over(stored.get("wrappers", ()), self.wrappers)


# Flags that say where and how a run is carried out and recorded, not what it is asked to learn.
OPERATIONAL_FLAGS = frozenset(["ray_address", *(flag.name for flag in fields(CommonArgs))]) - {
    "env_id",
    "total_timesteps",
    "num_envs",
    "seed",
    "env_kwargs",
    *UNUSED_SETTINGS,
}


class FlagKind(NamedTuple):
    """A flag's annotation, taken apart."""

    base: Any
    optional: bool = False
    fixed: bool = False
    limits: Limits | None = None
    shaping: bool = False
    replaced_by: tuple[str, ...] = ()  # optional flags that a script uses in its place, unless they are None


def once_per_class(function: Callable[[type], FlagValue]) -> Callable[[type], FlagValue]:
    """functools.cache, whose own annotations make mypy refuse a dataclass's type."""
    return functools.cache(function)


@once_per_class
def flag_kinds(args_class: type) -> dict[str, FlagKind]:
    annotations = typing.get_type_hints(args_class, include_extras=True)
    kinds = {flag.name: kind_of_annotation(annotations[flag.name]) for flag in fields(args_class) if flag.init}
    for rival, name in getattr(args_class, "traits", Traits()).replaces.items():
        require({rival, name} <= kinds.keys(), f"traits.replaces names {rival} and {name}, which must both be flags.")
        kinds[name] = kinds[name]._replace(replaced_by=(*kinds[name].replaced_by, rival))
    return kinds


def kind_of_annotation(annotation: Any) -> FlagKind:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        kind = kind_of_annotation(parts[0])
        limits = next((part for part in parts if isinstance(part, Limits)), kind.limits)
        rivals = next((part.flags for part in parts if isinstance(part, ReplacedBy)), kind.replaced_by)
        fixed, shaping = kind.fixed or "fixed" in parts, kind.shaping or "shaping" in parts
        return kind._replace(fixed=fixed, limits=limits, shaping=shaping, replaced_by=rivals)
    if origin in (typing.Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        return kind_of_annotation(next(part for part in parts if part is not types.NoneType))._replace(optional=True)
    return FlagKind(annotation)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_value(name: str, kind: FlagKind, value: Any) -> None:
    if isinstance(value, float):
        require(math.isfinite(value), f"{flag_name(name)} must be a finite number, not {value}.")
    if kind.limits and not (value is None and kind.optional):
        low, high, in_words = kind.limits
        require(value is not None and low <= value <= high, f"{flag_name(name)} must be {in_words}, not {value}.")


def settings_to_inherit(args_class: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that stand in for a script's defaults, in a command that has been `given` these."""
    resumed = existing_run(given.get("resume"), given.get("run_dir"))
    if not (resumed or given.get("init_from")):
        return {}
    folder, kinds = resumed or Path(given["init_from"]), flag_kinds(args_class)
    config = read_config(folder)
    names = kinds.keys() - PER_COMMAND_FLAGS
    if not resumed:
        names -= OPERATIONAL_FLAGS | {"init_from", "stop_at_return"}
        names -= {"action_masks"} - config["settings"].keys()  # nobody asked such a run to ignore them
        algorithms = {args_class.traits.based_on, config["based_on"]}
        if len(algorithms) > 1 and None not in algorithms:  # another algorithm's rates and batches are no guide
            names = {name for name in names if kinds[name].shaping or name in ("env_id", "env_kwargs", "wrappers")}
    settings = {name: value for name, value in settings_of(config).items() if name in names}
    require_trusted(settings | {name: given[name] for name in given.keys() & {"env_id"}}, folder, given, config)
    return settings if resumed else settings | settings_after_cloning(args_class, given["init_from"])


def settings_after_cloning(args_class: Any, init_from: str | None) -> dict[str, Any]:
    """Empty unless that run is a clone. They override a spec, whose settings are for a start from nothing."""
    is_clone = init_from and Path(init_from, "config.json").is_file() and read_config(Path(init_from)).get("clone_for")
    return dict(args_class.traits.after_cloning or {}) if is_clone else {}


def with_settings(args: CommonArgs, **settings: Any) -> Any:
    """A copy that skips the script's checks, which are about training."""
    changed = copy.copy(args)
    vars(changed).update(settings)
    return changed
