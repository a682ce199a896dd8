"""How the scripts' source gets into the site."""

import contextlib
import html
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cleanrl.runtime import BadInput
from cleanrl.tools import cli
from manual import downloads, excerpts, reference
from manual.excerpts import BadExcerpt
from manual.extension import expanded
from tests.support import ROOT, SCRIPTS, run_process

OLD = """\
class Agent:
    def act(self):
        return 0


def loss(x):
    return x


def train():
    with run:
        @compile
        def update():
            return 1

        while True:
            update()
"""
NEW = OLD.replace("def loss", "def new_loss").replace("return 1", "return 2")


@pytest.fixture
def two_scripts(monkeypatch):
    Path("old.py").write_text(OLD)
    Path("new.py").write_text(NEW)
    monkeypatch.setattr(excerpts, "SCRIPTS", Path())


def shown(kind, body):
    """The lines that a block is filled with."""
    return expanded(f"```{kind}\n{body}\n```").splitlines()[1:-1]


def build():
    """Build ./docs with the project's settings."""
    shutil.copy(ROOT / "mkdocs.yml", ".")
    Path("cleanrl").mkdir()  # which they watch
    return run_process([sys.executable, "-m", "zensical", "build", "--strict"])


def test_methods_inner_functions_and_the_loop_are_found_by_name(two_scripts):
    assert shown("source", "old.py Agent.act") == ["def act(self):", "    return 0"]
    inner = ["@compile", "def update():", "    return 1", "", "while True:", "    update()"]
    assert shown("source", "old.py train.update train.while") == inner


def test_a_diff_holds_only_the_named_parts(two_scripts):
    changed = ["@@ train.update @@", " @compile", " def update():", "-    return 1", "+    return 2"]
    assert shown("changes", "old.py -> new.py train.update") == changed
    renamed = ["-def loss(x):", "+def new_loss(x):", "     return x"]
    assert shown("changes", "old.py -> new.py loss/new_loss")[1:] == renamed
    assert shown("changes", "old.py -> new.py new_loss")[1:] == ["+def new_loss(x):", "+    return x"]


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("source", "old.py lose", "old.py has no lose. It has Agent, Agent.act, loss"),
        ("source", "older.py loss", "no script older.py"),
        ("source", "old.py", "how to write this block"),
        ("changes", "old.py new.py train", "how to write this block"),
        ("changes", "old.py -> new.py loss", "new.py has no loss"),
        ("changes", "old.py -> new.py lose/new_loss", "old.py has no lose"),
        ("changes", "old.py -> new.py Agent", "Agent is the same"),
        ("downloads", "cleanrl/older.py", "no script older.py"),
    ],
)
def test_a_wrong_block_is_refused(two_scripts, kind, body, message):
    with pytest.raises(BadExcerpt, match=message):
        shown(kind, body)


def test_an_example_inside_a_longer_fence_is_left_alone():
    example = "````markdown\n```source\nnone.py nothing\n```\n````"
    assert expanded(example) == example


def test_downloads_are_made_again_only_when_the_code_changes(monkeypatch):
    written = []
    Path("code").mkdir()
    monkeypatch.setattr(downloads, "SCRIPTS", Path("code"))
    monkeypatch.setattr(downloads, "write_script", lambda name, folder: written.append(name))
    hashes = []
    for text in (OLD, OLD, NEW):
        Path("code/script.py").write_text(text)
        hashes.append(downloads.write_all(Path("out")))
    assert written == SCRIPTS * 2
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize("script", sorted(downloads.WITHOUT_PLAIN_EXPORT))
def test_a_script_that_is_offered_without_a_plain_export_has_none(script):
    with pytest.raises(BadInput, match="Leave out --plain"):
        downloads.plain_source(ROOT / f"cleanrl/{script}.py")


@pytest.fixture(scope="module")
def built_site(tmp_path_factory):
    downloads.write_all()
    reference.write_all()
    with contextlib.chdir(tmp_path_factory.mktemp("manual")):
        shutil.copytree(ROOT / "docs", "docs", ignore=shutil.ignore_patterns("runs"))
        result = build()
        assert result.returncode == 0, result.stdout + result.stderr
        return Path("site").resolve()


def resources_of(page):
    """The address of all that a browser fetches for a page without being asked."""
    tags = re.findall(r"<(?!a )[a-z][^>]*>", page)
    return [url for tag in tags for url in re.findall(r"""\b(?:src|srcset|href|data|poster)=["']?([^"' >]+)""", tag)]


@pytest.mark.slow
def test_the_built_site_needs_nothing_from_outside(built_site):
    pages = [path.read_text(encoding="utf-8") for path in built_site.rglob("*.html")]
    styles = [path.read_text(encoding="utf-8") for path in built_site.rglob("*.css")]
    urls = {url for page in pages for url in resources_of(page)}
    urls |= {url for text in pages + styles for url in re.findall(r"""(?:url\(|@import )["']?([^"')]+)""", text)}
    assert any(url.endswith(".js") for url in urls) and any(url.endswith(".woff2") for url in urls)
    assert [url for url in urls if urlsplit(url).netloc] == []
    # For these, the theme's own script would fetch a library or a repository's statistics.
    assert not re.search(r'class="[^"]*\b(mermaid|glightbox|pyodide)\b|data-md-component="source"', "".join(pages))


@pytest.mark.slow
def test_every_equation_of_the_built_site_is_converted(built_site):
    text = "".join(path.read_text(encoding="utf-8") for path in built_site.rglob("index.html"))
    starts = re.findall(r'class="arithmatex">(.{5})', text, re.S)
    assert len(starts) > 500 and set(starts) == {"<math"}
    prose = re.sub(r"<(code|math|script)\b.*?</\1>", "", text, flags=re.S)
    assert re.findall(r"(?:\$\$|\\[a-zA-Z]{2,}).{0,40}", prose) == []  # TeX that was not seen as an equation


@pytest.mark.slow
def test_the_built_site_shows_the_source_and_all_its_links_lead_somewhere(built_site):
    Path("site").symlink_to(built_site)
    targets = set()
    for page in set(Path("site").rglob("*.html")) - {Path("site/404.html")}:
        links = map(urlsplit, re.findall(r'<a [^>]*href="([^"]+)"', page.read_text(encoding="utf-8")))
        targets |= {page.parent / path for path in {link.path for link in links if not link.scheme}}
    targets = {target.resolve() for target in targets}
    assert [target for target in targets if not (target.is_file() or (target / "index.html").is_file())] == []
    assert {path.resolve() for path in Path("site/source").glob("[!.]*")} <= targets

    text = html.unescape(re.sub("<[^>]+>", "", Path("site/algorithms/ppo/index.html").read_text(encoding="utf-8")))
    assert excerpts.excerpt("ppo.py", ["generalized_advantages"]) in text
    assert built_site / "first-experiment.ipynb" in targets
    cli.main(["export", "ppo", "--plain", "--out", "plain.py"])
    assert Path("site/source/plain_ppo.py").read_bytes() == Path("plain.py").read_bytes()


@pytest.mark.slow
def test_a_wrong_name_fails_the_build():
    Path("docs").mkdir()
    Path("docs/index.md").write_text("```source\nppo.py advantage\n```\n")
    result = build()
    assert result.returncode != 0
    assert "ppo.py has no advantage" in result.stdout + result.stderr
