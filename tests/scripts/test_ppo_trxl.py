import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

from cleanrl import ppo_trxl
from cleanrl.ppo_trxl import Agent, Args
from tests.support import scalars_of, train_tiny


def make_agent(**settings):
    torch.manual_seed(0)
    return Agent(Box(-1, 1, (3,)), Discrete(2), Args(trxl_dim=16, trxl_memory_length=4, **settings))


def step_by_step(agent, obs, ended):
    """The features, the positions, and the state before each step, env by env."""
    state, columns = torch.zeros(len(obs), agent.state_size), []
    for t in range(obs.shape[1]):
        features, next_state = agent.advance(obs[:, t], state)
        columns.append((features, state[:, -1], state))
        state = next_state * ~ended[:, t, None]
    return [torch.stack(column, 1) for column in zip(*columns, strict=True)]


@pytest.mark.parametrize("encoding", ["absolute", "learned", "none"])
@pytest.mark.parametrize("start", [0, 9])
def test_the_batched_pass_gives_what_acting_gave(encoding, start):
    agent = make_agent(trxl_positional_encoding=encoding)
    obs, ended = torch.randn(5, 30, 3), torch.rand(5, 30) < 0.1
    features, position, states = step_by_step(agent, obs, ended)
    batched, _ = agent(obs[:, start:], position[:, start:], states[:, start])
    torch.testing.assert_close(batched, features[:, start:], atol=1e-5, rtol=0)


def steps_that_reach(agent, position, last):
    obs, state = torch.randn(2, len(position), 3, requires_grad=True), torch.randn(2, agent.state_size)
    features, _ = agent(obs, torch.tensor([position] * 2).float(), state.requires_grad_())
    features[0, last, 0].backward()
    assert not obs.grad[1].any()  # another env
    return obs.grad[0].any(-1).nonzero().flatten().tolist(), bool(state.grad.any())


def test_nothing_leaks_from_another_episode_or_from_the_future():
    position = [7, 8, 0, 1, 2, 3, 0, 1]
    assert steps_that_reach(make_agent(), position, last=1) == ([0, 1], True)
    assert steps_that_reach(make_agent(), position, last=4) == ([2, 3, 4], False)
    assert steps_that_reach(make_agent(), position, last=6) == ([6], False)


@pytest.mark.parametrize("layers", [1, 2])
def test_each_layer_reaches_one_window_further_back(layers):
    reached, _ = steps_that_reach(make_agent(trxl_num_layers=layers), list(range(12)), last=11)
    assert reached == list(range(11 - 4 * layers, 12))


def test_the_waves_of_a_position():
    expected = [math.sin(2), math.sin(0.02), math.cos(2), math.cos(0.02)]
    assert ppo_trxl.position_waves(torch.tensor(2.0), 4).tolist() == pytest.approx(expected)


def test_the_schedules_stop_at_their_last_values():
    assert [ppo_trxl.annealed(3, 1, step, Args(anneal_steps=10)) for step in (0, 5, 10, 99)] == [3, 2, 1, 1]


def test_an_update_sees_the_probabilities_that_acting_drew_from(monkeypatch):
    drawn, assessed = [], []
    noise, make_batch = ppo_trxl.add_gumbel_noise, ppo_trxl.make_batch
    monkeypatch.setattr(ppo_trxl, "add_gumbel_noise", lambda logits: drawn.append(logits) or noise(logits))
    monkeypatch.setattr(ppo_trxl, "make_batch", lambda *given: assessed.append(make_batch(*given)) or assessed[-1])
    folder = train_tiny("ppo_trxl", init_lr=0.03, final_lr=0, convert_units=False, reconstruction_coef=1)
    # The memory at a rollout's start is from older weights, in acting and in the update alike.
    action, log_prob = (torch.cat([getattr(batch, name) for batch in assessed], 1) for name in ("action", "log_prob"))
    expected = torch.stack(drawn, 1).log_softmax(-1).take_along_dim(action[..., None], -1)[..., 0]
    torch.testing.assert_close(log_prob, expected, atol=1e-5, rtol=0)
    first, *_, last = (loss for _, loss in scalars_of(folder)["losses/reconstruction_loss"])
    assert last < first
