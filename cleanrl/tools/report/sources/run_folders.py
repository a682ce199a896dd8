"""Reading a run folder of ours, here or on the Hub. Its events are opened only for an evaluation or another metric."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cleanrl.runtime.errors import BadInput, require
from cleanrl.runtime.settings.stored import read_config
from cleanrl.runtime.sharing.upload import HubAddress, HubRepository
from cleanrl.tools.hub import download
from cleanrl.tools.metric import EPISODE_TAG, EVALUATION_TAG, TRAINING_RETURN, Metric
from cleanrl.tools.report.runs import Curve, Evaluation, LoggedRun, checked_curve, run_from_config, with_metric
from cleanrl.tools.report.sources.csv_files import csv_text, episode_table
from cleanrl.tools.report.sources.event_files import count_mentions, logged_tags, read_own_tag

CURVE_COLUMNS = ["global_step", "return", "seconds"]
SUSPICIOUS_GAP = 3  # times the longest wait for an episode's end that the run had before


def is_run_folder(folder: Path, files: list[str]) -> bool:
    """Damaged runs count, so that they are named. Another program's config.json does not."""
    if "episodes.csv" in files or ("config.json" in files and "run.lock" in files):
        return True
    try:
        return "config.json" in files and bool(read_config(folder))
    except BadInput:
        return False


def read_run_folder(folder: Path, metric: Metric = TRAINING_RETURN) -> LoggedRun:
    config = read_config(folder)
    curve = whole_episodes(folder, config, metric)
    run = run_from_config(str(folder), config, curve)
    is_uncounted = run.status == "finished" and "episodes" not in config
    if is_uncounted and ends_early(run) and not count_mentions(folder, EPISODE_TAG):
        run.flag("unverified", f"no episode ends after step {curve.steps[-1]:,.0f}, so episodes.csv may be cut short")
    if metric == TRAINING_RETURN:
        run.evaluation = final_evaluation(folder, run)
    if metric.tag == EPISODE_TAG and not run.is_offline:
        return with_metric(run, metric, [], [])
    steps, values = read_own_tag(folder, EVALUATION_TAG if metric.tag == EPISODE_TAG else metric.tag).T
    # The events' own clock would count evaluations and videos as training.
    seconds = np.interp(steps, [0, *curve.steps, run.steps], [0, *curve.seconds, run.seconds])
    run.steps = int(steps.max(initial=run.steps))
    rows = np.column_stack([steps, values, seconds])
    if metric.tag == EPISODE_TAG:
        run.curve, run.is_averaged = checked_curve(rows), True
    return with_metric(run, metric, rows, logged_tags(folder))


def read_hub_run(
    repository: HubRepository, path: PurePosixPath, metric: Metric, is_wanted: Callable[[LoggedRun], bool]
) -> LoggedRun:
    """Its settings come first, and its logs only if it is wanted. Models and videos stay on the Hub."""
    name, folder = str(HubAddress(repository.repo_id, path)), download(repository, [path], "config.json") / path
    outline = with_metric(run_from_config(name, read_config(folder), checked_curve([])), metric, [], [])
    if not is_wanted(outline):
        return replace(outline, is_unread=True)
    download(repository, [path], ("episodes.csv", "events."))
    return replace(read_run_folder(folder, metric), name=name)


def final_evaluation(folder: Path, run: LoggedRun) -> Evaluation | None:
    """An evaluation before the last step is not the final model's. Damaged events leave the training score usable."""
    settings = run.settings
    if not (settings.get("save_model") or settings.get("eval_frequency") or run.is_offline):
        return None
    with suppress(BadInput):
        for step, score in read_own_tag(folder, EVALUATION_TAG)[-1:]:
            if step == run.steps and np.isfinite(score):
                return Evaluation(float(score), int(settings["eval_episodes"]), bool(settings["eval_greedy"]))
    return None


def whole_episodes(folder: Path, config: dict[str, Any], metric: Metric = TRAINING_RETURN) -> Curve:
    """A live or killed run's may end anywhere. A finished run must have them all, also in events that are needed."""
    is_finished = config.get("status") == "finished"
    table = episode_table("episodes.csv", csv_text(folder / "episodes.csv"), CURVE_COLUMNS, may_be_cut=not is_finished)
    curve = checked_curve(table[CURVE_COLUMNS])
    if is_finished:
        found, advice = len(curve.steps), "Restore it from a copy."
        count = config["episodes"] if isinstance(config.get("episodes"), int) else count_by_events(folder, curve)
        require(
            found >= count, f"episodes.csv is cut short: it has {found:,} of the run's {count:,} episodes. {advice}"
        )
        if metric.tag != EPISODE_TAG and (logged := count_mentions(folder, EPISODE_TAG)):
            require(logged >= found, f"Its events are cut short: they have {logged:,} of {found:,} episodes. {advice}")
    return curve


def count_by_events(folder: Path, curve: Curve) -> int:
    """For a plain export or an earlier release, whose config.json does not count the episodes."""
    found = len(curve.steps)
    if count_mentions(folder, EPISODE_TAG) <= found:
        return found
    steps, returns = read_own_tag(folder, EPISODE_TAG).T
    # A fork may log this tag itself, and then its events do not begin with exactly these episodes.
    is_start = np.array_equal(steps[:found], curve.steps) and np.allclose(returns[:found], curve.returns)
    return len(steps) if is_start else found


def ends_early(run: LoggedRun) -> bool:
    gaps = np.diff(run.curve.steps, prepend=0)
    return len(gaps) > 0 and run.steps - run.curve.steps[-1] > SUSPICIOUS_GAP * gaps.max()
