"""Action masks are honoured or refused, and actions may be nested and of both kinds."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from cleanrl.runtime import BadInput
from cleanrl.runtime.envs.masks import legal_options
from cleanrl.runtime.errors import Failure
from cleanrl.tools.evaluate import Options, evaluate
from cleanrl.tools.loading import load_agent
from tests.odd_envs import Guards, Panel
from tests.support import OFFLINE, SCRIPTS, config_of, episodes_of, family_of, scalars_of, train_tiny, train_with

HONOURING = ["ppo", "ppo_lstm", "ppo_multi_input", "ppo_pettingzoo", "ddqn_per"]
REFUSING = [script for script in SCRIPTS if family_of(script) == "discrete" and script not in HONOURING]
TRUSTING = {"env_id": "tests.odd_envs:Trusting", "total_timesteps": 128}
FLATTENED = {"env_id": "tests.odd_envs:KeyMask", "wrappers": "gymnasium.wrappers:FlattenObservation"}


def returns_of(folder):
    return {score for _, score, _ in episodes_of(folder)}


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (Discrete(3, start=4), np.int8([0, 1, 1]), "011"),
        (MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (MultiDiscrete([[2, 1], [1, 2]]), ((np.int8([0, 1]), np.int8([1])), (np.int8([1]), np.int8([1, 0]))), "011110"),
        (Tuple([Box(0, 1), Discrete(2), Discrete(2)]), (None, np.int8([0, 1]), None), "0111"),
        (Dict([("z", Discrete(2)), ("a", Discrete(3))]), {"a": np.int8([1, 0, 0]), "z": np.int8([0, 1])}, "01100"),
    ],
)
def test_every_mask_that_gymnasium_takes_is_read_in_the_order_of_the_space(space, mask, expected):
    space.sample(mask=mask)
    assert "".join(map(str, legal_options(mask, space).astype(int))) == expected


def test_a_mask_with_a_wrong_key_is_refused():
    with pytest.raises(BadInput, match="keys"):
        legal_options({"levers": [1, 0]}, Dict(lever=Discrete(2)))


@pytest.mark.parametrize("script", HONOURING)
def test_no_illegal_action_is_taken_wherever_the_mask_is(script):
    folder = train_tiny(script, **TRUSTING)
    result = evaluate(Options(str(folder)))
    assert returns_of(folder) == {result["mean"]} == {result["random"]["mean"]} == {1}
    assert returns_of(train_tiny(script, **FLATTENED, total_timesteps=128)) == {5}


@pytest.mark.parametrize("script", ["ppo", "ppo_lstm", "ppo_pettingzoo"])
def test_the_update_masks_too(script):
    folder = train_tiny(script, **FLATTENED, total_timesteps=128)
    assert {entropy for _, entropy in scalars_of(folder)["losses/entropy"]} == {0}


@pytest.mark.parametrize("exploration", ["epsilon-greedy", "boltzmann"])
def test_a_target_takes_the_best_legal_action_and_exploring_is_even_among_the_legal(exploration):
    settings = {"env_id": "tests.masked_env:Doors-v0", "exploration": exploration, "end_e": 1, "end_temperature": 1e6}
    agent = load_agent(train_tiny("ddqn_per", **settings, total_timesteps=128))
    obs = torch.cat([torch.eye(8)[0], torch.tensor([0.0, 1, 0, 0, 1])]).expand(2000, -1)
    assert agent(obs)[0].topk(2).indices.sort().values.tolist() == [1, 4]
    torch.manual_seed(0)
    assert agent.act(obs)[0].bincount().tolist() == pytest.approx([0, 1000, 0, 0, 1000], rel=0.1)


@pytest.mark.parametrize("script", REFUSING)
def test_any_other_script_names_one_that_honours_them(script):
    for env in (TRUSTING, FLATTENED, {"env_id": "tests.odd_envs:LateMethod"}):
        with pytest.raises(BadInput, match=r"has action masks.*Use (ppo|ppo_lstm|ddqn_per)\.py"):
            train_tiny(script, **env, **{"dataset": "unread"} if script in OFFLINE else {})
    assert not Path("runs").exists()


def test_a_vector_envs_mask_is_obeyed_and_may_not_be_hidden():
    assert returns_of(train_tiny("ppo", env_id="tests.odd_envs:KeyMasks-v0")) == {5}
    with pytest.raises(BadInput, match="hides the action mask"):
        train_tiny("ppo", env_id="tests.odd_envs:KeyMasks-v0", wrappers="gymnasium.wrappers.vector:FlattenObservation")


def test_a_mask_that_only_a_step_brings_stops_the_run():
    with pytest.raises(Failure, match="first reset gave none"):
        train_tiny("ppo", **TRUSTING, env_kwargs={"masks_reset": False})


def test_masks_are_ignored_on_request_and_by_a_run_from_before_they_counted():
    folder = train_tiny("ppo", **TRUSTING, action_masks=False)
    assert returns_of(folder) == {1, 10}
    config = config_of(folder)
    del config["settings"]["action_masks"], config["settings"]["convert_units"], config["spaces"]["has_masks"]
    (folder / "config.json").write_text(json.dumps(config))
    train_with("ppo", "--resume", folder, "--total-timesteps", 192)
    assert load_agent(folder).predict([0])[0] in (0, 1)
    with pytest.raises(BadInput, match="would misread"):  # a new run is not let off
        train_with("ppo", "--init-from", folder)


@pytest.mark.parametrize("script", ["ppo", "ppo_lstm", "ppo_multi_input", "ddqn_per"])
def test_predict_needs_the_mask_that_training_had(script):
    agent = load_agent(train_tiny(script, **TRUSTING))
    assert [agent.predict([0], info={"action_mask": mask})[0] for mask in ([1, 0], [0, 1])] == [0, 1]
    with pytest.raises(BadInput, match="trained with action masks"):
        agent.predict([0])


@pytest.mark.parametrize("source", ["observation", "info"])
def test_each_agent_of_a_team_has_its_own_mask(source):
    folder = train_tiny("ppo_pettingzoo", env_id="tests.odd_envs:Guards", env_kwargs={"source": source})
    assert returns_of(folder) == {2.5}
    agent, team = load_agent(folder), Guards(source)
    for seed in range(3):
        obs, infos = team.reset(seed)
        assert agent.predict(obs, info=infos)[0] == team.legal
    if source == "info":
        with pytest.raises(BadInput, match="trained with action masks"):
            agent.predict(obs)


def test_a_nested_action_of_both_kinds_is_learned_within_its_masks():
    with pytest.raises(BadInput, match=r"partly discrete.*Use ppo_multi_input\.py"):
        train_tiny("ppo", env_id="tests.odd_envs:Panel")
    settings = {"total_timesteps": 1536, "learning_rate": 0.003, "initial_std": 0.5}
    folder = train_tiny("ppo_multi_input", env_id="tests.odd_envs:Panel", **settings)
    env = Panel()
    obs, info = env.reset()
    action, _ = load_agent(folder).predict(obs, info=info)
    assert env.step(action)[1] > 0.7
    assert evaluate(Options(str(folder)))["random"]["mean"] < 0.3
