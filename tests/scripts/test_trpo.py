import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Normal, kl_divergence

from cleanrl import trpo_continuous_action as trpo
from tests.support import scalars_of, train_tiny


def test_the_kl_runs_from_the_old_policy_to_the_new():
    old_mean, old_log_std, mean, log_std = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))
    expected = kl_divergence(Normal(old_mean, old_log_std.exp()), Normal(mean, log_std.exp())).sum(-1).mean()
    assert trpo.gaussian_kl(old_mean, old_log_std, mean, log_std) == pytest.approx(expected.item(), rel=1e-5)


def test_conjugate_gradients_solve_a_system_in_as_many_steps_as_it_has_rows():
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    for steps in (2, 50):
        assert trpo.conjugate_gradients(matrix.mv, torch.tensor([1.0, 2]), steps) == pytest.approx([1 / 11, 7 / 11])


@pytest.mark.parametrize(("gradient", "expected"), [([1.0, 1], [0.2 / 5**0.5, 0.05 / 5**0.5]), ([0.0, 0], [0, 0])])
def test_the_step_divides_the_gradient_by_the_curvature_and_reaches_the_regions_edge(gradient, expected):
    x = nn.Parameter(torch.zeros(2))
    kl = 0.5 * (torch.tensor([0.9, 3.9]) * x**2).sum()  # 1 and 4 with the damping
    step = trpo.natural_step(x @ torch.tensor(gradient), kl, [x], 0.005, trpo.Args())
    assert step.tolist() == pytest.approx(expected)


def agent_and_batch(args):
    torch.manual_seed(0)
    agent, obs = trpo.Agent(Box(-1, 1, (3,)), Box(-1, 1, (2,), np.float32), args), torch.randn(64, 3)
    action = agent.sample(obs).detach()
    return agent, trpo.Batch(obs, action, torch.zeros(64), -action.square().sum(-1))


def test_a_step_that_is_too_long_is_shortened_into_the_region():
    metrics = trpo.trust_region_update(*agent_and_batch(args := trpo.Args()), 2, args)
    assert 0 < metrics["charts/step_share"] < 1
    assert 0.5 < metrics["losses/kl"] < 2 and metrics["losses/policy_loss"] < 0


def test_if_no_length_will_do_the_policy_stays():
    agent, batch = agent_and_batch(args := trpo.Args(line_search_steps=1))
    before = nn.utils.parameters_to_vector(agent.parameters())
    assert trpo.trust_region_update(agent, batch, 2, args)["charts/step_share"] == 0
    assert torch.equal(nn.utils.parameters_to_vector(agent.parameters()), before)


def test_an_annealed_region_shrinks_with_the_budget():
    folder = train_tiny("trpo_continuous_action", anneal_kl=True, target_kl=0.04)
    for (_, kl), region in zip(scalars_of(folder)["losses/kl"], [0.04, 0.03, 0.02, 0.01], strict=True):
        assert region / 2 < kl < region
