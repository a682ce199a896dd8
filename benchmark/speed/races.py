"""Train PPO with tuned settings until an env is solved: python -m benchmark.speed.races RACE ours|sb3|sbx SEED

This file is also run in the peers' venv, so each side imports its library only when it starts.
"""

import importlib
import json
import statistics
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

EPISODES = 20  # an env is solved once this many training episodes in a row average its mark


class Race(NamedTuple):
    script: str
    env_id: str
    mark: float
    peer_envs: int
    peer_budget: int  # the Zoo's, or ours if that is larger and no schedule depends on it
    peer_settings: dict[str, Any]  # from hyperparams/ppo.yml of RL Baselines3 Zoo


CARTPOLE = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
CARTPOLE_SCHEDULES = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
PENDULUM = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
LUNAR_LANDER = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
RACES = {
    "solve-cartpole": Race("ppo", "CartPole-v1", 475, 8, 100_000, CARTPOLE | CARTPOLE_SCHEDULES),
    "solve-pendulum": Race("ppo_continuous_action", "Pendulum-v1", -200, 4, 300_000, PENDULUM),
    "solve-lunarlander": Race("ppo", "LunarLander-v3", 200, 16, 1_000_000, LUNAR_LANDER),
}


class Referee:
    """Prints a line of JSON and then the steps taken, and ends the process, when the env is solved or `finish` says."""

    def __init__(self, mark: float) -> None:
        self.mark, self.step = mark, 0
        self.returns: deque[float] = deque(maxlen=EPISODES)

    def episode(self, step: int, score: float) -> None:
        self.step = step
        self.returns.append(score)
        if len(self.returns) == EPISODES and statistics.fmean(self.returns) >= self.mark:
            self.finish(solved=True)

    def finish(self, solved: bool) -> None:
        print(json.dumps({"done_at": time.perf_counter(), "solved": solved}))
        print(self.step, flush=True)
        sys.exit(0)


def train_ours(race: Race, seed: int, referee: Referee) -> None:
    from cleanrl.runtime import main
    from cleanrl.runtime.run.logs import Logs

    script, log_episode = importlib.import_module(f"cleanrl.{race.script}"), Logs.episode

    def watched(logs: Logs, step: int, seconds: float, episode: Any) -> None:
        log_episode(logs, step, seconds, episode)
        referee.episode(step, episode.score)

    spec = Path(__file__).parent.parent / "specs" / "races" / f"{race.script}.toml"
    with tempfile.TemporaryDirectory() as runs_dir, patch.object(Logs, "episode", watched):
        flags = [f"--spec={spec}", f"--env-id={race.env_id}", f"--seed={seed}", f"--runs-dir={runs_dir}"]
        with patch.object(sys, "argv", [race.script, *flags, "--device=cpu"]):
            main(script.Args, script.train)


def train_peer(race: Race, seed: int, referee: Referee, library: str) -> None:
    from stable_baselines3.common.env_util import make_vec_env

    def watch(variables: dict[str, Any], _: object) -> bool:
        for info in variables["infos"]:
            if "episode" in info:
                referee.episode(model.num_timesteps, info["episode"]["r"])
        return True

    ppo = importlib.import_module("sbx" if library == "sbx" else "stable_baselines3").PPO
    envs = make_vec_env(race.env_id, race.peer_envs, seed)
    model = ppo("MlpPolicy", envs, seed=seed, device="cpu", **race.peer_settings)
    model.learn(race.peer_budget, callback=watch)


def run_race(name: str, side: str, seed: int) -> None:
    race = RACES[name]
    referee = Referee(race.mark)
    if side == "ours":
        train_ours(race, seed, referee)
    else:
        train_peer(race, seed, referee, side)
    referee.finish(solved=False)


if __name__ == "__main__":
    run_race(sys.argv[1], sys.argv[2], int(sys.argv[3]))
