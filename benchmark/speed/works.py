"""The work that all sides do, and the stopwatch that times them. This file is also imported in the peers' venv."""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class Work(NamedTuple):
    script: str
    env_id: str
    num_envs: int
    warm_up_steps: int  # long enough for compilation and the first updates
    settings: dict[str, Any]  # our flags, from which the peers' arguments are derived
    steps: int = 0  # a whole process is timed from its launch to this step
    peers: tuple[str, ...] = ("sb3", "sbx")


PPO = {"gamma": 0.99, "gae_lambda": 0.95, "vf_coef": 0.5, "max_grad_norm": 0.5, "clip_vloss": False, "anneal_lr": False}
PPO |= {"hidden_size": 64, "clip_coef": 0.2, "ent_coef": 0.01, "learning_rate": 2.5e-4}
SHORT_ROLLOUTS = PPO | {"num_steps": 128, "update_epochs": 4, "num_minibatches": 4}
LONG_ROLLOUTS = PPO | {"num_steps": 2048, "update_epochs": 10, "num_minibatches": 32, "ent_coef": 0.0}
SAC = {"hidden_size": 256, "batch_size": 256, "buffer_size": 100_000, "learning_starts": 300, "q_lr": 3e-4}
SAC |= {"policy_lr": 3e-4, "policy_frequency": 1}
CROSSQ = SAC | {"critic_hidden_size": 1024, "policy_frequency": 3}
# ε stays at its last value, as in most of a long run. While it is high, the peers skip the network.
DQN = {"buffer_size": 10_000, "learning_starts": 200, "n_step": 1, "start_e": 0.05, "end_e": 0.05}
DQN |= {"learning_rate": 2.5e-4, "anneal_lr": False, "target_network_frequency": 500}
SMALL_DQN = DQN | {"hidden_size": 100, "batch_size": 128, "train_frequency": 10}  # as many weights as 120 × 84
PIXEL_DQN = DQN | {"hidden_size": 512, "batch_size": 32, "train_frequency": 4}
PIXEL_PPO = SHORT_ROLLOUTS | {"hidden_size": 512, "clip_coef": 0.1}
WIDE_PPO = SHORT_ROLLOUTS | {"hidden_size": 256, "ent_coef": 0.0}
SLOW_ENV = "benchmark.speed.slow_env:SlowCartPole-v0"

WORKS = {
    "ppo-cartpole": Work("ppo", "CartPole-v1", 4, 10_240, SHORT_ROLLOUTS, 30_720),
    "ppo-halfcheetah": Work("ppo_continuous_action", "HalfCheetah-v5", 1, 2048, LONG_ROLLOUTS, 6144),
    "dqn-cartpole": Work("dqn", "CartPole-v1", 1, 1000, SMALL_DQN, 10_000),
    "sac-halfcheetah": Work("sac_continuous_action", "HalfCheetah-v5", 1, 320, SAC, 600),
    "crossq-halfcheetah": Work("crossq_continuous_action", "HalfCheetah-v5", 1, 306, CROSSQ, 336),
    # SBX's PPO cannot share one CNN between actor and critic, and on a CPU its DQN's CNN is several times slower.
    "ppo-pong": Work("ppo_atari", "ALE/Pong-v5", 8, 1024, PIXEL_PPO, 2048, ("sb3",)),
    "dqn-pong": Work("dqn_atari", "ALE/Pong-v5", 1, 220, PIXEL_DQN, 400, ("sb3",)),
    "ppo-humanoid": Work("ppo_continuous_action", "Humanoid-v5", 16, 2048, WIDE_PPO, 6144),
    "ppo-slow-env": Work("ppo", SLOW_ENV, 16, 2048, SHORT_ROLLOUTS, 4096, ("sb3",)),
}
BUDGET = 10_000_000  # a real run's, so that `auto` decides as it would for one; the stopwatch ends it early
TAKES_TURNS = "SPEED_TAKES_TURNS"  # an environment variable
TURN_SECONDS = 0.3
WAITING = "waiting for a turn: "


def peak_megabytes() -> float:
    """Of this process. getrusage would also count what its parent held at the launch."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


class Stopwatch:
    """Call `tick` between whole iterations. It prints a line of JSON, then the steady steps/s, and ends the process.

    If the process takes turns with others, it waits for a line on its input before each turn, off the clock.
    """

    def __init__(self, work: Work, seconds: float) -> None:
        self.work, self.seconds = work, seconds
        self.takes_turns = TAKES_TURNS in os.environ
        self.start: tuple[int, float] | None = None
        self.turn_end = 0.0
        self.facts: dict[str, Any] = {}

    def tick(self, step: int) -> None:
        now = time.perf_counter()
        if step >= self.work.steps:
            self.facts.setdefault("done_at", now)  # on Linux, all processes read the same clock
        if self.start is None:
            if step < (self.work.steps if self.takes_turns else self.work.warm_up_steps):
                return
            self.start = step, now
        elif step >= self.work.steps and now - self.start[1] >= self.seconds:
            print(json.dumps(self.facts | {"megabytes": round(peak_megabytes())}))
            print((step - self.start[0]) / (now - self.start[1]), flush=True)
            sys.exit(0)
        if self.takes_turns and now >= self.turn_end:
            print(WAITING + json.dumps(self.facts | {"share_done": (now - self.start[1]) / self.seconds}), flush=True)
            if not sys.stdin.readline():
                sys.exit(1)
            resumed = time.perf_counter()
            self.start, self.turn_end = (self.start[0], self.start[1] + resumed - now), resumed + TURN_SECONDS
