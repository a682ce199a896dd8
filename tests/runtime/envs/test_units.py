"""Observations and rewards of any size."""

import numpy as np
import onnxruntime
import pytest
import torch

from benchmark.checks.units import compare_systems
from cleanrl.runtime import Step, Units
from cleanrl.runtime.envs.units import REWARD_BUFFERS, observation_conversion, reward_conversion
from cleanrl.runtime.errors import Failure
from cleanrl.tools import cli
from cleanrl.tools.evaluate import Options, evaluate, in_words
from cleanrl.tools.loading import load_agent
from tests.support import (
    SCRIPTS,
    assert_same_final_state,
    assert_same_run,
    crash_tiny,
    edited_copy,
    episodes_of,
    family_of,
    train_tiny,
    train_with,
    weights_of,
)

FOR_VECTORS = [script for script in SCRIPTS if family_of(script) not in ("pixel", "game", "table")]
LEARNS = {"total_timesteps": 1536, "learning_rate": 0.01, "num_envs": 4, "num_steps": 16}
HUGE = {"offset": 1000, "pay": 1e4, "wage": 1e6}


def odd(name, **env_kwargs):
    return {"env_id": f"tests.odd_envs:{name}", "env_kwargs": env_kwargs}


def furnace(script, units):
    env_kwargs = {"units": units, "form": family_of(script), "max_episode_steps": 10}
    return {"env_id": "benchmark.plants:FurnaceInUnits-v0", "env_kwargs": env_kwargs, "total_timesteps": 128}


def units_with(**values):
    units = Units()
    units.keep(**values)
    return units


def test_columns_are_standardised_but_flags_and_rounding_noise_stay():
    rows = np.array([[1000, 1e-6, 0, 5e4, 1e-17, 2], [1004, 3e-6, 1, 5e4, -1e-17, 3e38]])
    offset, scale = observation_conversion(rows)
    np.testing.assert_allclose([offset, scale], [[1002, 2e-6, 0, 5e4, 0, 2], [2, 1e-6, 1, 5e4, 1, 2]])


@pytest.mark.parametrize(
    ("column", "is_converted"),
    [
        ([-8, 8], False),
        ([0.5, 0.53], False),
        ([7, 7], False),
        ([0, 1e-17], False),
        ([-50, 50], True),
        ([300, 300], True),
        ([0, 1e-4], True),
        ([1, 1.0001], True),
        ([1, 3e38], True),
        ([12, 12.1], True),
    ],
)
def test_one_odd_column_is_enough(column, is_converted):
    assert bool(observation_conversion(np.array([column, [-1, 1]], float).T)) == is_converted


def test_far_observations_grow_as_a_logarithm_and_stay_finite():
    converted = units_with(obs_offset=[10], obs_scale=[0.5])(torch.tensor([[10.0], [8], [17], [1e9], [-3e38]]))
    np.testing.assert_allclose(converted[:, 0], [0, -4, 4 + np.arcsinh(10), 4 + np.arcsinh(1e5 - 4), -4], rtol=1e-6)


@pytest.mark.parametrize(
    ("rewards", "factor", "expected"),
    [
        ([1, 1], 1, ()),
        ([-100] + [1] * 99, 1, ()),
        ([1, 0], 1e-6, ()),
        ([-3e6, 3e6], 1e-6, ()),  # the user's flag converts them already
        ([-3e6, 3e6], 1, (0, 3e6, 3e6, 3e6)),
        ([-3e6, 3e6], 1e-3, (0, 3e3, 3e3, np.inf)),
        ([998, 1000, 1000, 1000], 1, (1000, 1, 999.5, 1000)),
        ([25, 25, 25, 24.98], 1, (25, 0.01, 1, 25)),
    ],
)
def test_what_becomes_of_rewards(rewards, factor, expected):
    assert reward_conversion(np.array(rewards, float), factor, False) == pytest.approx(expected, rel=1e-6)


def test_a_reward_for_staying_alive_is_only_scaled():
    assert reward_conversion(np.array([1e-5, 1e-5]), 1, True) == pytest.approx((0, 1e-5, 1e-5, 1e-5))
    assert reward_conversion(np.array([5, 5.1]), 1, True) == ()


def units_for(rewards):
    return units_with(**dict(zip(REWARD_BUFFERS, (*reward_conversion(np.array(rewards), 1, False), 0), strict=True)))


@pytest.mark.parametrize("last", [(4, {}), (5, {"agent_steps": np.array([5, 2])})])
def test_a_constant_reward_counts_again_once_episodes_differ_in_length(last):
    units = units_for([998.0, 1000, 1000, 1000])
    assert [units.note_episode(5, {}) for _ in range(2)] == [False, False]
    assert units.reward(torch.tensor(998.0)) == -2
    assert units.note_episode(*last)
    assert units.reward(torch.tensor(999.5)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("at_random", "prize", "expected"),
    [
        ([0.0], 1e6, 10),
        ([0.0], 1e-6, 10),
        ([0.0], 100, 100),
        ([-1e-3], 1, 1),
        ([-1e-3, -2e-3, 0], 1, 1),
        ([-1e-6], -1e-6, -1),
        ([-1e3], 1e6, 10),
        ([-1e3], 2e3, 2),
    ],
)
def test_a_prize_that_random_play_never_met_is_sized_when_it_first_comes(at_random, prize, expected):
    units = units_for(at_random)
    for reward, is_last in ((at_random[0], False), (prize, True), (at_random[0], True)):
        units.note_step(Step(None, None, torch.tensor([reward]), None, torch.tensor([is_last]), None), [{}])
    assert units.reward(torch.tensor(float(prize))) == pytest.approx(expected)


