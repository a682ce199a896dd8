import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

FURNACE = """time,batch,heat,power,reward,failed
2024-01-31 08:00:00,A,1020.5,0.5,-1.5,false
2024-01-31 08:01:00,A,1031.25,0.75,-10,true
2024-02-01 09:00:00,B,990.5,0.25,-2.5,false
2024-02-01 09:01:00,B,995.75,0.5,-2,false
2024-02-01 09:02:00,B,1001,1,-1,false
2024-02-01 09:03:00,B,1003.5,,,false
"""
COLUMNS = "--observations heat --actions power --reward reward --episode batch --time time"
FLAGS = f"{COLUMNS} --action-low 0 --action-high 1 --terminated failed"
EPISODES = [
    ([1020.5, 1031.25, 1031.25], [0.5, 0.75], [-1.5, -10], "terminated"),
    ([990.5, 995.75, 1001, 1003.5], [0.25, 0.5, 1], [-2.5, -2, -1], "truncated"),
]


def table(text, flags=FLAGS):
    Path("log.csv").write_bytes(text.encode())
    return f"table log.csv {flags}"


def contents(dataset):
    found = []
    for episode in dataset:
        assert episode.terminations.sum() + episode.truncations.sum() == 1
        ending = "terminated" if episode.terminations[-1] else "truncated" if episode.truncations[-1] else None
        columns = episode.observations, episode.actions, episode.rewards
        found.append((*(column.ravel().tolist() for column in columns), ending))
    return found


def test_a_table_gives_its_episodes_and_spaces(record, capsys):
    dataset = record(table(FURNACE))
    assert contents(dataset) == EPISODES
    assert (dataset.observation_space, dataset.action_space) == (spaces.Box(-np.inf, np.inf), spaces.Box(0, 1))
    assert capsys.readouterr().out == "Wrote made-v0: 2 episodes, 5 steps, mean return -8.5\n"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("\ufeff" + FURNACE.replace("\n", "\r\n"), ""),
        ("Furnace 3, January\n\n" + FURNACE.replace("true\n", "true\n,,,,,\n") + "\n\n", ""),
        (FURNACE.upper().replace(",", " , "), ""),
        (FURNACE.replace(",", "\t").replace("\t-", "\t−"), ""),
        (FURNACE.replace(",", ";").replace(".", ","), "--decimal-comma"),
        (
            FURNACE.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024"),
            "--time-format '%d/%m/%Y %H:%M:%S'",
        ),
    ],
    ids=["windows", "title and empty rows", "capitals and spaces", "tabs and minus signs", "german", "day first"],
)
def test_a_table_as_people_save_it_gives_the_same_dataset(record, text, flags):
    assert contents(record(table(text, f"{FLAGS} {flags}"))) == EPISODES


