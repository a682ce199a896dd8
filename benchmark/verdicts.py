"""Tables that judge committed results: against SLM-Lab's rows by its own measure, and bf16 against fp32."""

from collections.abc import Sequence

from cleanrl.runtime.errors import require
from cleanrl.tools.report.estimates import difference_estimate, mean_estimate
from cleanrl.tools.report.formats import Column, Table, estimate_text, number_text, short_text
from cleanrl.tools.report.groups import Group, partition
from cleanrl.tools.report.published import Comparison, comparisons
from cleanrl.tools.report.reference import SLM_LAB, Published
from cleanrl.tools.report.scores import LAST_100, MOVING_AVERAGE
from cleanrl.tools.report.tables import ENV, SEEDS, STEPS, mean_steps

SCRIPT = Column("script", "Script")


def slm_lab_rows(groups: Sequence[Group]) -> list[tuple[Comparison, Published]]:
    """All rows of the groups' env families, run or not."""
    rows = [
        (row, row.published)
        for row in comparisons(groups, MOVING_AVERAGE)
        if row.published and row.published.source == SLM_LAB
    ]
    require(any(row.group for row, _ in rows), "None of these results is a row of SLM-Lab's.")
    for row, theirs in rows:
        steps = max(run.steps for run in row.group.runs) if row.group else 0
        require(steps <= theirs.steps, f"{row.algorithm} on {row.env} took more than the row's {theirs.steps:,} steps.")
    return rows


def slm_lab_table(groups: Sequence[Group]) -> Table:
    rows = []
    for row, theirs in slm_lab_rows(groups):
        if group := row.group:
            scores = [run.scores[MOVING_AVERAGE] for run in sorted(group.runs, key=lambda run: run.seed or 0)]
            ours = mean_estimate(group.scores(MOVING_AVERAGE)), ", ".join(map(number_text, scores)), mean_steps(group)
            rows.append((row.env, group.label, *ours, theirs.score, row.target, row.status))
    columns = [
        *(ENV, SCRIPT, Column("score", f"{MOVING_AVERAGE} [95%]", estimate_text), Column("seeds", "Each seed"), STEPS),
        *(Column("published", SLM_LAB, number_text), Column("target", "Target", short_text)),
        Column("status", "Status"),
    ]
    return Table("slm-lab", "", "", columns, rows)


def tally_table(groups: Sequence[Group]) -> Table:
    rows = []
    for pairs in partition(slm_lab_rows(groups), lambda pair: pair[0].env):
        run = [(row, row.group.scores(MOVING_AVERAGE).mean(), theirs.score) for row, theirs in pairs if row.group]
        solved = sum(row.status == "solved" for row, _, _ in run)
        above = sum(bool(ours > theirs) for _, ours, theirs in run)
        not_run = ", ".join(row.algorithm for row, _ in pairs if not row.group)
        rows.append((pairs[0][0].env, len(pairs), solved, above, not_run))
    counts = {"rows": "Rows", "solved": "At or above the target", "above": f"Above {SLM_LAB}"}
    columns = [ENV, *(Column(key, heading, number_text) for key, heading in counts.items())]
    columns.append(Column("not_run", "Not run" if any(row[-1] for row in rows) else None))
    return Table("tally", "", "", columns, rows)


def precision_table(groups: Sequence[Group]) -> Table:
    rows = []
    for pair in partition(groups, lambda group: (group.env, group.runs[0].script)):
        first = pair[0].runs[0]
        scores = {group.runs[0].resolved["precision"]: group.scores(LAST_100) for group in pair}
        require(len(pair) == len(scores) == 2, f"{first.script} on {first.env} needs one group in each precision.")
        fp32, bf16 = scores["fp32"], scores["bf16"]
        estimates = mean_estimate(fp32), mean_estimate(bf16), difference_estimate(bf16, fp32)
        rows.append((first.env, first.script, *estimates, min(len(fp32), len(bf16)), mean_steps(pair[0])))
    headings = ("fp32 [95%]", "bf16 [95%]", "Difference [95%]")
    columns = [ENV, SCRIPT, *(Column(heading, heading, estimate_text) for heading in headings), SEEDS, STEPS]
    return Table("precision", "", "", columns, rows)
