import gymnasium as gym
import numpy as np
import pytest
import torch

from cleanrl.q_learning import Args, drawn_on_grid, epsilon_greedy_chances, state_value
from cleanrl.runtime import BadInput
from tests.support import last_100_mean, train_tiny, train_with, weights_of


def exact_values(env_id, gamma):
    """Q by value iteration on the env's own model."""
    model = gym.make(env_id).unwrapped.P
    rows = [(s, a, *outcome) for s in model for a in model[s] for outcome in model[s][a]]
    state, action, chance, next_state, reward, terminated = map(np.array, zip(*rows, strict=True))
    q = np.zeros((len(model), len(model[0])))
    for _ in range(400):
        q, backed_up = 0 * q, chance * (reward + gamma * q.max(1)[next_state] * ~terminated)
        np.add.at(q, (state, action), backed_up)
    return q


def test_ties_share_the_greedy_chance_and_a_forbidden_action_has_none():
    q = torch.tensor([[1.0, 3, 3, -torch.inf]])
    assert epsilon_greedy_chances(q, 0.3)[0].tolist() == pytest.approx([0.1, 0.45, 0.45, 0])


@pytest.mark.parametrize(("target", "value"), [("q-learning", 3), ("sarsa", 1), ("expected-sarsa", 2.7)])
def test_the_three_targets(target, value):
    q = torch.tensor([[1.0, 3, -torch.inf]])
    assert state_value(q, torch.tensor([0]), Args(target=target, epsilon=0.3)).item() == pytest.approx(value)


def test_a_time_limit_is_no_ending():
    """Every episode is cut after one step. All moves but up lead back to the start, which is worth -1."""
    folder = train_tiny(
        "q_learning", env_id="CliffWalking-v1", env_kwargs={"max_episode_steps": 1}, gamma=0.5, epsilon=1
    )
    assert weights_of(folder)["q"][36].tolist() == pytest.approx([-1, -100.5, -1.5, -1.5], abs=1e-3)


def test_the_grid_shows_the_best_action_and_its_value():
    q = torch.tensor([[0, 0.5, 0.25, 0], [0, 0, 0, 0], [-3, 0, -2, 0], [0, 0, 0, 1.0]])
    assert drawn_on_grid(q, "FrozenLake-v1", has_masks=False).split() == ["↓0.5", "·", "↓0", "↑1"]
    assert drawn_on_grid(q, "FrozenLake-v1", has_masks=True).split() == ["↓0.5", "·", "→-2", "↑1"]


def test_an_env_without_numbered_states_is_refused():
    with pytest.raises(BadInput, match=r"Use dqn\.py"):
        train_tiny("q_learning", env_id="CartPole-v1")


@pytest.mark.slow
def test_on_the_cliff_q_learning_finds_the_edge_and_the_others_fall_less(capsys):
    flags = ["--num-envs", 4, "--total-timesteps", 16_000, "--target"]
    scores = {}
    for target in ("sarsa", "expected-sarsa", "q-learning"):
        scores[target] = last_100_mean(folder := train_with("q_learning", *flags, target))
    assert scores["q-learning"] < -35 < min(scores["sarsa"], scores["expected-sarsa"])
    assert weights_of(folder)["q"][36].max() == pytest.approx(-13, abs=1e-3)
    assert capsys.readouterr().out.splitlines()[-3].split() == [f"→{-n}" for n in range(12, 1, -1)] + ["↓-1"]


@pytest.mark.slow
@pytest.mark.parametrize(("env_id", "steps", "error"), [("FrozenLake-v1", 200_000, 0.06), ("Taxi-v4", 300_000, 1e-3)])
def test_the_values_are_those_of_value_iteration(env_id, steps, error):
    folder = train_with("q_learning", "--spec", "tuned", "--env-id", env_id, "--total-timesteps", steps)
    q = weights_of(folder)["q"].numpy()
    is_met = q.any(1)
    assert is_met.sum() == {"FrozenLake-v1": 11, "Taxi-v4": 400}[env_id]
    values = np.where(q != 0, q, -np.inf).max(1)
    assert values[is_met] == pytest.approx(exact_values(env_id, 0.95).max(1)[is_met], abs=error)
