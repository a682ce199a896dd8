import os
import signal
from contextlib import closing

import gymnasium as gym
import psutil
import pytest
import torch

from cleanrl import ppo
from cleanrl.runtime import CommonArgs, Envs, make_gym, stack_steps
from cleanrl.runtime.envs.families.gymnasium import useful_threads
from cleanrl.runtime.envs.stepping import ThreadedPlayers
from tests.envs import Counter
from tests.support import (
    assert_same_run,
    config_of,
    episodes_of,
    run_process,
    scalars_of,
    script_command,
    start_process,
    tiny_flags,
    train_tiny,
    wait_for_step,
)

COUNTER = "tests.envs:Counter-v0"


def play(envs, steps, action=None):
    episodes = []
    envs.on_episode = episodes.append
    action = torch.zeros(envs.action_shape) if action is None else action
    return stack_steps([envs.step(action) for _ in range(steps)]), episodes


@pytest.mark.parametrize("native", [False, True])
def test_every_row_is_a_real_transition(native):
    lengths = iter([3, 5])

    def make_env(args):
        if native:
            return gym.vector.SyncVectorEnv([make_copying] * 2, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        return Counter(next(lengths))

    def make_copying():  # SyncVectorEnv does not copy the final observation
        return gym.wrappers.TransformObservation(Counter(next(lengths)), lambda obs: obs.copy(), None)

    envs = Envs(make_env, CommonArgs(num_envs=2), seed=1)
    rollout, episodes = play(envs, 10)
    assert rollout.obs[..., 0].T.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]]
    assert torch.equal(rollout.next_obs, rollout.obs + 1)
    assert rollout.reward.unique().tolist() == [1]
    assert torch.equal(rollout.terminated, rollout.next_obs[..., 0] == torch.tensor([3, 5]))
    assert [episode.score for episode in episodes] == [3, 5, 3, 3, 5]
    assert all(episode.info["is_success"] for episode in episodes)
    assert envs.steps == 20


def test_episodes_that_end_together_are_all_counted():
    envs = Envs(make_gym, CommonArgs(env_id="Pendulum-v1", num_envs=2), seed=1)
    rollout, episodes = play(envs, 400)
    assert [episode.length for episode in episodes] == [200] * 4
    assert (rollout.truncated.sum(), rollout.terminated.sum()) == (4, 0)
    assert not torch.equal(rollout.next_obs[199], rollout.obs[200])


def test_scores_stay_raw_under_a_wrapper_that_changes_rewards():
    def make_env(args):
        return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TransformReward(make_gym(args), lambda r: r / 10))

    rollout, episodes = play(Envs(make_env, CommonArgs(env_id=COUNTER), seed=1), 9)
    assert rollout.reward[0].item() == pytest.approx(0.1)
    assert [episode.score for episode in episodes] == [3, 3, 3]


def test_info_reaches_the_script_and_its_final_numbers_are_logged():
    envs = Envs(make_gym, CommonArgs(env_id=COUNTER, num_envs=2), seed=1)
    play(envs, 2)
    assert (envs.info("count").tolist(), envs.infos[1]["note"]) == ([2, 2], "text")
    scalars = scalars_of(train_tiny("ppo", env_id=COUNTER))
    assert scalars["episode/is_success"][:3] == [(6, 1), (6, 1), (12, 1)]
    assert "episode/note" not in scalars


@pytest.mark.parametrize("kind", ["local", "native", pytest.param("subprocess", marks=pytest.mark.slow)])
def test_infos_go_with_the_observation_to_act_on_and_step_infos_with_the_one_reached(kind):
    def make_native(args):
        return gym.vector.SyncVectorEnv([lambda: make_gym(args)] * 2, autoreset_mode="SameStep")

    def assert_masks_fit(infos, obs):
        assert [info["action_mask"].tolist() for info in infos] == [mask_of(int(state)).tolist() for state in obs]

    mask_of, kwargs = gym.make("Taxi-v4").unwrapped.action_mask, {"max_episode_steps": 3}
    args = CommonArgs(env_id="Taxi-v4", env_kwargs=kwargs, num_envs=2, subprocess_envs=kind == "subprocess")
    make_env = make_native if kind == "native" else make_gym
    with closing(Envs(make_env, args, seed=1)) as envs:
        for _ in range(31):
            assert_masks_fit(envs.infos, envs.obs)
            step = envs.step(torch.zeros(2))
            assert_masks_fit(envs.step_infos, step.next_obs)
        state = envs.state_dict()
        envs.step(torch.ones(2))
        envs.restore(state)
        assert_masks_fit(envs.infos, envs.obs)


def test_what_only_the_last_step_reported_outlasts_the_reset():
    envs = Envs(make_gym, CommonArgs(env_id=COUNTER), seed=1)
    play(envs, 3)
    assert (envs.obs.item(), envs.info("is_success").item()) == (0, True)


