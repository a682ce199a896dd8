"""Where a log's episodes end, and how. A time limit is not a termination, and neither is ever guessed."""

from argparse import Namespace

import numpy as np

from cleanrl.runtime.errors import BadInput, notify, require
from cleanrl.tools.record.cells import Cells, first_row

MAX_EPISODES = 1_000_000
GAP = 1.5  # times the usual interval, beyond which a row must be missing
WHICH_ENDS = (
    "Add --ends truncated if they were only cut, as by a time limit or the end of a shift, "
    "or --ends terminated if the task was really over."
)


def episode_ends(cells: Cells, options: Namespace) -> tuple[np.ndarray, np.ndarray]:
    """For each row, whether it is its episode's last, and whether that episode terminated there."""
    terminated, truncated = cells.flags(options.terminated), cells.flags(options.truncated)
    is_marked = terminated | truncated
    is_last = last_rows_by_label(cells, options.episode) if options.episode else np.append(is_marked[:-1], True)
    if options.time:
        require_steady_time(cells, options.time, options.time_format, is_last)
    for row in first_row(is_marked & ~is_last):
        mark = options.terminated if terminated[row] else options.truncated
        raise BadInput(
            f"In {cells.row(row)}, {mark} ends the episode, but the next row has the same {options.episode}. "
            "Sort the rows by episode and time, and mark only each episode's last."
        )
    require(is_last.sum() <= MAX_EPISODES, f"There are more episodes than the limit of {MAX_EPISODES:,}. Split them.")

    if options.terminated:
        return is_last, real_terminations(terminated, truncated, is_last, options)
    is_open = is_last & ~is_marked
    if options.truncated and not options.episode and not options.ends:  # only the log's own end is unmarked
        return is_last, terminated
    for row in [] if options.ends else first_row(is_open):
        raise BadInput(
            f"Nothing says how episodes ended, such as the one whose last is {cells.row(row)}. {WHICH_ENDS} "
            "If that varies, name the column that tells with --terminated."
        )
    return is_last, is_open & (options.ends == "terminated")


def last_rows_by_label(cells: Cells, name: str) -> np.ndarray:
    labels = cells.labels(name)
    for row in first_row(np.diff(labels, prepend=0) < 0):
        raise BadInput(
            f"The rows are out of order: in {cells.row(row)}, {name} is {cells.columns[name][row]} again, after other "
            "episodes. Sort the rows by episode and time, and give each episode a name of its own."
        )
    return np.append(np.diff(labels) != 0, True)


def require_steady_time(cells: Cells, name: str, time_format: str | None, is_last: np.ndarray) -> None:
    intervals, goes_on, shown = np.diff(cells.times(name, time_format)), ~is_last[:-1], cells.columns[name]
    for row in first_row(goes_on & (intervals <= 0)):
        raise BadInput(
            f"The rows are out of order or repeated: in {cells.row(row + 1)}, {name} is {shown[row + 1]}, after "
            f"{shown[row]}. Sort the rows by episode and time, and drop repeats. If an episode begins there, "
            "name the column that says so with --episode."
        )
    usual = np.quantile(intervals[goes_on], 0.5, method="lower") if goes_on.any() else 0
    for row in first_row(goes_on & (intervals > GAP * usual)):
        raise BadInput(
            f"There is a gap before {cells.row(row + 1)}: {name} goes from {shown[row]} to {shown[row + 1]}, which is "
            f"{intervals[row] / usual:.3g} times the usual step. Restore the missing rows, or end the episode there."
        )


def real_terminations(
    terminated: np.ndarray, truncated: np.ndarray, is_last: np.ndarray, options: Namespace
) -> np.ndarray:
    """Many logs have one `done` column, which is also true at a time limit."""
    name = options.terminated
    if options.ends == "terminated":
        return terminated
    if truncated.any() and terminated[truncated].all():
        require(
            options.ends,
            f"{name} is true wherever {options.truncated} is, so it is unclear how those episodes ended. {WHICH_ENDS}",
        )
        return terminated & ~truncated
    lengths = np.diff(np.flatnonzero(is_last), prepend=-1)
    at_longest = int((terminated[is_last] & (lengths == lengths.max())).sum())
    ended = len(lengths) - (not terminated[-1])  # the log may stop within its last episode
    require(
        at_longest < 2 or at_longest < ended,
        f"{name} ends every episode after exactly {lengths.max():,} rows, as a time limit would. If it is one, give it "
        "as --truncated and not as --terminated. If the task is really over then, add --ends terminated.",
    )
    if at_longest > 2 and not options.truncated:
        notify(
            f"{name} ends {at_longest:,} episodes after exactly {lengths.max():,} rows, and none is longer. If that is "
            "a time limit, mark those rows in a column for --truncated, and record again."
        )
    return terminated
