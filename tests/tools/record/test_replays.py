import numpy as np
import pytest

from cleanrl.runtime import BadInput
from cleanrl.runtime.tensorfiles import load_tensors, save_tensors
from tests.support import episodes_of, train_tiny

SHORT = {"total_timesteps": 120, "learning_starts": 112}


def test_episodes_are_those_that_the_run_logged(record):
    folder = train_tiny("dqn", **SHORT)
    dataset, logged = record(f"replay {folder}"), [length for _, _, length in episodes_of(folder)]
    assert [len(episode) for episode in dataset][: len(logged)] == logged
    assert dataset.total_steps == 120
    for episode in dataset:
        has_fallen = abs(episode.observations[-1, 2]) > 0.2094
        assert (episode.terminations[-1], episode.truncations[-1]) == (has_fallen, not has_fallen)


def test_a_full_ring_gives_actions_in_the_envs_bounds(record):
    """Each of two envs has played 60 steps, in episodes of 25. The ring holds their last 46 and 47."""
    folder = train_tiny("sac_continuous_action", **SHORT, buffer_size=93, checkpoint_frequency=40)
    dataset = record(f"replay {folder}")
    assert [len(episode) for episode in dataset] == [11, 12, 25, 25, 10, 10]
    for episode in dataset:
        _, sin, speed = episode.observations.T
        expected_speed = (speed[:-1] + (15 * sin[:-1] + 3 * episode.actions[:, 0]) * 0.05).clip(-8, 8)
        np.testing.assert_allclose(speed[1:], expected_speed, atol=1e-4)
        assert episode.truncations[-1]


def test_a_cut_ends_every_envs_episode(record):
    folder = train_tiny("sac_continuous_action", **SHORT)
    checkpoint = load_tensors(folder / "checkpoint.pt")
    checkpoint["parts"]["replay"]["cuts"] = [110]
    save_tensors(folder / "checkpoint.pt", checkpoint)
    assert [len(episode) for episode in record(f"replay {folder}")] == [25] * 4 + [5] * 4


def test_a_mask_is_left_out(record):
    dataset = record(f"replay {train_tiny('ddqn_per', env_id='Taxi-v4', **SHORT)}")
    assert dataset.observation_space.shape == (500,)
    assert dataset[0].observations.sum(1).tolist() == [1] * 61
    with pytest.raises(BadInput, match="action masks"):
        train_tiny("bc", dataset="made-v0", env_id="no-env")


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ("dqn", {"keep_replay": False}, "holds no replay"),
        ("dqn_atari", {"env_id": "tests.envs:Catch-v0"}, "frames"),
        ("dqn", {"wrappers": "gymnasium.wrappers:NormalizeReward"}, "rewards are not the env's own"),
    ],
)
def test_what_cannot_be_recovered_is_refused(refusal, script, settings, message):
    assert message in refusal(f"replay {train_tiny(script, **SHORT, **settings)}")
