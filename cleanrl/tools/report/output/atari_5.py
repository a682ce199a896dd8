"""Atari-5 (Aitchison, Sweetser and Hutter 2022, https://arxiv.org/abs/2210.02019): five games stand in for 57."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cleanrl.tools.report.output.across_envs import is_human_normalised, scale_of
from cleanrl.tools.report.output.facts import custom_protocol_text
from cleanrl.tools.report.output.formats import Column, Table, estimate_text
from cleanrl.tools.report.output.tables import FLAGS, GROUP, mean_steps
from cleanrl.tools.report.reference import atari_game, reference_rows
from cleanrl.tools.report.runs import partition
from cleanrl.tools.report.statistics.estimates import Estimate, bootstrap_estimate
from cleanrl.tools.report.statistics.groups import Group, flags_of


class Atari5Game(NamedTuple):
    weight: float
    random: float  # the paper's anchors have more digits than our other table's, which matters on Double Dunk
    human: float


@functools.cache
def atari_5_games() -> dict[str, Atari5Game]:
    rows = reference_rows("atari_5.csv")
    return {row["game"]: Atari5Game(*(float(row[name]) for name in Atari5Game._fields)) for row in rows}


def predicted_median(scores: Sequence[np.ndarray]) -> np.ndarray:
    """The 57 games' median human-normalised score, in percent. The last axis of each game's scores is its seeds."""
    logarithm = np.zeros(())
    for seeds, game in zip(scores, atari_5_games().values(), strict=True):
        percent = 100 * (seeds.mean(axis=-1) - game.random) / (game.human - game.random)
        logarithm = logarithm + game.weight * np.log10(1 + np.maximum(percent, 0))
    return 10**logarithm - 1


def atari_5_estimate(scores: Mapping[str, np.ndarray]) -> Estimate:
    """The interval covers the luck of the seeds, and not the error of the prediction."""
    return bootstrap_estimate(predicted_median, [scores[name] for name in atari_5_games()])


def why_no_estimate(games: Sequence[str]) -> str:
    if missing := [game for game in atari_5_games() if game not in games]:
        return f"no score under this protocol for {', '.join(missing)}"
    repeated = [game for game in atari_5_games() if games.count(game) > 1]
    return f"several env ids for {', '.join(repeated)}; choose with --envs" if repeated else ""


def atari_5_table(groups: Sequence[Group], score: str) -> Table:
    """An estimate needs all five games under one protocol. A method that ran on just one gets no row."""
    chosen = [group for group in groups if is_human_normalised(group) and atari_game(group.env) in atari_5_games()]
    rows = []
    for method in partition(chosen, lambda group: (group.label, scale_of(group))):
        if len(method) == 1:
            continue
        games, runs = [str(atari_game(group.env)) for group in method], [run for one in method for run in one.runs]
        scores = {game: group.scores(score) for game, group in zip(games, method, strict=True)}
        estimate = None if (note := why_no_estimate(games)) else atari_5_estimate(scores)
        protocol = custom_protocol_text(runs) or runs[0].resolved.get("protocol", {}).get("name", "not recorded")
        steps = " to ".join(f"{n:,}" for n in sorted({min(map(mean_steps, method)), max(map(mean_steps, method))}))
        rows.append((method[0].label, estimate, str(protocol), steps, note, flags_of(runs)))
    columns = [GROUP, Column("atari_5", "Atari-5, % of human [95%]", estimate_text), Column("protocol", "Protocol")]
    columns += [Column("steps", "Steps a game"), Column("note", "Note" if any(row[4] for row in rows) else None), FLAGS]
    caption = (
        "A prediction of the median human-normalised score over the 57 standard games, from five of them (Aitchison, "
        "Sweetser and Hutter 2022). The bootstrap interval covers the luck of the seeds, and not the error of the "
        "prediction. Compare only estimates with the same protocol and steps."
    )
    return Table("atari_5", "Atari-5", caption, columns, rows)
