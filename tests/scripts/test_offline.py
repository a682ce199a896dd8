"""bc.py, iql.py, td3_bc_continuous_action.py and rlpd_continuous_action.py."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from cleanrl import bc, iql
from cleanrl import rlpd_continuous_action as rlpd
from cleanrl import td3_bc_continuous_action as td3_bc
from cleanrl.runtime import BadInput, Run, Step, Units, parse
from cleanrl.tools import cli
from cleanrl.tools.evaluate import Options, evaluate
from cleanrl.tools.loading import load_agent
from cleanrl.tools.scripts import import_script
from tests.datasets import random_dataset, write_dataset
from tests.support import (
    OFFLINE,
    assert_same_run,
    checkpoint_of,
    config_of,
    crash_tiny,
    scalars_of,
    tiny_env,
    train_tiny,
    train_with,
)

STATES = Box(0, 1, (2,))
FAST = {"env_id": "no-env", "total_timesteps": 300, "learning_rate": 0.01, "batch_size": 64}


def bandit(space, actions, rewards):
    """Episodes of one step, all from one state."""
    episodes = [([[0, 1], [1, 0]], [action], [reward], True) for action, reward in zip(actions, rewards, strict=True)]
    return write_dataset("data", STATES, space, episodes * 4)


def greedy_action(folder):
    return load_agent(folder).predict(np.array([0, 1]))[0]


def test_the_best_share_is_by_return_and_never_empty():
    returns = torch.tensor([3.0, -1, 7, 5, 0])
    assert [bc.best_episodes(returns, share).tolist() for share in (0.4, 0.01)] == [[2, 3], [2]]


@pytest.mark.parametrize("shaped_for", ["sac", "ppo"])
@pytest.mark.parametrize(("share", "expected"), [(1, 120), (0.25, 180)])
def test_a_clone_takes_the_mean_of_the_actions_that_it_is_shown(shaped_for, share, expected):
    data = bandit(Box(100, 200, (1,)), [[100], [100], [100], [180]], [0, 0, 0, 1])
    folder = train_tiny("bc", dataset=data, best_share=share, held_out=0, shaped_for=shaped_for, **FAST)
    assert greedy_action(folder) == pytest.approx([expected], abs=2)


def test_bc_takes_the_commonest_choice_and_iql_the_best():
    data = bandit(Discrete(3, start=5), [5, 5, 5, 7], [0, 0, 0, 1])
    assert greedy_action(train_tiny("bc", dataset=data, **FAST)) == 5
    assert greedy_action(train_tiny("iql", dataset=data, tau=0.1, **FAST)) == 7


def test_iqls_losses():
    assert iql.expectile_loss(torch.tensor([2.0, -1]), 0.7) == pytest.approx((0.7 * 4 + 0.3 * 1) / 2)
    loss = iql.weighted_cloning_loss(torch.tensor([-1.0, -2]), torch.tensor([0.5, 9]), beta=2)
    assert loss == pytest.approx((math.e + 2 * 100) / 2)


def test_iql_values_a_state_at_the_expectile_of_its_actions():
    """Q is 0 or 1 with equal chance, so 0.9 (1 - V) = 0.1 V."""
    data = bandit(Discrete(2), [0, 1], [0, 1])
    folder = train_tiny("iql", dataset=data, expectile=0.9, held_out=0, tau=0.1, **FAST | {"learning_rate": 0.003})
    state_critic = iql.relu_network(2, 32, 1)
    state_critic.load_state_dict(checkpoint_of(folder)["parts"]["state_critic"])
    assert state_critic(torch.tensor([0.0, 1])).item() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(("rewards", "scale"), [([1.0, 2, 3, 0], 3 / 6), ([1.0, 1, 1, 3], 10 / 2), ([0.0] * 4, 1)])
def test_iql_scales_the_spread_of_returns_to_the_longest_episode_within_a_limit(rewards, scale):
    layout = {"episode_of": torch.tensor([0, 0, 0, 1]), "lengths": torch.tensor([3, 1])}
    data = SimpleNamespace(units=Units(), reward=torch.tensor(rewards), returns=torch.zeros(2).double(), **layout)
    assert iql.scale_of_rewards(data) == scale


def test_td3_bcs_actor_loss_averages_the_distance_and_divides_by_the_size_of_q():
    q, action = torch.tensor([30.0, -10], requires_grad=True), torch.tensor([[1.0, 0], [0, 0]])
    loss, _ = td3_bc.anchored_actor_loss(q, action, torch.zeros(2, 2), alpha=2.5)
    assert loss.item() == pytest.approx(0.25 - 2.5 * 10 / 20)
    assert torch.autograd.grad(loss, q)[0].tolist() == pytest.approx([-2.5 / 40] * 2)


def test_rebracs_penalty_sums_over_the_actions_dimensions():
    values = td3_bc.penalised_values(
        torch.tensor([[5.0], [7]]), torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 1]]), 0.5
    )
    assert values.tolist() == [[4], [6]]


def test_rebracs_target_meets_the_next_action_of_the_same_episode(monkeypatch):
    episodes = [([[0, 0]] * 4, [[0.1], [0.2], [0.3]], [0] * 3, False), ([[0, 0]] * 3, [[-0.9], [0.5]], [0] * 2, False)]
    seen, penalised = set(), td3_bc.penalised_values

    def noting(next_q, next_action, logged, penalty):
        seen.update(round(action, 3) for action in logged.flatten().tolist())
        return penalised(next_q, next_action, logged, penalty)

    monkeypatch.setattr(td3_bc, "penalised_values", noting)
    rebrac = {"target_penalty": 0.1, "hidden_layers": 3, "layer_norm": True, "cautious_actor": True}
    data = write_dataset("data", STATES, Box(-1, 1, (1,)), episodes)
    folder = train_tiny("td3_bc_continuous_action", dataset=data, env_id="no-env", total_timesteps=8, **rebrac)
    assert seen == {0.2, 0.3, 0.5}
    assert "twins.0.8.weight" in checkpoint_of(folder)["parts"]["critics"]


def test_rlpd_takes_half_of_a_batch_from_the_data_and_brings_its_actions_to_the_actors_scale():
    def source(action):
        return SimpleNamespace(sample=lambda count: Step(*[torch.full((count, 1), action)] * 6))

    args = rlpd.Args(batch_size=4)
    agent = rlpd.Agent(STATES, Box(0, 10, (1,)), args)
    assert rlpd.mixed_batch(agent, source(0.25), source(7.5), args).action.flatten().tolist() == [0.25, 0.25, 0.5, 0.5]


def test_rlpds_actor_climbs_the_mean_of_all_critics():
    assert rlpd.ensemble_actor_loss(torch.tensor([[1.0], [2], [6]]), torch.tensor([-2.0]), torch.tensor(0.5)) == -4


def test_rlpd_draws_the_targets_critics_anew_and_needs_no_data_without_a_share(monkeypatch):
    seen, soft_target = [], rlpd.soft_target
    monkeypatch.setattr(rlpd, "soft_target", lambda *given: seen.append(given) or soft_target(*given))
    monkeypatch.setattr(rlpd.Critics, "forward", lambda critics, obs, action: numbered(critics, action))

    def numbered(critics, action):
        return torch.arange(4.0)[:, None] + 0 * (action.sum(-1) + next(critics.parameters()).sum())

    train_tiny("rlpd_continuous_action", n_critics=4, dataset="", data_share=0, step_cost=100, entropy_in_target=False)
    assert len({frozenset(next_q[:, 0].tolist()) for _, _, next_q, *_ in seen}) == 6
    assert all(reward.max() <= -100 and alpha == 0 for reward, *_, alpha in seen)


@pytest.mark.parametrize("script", OFFLINE)
def test_with_no_env_a_run_logs_a_held_out_loss_resumes_and_is_played_later(script, capsys):
    env = tiny_env(script)
    settings = {"env_id": "no-env", "dataset": random_dataset(**env), "total_timesteps": 96}
    folder = train_with(script, "--resume", crash_tiny(script, 80, **settings))
    assert "Not tested on a simulator, 96 updates" in capsys.readouterr().out
    assert [step for step, _ in scalars_of(folder)["losses/held_out_loss"]] == [32, 64, 96]
    assert_same_run(folder, train_tiny(script, **settings | env, log_frequency=7))  # neither of the two teaches it
    with pytest.raises(BadInput, match="name a simulator with --env-id"):
        evaluate(Options(str(folder)))
    assert len(evaluate(Options(str(folder), episodes=2, env_id=env["env_id"], random_episodes=0))["returns"]) == 2
    with pytest.raises(BadInput, match="--eval-frequency needs a simulator"):
        train_tiny(script, **settings, eval_frequency=10)


def test_a_report_draws_the_evaluations_against_updates_and_scores_the_last(monkeypatch):
    from cleanrl.tools.report import command

    labels, line_figure = [], command.line_figure
    monkeypatch.setattr(command, "line_figure", lambda *given: labels.append(given[2]) or line_figure(*given))
    folder = train_tiny("bc", total_timesteps=50, eval_frequency=20, eval_episodes=2)
    cli.main(["report", str(folder), "--out", "report"])
    steps, scores = zip(*scalars_of(folder)["eval/episodic_return"], strict=True)
    assert (labels[0], steps) == ("Updates", (20, 40, 50))
    rows = [row.split(",") for row in Path("report/curves_steps.csv").read_text().splitlines()[1:]]
    assert [float(cell) for row in (rows[0], rows[-1]) for cell in row[2:4]] == [20, scores[0], 50, scores[-1]]


CLONES = [("ppo", "ppo"), ("ppo_continuous_action", "ppo"), ("sac", "sac"), ("sac_continuous_action", "sac")]


@pytest.mark.parametrize(("script", "shaped_for"), CLONES)
def test_a_run_starts_with_exactly_the_clones_actions_and_deviation(script, shaped_for, monkeypatch):
    env = {"env_id": "benchmark.plants:Furnace-v0"} if "continuous" in script else tiny_env(script)
    clone = train_tiny("bc", shaped_for=shaped_for, total_timesteps=32, eval_episodes=1, **env)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "has_budget", lambda *_: False)
        started = train_with(script, "--init-from", clone, "--device", "cpu")
    ours, theirs = load_agent(started), load_agent(clone)
    obs = theirs.units.obs_offset + theirs.units.obs_scale * torch.randn(50, 1)
    torch.testing.assert_close(ours.act(obs, None, True)[0], theirs.act(obs, None, True)[0])
    if "continuous" in script:
        assert ours.act(theirs.units.obs_offset.expand(2000, -1))[0].std() == pytest.approx(0.1 * 2500, rel=0.2)
    assert config_of(started)["settings"].items() >= import_script(script).Args.traits.after_cloning.items()


def test_a_spec_does_not_undo_the_care_after_cloning_but_a_flag_does(short_run):
    Path("spec.toml").write_text("policy_lr = 0.01\nlearning_starts = 999\ntau = 0.5")
    flags = ["--init-from", str(short_run("bc")), "--spec", "spec.toml", "--learning-starts", "7"]
    args = parse(import_script("sac").Args, flags)
    assert (args.policy_lr, args.learning_starts, args.tau) == (3e-5, 7, 0.5)


@pytest.mark.parametrize("prize", [1e-3, 1e5])
def test_rlpd_converts_rewards_by_a_prize_that_only_the_data_show(prize):
    wrappers = "gymnasium.wrappers:ClipReward(0, 0)"
    data = write_dataset("data", Box(-8, 8, (3,)), Box(-2, 2, (1,)), [([[0, 0, 0]] * 3, [[0]] * 2, [0, prize], True)])
    folder = train_tiny("rlpd_continuous_action", dataset=data, wrappers=wrappers, total_timesteps=72)
    assert load_agent(folder).units.reward(torch.tensor(prize)) == pytest.approx(10)


@pytest.mark.parametrize("script", ["sac", "sac_continuous_action"])
def test_sacs_actor_waits_for_its_critics(script):
    folder = train_tiny(script, actor_starts=200, total_timesteps=198)
    parts = checkpoint_of(folder)["parts"]
    assert parts["actor_optimizer"]["steps"] == 0 < parts["critic_optimizer"]["steps"]


@pytest.mark.parametrize(
    ("script", "message"), [("ppo", "Clone again for ppo"), ("dqn", "cannot start from a run of bc")]
)
def test_a_clone_of_another_shape_is_refused(script, message, short_run):
    with pytest.raises(BadInput, match=message):
        train_with(script, "--init-from", short_run("bc"))
    assert not Path("runs").exists()