def test_no_env_shares_a_stream_with_another_env_or_another_seed():
    first_observations = [Envs(make_gym, CommonArgs(num_envs=8), seed).obs for seed in range(1, 5)]
    assert len(torch.cat(first_observations).unique(dim=0)) == 32


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "width"),
    [("FrozenLake-v1", {}, 16), ("Blackjack-v1", {}, 45), ("tests.envs:Spaces-v0", {"observations": "dict"}, 7)],
)
def test_other_observation_spaces_are_flattened_final_ones_too(env_id, env_kwargs, width):
    envs = Envs(ppo.make_env, ppo.Args(env_id=env_id, env_kwargs=env_kwargs, num_envs=1), seed=1)
    rollout, episodes = play(envs, 120)
    assert episodes
    assert rollout.obs.shape == rollout.next_obs.shape == (120, 1, width)
    assert rollout.next_obs.dtype == torch.float32


@pytest.mark.parametrize("env_id", ["Acrobot-v1", "FrozenLake-v1", "LunarLanderContinuous-v3", "Hopper-v5"])
def test_episodes_in_progress_are_rebuilt_exactly(env_id):
    def make_envs():
        return Envs(lambda args: ppo.flatten_observations(make_gym(args)), CommonArgs(env_id=env_id, num_envs=2), 1)

    original, copy = make_envs(), make_envs()
    action = torch.full(original.action_shape, 0.3 if original.is_continuous else 1)
    play(original, 130, action)
    original.action_space.sample()
    assert copy.restore(original.state_dict())
    assert str([copy.action_space.sample() for _ in range(9)]) == str(
        [original.action_space.sample() for _ in range(9)]
    )
    torch.testing.assert_close(play(copy, 100, action)[0], play(original, 100, action)[0], rtol=0, atol=0)


def test_threads_step_a_large_model_exactly_as_one_thread_does():
    steps = []
    for threads in (1, 3):
        with closing(Envs(make_gym, CommonArgs(env_id="Humanoid-v5", num_envs=4, threads=threads), 1)) as envs:
            assert isinstance(envs.batch.players, ThreadedPlayers) == (threads > 1)
            step, episodes = play(envs, 45)
        steps.append((step, [(episode.env_index, episode.score) for episode in episodes]))
    assert len(steps[0][1]) >= 4
    torch.testing.assert_close(*steps, rtol=0, atol=0)


def test_small_models_and_a_users_wrappers_stay_in_one_thread():
    cartpole, hopper, ant = (make_gym(CommonArgs(env_id=name)) for name in ("CartPole-v1", "Hopper-v5", "Ant-v5"))
    envs = cartpole, hopper, gym.wrappers.TransformReward(ant, abs), ant
    assert [useful_threads(env) for env in envs] == [1, 1, 1, 4]


def test_an_episode_too_long_to_remember_starts_anew(monkeypatch):
    monkeypatch.setattr("cleanrl.runtime.envs.stepping.MAX_REMEMBERED_ACTIONS", 5)
    args = CommonArgs(env_id=COUNTER, env_kwargs={"length": 100})
    with closing(Envs(make_gym, args, 1)) as original, closing(Envs(make_gym, args, 1)) as copy:
        play(original, 6)
        assert not copy.restore(original.state_dict())
        assert (copy.obs.item(), copy.steps) == (0, 6)


def test_subprocesses_give_the_same_run_and_survive_a_ctrl_c_to_the_whole_group():
    settings = {"env_id": COUNTER, "env_kwargs": {"length": 7}, "total_timesteps": 3200, "run_dir": "remote"}
    command = script_command("ppo", *tiny_flags("ppo", subprocess_envs=True, **settings))
    process = start_process(command)
    wait_for_step(process, "remote", 100)
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert config_of("remote")["status"] == "interrupted"
    workers = {int(pid) for _, pid in scalars_of("remote")["episode/pid"]}
    assert len(workers) == 2
    assert workers <= {child.pid for child in children}
    assert not any(map(psutil.pid_exists, workers))

    train_tiny("ppo", subprocess_envs=False, **settings)
    assert_same_run("remote", train_tiny("ppo", **settings | {"run_dir": "local"}))


def test_envs_that_share_processes_give_the_same_run():
    settings = {"env_id": COUNTER, "env_kwargs": {"length": 7}, "num_envs": 3, "total_timesteps": 96}
    remote = train_tiny("ppo", subprocess_envs=True, env_processes=2, **settings)
    assert len({pid for _, pid in scalars_of(remote)["episode/pid"]}) == 2
    assert_same_run(remote, train_tiny("ppo", **settings))


def test_a_worker_that_raises_ends_the_run_without_a_hang():
    flags = tiny_flags("ppo", env_id=COUNTER, env_kwargs={"breaks": "step", "at": 20}, num_envs=1, run_dir="run")
    result = run_process(script_command("ppo", *flags, "--subprocess-envs"))
    assert result.returncode == 1
    assert "the simulator broke" in result.stderr
    assert (config_of("run")["status"], len(episodes_of("run"))) == ("failed", 6)
    assert not psutil.pid_exists(int(scalars_of("run")["episode/pid"][0][1]))
