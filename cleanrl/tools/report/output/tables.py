"""The tables of scores, of differences from a baseline, of single runs and of the audit."""

import statistics
from collections.abc import Sequence

from cleanrl.tools.metric import EPISODE_TAG, TRAINING_RETURN
from cleanrl.tools.report.output.facts import (
    CUSTOM_PROTOCOL,
    EVALUATION,
    PRECISION,
    SEED_LIST,
    custom_protocol_text,
    evaluation_caption,
    evaluation_estimate,
    folded,
    precision_text,
    seeds_text,
    with_caption,
    with_columns,
)
from cleanrl.tools.report.output.formats import Column, Table, duration_text, estimate_text, number_text, short_text
from cleanrl.tools.report.reference import random_and_human
from cleanrl.tools.report.runs import LoggedRun, partition
from cleanrl.tools.report.sources.finding import Skipped
from cleanrl.tools.report.statistics.estimates import difference_estimate, mean_estimate, verdict_on
from cleanrl.tools.report.statistics.groups import Group, flags_of
from cleanrl.tools.report.statistics.scores import LAST_100, SCORES

ENV, GROUP, FLAGS = Column("env", "Env"), Column("group", "Group"), Column("flags", "Flags")
SEEDS, STEPS = Column("seeds", "Seeds", number_text), Column("steps", "Steps", number_text)
UPDATES, WALL_TIME = (
    Column("updates_per_step", "Updates/step", short_text),
    Column("seconds", "Wall time", duration_text),
)


def mean_steps(group: Group) -> int:
    return round(statistics.fmean(run.steps for run in group.runs))


def costs(group: Group) -> tuple[int, int, float | None, float]:
    """Seeds, and a run's mean steps, updates per step and seconds."""
    rates = [run.resolved["updates_per_step"] for run in group.runs if "updates_per_step" in run.resolved]
    rate = statistics.fmean(rates) if len(rates) == len(group.runs) else None
    return len(group.runs), mean_steps(group), rate, statistics.fmean(run.seconds for run in group.runs)


def measure_text(groups: Sequence[Group], score: str) -> str:
    if score != LAST_100:
        return SCORES[score]
    has_offline = groups[0].metric.tag == EPISODE_TAG and any(run.is_offline for group in groups for run in group.runs)
    return str(groups[0].metric) + ", or its last evaluation if it learned from data alone" * has_offline


def score_table(groups: Sequence[Group], score: str) -> Table:
    table = Table(
        "scores",
        "Scores",
        f"A run's score is {measure_text(groups, score)}. Shown: the mean over seeds, with Student's 95% interval. "
        "Steps and wall time are means per run. The audit explains the flags.",
        [ENV, GROUP, Column("score", "Score [95%]", estimate_text), SEEDS, STEPS, UPDATES, WALL_TIME, FLAGS],
        [(group.env, group.label, mean_estimate(group.scores(score)), *costs(group), group.flags) for group in groups],
    )
    facts = [EVALUATION, SEED_LIST, PRECISION, CUSTOM_PROTOCOL]
    texts = seeds_text, precision_text, custom_protocol_text
    cells = [(evaluation_estimate(group), *(text(group.runs) for text in texts)) for group in groups]
    table = folded(with_columns(table, facts, cells), [column.key for column in facts])
    return with_caption(table, evaluation_caption(groups))


def difference_table(groups: Sequence[Group], baselines: Sequence[Group], score: str) -> Table:
    baseline_of = {group.env: group for group in baselines}
    rows: list[tuple] = []
    for group in groups:
        baseline = baseline_of.get(group.env)
        if baseline is None:
            rows.append((group.env, group.label, "", None, len(group.runs), None, "no baseline", group.flags))
        elif baseline is not group:
            difference = difference_estimate(group.scores(score), baseline.scores(score))
            verdict = verdict_on(difference, group.metric.sign)
            flags = flags_of(group.runs + baseline.runs)
            counts = len(group.runs), len(baseline.runs)
            rows.append((group.env, group.label, baseline.label, difference, *counts, verdict, flags))
    return Table(
        "differences",
        "Differences from the baseline",
        "The group's mean score minus the baseline's, with Welch's 95% interval. Unclear: the interval holds zero.",
        [
            *(ENV, GROUP, Column("baseline", "Baseline"), Column("difference", "Difference [95%]", estimate_text)),
            *(SEEDS, Column("baseline_seeds", "Baseline seeds", number_text), Column("verdict", "Verdict"), FLAGS),
        ],
        rows,
    )


def run_table(runs: Sequence[LoggedRun], groups: Sequence[Group], score: str) -> Table:
    """For the CSV only. The group is empty for a run that is in no mean."""
    labels = {run: group.label for group in groups for run in group.runs}
    names = {name: name for name in SCORES} if runs[0].metric == TRAINING_RETURN else {LAST_100: "score"}
    rows = []
    for run in runs:
        anchors = random_and_human(run.env) if score in run.scores and run.metric.is_return else None
        normalised = (run.scores[score] - anchors[0]) / (anchors[1] - anchors[0]) if anchors else None
        identity = run.name, run.env, labels.get(run), run.exp_name, run.seed, run.status
        ending = run.steps, run.seconds, flags_of([run]), run.evaluation.score if run.evaluation else None
        rows.append((*identity, *map(run.scores.get, names), normalised, *ending))
    keys = ["run", "env", "group", "exp_name", "seed", "status", *names.values()]
    keys += ["human_normalised", "steps", "seconds", "flags", "evaluation"]
    return Table("runs", "Runs", "", [Column(key) for key in keys], rows)


def audit_table(runs: Sequence[LoggedRun], skipped: Sequence[Skipped], groups: Sequence[Group]) -> Table:
    """Every run that is in no mean has rows of its own. A flag that a group's runs share has one row."""
    rows = [("damaged", "left out", "", "", name, reason) for name, reason in skipped]
    counted = {run for group in groups for run in group.runs}
    for run in runs:
        if run not in counted:
            reasons = [flag for flag in run.flags if flag.kind not in ("off-spec", "edited", "unverified", "mixed")]
            rows += [(kind, "left out", run.env, run.exp_name, run.name, detail) for kind, detail in reasons]
    for group in groups:
        flagged = [(flag, run) for run in group.runs for flag in run.flags]
        for sharing in partition(flagged, lambda pair: pair[0]):
            kind, detail = sharing[0][0]
            is_everyone = len(sharing) == len(group.runs) > 1
            names = [f"all {len(sharing)}"] if is_everyone else [run.name for _, run in sharing]
            rows += [(kind, "counted", group.env, group.label, name, detail) for name in names]
    return Table(
        "audit",
        "Audit",
        "Runs that are left out are in no table or figure. Those that are counted carry their flag into each table.",
        [Column("flag", "Flag"), Column("action", "Action"), ENV, GROUP, Column("run", "Run"), Column("detail", "Why")],
        rows,
    )
