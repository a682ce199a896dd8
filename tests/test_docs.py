"""The manual's commands and examples. The pages on the other tools are run by those tools' own tests."""

import contextlib
import re
from pathlib import Path

import pytest

from cleanrl.runtime import BadInput, parse
from cleanrl.runtime.settings.flags import flag_kinds
from cleanrl.runtime.settings.parsing import read_flags
from cleanrl.tools import cli
from cleanrl.tools.scripts import import_script
from tests.support import ROOT, SCRIPTS, TINY, as_flags, config_of, doc_blocks, doc_commands, train_with

PAGES = ["README.md", *(page.relative_to(ROOT).as_posix() for page in sorted((ROOT / "docs").rglob("*.md")))]
TOOL_PAGES = "benchmarking cluster deploy envpool export forking hub idea-to-table playground procgen"
TOOL_PAGES += " datasets logged-data reports tuning algorithms/sac-her"
TESTED_WITH_THEIR_TOOL = {f"docs/{name}.md" for name in TOOL_PAGES.split()}


def shortened(script, flags):
    """The flags, checked as they are shown, and then made tiny."""
    args_class = import_script(script).Args
    kinds, given = flag_kinds(args_class), read_flags(flags, flag_kinds(args_class))
    args = parse(args_class, flags)
    if args.resume:
        return [*flags, "--total-timesteps", 512] if "total_timesteps" in given else flags
    tiny = {name: value for name, value in TINY.items() if name in kinds}
    return [
        *flags,
        *as_flags(tiny | {"video_frequency": 1000, "compile": "off", "subprocess_envs": False, "env_processes": None}),
    ]


@contextlib.contextmanager
def skipping_without_an_extra():
    try:
        yield
    except BadInput as refusal:
        if 'pip install -e ".[' not in str(refusal):
            raise
        pytest.skip(str(refusal))


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TESTED_WITH_THEIR_TOOL and doc_commands(page)])
@skipping_without_an_extra()
def test_a_pages_commands_and_examples_work_in_order(page, monkeypatch):
    Path("benchmark").symlink_to(ROOT / "benchmark")
    for name, source in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())

    for words in doc_commands(page):
        words = words[words.index("&&") + 1 :] if "&&" in words else words
        if "--play" in words:  # it waits for a person, whom the script's own tests stand in for
            parse(import_script(words[1]).Args, words[2:])
        elif words[0] == "python" and words[1].startswith("cleanrl/"):
            folder = train_with(words[1], *shortened(words[1], words[2:]))
            assert config_of(folder)["status"] == "finished"
        elif words[0] == "cleanrl":
            cli.main(words[1:])
        elif words[:3] == ["python", "-m", "benchmark.costs.memory"]:
            from benchmark.costs.memory import measure

            measure(words[3], [str(flag) for flag in shortened(words[3], words[4:])])
        else:  # CI runs the first two, and benchmark/ has tests of its own
            assert words[:2] in (["pip", "install"], ["python", "-m"]) or (ROOT / words[1]).suffix == ".sh", words

    for source in doc_blocks(page, "python"):
        if "load_agent" in source:
            variables = {}
            exec(source, variables)
            assert variables["done"]


def test_the_example_spec_is_valid():
    Path("spec.toml").write_text(doc_blocks("docs/runs.md", "toml")[0])
    args = parse(import_script("ppo").Args, ["--spec", "spec.toml", "--env-id", "LunarLander-v3"])
    assert (args.total_timesteps, args.gamma, args.env_kwargs) == (100_000, 0.995, {"enable_wind": True})


def test_every_page_is_in_the_navigation_and_every_script_in_the_overviews():
    navigation = (ROOT / "mkdocs.yml").read_text()
    assert [page for page in PAGES[1:] if f": {page.removeprefix('docs/')}" not in navigation] == []
    for page in ("README.md", "docs/scripts.md"):
        assert [script for script in SCRIPTS if f"`{script}.py`" not in (ROOT / page).read_text("utf-8")] == []
