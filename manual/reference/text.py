"""Markdown from the source's own words."""

import html
import re
from collections.abc import Iterable, Sequence

SPAN_OR_FLAG = re.compile(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*)")


def prose(text: str) -> str:
    """Code spans stay, flags become code, and nothing else is taken for Markdown or TeX."""
    parts = SPAN_OR_FLAG.split(text)
    parts[::2] = [re.sub(r"([\\*\[\]|${}])", r"\\\1", html.escape(part, quote=False)) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def fenced(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