def test_parquet_gives_the_same_dataset(record):
    pd.read_csv(io.StringIO(FURNACE), parse_dates=["time"]).set_index("time").to_parquet("log.parquet")
    assert contents(record(f"table log.parquet {FLAGS}")) == EPISODES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("995.75", "", "In row 5, heat is missing"),
        ("0.75,-10", "0.75,", "In row 3, reward is missing"),
        ("995.75", "#DIV/0!", "In row 5, heat is '#DIV/0!'"),
        ("995.75", '"995,75"', "add --decimal-comma"),
        ("995.75", "995,75", "row 5, does not fit its heading"),
        ("995.75", "1e60", "row 5, heat is '1e+60', which is not a finite number"),
        (",0.25,", ",1.25,", "In row 4, power is 1.25, beyond its bounds of 0 to 1"),
        ("09:02:00", "09:00:30", "out of order or repeated: in row 6, time"),
        ("09:03:00", "09:05:00", "gap before row 7"),
        ("09:03:00,B", "09:03:00,A", "out of order: in row 7, batch is A again"),
        ("09:03:00,B", "09:03:00,", "In row 7, batch is missing"),
        ("2024-01-31", "31/01/2024", "--time-format"),
        ("-2,false", "-2,true", "In row 5, failed ends the episode, but the next row has the same batch"),
        ("-2,false", "-2,2", "In row 5, failed is '2', which is not true or false"),
        ("heat", "heats", "nothing named heat. Did you mean heats?"),
        ("power", "heat", "2 columns named heat"),
        (FURNACE, "", "is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named_with_its_place(refusal, old, new, message):
    assert message in refusal(table(FURNACE.replace(old, new)))


def test_other_files_and_flags_are_refused(refusal, monkeypatch):
    assert "--choices N" in refusal(table(FURNACE, f"{COLUMNS} --terminated failed"))
    assert "row 2, power is '0.5', which is not a whole" in refusal(
        f"table log.csv {COLUMNS} --choices 2 --ends truncated"
    )
    assert "cannot be read as Parquet" in refusal(f"table {Path('log.csv').rename('log.parquet')} {FLAGS}")
    Path("log.csv").write_text(FURNACE, encoding="utf-16")
    assert "not UTF-8" in refusal(f"table log.csv {FLAGS}")
    monkeypatch.setattr("cleanrl.tools.record.tables.MAX_ROWS", 5)
    assert "limit of 5" in refusal(table(FURNACE))


TWO_OF_TWO = "id,x,a,r,done,timeout,x2\n1,1,0,1,0,0,2\n1,2,1,2,1,1,3\n2,5,1,3,0,0,6\n2,6,0,4,1,1,7\n"
SHORT_FLAGS = "--observations x --actions a --reward r --choices 2"
AS_CUT = [([1, 2], [0], [1], "truncated"), ([5, 6], [1], [3], "truncated")]
AS_OVER = [([1, 2, 2], [0, 1], [1, 2], "terminated"), ([5, 6, 6], [1, 0], [3, 4], "terminated")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--episode id --ends truncated", AS_CUT),
        ("--episode id --ends terminated", AS_OVER),
        ("--truncated done", AS_CUT),
        ("--terminated done --ends terminated", AS_OVER),
        ("--terminated done --truncated timeout --ends truncated", AS_CUT),
        ("--ends truncated", [([1, 2, 5, 6], [0, 1, 1], [1, 2, 3], "truncated")]),
        (
            "--truncated done --next-observations x2",
            [([1, 2, 3], [0, 1], [1, 2], "truncated"), ([5, 6, 7], [1, 0], [3, 4], "truncated")],
        ),
    ],
)
def test_episodes_end_as_the_user_says(record, flags, expected):
    assert contents(record(table(TWO_OF_TWO, f"{SHORT_FLAGS} {flags}"))) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Add --ends truncated"),
        ("--episode id", "Add --ends truncated"),
        ("--terminated done", "after exactly 2 rows, as a time limit would"),
        ("--terminated done --truncated timeout", "done is true wherever timeout is"),
        ("--ends truncated --next-observations x2", "of row 3 is not the observation of row 4"),
    ],
)
def test_unclear_ends_are_never_guessed(refusal, flags, message):
    assert message in refusal(table(TWO_OF_TWO, f"{SHORT_FLAGS} {flags}"))


def test_an_unfinished_last_episode_does_not_hide_a_time_limit(refusal):
    assert "time limit" in refusal(table(TWO_OF_TWO + "3,1,0,1,0,0,2\n", f"{SHORT_FLAGS} --terminated done"))


def test_arrays_with_the_usual_names_keep_their_images_exactly(record):
    images = np.random.default_rng(0).integers(256, size=(5, 40, 40, 3), dtype=np.uint8)
    flags = {"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1]}
    np.savez("steps.npz", observations=images, actions=[[0.5, 8]] * 5, rewards=[1, 2, 3, 4, 5], **flags)
    first, second = record("arrays steps.npz --action-low -1 0 --action-high 1 10")
    np.testing.assert_array_equal(second.observations, images[2:], strict=True)
    assert (first.terminations.tolist(), second.truncations.tolist()) == ([False, True], [False, True])
    assert (second.actions.tolist(), second.rewards.tolist()) == ([[0.5, 8]] * 2, [3, 4])


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        (np.array([{}, {}], object), "Python objects are never loaded"),
        (np.zeros((3, 2)), "observations has the shape (3, 2), and rewards has 2 rows"),
        ([[0, 1], [np.nan, 1]], "In row 1, observations"),
    ],
)
def test_bad_arrays_are_refused(refusal, observations, message):
    np.savez("steps.npz", observations=observations, actions=[0, 1], rewards=[1, 2])
    assert message in refusal("arrays steps.npz --choices 2 --ends terminated")


def test_minari_finds_it_by_name_and_it_holds_no_path(record, monkeypatch, tmp_path):
    import minari

    table(FURNACE)
    record(f"table {tmp_path / 'log.csv'} {FLAGS}", str(tmp_path / "sets" / "furnace-v0"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    assert minari.load_dataset("furnace-v0").spec.total_steps == 5
    files = sorted(Path("sets/furnace-v0/data").iterdir())
    assert [file.name for file in files] == ["main_data.hdf5", "metadata.json"]
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in files)
    assert record(table(FURNACE), "my logs").spec.dataset_id == "my-logs-v0"


def test_nothing_is_overwritten(record, refusal):
    Path("made-v0").mkdir()
    dataset = record(table(FURNACE))
    assert "already exists" in refusal(table(FURNACE.replace("1020.5", "7")), "made-v0")
    assert "already exists" in refusal(table(FURNACE), "log.csv")
    assert contents(dataset) == EPISODES


def test_a_missing_extra_gives_the_pip_command(refusal, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert 'pip install -e ".[offline]"' in refusal(table(FURNACE))
