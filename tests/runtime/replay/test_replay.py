import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanrl.runtime import BadInput, Replay, Step

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def make_replay(capacity, num_envs):
    envs = SimpleNamespace(num_envs=num_envs, obs=torch.zeros(num_envs, 2), action_space=Discrete(3))
    return Replay(capacity, SimpleNamespace(**vars(envs), device=torch.device("cpu"), is_continuous=False))


def transition(n):
    """Transition number n, as plain values that tell it from every other."""
    return ([n, -n], n % 3, n, [n + 0.5, -n], n % 5 == 0, n % 7 == 0)


def add_steps(replay, plain, steps):
    for _ in range(steps):
        rows = [transition(len(plain) + env) for env in range(replay.num_envs)]
        plain += rows
        replay.add(Step(*(torch.tensor(column) for column in zip(*rows, strict=True))))


def as_rows(step):
    return list(zip(*(column.tolist() for column in step), strict=True))


def contents(replay):
    return sorted(as_rows(replay[torch.arange(len(replay))]))


@seeded
@given(st.integers(1, 4), st.integers(0, 9), st.integers(1, 12))
def test_the_buffer_holds_and_samples_what_a_plain_list_would(num_envs, spare, steps):
    replay, plain = make_replay(num_envs + spare, num_envs), []
    add_steps(replay, plain, steps)
    kept = plain[-replay.capacity :]
    assert contents(replay) == kept
    torch.manual_seed(0)
    sampled = as_rows(replay.sample(300))
    assert all(row in kept for row in sampled)
    assert all(row in sampled for row in kept)


@seeded
@given(st.integers(1, 4), st.integers(0, 9), st.integers(1, 12), st.integers(1, 4))
def test_sequences_follow_one_env_and_never_pass_its_newest_step(num_envs, spare, steps, length):
    replay, plain = make_replay(num_envs + spare, num_envs), []
    add_steps(replay, plain, steps)
    sequences = replay.sequences(torch.arange(len(replay)), length)
    for row in range(len(replay)):
        actual = as_rows(Step(*(column[:, row] for column in sequences)))
        expected = plain[int(actual[0][2]) :: num_envs][:length]
        if len(expected) < length:
            expected[-1] = (*expected[-1][:-1], True)
        assert actual[: len(expected)] == expected


@seeded
@given(
    st.integers(1, 3), st.integers(0, 9), st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1, max_size=4)
)
def test_saving_a_few_rows_at_a_time_restores_the_whole_buffer(num_envs, spare, stretches):
    replay, plain = make_replay(num_envs + spare, num_envs), []
    with tempfile.TemporaryDirectory() as folder:
        for steps, is_cut in stretches:
            add_steps(replay, plain, steps)
            state = replay.save(Path(folder))
            replay = make_replay(replay.capacity, num_envs)
            replay.load(Path(folder), state)
            assert contents(replay) == plain[-replay.capacity :]
            if is_cut:
                replay.cut_episodes()
                plain[-num_envs:] = [(*row[:-1], True) for row in plain[-num_envs:]]


def test_a_save_writes_only_new_rows_in_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr("cleanrl.runtime.replay.transitions.SEGMENT_BYTES", 4 * make_replay(10, 1).row_bytes)
    replay, plain = make_replay(10, 1), []
    add_steps(replay, plain, 6)
    assert replay.save(tmp_path)["segments"] == [(0, 4), (4, 6)]
    add_steps(replay, plain, 8)
    assert replay.save(tmp_path)["segments"] == [(4, 6), (6, 10), (10, 14)]


def test_a_buffer_larger_than_memory_is_refused_with_its_size():
    with pytest.raises(BadInput, match=r"needs 30,000\.0 GB"):
        make_replay(10**12, 1)
