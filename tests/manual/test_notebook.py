"""The notebook of a first experiment."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from cleanrl.tools.report import read_runs
from tests.support import ROOT


@pytest.fixture
def notebook():
    return nbformat.read(ROOT / "docs/first-experiment.ipynb", as_version=4)


def test_it_is_valid_and_stores_no_outputs(notebook):
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_it_trains_plots_and_compares_two_losses_in_a_real_kernel(notebook, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share/jupyter")))  # this Python's kernel, not the user's
    monkeypatch.delenv("MPLBACKEND", raising=False)
    NotebookClient(notebook, timeout=300).execute()

    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in data for data in shown) == 2
    assert "unclipped" in shown[-1]["text/plain"]

    episodes = read_runs("runs")
    scores = episodes.groupby("run").tail(20).pivot_table("value", index="exp_name", columns="seed")
    assert scores.shape == (2, 3)
    assert scores.loc["ppo"].mean() > 60  # random play scores 22
    assert list(scores.loc["ppo"]) != list(scores.loc["unclipped"])
    assert sum("def unclipped_loss" in path.read_text("utf-8") for path in Path("runs").rglob("script.py")) == 3
