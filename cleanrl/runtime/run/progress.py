"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import statistics
import sys
import time
from collections.abc import Collection

from tqdm import tqdm

from cleanrl.runtime.errors import notify

SECONDS_BETWEEN_LINES = 30.0
SECONDS_BETWEEN_REDRAWS = 0.25


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.total = total
        self.bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self.bar = tqdm(total=total, initial=step, bar_format=layout, leave=False, dynamic_ncols=True)
        self.interval = SECONDS_BETWEEN_LINES if self.bar is None else SECONDS_BETWEEN_REDRAWS
        self.last_step, self.last_time = step, time.monotonic()
        self.rate = 0.0

    def update(self, step: int, returns: Collection[float]) -> None:
        elapsed = time.monotonic() - self.last_time
        if elapsed < self.interval or step == self.last_step:
            return
        # Weighted by time, so the estimate soon forgets compilation and the steps before learning starts.
        weight = min(1.0, elapsed / 10) if self.rate else 1.0
        self.rate += weight * ((step - self.last_step) / elapsed - self.rate)
        self.last_step, self.last_time = step, self.last_time + elapsed
        text = (
            f"step {step:,}/{self.total:,}, return {f'{statistics.fmean(returns):.1f}' if returns else '-'}, "
            f"{self.rate:,.0f} steps/s, {tqdm.format_interval((self.total - step) / self.rate)} left"
        )
        if self.bar is None:
            notify(text)
        else:
            self.bar.n = step
            self.bar.set_description_str(text)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
