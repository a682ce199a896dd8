"""One run as the report sees it, whatever it was read from."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cleanrl.runtime.errors import require
from cleanrl.runtime.settings.flags import OPERATIONAL_FLAGS
from cleanrl.runtime.settings.stored import settings_in_use
from cleanrl.tools.metric import EPISODE_TAG, TRAINING_RETURN, Metric
from cleanrl.tools.report.reference import undeclared_algorithms

Item = TypeVar("Item")

OURS = "onefile-rl"
CITED = "cited"  # the status of someone's published score, which has no seeds and no episodes
MAX_LOG_BYTES = 1_000_000_000
# Logging ends a little before the budget does, since budgets are rounded and episodes are cut.
FINISHED_FRACTION = 0.9


class Curve(NamedTuple):
    """One entry for each episode, in the order in which they ended, or for each logged value of another metric."""

    steps: np.ndarray
    returns: np.ndarray
    seconds: np.ndarray


class Flag(NamedTuple):
    kind: str
    detail: str


class Evaluation(NamedTuple):
    """The final model's mean return, on envs that training did not use."""

    score: float
    episodes: int
    greedy: bool

    @property
    def method(self) -> str:
        actions = "greedy" if self.greedy else "sampled"
        return f"{self.episodes:,} episode{'s' * (self.episodes != 1)} with {actions} actions"


@dataclass(eq=False)
class LoggedRun:
    name: str  # where it was read from
    id: str
    env: str
    exp_name: str
    script: str
    seed: int | None
    status: str  # finished, running, interrupted, failed; stopped (on purpose); unknown; cited
    steps: int
    seconds: float
    curve: Curve
    library: str = OURS
    is_averaged: bool = False  # the curve holds means of the last 100 episodes, not episodes
    config: dict[str, Any] = field(default_factory=dict)  # as much of config.json as the source has
    scores: dict[str, float] = field(default_factory=dict)
    flags: list[Flag] = field(default_factory=list)
    metric: Metric = TRAINING_RETURN  # what the curve holds
    other_tags: set[str] = field(default_factory=set)  # to suggest, when the run lacks the metric
    evaluation: Evaluation | None = None
    is_unread: bool = False  # its curve was not downloaded, since it will not be counted
    compared_at: int | None = None  # the step at which it and its rivals are scored, if their budgets differ
    credit: str = ""  # of a published baseline: where it is from, and how it was measured

    @property
    def algorithm(self) -> str:
        return str(self.config.get("algorithm") or undeclared_algorithms().get(self.script, self.script.lower()))

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.get("settings", {})

    @property
    def resolved(self) -> dict[str, Any]:
        return self.config.get("resolved", {})

    @property
    def is_offline(self) -> bool:
        """It learned from data alone, so its steps are updates, and its returns are those of its evaluations."""
        return bool(self.resolved.get("steps_are_updates"))

    @property
    def budget(self) -> int:
        """Scripts round a budget to whole rollouts. A run that ended in another way had only the steps that it took."""
        given = self.settings.get("total_timesteps")
        is_spent = self.status == "finished" and self.settings.get("stop_at_return") is None
        if (
            is_spent
            and isinstance(given, int | float)
            and min(given, self.steps) >= FINISHED_FRACTION * max(given, self.steps)
        ):
            return self.compared_at or int(given)
        return self.compared_at or self.steps

    @property
    def modules(self) -> dict[str, str]:
        """The hash of each of the user's own files that the script or the env imported."""
        return self.config.get("modules") or {}

    @property
    def learning_settings(self) -> dict[str, Any]:
        """The settings that all seeds of one experiment share."""
        return {name: value for name, value in settings_in_use(self.settings).items() if decides_learning(name)}

    @property
    def learning_changes(self) -> list[dict[str, Any]]:
        """What was changed on resuming, as far as it bears on the score."""
        return [change for change in self.config.get("changes", []) if decides_learning(change["setting"])]

    def flag(self, kind: str, detail: str) -> None:
        self.flags.append(Flag(kind, detail))


def decides_learning(setting: str) -> bool:
    return setting not in OPERATIONAL_FLAGS and setting not in ("seed", "env_id")


def checked_curve(rows: Any) -> Curve:
    """From rows of (step, return, seconds)."""
    table = np.asarray(rows, dtype=float).reshape(-1, 3)
    bad = ~np.isfinite(table).all(axis=1)
    require(not bad.any(), f"Episode {bad.argmax() + 1 if bad.any() else 0} holds a value that is not a finite number.")
    require(
        (np.abs(table) < [1e15, 1e100, 1e15]).all() and (table[:, 0] >= 0).all(),
        "An episode holds an impossible value.",
    )
    require((np.diff(table[:, 0]) >= 0).all(), "The episodes are not in the order of their steps.")
    return Curve(table[:, 0], table[:, 1], table[:, 2])


def with_metric(run: LoggedRun, metric: Metric, rows: Any, tags: Iterable[str]) -> LoggedRun:
    """The run, with the metric's rows of (step, value, seconds) as its curve. `tags` is all that it logs."""
    run.metric = metric
    if metric.tag == EPISODE_TAG:
        return run
    table = np.asarray(rows, dtype=float).reshape(-1, 3)
    kept = table[np.isfinite(table[:, 1])]  # a diagnostic such as explained variance may be undefined at times
    if len(kept) < len(table):
        run.flag("not-finite", f"{len(table) - len(kept):,} of its {len(table):,} values are not numbers")
    run.curve, run.is_averaged = checked_curve(kept[np.argsort(kept[:, 0], kind="stable")]), False
    run.other_tags = set() if len(kept) else set(tags)
    return run


def run_from_config(name: str, config: dict[str, Any], curve: Curve) -> LoggedRun:
    """A run of ours. A live or killed one has episodes beyond the checkpoint that its config describes."""
    settings, resolved = config["settings"], config["resolved"]
    for key, kind in {"env_id": str, "seed": int}.items():
        require(isinstance(settings.get(key), kind), f"Its settings lack {key}.")
    changes_are_whole = all(change.keys() >= {"step", "setting", "old", "new"} for change in config["changes"])
    tables = resolved.get("protocol", {}), config.get("modules") or {}
    require(changes_are_whole and all(isinstance(table, dict) for table in tables), "Its config is damaged.")
    require(isinstance(resolved.get("updates_per_step", 0), int | float), "Its updates_per_step is not a number.")
    totals = [config.get("steps", 0), config.get("seconds", 0)]
    require(all(isinstance(total, int | float) and 0 <= total < 1e15 for total in totals), "Its totals are damaged.")
    return LoggedRun(
        name=name,
        id=str(config.get("id", name)),
        env=settings["env_id"],
        exp_name=str(settings.get("exp_name") or config["script"]),
        script=str(config["script"]),
        seed=settings["seed"],
        status=str(config["status"]),
        steps=int(curve.steps.max(initial=totals[0])),
        seconds=float(curve.seconds.max(initial=totals[1])),
        curve=curve,
        config=config,
    )


def value_text(value: Any) -> str:
    """A setting as a label shows it. Equal numbers have equal text, so 1 and 1.0 are one group."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict | list) else str(value)


def partition(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())
