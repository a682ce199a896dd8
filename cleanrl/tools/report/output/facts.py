"""How a table's rows were measured. A fact that all rows share is said once, in the caption, to keep tables narrow."""

import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cleanrl.runtime.settings.protocols import ATARI_PROTOCOLS, presses_fire
from cleanrl.tools.report.output.formats import Column, Table, estimate_text
from cleanrl.tools.report.runs import LoggedRun, partition
from cleanrl.tools.report.statistics.estimates import Estimate, mean_estimate
from cleanrl.tools.report.statistics.groups import Group, shortened

PRECISION, SEED_LIST = Column("precision", "Precision"), Column("seed_list", "Seed numbers")
CUSTOM_PROTOCOL = Column("custom_protocol", "Non-standard protocol")
EVALUATION = Column("evaluation", "Evaluation [95%]", estimate_text)


def ranges_text(numbers: Iterable[int]) -> str:
    """As in "1 to 4, 9"."""
    words = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        stretch = [str(number) for _, number in pairs]
        words += [f"{stretch[0]} to {stretch[-1]}"] if len(stretch) > 2 else stretch
    return ", ".join(words)


def seeds_text(runs: Iterable[LoggedRun]) -> str | None:
    return ranges_text(run.seed for run in runs if run.seed is not None) or None


def precision_text(runs: Iterable[LoggedRun]) -> str | None:
    """What `auto` became. Another library's logs do not say."""
    return ", ".join(sorted({str(run.resolved["precision"]) for run in runs if "precision" in run.resolved})) or None


def custom_protocol_text(runs: Iterable[LoggedRun]) -> str | None:
    """For Atari's rules that are no preset's: the nearest preset, and the flags that depart from it."""
    texts = set()
    for rules in (run.resolved.get("protocol", {}) for run in runs):
        if rules.get("name") == "custom":
            departures = {
                name: [
                    f"{part}={rules.get(part)}" for part, usual in preset._asdict().items() if rules.get(part) != usual
                ]
                for name, preset in ATARI_PROTOCOLS.items()
                if presses_fire(name) == rules.get("presses_fire", False)
            }
            nearest = min(departures, key=lambda name: len(departures[name]))
            texts.add(f"{nearest} with {', '.join(departures[nearest])}")
    return "; ".join(sorted(texts)) or None


def custom_protocol_caption(groups: Sequence[Group]) -> str:
    """For a table that has no column to say it in."""
    sentences = []
    for sharing in partition(groups, lambda group: custom_protocol_text(group.runs)):
        if text := custom_protocol_text(sharing[0].runs):
            names = shortened([f"{group.label} on {group.env}" for group in sharing], 12)
            whose = "" if len(sharing) == len(groups) else f" for {names}"
            sentences.append(f"{CUSTOM_PROTOCOL.heading}{whose}: {text}.")
    return " ".join(sentences)


def evaluation_estimate(group: Group) -> Estimate | None:
    """Only if all seeds were evaluated, and in one way: a mean of some of them would not be the group's."""
    evaluations = [run.evaluation for run in group.runs if run.evaluation]
    if len(evaluations) < len(group.runs) or len({evaluation.greedy for evaluation in evaluations}) > 1:
        return None
    return mean_estimate(np.array([evaluation.score for evaluation in evaluations]))


def evaluation_caption(groups: Iterable[Group]) -> str:
    evaluations = [run.evaluation for group in groups if evaluation_estimate(group) for run in group.runs]
    ways = sorted({evaluation.method for evaluation in evaluations if evaluation})
    return f"Evaluation: each final model's mean return over {' or '.join(ways)}." if ways else ""


def with_columns(table: Table, columns: Sequence[Column], cells: Sequence[Sequence]) -> Table:
    """`cells` has one sequence for each row."""
    rows = [(*row, *added) for row, added in zip(table.rows, cells, strict=True)]
    return table._replace(columns=[*table.columns, *columns], rows=rows)


def with_caption(table: Table, *sentences: str) -> Table:
    return table._replace(caption=" ".join(filter(None, [table.caption, *sentences])))


def folded(table: Table, keys: Collection[str]) -> Table:
    """Of these columns, an empty one is hidden, and one with a single value moves to the caption. The CSV keeps all."""
    columns, sentences = list(table.columns), []
    for index, column in enumerate(table.columns):
        if column.key not in keys or column.heading is None:
            continue
        texts = {None if row[index] is None else (column.show or str)(row[index]) for row in table.rows}
        if texts == {None} or (len(texts) == 1 and column.key != EVALUATION.key):
            columns[index] = column._replace(heading=None)
            sentences += [f"{column.heading}: {text}." for text in texts if text]
    return with_caption(table._replace(columns=columns), *sentences)
