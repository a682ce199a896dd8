"""The algorithms' pages agree with the scripts."""

import re

import pytest

from cleanrl.runtime.settings.flags import flag_kinds, flag_name
from cleanrl.tools.scripts import import_script
from manual.extension import expanded
from tests.pages import ALGORITHM_PAGES, common_tags, explained_tags, page_of, scripts_of, tags_in, text_of
from tests.support import ROOT, SCRIPTS, doc_blocks

GUIDES = ["../learn.md", "../not-learning.md"]
FLAGS_OF_TOOLS = {"--greedy", "--logdir", "--out", "--plain"}


def tags_logged_by(scripts):
    return tags_in("".join((ROOT / f"cleanrl/{script}.py").read_text(encoding="utf-8") for script in scripts))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_has_one_page_which_links_to_it_and_shows_its_code(script):
    page = page_of(script)
    assert f"](../../cleanrl/{script}.py)" in text_of(page)
    assert re.search(rf'^```(python title="|diff title="From \S+ to ){script}\.py"$', expanded(text_of(page)), re.M)


@pytest.mark.parametrize("page", ALGORITHM_PAGES)
def test_a_page_has_the_usual_order_and_no_copy_of_code(page):
    order = ["Usage", "Mathematics", "The loop", "Metrics", "Results", "The script"]
    assert re.findall(rf"^## ({'|'.join(order)})s?$", text_of(page), re.M) == order
    assert doc_blocks(f"docs/algorithms/{page}", "changes") or "\n## Variants\n" in text_of(page)
    assert doc_blocks(f"docs/algorithms/{page}", "python") == []


@pytest.mark.parametrize("page", ALGORITHM_PAGES)
def test_a_page_explains_all_metrics_of_its_scripts_and_names_no_others(page):
    logged = tags_logged_by(scripts_of(page))
    assert logged and logged - explained_tags(page) == set()
    assert tags_in(text_of(page)) - logged - common_tags() == set()


def test_the_guides_name_only_metrics_that_are_logged():
    runtime = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "cleanrl/runtime/run").glob("*.py"))
    assert common_tags() and common_tags() <= tags_in(runtime)
    assert tags_in("".join(map(text_of, GUIDES))) - common_tags() <= tags_logged_by(SCRIPTS)


@pytest.mark.parametrize("page", ALGORITHM_PAGES + GUIDES)
def test_the_flags_that_a_page_advises_exist(page):
    names = {name for script in scripts_of(page) or SCRIPTS for name in flag_kinds(import_script(script).Args)}
    flags = {flag_name(prefix + name) for name in names for prefix in ("", "no_")}
    lesson = re.sub(r"^```.*?^```", "", text_of(page).partition("\n## Results\n")[0], flags=re.M | re.S)
    advised = set(re.findall(r"(?<=[` ])--[a-z][\w-]*", lesson))
    assert advised and advised - flags - FLAGS_OF_TOOLS == set()


@pytest.mark.parametrize("page", ALGORITHM_PAGES + GUIDES)
def test_links_to_scripts_work_in_the_repository(page):
    folder = (ROOT / "docs/algorithms" / page).parent
    links = re.findall(r"\]\(([^)]+\.py)\)", text_of(page))
    assert [link for link in links if not (folder / link).is_file()] == []
