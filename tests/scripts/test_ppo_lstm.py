import pytest
import torch

from cleanrl import ppo_atari_lstm as lstm
from cleanrl.runtime import BadInput, Envs, Run
from cleanrl.runtime.run.playing import evaluate_agent
from tests.support import checkpoint_of, crash_tiny, scalars_of, train_tiny, train_with


def set_up(env_id="tests.envs:Catch-v0", **settings):
    torch.manual_seed(0)
    args = lstm.Args(env_id=env_id, screen_size=36, hidden_size=16, lstm_size=8, num_envs=4, **settings)
    envs = Envs(lstm.make_env, args, seed=1)
    agent = lstm.Agent(envs.observation_space, envs.action_space, args).requires_grad_(False)
    agent.actor.weight *= 100  # so that the state matters to the policy
    agent.input_gates.bias += 0.5  # and a black screen leaves a state
    return args, envs, agent, lstm.Memory(args)


def test_the_cell_matches_torchs():
    torch.manual_seed(0)
    cell, x, state = torch.nn.LSTMCell(3, 5), torch.randn(2, 3), (torch.randn(2, 5), torch.randn(2, 5))
    gates = x @ cell.weight_ih.T + cell.bias_ih + state[0] @ cell.weight_hh.T + cell.bias_hh
    torch.testing.assert_close(lstm.lstm_cell(gates, state[1]), cell(x, state))


def test_replaying_rollouts_gives_the_probabilities_and_values_that_play_had():
    args, envs, agent, memory = set_up(num_steps=4)
    game_overs = []
    for _ in range(8):
        rollout, trace = lstm.play_rollout(agent.act, envs, memory, args)
        batch = lstm.make_batch(agent, agent.encode, rollout, trace, args)
        output = trace.next_state[..., :8]
        played = agent.actor(output).log_softmax(-1).gather(-1, rollout.action[..., None]).squeeze(-1)
        torch.testing.assert_close(batch.log_prob, played)
        torch.testing.assert_close(batch.value, agent.critic(output).squeeze(-1))
        assert torch.equal(memory.state, trace.next_state[-1] * ~trace.game_over[-1, :, None])
        game_overs.append(trace.game_over)
    assert any(0 < row.sum() < 4 for row in torch.cat(game_overs))


def test_a_lost_life_keeps_the_state_and_the_end_of_a_game_zeroes_it():
    args, envs, agent, memory = set_up("tests.envs:ThreeLives-v0", num_steps=6)
    rollout, trace = lstm.play_rollout(agent.act, envs, memory, args)
    assert rollout.terminated.all()
    assert trace.game_over[:, 0].tolist() == [False, False, True] * 2
    assert not memory.state.any()


def test_a_time_limit_bootstraps_with_the_state_from_before_zeroing():
    args, envs, agent, memory = set_up(num_steps=3, gamma=0.5, env_kwargs={"max_episode_steps": 2})
    rollout, trace = lstm.play_rollout(agent.act, envs, memory, args)
    batch = lstm.make_batch(agent, agent.encode, rollout, trace, args)
    state = agent.act(rollout.obs[1], agent.act(rollout.obs[0])[1])[1]
    assert rollout.truncated[1].all()
    torch.testing.assert_close((batch.advantage + batch.value)[1], 0.5 * agent.value(rollout.next_obs[1], state))


def test_ratios_are_1_before_any_step_in_every_rollout_and_minibatch():
    folder = train_tiny("ppo_atari_lstm", env_id="tests.envs:Catch-v0", learning_rate=1e-30, precision="fp32")
    assert [kl for _, kl in scalars_of(folder)["losses/old_approx_kl"]] == pytest.approx([0] * 4, abs=1e-7)


def test_evaluation_carries_the_state_through_a_game_and_no_further():
    args, _, agent, _ = set_up("tests.envs:ThreeLives-v0")
    act, is_fresh = agent.act, []

    def recording_act(obs, state, greedy):
        is_fresh.append(state is None or not state.any())
        return act(obs, state, greedy)

    agent.act = recording_act
    evaluate_agent(agent, lstm.make_env, args, episodes=11, greedy=True, seed=0)
    assert is_fresh == [True, False, False] * 11


def test_new_games_on_resume_start_from_an_empty_state(monkeypatch):
    crashed, start, _states = crash_tiny("ppo_atari_lstm", 100), Run.start, []  # a run ignores names with _
    assert checkpoint_of(crashed)["parts"]["memory"]["state"].any()

    def recording_start(run, agent, **parts):
        start(run, agent, **parts)
        _states.append(parts["memory"].state.clone())

    monkeypatch.setattr(Run, "start", recording_start)
    train_with("ppo_atari_lstm", "--resume", crashed)
    assert not _states[0].any()


def test_minibatches_must_hold_whole_envs():
    with pytest.raises(BadInput, match="must divide --num-envs 6"):
        lstm.Args(num_envs=6, num_minibatches=4)
