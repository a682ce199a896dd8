import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten, flatten_space

from cleanrl.runtime import BadInput, Dataset
from cleanrl.runtime.envs.logged import open_dataset
from tests.datasets import random_dataset, write_dataset
from tests.support import crash_tiny, train_tiny, train_with

LINE, BUTTONS = Box(-np.inf, np.inf, (1,)), Discrete(2)
TWO = [([[0], [1], [2]], [0, 1], [0.5, 1.5], True), ([[10], [11]], [1], [-1], False)]


def loaded(episodes=None, observations=LINE, actions=BUTTONS):
    name = write_dataset("data", observations, actions, episodes) if episodes else "data"
    logged = open_dataset(name)
    flat = flatten_space(logged.observation_space)
    envs = SimpleNamespace(observation_space=flat, action_space=logged.action_space, device=torch.device("cpu"))
    return Dataset(SimpleNamespace(dataset=name, action_masks=True, env_id="no-env"), envs)


def edit_metadata(**changes):
    path = Path("data/data/metadata.json")
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


def test_each_row_is_a_real_transition_and_a_cut_is_no_termination():
    data = loaded(TWO)
    columns = [column.flatten().tolist() for column in data[torch.arange(3)]]
    assert columns == [[0, 1, 10], [0, 1, 1], [0.5, 1.5, -1], [1, 2, 11], [False, True, False], [False, False, True]]
    assert (data.returns.tolist(), data.lengths.tolist()) == ([2, -1], [2, 1])
    assert data.units(data.obs).mean() == pytest.approx(0, abs=1e-6)


def test_nested_observations_are_flattened_as_the_envs_are():
    parts = {"z": Discrete(3, start=-1), "a": Tuple([Box(0, 1, (2, 2)), MultiBinary(2)]), "m": MultiDiscrete([2, 3])}
    space = Dict(parts, seed=0)
    observations = [space.sample() for _ in range(6)]
    data = loaded([(observations, [0] * 5, [0] * 5, True)], space)
    assert data.obs.tolist() == [flatten(space, obs).tolist() for obs in observations]


def test_whole_episodes_are_held_out_and_never_sampled():
    data = loaded([([[number]] * 4, [0] * 3, [0] * 3, False) for number in range(24)])
    held_out = data[data.hold_out(0.25, among=torch.arange(4, 24))].obs.flatten().tolist()
    assert len(held_out) == 15 == 3 * len(set(held_out))
    assert set(data.sample(1000).obs.flatten().tolist()) == set(range(4, 24)) - set(held_out)
    assert data.hold_out(0.25, among=torch.arange(3)).tolist() == [7, 8]


@pytest.mark.parametrize(("terminated", "is_shifted"), [(False, True), (True, False)])
def test_rewards_are_not_shifted_where_episodes_can_end_sooner_or_later(terminated, is_shifted):
    data = loaded([([[0]] * (n + 1), [0] * n, [-1000.0 - n] * n, terminated) for n in (1, 2, 3)])
    assert bool(data.units.reward_offset) == is_shifted
    assert 0.5 < data.units.reward(data.reward).square().mean() < 2


def test_opening_never_imports_what_the_dataset_names(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("named.py").write_text("open('imported', 'w').close()")
    loaded(TWO)
    edit_metadata(env_spec=json.dumps({"id": "Named-v0", "entry_point": "named:Env", "additional_wrappers": []}))
    train_tiny("bc", dataset="data", env_id="no-env", total_timesteps=2)
    edit_metadata(action_space=None)
    with pytest.raises(BadInput, match="does not state its action_space"):
        loaded()
    assert not Path("imported").exists()


def test_a_local_minari_id_is_found(monkeypatch):
    write_dataset("store/plant/log-v0", LINE, BUTTONS, TWO)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    assert open_dataset("plant/log-v0").step_count == 3
    with pytest.raises(BadInput, match="is neither a folder"):
        open_dataset("plant/log-v1")


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("observations", [[0], [np.nan], [2]], "Episode 0 .* observation at step 1 is not a finite number"),
        ("observations", [[0], [1]], "2 observations, 2 actions"),
        ("actions", [0, 2], r"outside Discrete\(2\)"),
        ("terminations", [True, True], "goes on after it has terminated"),
    ],
)
def test_a_damaged_episode_is_named(column, values, message):
    loaded(TWO)
    with h5py.File("data/data/main_data.hdf5", "a") as file:
        del file["episode_0"][column]
        file["episode_0"][column] = values
    with pytest.raises(BadInput, match=message):
        loaded()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_steps": 10**13}, "needs .* GB"),
        ({"total_steps": 4}, "3 of the 4 steps"),
        ({"total_episodes": 3}, "damaged"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(changes, message):
    loaded(TWO)
    edit_metadata(**changes)
    with pytest.raises(BadInput, match=message):
        loaded()


@pytest.mark.parametrize(
    ("script", "env_id", "message"),
    [
        ("bc", "Acrobot-v1", "has the actions Discrete"),
        ("bc", "FrozenLake-v1", "has the actions Discrete"),
        ("iql", "benchmark.cue:Cue-v0", "has the observations"),
        ("td3_bc_continuous_action", "no-env", r"Use iql\.py"),
        ("rlpd_continuous_action", "no-env", "needs a simulator"),
    ],
)
def test_a_dataset_that_does_not_suit_the_env_or_the_script_is_refused(script, env_id, message):
    with pytest.raises(BadInput, match=message):
        train_tiny(script, env_id=env_id, dataset=random_dataset("CartPole-v1", {}))
    assert not Path("runs").exists()


def test_a_resumed_run_follows_its_dataset_to_a_new_place_and_refuses_another():
    loaded(TWO)
    folder = crash_tiny("bc", 70, dataset="data", env_id="no-env", total_timesteps=72)
    shutil.move("data", "moved")
    write_dataset("data", LINE, BUTTONS, TWO[::-1])
    with pytest.raises(BadInput, match="not the one that this run has learned from"):
        train_with("bc", "--resume", folder)
    train_with("bc", "--resume", folder, "--dataset", "moved")


def test_masks_among_the_infos_refuse_a_new_run_but_not_a_stored_one():
    loaded(TWO)
    folder = crash_tiny("bc", 70, dataset="data", env_id="no-env", total_timesteps=72)
    with h5py.File("data/data/main_data.hdf5", "a") as file:
        file["episode_0/infos/action_mask"] = np.ones((3, 2), np.int8)
    with pytest.raises(BadInput, match="action masks"):
        loaded()
    assert (train_with("bc", "--run-dir", folder) / "model.safetensors").exists()
