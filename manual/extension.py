"""A Markdown extension that fills `source`, `changes` and `downloads` blocks, and redirects links to scripts."""

import re
from pathlib import PurePosixPath
from typing import Any

from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor

from manual.downloads import FOLDER, WITHOUT_PLAIN_EXPORT
from manual.excerpts import BadExcerpt, changes, excerpt, parts_of

# Every fenced block is matched, so that an example inside a longer fence is left alone.
BLOCK = re.compile(r"^(?P<fence>`{3,})(?P<kind>[^\n`]*)\n(?P<body>.*?)^(?P=fence)$", re.M | re.S)
LINK_TO_SCRIPT = re.compile(r"\]\((?P<up>(?:\.\./)*)\.\./cleanrl/(?P<name>\w+)\.py\)")


def download_row(path: str) -> str:
    script = PurePosixPath(path)
    parts_of(script.name)  # refuses a script that does not exist
    plain = f"[download](../{FOLDER.name}/plain_{script.name}){{ download }}"
    cells = [
        f"[`{script.name}`](../{FOLDER.name}/{script.stem}.html)",
        f"[download](../{FOLDER.name}/{script.name}){{ download }}",
        "none" if script.stem in WITHOUT_PLAIN_EXPORT else plain,
    ]
    return f"| {' | '.join(cells)} |"


def filled(block: re.Match[str]) -> str:
    match block["kind"], block["body"].split():
        case "source", [script, *names] if names:
            return f'```python title="{script}"\n{excerpt(script, names)}\n```'
        case "changes", [old, "->", new, *names] if names:
            return f'```diff title="From {old} to {new}"\n{changes(old, new, names)}\n```'
        case "downloads", [_, *_] as paths:
            return "\n".join(["| Read | Script | Plain export |", "|---|---|---|", *map(download_row, paths)])
        case (("source" | "changes" | "downloads"), _):
            raise BadExcerpt(f"docs/development.md shows how to write this block:\n{block[0]}")
    return block[0]


def expanded(page: str) -> str:
    """A link to a script works in the repository as it is written, and in the site as it is rewritten here."""
    return BLOCK.sub(filled, LINK_TO_SCRIPT.sub(rf"](\g<up>{FOLDER.name}/\g<name>.html)", page))


class FillBlocks(Preprocessor):
    def run(self, lines: list[str]) -> list[str]:
        return expanded("\n".join(lines)).split("\n")


class FromTheScripts(Extension):
    def __init__(self, **settings: Any) -> None:
        self.config = {
            "made_from": ["", "a hash of the code, which only serves to expire cached pages"],
            "reference_made_from": ["", "the same for the reference"],
        }
        super().__init__(**settings)

    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(FillBlocks(md), "from_the_scripts", 40)  # before the fences are read
