"""Learning curves: the seeds of a group on one grid, with the interval of their mean."""

from collections.abc import Sequence

import numpy as np

from cleanrl.tools.report.output.figures import Line, Panel
from cleanrl.tools.report.output.formats import Column, Table
from cleanrl.tools.report.runs import partition
from cleanrl.tools.report.statistics.estimates import half_width
from cleanrl.tools.report.statistics.groups import Group
from cleanrl.tools.report.statistics.scores import latest_episodes

GRID_POINTS = 200
MANY_ENVS = 16  # beyond this, panels are seen small, and half the points are drawn in half the time


def seed_curves(group: Group, axis: str, points: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid of `steps` or `seconds`, and [seeds, grid] returns. It spans only what all seeds do, so none drops out."""
    ends = [np.maximum.accumulate(getattr(run.curve, axis)) for run in group.runs]
    first, last = max(end[0] for end in ends), min(getattr(run, axis) for run in group.runs)
    grid = np.unique(np.linspace(first, last, points)) if first <= last else np.empty(0)
    # A mean of episodes holds until the next one ends, but a curve that is already averaged has gaps to bridge.
    returns = [
        np.interp(grid, end, run.curve.returns) if run.is_averaged else run.curve.returns[latest_episodes(end, grid)]
        for run, end in zip(group.runs, ends, strict=True)
    ]
    return grid, np.array(returns)


def steps_label(groups: Sequence[Group]) -> str:
    kinds = {"updates" if run.is_offline else "steps" for group in groups for run in group.runs}
    return " or ".join(sorted(kinds)).capitalize()


def curve_panels(groups: Sequence[Group], axis: str) -> list[Panel]:
    panels, by_env = [], partition(groups, lambda group: group.env)
    points = GRID_POINTS // 2 if len(by_env) > MANY_ENVS else GRID_POINTS
    for env_groups in by_env:
        lines, seen = [], []
        for group in env_groups:
            grid, returns = seed_curves(group, axis, points)
            mean = returns.mean(axis=0)
            band = mean + np.outer([-1, 1], half_width(returns)) if len(returns) > 1 else None
            lines.append(Line(group.label, grid, mean, band, len(returns)))
            seen.append(returns.ravel())
        # The band of two seeds is many times their gap, so the axis fits the seeds and cuts the band.
        values = np.concatenate(seen)
        panels.append(Panel(env_groups[0].env, lines, (values.min(), values.max()) if values.size else (0.0, 1.0)))
    return panels


def plotted_data(name: str, panels: Sequence[Panel], keys: tuple[str, str, str]) -> Table:
    """`keys` names the panel, the x axis and the y axis."""
    rows = []
    for panel in panels:
        for label, x, y, band, runs in panel.lines:
            edges = [[None] * len(x)] * 2 if band is None else band.tolist()
            rows += [(panel.title, label, *point, runs) for point in zip(x.tolist(), y.tolist(), *edges, strict=True)]
    panel_key, x_key, y_key = keys
    columns = (panel_key, "group", x_key, y_key, f"{y_key}_low", f"{y_key}_high", "runs")
    return Table(name, "", "", [Column(key) for key in columns], rows)
