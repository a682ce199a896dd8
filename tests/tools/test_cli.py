"""What every subcommand of `cleanrl` shares."""

import sys

import pytest

from cleanrl.tools import cli
from tests.support import start_process


def test_a_reader_that_leaves_ends_the_command_quietly():
    process = start_process([sys.executable, "-m", "cleanrl", "export", "ppo", "--out", "mine.py"])
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_any_other_broken_pipe_is_not_hidden(monkeypatch):
    def lose_a_worker(argv):
        raise BrokenPipeError

    monkeypatch.setattr("cleanrl.tools.export.main", lose_a_worker)
    with pytest.raises(BrokenPipeError):
        cli.main(["export"])
