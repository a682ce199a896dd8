"""The flags of the proof's runs."""

import dataclasses
import importlib
from typing import Any

from cleanrl.runtime.settings.flags import flag_name
from cleanrl.tools.scripts import import_script

Settings = dict[str, Any]

MODES: dict[str, Settings] = {
    "eager": {"compile": "off", "cuda_graphs": "off"},
    "graphs": {"compile": "off", "cuda_graphs": "on"},
    "compiled": {"compile": "on", "cuda_graphs": "off"},
    "compiled+graphs": {"compile": "on", "cuda_graphs": "on"},
}
# Real networks, and enough calls of each function for a graph to be captured and replayed.
BRIEF: Settings = {
    "total_timesteps": 768,
    "num_envs": 4,
    "num_actors": 0,
    "num_steps": 16,
    "num_minibatches": 2,
    "update_epochs": 2,
    "n_iteration": 2,
    "e_auxiliary": 2,
    "num_iterations_obs_norm_init": 1,
    "batch_size": 64,
    "buffer_size": 1000,
    "learning_starts": 128,
    "updates_per_step": 0.125,
    "train_frequency": 8,
    "policy_checkpoints": False,  # or the saved agent would stay as it began in so short a run
    "simulations": 4,
    "match_pairs": 1,
    "log_frequency": 64,
    "max_episode_frames": 200,
}
SMALL_NETWORKS: Settings = {
    "hidden_size": 32,
    "critic_hidden_size": 32,
    "lstm_size": 8,
    "channels": 4,
    "screen_size": 36,
    "batch_size": 16,
}
# The scripts whose own simulator is an extra: its module, and an env that needs none.
STAND_INS = {
    "ppo_procgen": ("envpool", "tests.envs:Catch-v0"),
    "ppg_procgen": ("envpool", "tests.envs:Catch-v0"),
    "ppo_playground": ("mujoco_playground", "Pendulum-v1"),
    "ppo_pettingzoo": ("mpe2", "CartPole-v1"),
    "ppo_multi_input": ("minigrid", "tests.envs:Catch-v0"),
    "alphazero": ("pyspiel", "tests.games:Nim"),
    "sac_her": ("envpool", "tests.envs:Reach-v0"),
}


def brief_settings(script: str, rehearsal: bool) -> Settings:
    stand_in = {"env_id": STAND_INS[script][1]} if script in STAND_INS else {}
    if needs_data(script):
        random_dataset = importlib.import_module("tests.datasets").random_dataset
        stand_in = {"env_id": "Pendulum-v1", "dataset": random_dataset("Pendulum-v1", {})}
    return those_of(script, BRIEF | (SMALL_NETWORKS if rehearsal else {})) | stand_in


def needs_data(script: str) -> bool:
    return import_script(script).Args.traits.data != "none"


def those_of(script: str, settings: Settings) -> Settings:
    """The settings that this script has flags for."""
    known = {field.name for field in dataclasses.fields(import_script(script).Args) if field.init}
    return {name: value for name, value in settings.items() if name in known}


def as_flags(settings: Settings) -> list[str]:
    return [f"{flag_name(name)}={value}" for name, value in settings.items()]
