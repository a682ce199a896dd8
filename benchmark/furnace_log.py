"""Write the log of a simulated furnace, whose cautious operator has an unsteady hand, as a CSV file.

python -m benchmark.furnace_log furnace.csv
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmark.plants import FULL_POWER
from benchmark.rules import furnace


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--batches", type=int, default=400)
    options = parser.parse_args(argv)
    if options.out.exists():
        parser.error(f"{options.out} exists. Remove it, or choose another name.")
    env, hand = gym.make("Furnace-v0"), np.random.default_rng(0)
    with options.out.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["batch", "minute", "kelvin", "wanted", "pascals", "kilowatts", "reward"])
        for batch in range(options.batches):
            (obs, _), minute, is_cut = env.reset(seed=batch), 0, False
            while not is_cut:
                power = (furnace(obs) + hand.normal(0, 300)).clip(0, FULL_POWER).round().astype(np.float32)
                next_obs, reward, _, is_cut, _ = env.step(power)
                rows.writerow([batch, minute, *obs.round(1), *power, round(float(reward))])
                obs, minute = next_obs, minute + 1
            rows.writerow([batch, minute, *obs.round(1), "", ""])


if __name__ == "__main__":
    main()
