import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from cleanrl.runtime import BadInput
from cleanrl.tools.loading import load_agent
from tests.support import train_tiny

RULES = """
def balance(obs): return int(obs[2] + obs[3] > 0)
def rest(obs): return 0
def shove(obs): return [7.0]
def third(obs): return 2
"""


@pytest.fixture(autouse=True)
def rules(monkeypatch):
    Path("my_rules.py").write_text(RULES)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_rules", None)


def pendulum_rewards(episode):
    cos, sin, speed = episode.observations[:-1].T
    return -(np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * episode.actions[:, 0] ** 2)


def test_a_rule_gives_exactly_the_steps_asked_for(record):
    dataset = record("rule my_rules:balance --env-id CartPole-v1 --env-kwargs max_episode_steps=20 --steps 50")
    assert [len(episode) for episode in dataset] == [20, 20, 10]
    for episode in dataset:
        assert episode.actions.tolist() == [int(obs[2] + obs[3] > 0) for obs in episode.observations[:-1]]
        assert episode.truncations[-1] and not episode.terminations.any()


@pytest.mark.parametrize("source", ["rule", "run"])
def test_data_from_an_env_with_masks_trains_only_if_they_may_be_ignored(record, source):
    player = "my_rules:rest --env-id Taxi-v4" if source == "rule" else train_tiny("ppo", env_id="Taxi-v4")
    record(f"{source} {player} --steps 20")
    with pytest.raises(BadInput, match="action masks"):
        train_tiny("bc", dataset="made-v0", env_id="no-env")
    assert (train_tiny("bc", dataset="made-v0", env_id="no-env", action_masks=False) / "model.safetensors").exists()


def test_a_fall_is_a_termination_and_the_seed_decides(record):
    command = "rule my_rules:rest --env-id CartPole-v1 --episodes 2 --seed"
    first, again, other = (record(f"{command} {seed}", f"set{n}")[1] for n, seed in enumerate((1, 1, 2)))
    assert first.terminations[-1] and not first.truncations.any() and abs(first.observations[-1, 2]) > 0.2
    assert first.observations.tolist() == again.observations.tolist() != other.observations.tolist()


def test_noise_is_a_share_of_half_the_range_or_a_chance(record):
    (episode,) = record("rule my_rules:rest --env-id Pendulum-v1 --episodes 1 --noise 0.1")
    assert episode.actions.std() == pytest.approx(0.2, rel=0.15)
    np.testing.assert_allclose(episode.rewards, pendulum_rewards(episode), atol=1e-4)
    (episode,) = record("rule my_rules:shove --env-id Pendulum-v1 --steps 30 --noise 0.1", "clipped")
    assert episode.actions.min() < episode.actions.max() == 2
    dataset = record("rule my_rules:rest --env-id MountainCar-v0 --steps 1e3 --noise 0.3", "discrete")
    assert np.mean([episode.actions != 0 for episode in dataset]) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("my_rules:third", "returned 2, which is no action of this env"),
        ("my_rules:balanse", "Did you mean balance?"),
        ("my_rules.py", "module:function"),
        ("my_rules:rest --noise 2", "a chance, from 0 to 1"),
    ],
)
def test_a_bad_rule_is_refused(refusal, words, message):
    assert message in refusal(f"rule {words} --env-id CartPole-v1 --episodes 1")


def test_a_run_gives_the_envs_own_observations_and_its_agents_actions(record):
    folder = train_tiny("ppo", env_id="Blackjack-v1", total_timesteps=64)
    dataset, agent = record(f"run {folder} --episodes 5 --greedy"), load_agent(folder)
    assert (dataset.observation_space, len(dataset)) == (gym.make("Blackjack-v1").observation_space, 5)
    for episode in dataset:
        seen = list(zip(*episode.observations, strict=True))
        assert episode.actions.tolist() == [agent.predict(obs)[0] for obs in seen[:-1]]


def test_a_run_gives_raw_rewards_and_the_actions_that_the_env_got(record):
    folder = train_tiny("ppo_continuous_action", total_timesteps=64, wrappers="gymnasium.wrappers:NormalizeReward")
    dataset = record(f"run {folder} --steps 60")
    assert [len(episode) for episode in dataset] == [25, 25, 10]
    for episode in dataset:
        np.testing.assert_allclose(episode.rewards, pendulum_rewards(episode), atol=1e-4)


def test_a_run_on_images_gives_them_as_the_env_drew_them(record):
    folder = train_tiny("dqn_atari", env_id="tests.envs:Catch-v0", total_timesteps=72)
    (episode,) = record(f"run {folder} --episodes 1")
    assert episode.observations.shape == (len(episode) + 1, 6, 6, 3)
    assert episode.observations[0, 5, 2].tolist() == [255, 255, 255]
