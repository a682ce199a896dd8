import sys
from pathlib import Path

import numpy as np
import pytest

from cleanrl.tools import cli
from tests.support import doc_blocks, doc_commands, tiny_flags, train_with

PAGE = "docs/datasets.md"


def test_the_pages_commands_work_in_order(monkeypatch, capsys):
    pytest.importorskip("minari")
    opening, rule = doc_blocks(PAGE, "python")
    Path("rules.py").write_text(rule)
    Path("furnace.csv").write_text(doc_blocks(PAGE, "csv")[0])
    np.savez("steps.npz", observations=np.eye(3), actions=[0, 1, 0], rewards=[1, 1, 1], terminations=[0, 0, 1])
    monkeypatch.syspath_prepend(Path.cwd())
    for words in doc_commands(PAGE):
        if words[0] == "python":
            train_with(words[1], *words[2:], *tiny_flags("dqn"))
        elif words[0] == "cleanrl":
            cli.main(words[1:])
    del sys.modules["rules"]
    assert "furnace-v0: 2 episodes, 4 steps, mean return -8.0" in capsys.readouterr().out
    variables = {}
    exec(opening, variables)
    assert variables["dataset"].total_episodes == 10
