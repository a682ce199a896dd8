import shlex

import pytest

from cleanrl.tools import cli


@pytest.fixture
def record():
    """Runs the command, and gives the dataset as Minari reads it."""
    minari = pytest.importorskip("minari")

    def run(command, out="made-v0"):
        cli.main(["record", *shlex.split(command), "--out", out])
        return minari.MinariDataset(f"{out}/data")

    return run


@pytest.fixture
def refusal(record, capsys, tmp_path):
    """Runs a command that must be refused and leave nothing behind, and gives its message."""

    def run(command, out="new/refused-v0"):
        before = set(tmp_path.iterdir())
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            record(command, out)
        assert ending.value.code == 2
        assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"__pycache__"}
        return capsys.readouterr().err

    return run
