"""docs/logged-data.md, from a CSV file to an ONNX file, and the commands of docs/scripts.md."""

import re

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

from benchmark import furnace_log
from benchmark.rules import furnace
from cleanrl.runtime import parse
from cleanrl.tools import cli
from cleanrl.tools.scripts import import_script
from tests.support import ROOT, doc_commands, episodes_of, train_with


def mean_return(policy):
    env, total = gym.make("Furnace-v0"), 0
    for seed in range(1000, 1030):
        obs, _ = env.reset(seed=seed)
        for _ in range(50):
            obs, reward, *_ = env.step(policy(obs).clip(0, 5000))
            total += reward
    return total / 30


@pytest.mark.slow
def test_the_page_leads_from_a_log_to_a_file_that_beats_the_operator(capsys):
    shorter = {"cleanrl/iql.py": 2000, "cleanrl/sac_continuous_action.py": 2000, "cleanrl/bc.py": 1000}
    for words in doc_commands("docs/logged-data.md")[1:]:
        if words[0] == "cleanrl":
            cli.main(words[1:])
        elif words[1] == "-m":
            furnace_log.main(words[3:])
        else:
            folder = train_with(*words[1:], "--total-timesteps", shorter[words[1]])

    assert "the columns ['kelvin', 'wanted', 'pascals'], in this order" in capsys.readouterr().out
    operator, session = mean_return(furnace), onnxruntime.InferenceSession("furnace.onnx")
    assert mean_return(lambda obs: session.run(None, {"obs": obs[None]})[0][0]) > 0.8 * operator  # both are negative
    assert np.mean([score for _, score, _ in episodes_of(folder)]) > 1.5 * operator


def test_the_commands_that_which_script_advises_are_valid():
    commands = re.findall(r"`python (cleanrl/\w+\.py) (.*?)`", (ROOT / "docs/scripts.md").read_text("utf-8"))
    assert len(commands) > 5
    for script, flags in commands:
        parse(import_script(script).Args, flags.split())
