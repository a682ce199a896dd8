"""Published scores beside ours, and the progress towards their targets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cleanrl.tools.report.output.facts import CUSTOM_PROTOCOL, custom_protocol_text, folded
from cleanrl.tools.report.output.formats import Column, Table, number_text, short_text
from cleanrl.tools.report.output.tables import ENV, FLAGS, GROUP, SEEDS, STEPS, mean_steps
from cleanrl.tools.report.reference import SLM_LAB, Published, family_of, published_scores
from cleanrl.tools.report.statistics.groups import Group
from cleanrl.tools.report.statistics.scores import MOVING_AVERAGE

CLOSE_FRACTION = 0.2
STATUSES = "Solved: at or above the target. Close: below it by at most 20% of its size."


class Comparison(NamedTuple):
    env: str
    algorithm: str
    published: Published | None
    group: Group | None
    target: float | None
    status: str


def status_of(score: float, target: float) -> str:
    if score >= target:
        return "solved"
    return "close" if score >= target - CLOSE_FRACTION * abs(target) else "failed"


def algorithm_of_group(group: Group) -> str:
    return " + ".join(sorted({run.algorithm for run in group.runs}))


def comparisons(groups: Sequence[Group], score: str) -> Iterator[Comparison]:
    """For the report's envs, and for the rest of SLM-Lab's envs in their families. Env ids must match exactly."""
    envs = {group.env: family_of(group.env) for group in groups}
    slm_lab_envs = {row.env for row in published_scores() if row.source == SLM_LAB}
    families = {family for env, family in envs.items() if env in slm_lab_envs}
    rows = [
        row
        for row in published_scores()
        if row.env in envs or (row.source == SLM_LAB and family_of(row.env) in families)
    ]
    for env in dict.fromkeys([*envs, *(row.env for row in rows)]):
        env_rows = [row for row in rows if row.env == env]
        env_groups = [(algorithm_of_group(group), group) for group in groups if group.env == env]
        pass_mark = next((row.target for row in env_rows if row.target is not None), None)
        for algorithm in dict.fromkeys([*(name for name, _ in env_groups), *(row.algorithm for row in env_rows)]):
            theirs: list[Published | None] = [row for row in env_rows if row.algorithm == algorithm]
            ours: list[Group | None] = [group for name, group in env_groups if name == algorithm]
            for group in ours or [None]:
                for row in theirs or [None]:
                    target = pass_mark if row is None else row.score if row.target is None else row.target
                    if group is None or target is None:
                        status = "not run" if group is None else "no target"
                    else:
                        status = status_of(float(group.scores(score).mean()), target)
                    yield Comparison(env, algorithm, row, group, target, status)


def published_table(groups: Sequence[Group], score: str) -> Table:
    rows = []
    for env, algorithm, row, group, target, status in comparisons(groups, score):
        if target is None:
            continue
        ours: tuple = (None,) * 5
        if group:
            has_average = row and row.source == SLM_LAB and all(MOVING_AVERAGE in run.scores for run in group.runs)
            average = float(group.scores(MOVING_AVERAGE).mean()) if has_average else None
            ours = (group.label, float(group.scores(score).mean()), average, len(group.runs), mean_steps(group))
        theirs = (row.score, row.steps, row.source, row.measure, row.note) if row else (None,) * 5
        warnings = (group.flags, custom_protocol_text(group.runs)) if group else ("", None)
        rows.append((env, algorithm, *ours, *theirs, target, status, *warnings))
    table = Table(
        "published",
        "Published scores",
        f"The target is SLM-Lab's pass mark where it sets one, and else the published score. {STATUSES} "
        f"The status is that of our {score} score. SLM-Lab's own scores compare with our total_reward_ma.",
        [
            *(ENV, Column("algorithm", "Algorithm"), GROUP, Column("score", "Ours", number_text)),
            Column("our_total_reward_ma", None if score == MOVING_AVERAGE else "Our total_reward_ma", number_text),
            *(SEEDS, STEPS, Column("published", "Published", number_text)),
            *(Column("published_steps", "Its budget", number_text), Column("source", "Source")),
            *(Column("measure", "Its measure"), Column("note"), Column("target", "Target", short_text)),
            *(Column("status", "Status"), FLAGS, CUSTOM_PROTOCOL),
        ],
        rows,
    )
    return folded(table, [CUSTOM_PROTOCOL.key])


def progress_table(groups: Sequence[Group], score: str) -> Table:
    """Each group's status against its first source. Several variants are listed, since the best one would flatter."""
    cells: dict[str, dict[str, dict[Group | None, str]]] = {}
    for env, algorithm, _, group, _, status in comparisons(groups, score):
        flagged = f"{status} ({group.flags})" if group and group.flags else status
        cells.setdefault(env, {}).setdefault(algorithm, {}).setdefault(group, flagged)

    def cell_text(statuses: dict[Group | None, str]) -> str:
        return "; ".join(
            f"{group.label}: {text}" if group and len(statuses) > 1 else text for group, text in statuses.items()
        )

    algorithms = list(dict.fromkeys(algorithm for row in cells.values() for algorithm in row))
    return Table(
        "progress",
        "Progress",
        f"{STATUSES} An empty cell has neither a run nor a published score.",
        [ENV, *(Column(algorithm, algorithm) for algorithm in algorithms)],
        [(env, *(cell_text(row.get(algorithm, {})) for algorithm in algorithms)) for env, row in cells.items()],
    )
