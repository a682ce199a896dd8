"""A run's two scores, and its curve cut down to a size that a thousand runs can afford."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cleanrl.runtime.files import SCORE_WINDOW
from cleanrl.tools.metric import TRAINING_RETURN
from cleanrl.tools.report.reference import family_of
from cleanrl.tools.report.runs import CITED, Curve, LoggedRun

LAST_100, MOVING_AVERAGE = "last100", "total_reward_ma"
SCORES = {
    LAST_100: "the mean return of the last 100 training episodes",
    MOVING_AVERAGE: "SLM-Lab's total_reward_ma, the last-100 mean averaged over the last 100 checkpoints",
}
CHECKPOINT_STEPS = {"classic": 500, "box2d": 1_000, "mujoco": 10_000, "atari": 10_000, "playground": 100_000}
CHECKPOINT_WINDOW = 100


def checkpoint_interval(env: str) -> int | None:
    return CHECKPOINT_STEPS.get(family_of(env) or "")


def latest_episodes(ends: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The index of the last episode that had ended at each moment, or -1."""
    return np.searchsorted(ends, moments, side="right") - 1


def checkpoint_episodes(run: LoggedRun, interval: int) -> np.ndarray:
    """The latest episode at each of the last 100 checkpoints. Those before the first episode are SLM-Lab's NaNs."""
    last = run.steps // interval
    checkpoints = np.arange(max(1, last - CHECKPOINT_WINDOW + 1), last + 1) * interval
    episodes = latest_episodes(run.curve.steps, checkpoints)
    return episodes[episodes >= 0]


def trailing_means(run: LoggedRun, episodes: np.ndarray, window: int) -> np.ndarray:
    """The mean of the `window` returns up to each of `episodes`, or of all that there are by then."""
    if run.is_averaged:
        return run.curve.returns[episodes]
    # Each window is summed afresh: a running sum's rounding could put a score just below its target.
    windows = sliding_window_view(np.concatenate([np.zeros(window - 1), run.curve.returns]), window)
    return windows[episodes].sum(axis=1) / np.minimum(episodes + 1, window)


def scores_of(run: LoggedRun, interval: int | None = None) -> dict[str, float]:
    """The scores that exist: none before the first episode, and no moving average before a checkpoint after it."""
    if not len(run.curve.steps):
        return {}
    if run.status == CITED:
        return dict.fromkeys(SCORES, float(run.curve.returns[-1]))
    scores = {LAST_100: float(trailing_means(run, np.array([len(run.curve.steps) - 1]), run.metric.window)[0])}
    if run.metric != TRAINING_RETURN or run.is_offline:
        return scores
    interval = interval or checkpoint_interval(run.env)
    if interval and len(episodes := checkpoint_episodes(run, interval)):
        scores[MOVING_AVERAGE] = math.fsum(trailing_means(run, episodes, SCORE_WINDOW)) / len(episodes)
    return scores


def thinned_curve(run: LoggedRun, window: int, points: int) -> Curve:
    """Trailing means at about `points` even steps, and at every episode that either score reads."""
    steps, _, seconds = run.curve
    if not len(steps) or run.status == CITED:
        return Curve(*(column[-1:] for column in run.curve))
    episodes = latest_episodes(steps, np.linspace(steps[0], steps[-1], points))
    if interval := checkpoint_interval(run.env):
        episodes = np.concatenate([episodes, checkpoint_episodes(run, interval)])
    episodes = np.unique(episodes)
    return Curve(steps[episodes], trailing_means(run, episodes, window), seconds[episodes])
