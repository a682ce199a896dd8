"""The reference finds what there is, and marks what users may rely on."""

import argparse
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from markdown import markdown

from cleanrl import runtime
from cleanrl.runtime.settings.flags import flag_kinds, flag_name
from cleanrl.tools import cli
from cleanrl.tools.scripts import import_script
from manual import reference
from manual.reference import commands, flags, names, shown
from manual.reference.text import prose
from tests.support import SCRIPTS


def sections(page, level):
    _, *parts = re.split(rf"^#{{{level}}} (.*)\n", page, flags=re.M)
    return {title.strip("`"): text for title, text in zip(parts[::2], parts[1::2], strict=True)}


def rows(section):
    cells = [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `--")]
    return {flag.strip("`"): others for flag, *others in cells}


def test_every_flag_of_every_script_is_listed_with_help_and_the_common_ones_once():
    page = flags.flags_page()
    tables = {title: rows(text) for title, text in sections(page, 2).items()}
    for script in SCRIPTS:
        listed = tables["Common flags"] | tables[f"{script}.py"]
        own = map(flag_name, flag_kinds(import_script(script).Args))
        assert [flag for flag in own if not listed[flag][1]] == [], script
    assert page.count("| `--wandb-entity`") == 1
    assert tables["ppo.py"]["--gamma"] == ["`0.99`", "the discount γ", "from 0 to 1"]
    assert tables["ppo.py"]["--num-envs"][0] == f"`{import_script('ppo').Args.num_envs}`"
    assert "shaping" in tables["ppo.py"]["--hidden-size"][2]


def test_a_new_command_is_listed_with_its_subcommands_and_their_options(monkeypatch):
    def main(argv):
        parser = argparse.ArgumentParser(prog="cleanrl juggle")
        actions = parser.add_subparsers(metavar="ACTION")
        actions.add_parser("balls").add_argument("--count", help="how many are in the air")
        parser.parse_args(argv)

    monkeypatch.setitem(sys.modules, "cleanrl.tools.juggle", SimpleNamespace(main=main))
    monkeypatch.setitem(cli.COMMANDS, "juggle", "keep things in the air")
    page = commands.commands_page()
    assert list(sections(page, 2)) == [f"cleanrl {name}" for name in cli.COMMANDS]
    assert "--episodes" in sections(page, 2)["cleanrl evaluate"]
    assert re.search(r"--count COUNT +how many are in the air", sections(page, 3)["cleanrl juggle balls"])


def test_every_name_of_the_runtime_is_listed_and_only_plumbing_is_internal():
    entries = sections(names.runtime_page(), 3)
    assert sorted(entries) == sorted(runtime.__all__)
    assert "has_budget(steps: int) -> bool" in entries["Run"] and "Whether `steps` more" in entries["Run"]
    assert "`choose_device`" in entries["Run"].partition("*Internal")[2]
    assert "zero_grad" not in entries["Adam"]
    # These were promised, and must not turn internal when a guide is shortened.
    promised = {
        "Run": "make_envs measure_units compile accelerate start has_budget due log checkpoint returns step device",
        "Envs": "obs step infos step_infos call get_attr set_attr",
        "Replay": "add sample cut_episodes",
    }
    for name, members in promised.items():
        stable = entries[name].partition("*Internal")[0]
        assert [member for member in members.split() if not re.search(rf"`({name}\.)?{member}`", stable)] == []


def test_the_python_interface_has_what_the_guides_use():
    entries = sections(names.python_page(), 3)
    assert {"Args", "train", "Agent", "load_agent", "agent.predict", "read_runs"} <= entries.keys()
    assert "best: bool = False" in entries["load_agent"]


def test_a_name_is_found_once_a_guide_imports_it(monkeypatch):
    Path("docs").mkdir()
    Path("docs/guide.md").write_text("```python\nfrom cleanrl.tools.hub import fetch as get, main\n```\n")
    monkeypatch.setattr(shown, "ROOT", Path())
    assert "fetch(" in sections(names.python_page(), 3)["fetch"]


def test_the_pages_are_made_again_only_when_their_sources_change(monkeypatch):
    calls = []
    Path("code").mkdir()
    monkeypatch.setattr(reference, "SCRIPTS", Path("code"))
    monkeypatch.setattr(reference.subprocess, "run", lambda command, **options: calls.append(command))
    for text in ("old", "old", "new"):
        Path("code/script.py").write_text(text)
        reference.write_all(Path("out"))
    assert len(calls) == 2


@pytest.mark.parametrize("text", ["a <script>.toml", "2 * x * y", "[a](b)", "{steps}"])
def test_help_is_not_taken_for_markup(text):
    assert markdown(prose(text)).replace("&lt;", "<").replace("&gt;", ">") == f"<p>{text}</p>"