def test_a_run_sizes_a_late_prize_as_the_script_sees_it(capsys):
    """Random play is over before the first prize, and the wrapper makes that a million times as small."""
    settings = odd("LatePrize", pay=1e12) | {"wrappers": "tests.odd_envs:Millionth"}
    assert weights_of(train_tiny("ppo", **settings))["units.reward_scale"] == 1e5
    assert "otherwise than in random play, so for the agent rewards are divided by 1e+05" in capsys.readouterr().err


@pytest.mark.parametrize("script", FOR_VECTORS)
def test_tiny_and_huge_units_give_the_same_weights_and_raw_returns(script):
    """Powers of two, so that nothing is rounded otherwise."""
    tiny, huge = (train_tiny(script, **furnace(script, [[scale, 0], [scale, 0]])) for scale in (2**-20, 2**20))
    weights = [{name: part for name, part in weights_of(run).items() if "units." not in name} for run in (tiny, huge)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [2**40 * score for _, score, _ in episodes_of(tiny)] == [score for _, score, _ in episodes_of(huge)]
    means = [evaluate(Options(str(run), episodes=2, random_episodes=0))["mean"] for run in (tiny, huge)]
    assert 2**40 * means[0] == means[1]


@pytest.mark.parametrize("script", ["ppo", "ddqn_per", "td7_continuous_action"])
def test_an_ordinary_task_trains_as_without_the_flag_and_an_odd_one_resumes_exactly(script):
    ordinary, huge = furnace(script, "ordinary"), furnace(script, "huge")
    assert_same_run(train_tiny(script, **ordinary), train_tiny(script, **ordinary, convert_units=False))
    crashed = crash_tiny(script, 100, **huge)
    train_with(script, "--resume", crashed)
    assert_same_final_state(crashed, train_tiny(script, **huge))


def test_a_benchmark_keeps_its_units_until_the_user_wraps_it():
    def converts(**settings):
        folder = train_tiny("ppo_continuous_action", env_id="HumanoidStandup-v5", total_timesteps=64, **settings)
        return "units.obs_scale" in weights_of(folder)

    assert not converts()
    assert converts(wrappers="gymnasium.wrappers:ClipAction")


@pytest.mark.parametrize(
    "env",
    [
        odd("Cued", **HUGE),
        odd("Cued", scale=1e-7, pay=1e-7),
        odd("Cued", offset=1000) | {"wrappers": "gymnasium.wrappers:NormalizeObservation"},
        odd("FarSensor"),
    ],
    ids=["huge", "tiny", "under a normaliser", "far sensor"],
)
def test_it_learns_and_is_evaluated_right(env):
    folder = train_tiny("ppo", **env, **LEARNS)
    result = evaluate(Options(str(folder), episodes=20, greedy=True))
    assert result["info_means"] == {"right": 5}
    assert "mean return 0.0 " not in in_words(result)


def test_the_statistics_reach_predict_and_onnx_and_a_run_that_starts_from_this_one():
    folder = train_tiny("ppo", **odd("Cued", **HUGE), **LEARNS)
    assert [load_agent(folder).predict([cue])[0] for cue in (1000, 1001)] == [0, 1]
    cli.main(["deploy", str(folder), "--out", "agent.onnx"])
    [actions] = onnxruntime.InferenceSession("agent.onnx").run(None, {"obs": np.float32([[1000], [1001]])})
    assert actions.tolist() == [0, 1]
    later = train_with("ppo", "--init-from", folder, "--total-timesteps", 64)
    assert weights_of(later)["units.obs_offset"] == weights_of(folder)["units.obs_offset"]


def test_a_new_agent_without_the_units_stops_the_run():
    reset = "            agent = Agent(envs.observation_space, envs.action_space, args)\n"
    reset += "            optimizer = Adam(agent.parameters())\n            run.checkpoint()\n"
    fork = edited_copy("ppo", "resets.py", ("            run.checkpoint()\n", reset))
    with pytest.raises(Failure, match=r"agent\.units = units"):
        train_tiny(fork, **odd("Cued", **HUGE))


@pytest.mark.slow
def test_the_benchmark_shows_a_script_near_the_rule_in_every_system(monkeypatch):
    monkeypatch.setattr("benchmark.checks.units.EPISODES", 10)
    shares = compare_systems(["dqn"], seeds=[1], updates=384)["dqn"]
    assert [units for units, [share] in shares.items() if share > 0.95] == ["tiny", "ordinary", "huge"]
