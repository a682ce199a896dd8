"""Ways to run scripts and commands, and to read what they leave."""

import csv
import dataclasses
import json
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

from cleanrl.runtime import Run, parse
from cleanrl.tools.scripts import import_script, shipped_scripts
from tests.datasets import random_dataset

ROOT = Path(__file__).parent.parent
SCRIPTS = shipped_scripts()
OFFLINE = ["bc", "iql", "td3_bc_continuous_action"]  # they play no episode while they learn
RECURRENT_SCRIPTS = ["ppo_atari_lstm", "ppo_lstm", "ppo_trxl"]
# A run of well under a second. Each script takes those of these flags that it has.
TINY = {
    "total_timesteps": 256,
    "num_envs": 2,
    "num_actors": 0,
    "num_steps": 32,
    "num_minibatches": 2,
    "update_epochs": 2,
    "n_iteration": 2,
    "e_auxiliary": 1,
    "num_iterations_obs_norm_init": 0,
    "hidden_size": 32,
    "critic_hidden_size": 32,
    "num_blocks": 1,
    "lstm_size": 8,
    "trxl_dim": 8,
    "trxl_num_layers": 1,
    "trxl_memory_length": 4,
    "cg_steps": 3,
    "simulations": 2,
    "match_pairs": 1,
    "channels": 4,
    "batch_size": 16,
    "buffer_size": 200,
    "learning_starts": 64,
    "updates_per_step": 0.25,
    "train_frequency": 4,
    "target_network_frequency": 20,
    "renorm_warmup": 10,
    "max_assessed_length": 5,
    "screen_size": 36,
    "log_frequency": 32,
    "device": "cpu",
}
# For a check that is costly: the README's tests make it on one script of each family, and the slow ones on the rest.
SCRIPTS_SOME_SLOW = [
    pytest.param(script, marks=() if script in ("ppo", "dqn_atari", "td3_continuous_action") else pytest.mark.slow)
    for script in SCRIPTS
]
SHORT = {"total_timesteps": 128, "precision": "fp32"}


def family_of(script):
    name = Path(script).stem
    if "atari" in name or "procgen" in name:
        return "pixel"
    if name in ("alphazero", "q_learning"):
        return "game" if name == "alphazero" else "table"
    if name.endswith("_her"):
        return "goal"
    return "continuous" if "continuous" in name or "playground" in name else "discrete"


def tiny_env(script):
    """An env whose episodes last at most 25 steps."""
    if "atari" in Path(script).stem:
        return {"env_id": "ALE/Pong-v5", "max_episode_frames": 100}
    if family_of(script) == "pixel":
        return {"env_id": "tests.envs:Catch-v0"}
    if family_of(script) == "goal":
        return {"env_id": "tests.envs:Reach-v0"}
    if family_of(script) == "game":
        return {"env_id": "openspiel/tic_tac_toe"}
    if family_of(script) == "table":
        return {"env_id": "CliffWalking-v1", "env_kwargs": {"max_episode_steps": 25}}
    env_id = "Pendulum-v1" if family_of(script) == "continuous" else "CartPole-v1"
    return {"env_id": env_id, "env_kwargs": {"max_episode_steps": 25}}


def as_flags(settings):
    values = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in settings.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def tiny_flags(script, **settings):
    """The command line of a tiny run. `script` is a shipped script's name, or a path."""
    known = {field.name for field in dataclasses.fields(import_script(script).Args)}
    if hasattr(import_script(script), "nature_cnn"):
        known.discard("channels")  # with so few, every feature may be 0, and a test would then prove nothing
    defaults = {name: value for name, value in TINY.items() if name in known}
    settings = defaults | ({} if "env_id" in settings else tiny_env(script)) | settings
    if "dataset" in known - settings.keys():
        settings["dataset"] = random_dataset(settings["env_id"], settings.get("env_kwargs", {}))
    return as_flags(settings)


def train_with(script, *flags):
    """Train in this process, and return the run folder."""
    module = import_script(script)
    return module.train(parse(module.Args, [str(flag) for flag in flags]))


def train_tiny(script, **settings):
    return train_with(script, *tiny_flags(script, **settings))


def script_command(script, *flags):
    path = script if Path(script).suffix else ROOT / "cleanrl" / f"{script}.py"
    return [sys.executable, str(path), *map(str, flags)]


def run_process(command, timeout=600, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout, **options)


def run_cleanrl(*arguments, **options):
    return run_process([sys.executable, "-m", "cleanrl", *arguments], **options)


def edited_copy(script, path, *replacements):
    """A user's fork: the script with each (old, new) applied, where `old` must occur exactly once."""
    source = (ROOT / "cleanrl" / f"{script}.py").read_text(encoding="utf-8")
    for old, new in replacements:
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times in {script}.py"
        source = source.replace(old, new)
    Path(path).write_text(source, encoding="utf-8")
    return Path(path).resolve()


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def episodes_of(folder):
    """(global_step, return, length) for each episode."""
    with (Path(folder) / "episodes.csv").open() as file:
        return [(int(row["global_step"]), float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def last_100_mean(folder):
    returns = [score for _, score, _ in episodes_of(folder)[-100:]]
    return sum(returns) / len(returns)


def cartpole_score(script, *flags):
    """The mean of the last 100 episodes. The run ends early at 250, which is past what any test asks."""
    return last_100_mean(train_with(script, "--compile", "off", "--stop-at-return", 250, *flags))


def scalars_of(folder):
    """{tag: [(step, value), ...]} as TensorBoard's own loader reads them."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    scalars = defaultdict(list)
    for path in sorted(Path(folder).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                scalars[value.tag].append((event.step, value.simple_value))
    return dict(scalars)


def weights_of(folder):
    return safetensors.torch.load((Path(folder) / "model.safetensors").read_bytes())


def assert_same_run(first, second):
    assert episodes_of(first) == episodes_of(second)
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def doc_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.M | re.S)


def doc_commands(page):
    """Each command in a page's bash blocks, as a list of words."""
    lines = "".join(doc_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


class Crash(Exception):
    """Stands for a kill: the run gets no chance to save."""


def crash_tiny(script, at_step, **settings):
    """Start a tiny run in ./crashed that checkpoints every 64 steps, and end it abruptly. Returns the folder."""
    checkpoint = Run.checkpoint

    def crash_when_due(run):
        if run.step >= at_step:
            raise Crash
        checkpoint(run)

    settings = {"run_dir": "crashed", "checkpoint_frequency": 64} | settings
    with patch.object(Run, "checkpoint", crash_when_due), pytest.raises(Crash):
        train_tiny(script, **settings)
    return Path(settings["run_dir"])


def checkpoint_of(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def assert_same_final_state(first, second):
    """All that the checkpoints hold of the script's parts, bar how the replay is split into files."""
    assert_same_run(first, second)
    states = [checkpoint_of(folder)["parts"] for folder in (first, second)]
    for parts in states:
        (parts.get("replay") or {}).pop("segments", None)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def start_process(command, **options):
    """The process leads a group of its own, so a test can signal it together with its children."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([str(word) for word in command], **pipes | options)


def wait_for_step(process, folder, step, timeout=900):
    """Return once the run has logged an episode at or after `step`."""
    path, deadline = Path(folder) / "episodes.csv", time.monotonic() + timeout
    while time.monotonic() < deadline:
        assert process.poll() is None, process.communicate()
        rows = path.read_text().split("\n")[1:-1] if path.exists() else []
        if rows and int(rows[-1].split(",")[0]) >= step:
            return
        time.sleep(0.005)
    process.kill()
    raise TimeoutError(f"{folder} did not reach step {step}")
