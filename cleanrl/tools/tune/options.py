"""The command line of `cleanrl tune`. Flags that it does not know go to the script."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from cleanrl.runtime.errors import require
from cleanrl.runtime.settings.flags import FlagKind, Limits, flag_name
from cleanrl.runtime.settings.parsing import convert_value
from cleanrl.tools.jobs.options import JobOptions, listed, read_command_line
from cleanrl.tools.metric import MAX_WINDOW, chosen_metric

MAX_TRIALS = 10_000
MAX_SEEDS = 100
MAX_ENVS = 100
MAX_RUNG = 2**31 - 1  # SQL storages keep steps in 32 bits
OWN_OPTIONS = {
    "asha": ("trials", "grace_period", "reduction_factor", "top", "confirm_seeds", "storage", "score_range"),
    "pb2": ("population", "rounds"),
}


def between(low: int, high: int) -> Limits:
    return Limits(low, high, f"from {low} to {high:,}")


@dataclass
class Options(JobOptions):
    """Search for better settings, and test them on fresh seeds. Run it again to finish what is left.

    The script is the name of one of ours, or the path of your own. Any other flag, such as --spec FILE, goes to every
    run. So does --allow-import MODULE, which lets a spec or a space name a module of your own.
    """

    env_ids: Annotated[Sequence[str], arg(aliases=["--env-id"])] = ()  # one env, or several at once
    space: Path | None = None  # a TOML search space; by default the one that is shipped for the script
    metric_tag: Annotated[str | None, arg(name="metric")] = None  # score runs by this logged tag, not by the return
    minimize: bool = False  # lower values of the metric are better
    metric_window: Annotated[int, between(1, MAX_WINDOW)] | None = None  # average its last N values; 100 episodes, or 1
    scheduler: str = "asha"  # asha or pb2
    study_dir: Path | None = None  # the study's folder; by default one under studies/
    seed: Annotated[int, between(0, 1_000_000)] = 1  # the study's seed, which decides all others
    workers: Annotated[int, between(1, 10_000)] | None = None  # runs at once; by default as many as fit
    validation_seeds: Annotated[int, between(2, MAX_SEEDS)] = 4  # fresh seeds for the final comparison
    trials: Annotated[int, between(1, MAX_TRIALS)] | None = None  # ASHA: by default 10, and up to 5 for each flag
    grace_period: Annotated[int, between(1, MAX_RUNG)] | None = None  # ASHA: first rung; by default budget / factor
    reduction_factor: Annotated[int, between(2, 100)] = 3  # ASHA: 1 in N passes a rung; the next is N times as far
    top: Annotated[int, between(1, 100)] = 3  # ASHA: how many of the best trials are confirmed
    confirm_seeds: Annotated[int, between(1, MAX_SEEDS)] = 4  # ASHA: seeds for each of them
    storage: str | None = None  # ASHA: an Optuna storage's URL; by default SQLite in the study's folder
    score_range: UseAppendAction[tuple[tuple[str, str, str], ...]] = ()  # ASHA: ENV LOW HIGH, which count as 0 and 1
    population: Annotated[int, between(2, 100)] = 4  # PB2: members
    rounds: Annotated[int, between(2, 1_000)] = 20  # PB2: parts of the budget, between which members are copied

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scheduler, self.env_ids = self.scheduler.lower(), listed(self.env_ids)
        require(self.scheduler in OWN_OPTIONS, f"--scheduler must be asha or pb2, not {self.scheduler}.")
        for scheduler, names in OWN_OPTIONS.items():
            for name in names if scheduler != self.scheduler else ():
                is_unused = getattr(self, name) == getattr(Options, name)
                require(is_unused, f"{flag_name(name)} is for --scheduler {scheduler}.")
        require(len(self.env_ids) <= MAX_ENVS, f"That is more than the limit of {MAX_ENVS} envs in one study.")
        require(len(self.env_ids) <= 1 or self.scheduler != "pb2", "PB2 trains one agent, so it takes one env.")
        self.metric = chosen_metric(self.metric_tag, self.minimize, self.metric_window)
        self.score_ranges: dict[str, list[float]] = {}
        for env_id, *ends in self.score_range:
            require(len(self.env_ids) > 1, "--score-range weighs envs against each other, so it needs several.")
            require(env_id in self.env_ids, f"--score-range names {env_id}, which is not among --env-ids.")
            low, high = (convert_value(FlagKind(float), end, "--score-range") for end in ends)
            require(low < high, f"--score-range {env_id}: LOW must be below HIGH.")
            self.score_ranges[env_id] = [low, high]


def read_options(argv: Sequence[str]) -> Options:
    options = read_command_line(Options, argv, "cleanrl tune SCRIPT")
    # The words are not repeated, since one may be a storage URL.
    require(len(options.scripts) == 1, "Name one script, first, and give each option one value. See --help.")
    return options
