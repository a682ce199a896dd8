"""What every published table says about how its rows were measured."""

from collections.abc import Sequence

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
    ranges_text,
    seeds_text,
    with_caption,
    with_columns,
)
from cleanrl.tools.report.output.formats import Column, Table, number_text
from cleanrl.tools.report.runs import LoggedRun
from cleanrl.tools.report.statistics.groups import Group

SPECS_TRIED = Column("specs_tried", "Specs tried")
LOST_SEEDS = "lost_seeds"
DIFFERS = Column("differs", "Replay")
METHOD = CUSTOM_PROTOCOL, SEED_LIST, PRECISION, SPECS_TRIED, DIFFERS
EVALUATION_MEAN = EVALUATION._replace(heading="Evaluation", show=number_text)
NAMES = ("env", "script", "group")  # a table of one row keeps these


def evaluation_mean(group: Group) -> float | None:
    return estimate.value if (estimate := evaluation_estimate(group)) else None


def seeds_cell(runs: Sequence[LoggedRun]) -> str | None:
    """A row names every seed that its spec met, also one whose result was not kept."""
    lost = ranges_text(seed for run in runs for seed in run.config[LOST_SEEDS])
    return f"{seeds_text(runs)} ({lost} also ran, but no result was kept)" if lost else seeds_text(runs)


def with_method(table: Table, behind_rows: Sequence[Sequence[Group]]) -> Table:
    """`behind_rows` holds the groups that each row was computed from."""
    cells = []
    for groups in behind_rows:
        runs = [run for group in groups for run in group.runs]
        counts = ranges_text(run.config[SPECS_TRIED.key] for run in runs)
        differs = "no longer matches" if any(run.config[DIFFERS.key] for run in runs) else None
        cells.append((custom_protocol_text(runs), seeds_cell(runs), precision_text(runs), counts or None, differs))
    keys = ["steps", "updates_per_step", EVALUATION.key, *(column.key for column in METHOD)]
    table = folded(with_columns(table, METHOD, cells), [*keys, *NAMES] if len(table.rows) > 1 else keys)
    if any(column.key == EVALUATION.key for column in table.columns):
        return with_caption(table, evaluation_caption(group for groups in behind_rows for group in groups))
    return table
