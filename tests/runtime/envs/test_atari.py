import numpy as np
import pytest
import torch

from cleanrl import ppo_atari
from cleanrl.runtime import BadInput, Envs, stack_steps
from tests.support import config_of, train_tiny


def games(**settings):
    args = ppo_atari.Args(**{"num_envs": 2, "threads": 1} | settings)
    envs, episodes = Envs(ppo_atari.make_env, args, seed=1), []
    envs.on_episode = episodes.append
    return envs, args, episodes


def learner_rollout(envs, args, steps, action=0):
    return stack_steps([ppo_atari.learner_step(envs, torch.full((args.num_envs,), action), args) for _ in range(steps)])


@pytest.mark.parametrize(
    ("env_id", "sticky", "noops"), [("ALE/Pong-v5", 0.25, 0), ("PongNoFrameskip-v4", 0, 30), ("Pong-v4", 0, 30)]
)
def test_a_step_is_four_frames_and_the_protocol_is_recorded(env_id, sticky, noops):
    envs, args, _ = games(env_id=env_id)
    assert (envs.obs.shape, envs.obs.dtype) == ((2, 4, 84, 84), torch.uint8)
    learner_rollout(envs, args, 1)
    before = envs.info("episode_frame_number")
    learner_rollout(envs, args, 1)
    assert (envs.info("episode_frame_number") - before).tolist() == [4, 4]
    protocol = envs.metadata["protocol"]
    assert (protocol["sticky_action_probability"], protocol["noop_max"]) == (sticky, noops)
    assert protocol["max_episode_frames"] == 108_000


def test_the_run_keeps_its_protocol_and_its_true_id():
    folder = train_tiny("ppo_atari", sticky_action_probability=0.1)
    assert folder.name.startswith("ALE-Pong-v5__ppo_atari__1__")
    assert config_of(folder)["settings"]["env_id"] == "ALE/Pong-v5"
    assert config_of(folder)["resolved"]["protocol"]["sticky_action_probability"] == 0.1


def test_the_learner_sees_signs_and_lives_and_the_log_sees_the_game():
    envs, args, episodes = games(env_id="tests.envs:ThreeLives-v0", num_envs=1)
    rollout = learner_rollout(envs, args, 3)
    assert rollout.reward.flatten().tolist() == [1, 1, 1]
    assert rollout.terminated.all()
    assert [(episode.score, episode.length) for episode in episodes] == [(100, 3)]

    envs, args, _ = games(
        env_id="tests.envs:ThreeLives-v0", num_envs=1, clip_rewards=False, terminal_on_life_loss=False
    )
    rollout = learner_rollout(envs, args, 3)
    assert rollout.reward.flatten().tolist() == [10, 20, 70]
    assert rollout.terminated.flatten().tolist() == [False, False, True]


def test_a_real_game_has_one_ending_for_each_life_and_one_raw_score():
    envs, args, episodes = games(env_id="ALE/SpaceInvaders-v5", num_envs=1)
    steps = []
    while not episodes:
        steps.append(ppo_atari.learner_step(envs, torch.tensor([1]), args))
    rollout = stack_steps(steps)
    assert rollout.terminated.sum() == 3
    assert rollout.reward.max() == 1
    assert episodes[0].score >= 5 * rollout.reward.sum()  # no invader is worth less


def test_a_score_does_not_leak_across_a_time_limit():
    envs, args, episodes = games(max_episode_frames=600, sticky_action_probability=0, noop_max=0, num_envs=1)
    rollout = learner_rollout(envs, args, 450)
    first = rollout.reward[:150].sum().item()
    assert first < 0
    assert [(episode.score, episode.length) for episode in episodes] == [(first, 150)] * 3
    assert (rollout.truncated.sum(), rollout.terminated.sum()) == (3, 0)
    # The true last stack goes on from the one before; the next game's starts blank.
    assert torch.equal(rollout.next_obs[149, 0, :3], rollout.obs[149, 0, 1:])
    assert not rollout.obs[150, 0, :3].any()


def test_the_filmed_twin_plays_the_same_game():
    envs, _, _ = games(env_id="ALE/Breakout-v5", num_envs=1, env_kwargs={"render_mode": "rgb_array"})
    twin = envs.batch.env.twin
    generator, twin_step, twin_lives = torch.Generator().manual_seed(0), twin.step, []

    def recording_step(actions):
        result = twin_step(actions)
        twin_lives.append(int(result[4]["lives"][0]))
        return result

    twin.step, lives = recording_step, []
    for _ in range(150):
        envs.step(torch.randint(4, (1,), generator=generator))
        lives.append(envs.info("lives").item())
    assert lives == twin_lives
    assert len(set(lives)) > 2
    assert (envs.batch.render().shape, envs.batch.render().dtype) == ((210, 160, 3), np.uint8)


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [({"episodic_life": True}, "--terminal-on-life-loss"), ({"frameskip": 1}, "--frame-skip"), ({"mode": 1}, "no")],
)
def test_options_that_would_bypass_the_flags_are_refused(env_kwargs, message):
    with pytest.raises(BadInput, match=message):
        games(env_kwargs=env_kwargs)
