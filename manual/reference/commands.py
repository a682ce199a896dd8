"""The page of commands: what each of them, and each of their subcommands, prints for `--help`."""

import argparse
import io
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from unittest.mock import patch

from cleanrl.tools import cli
from manual.reference.text import fenced, paragraphs, prose, table

INTRODUCTION = """# Commands

The `cleanrl` command works with scripts and with the runs that they leave. This page shows what each command prints
for `--help`. Every command and option here is [stable](index.md#what-you-may-rely-on), but the wording of what it
prints is not."""
WIDTH = 100
SAME_IN_ANY_TERMINAL = {"COLUMNS": str(WIDTH), "NO_COLOR": "1"}
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def tidied(text: str) -> str:
    """Tyro draws rules, pads its lines with spaces, and does not wrap a description."""
    lines = [line.rstrip() for line in COLOUR.sub("", text).splitlines() if set(line.strip()) != {"-"}]
    return "\n".join(textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in lines).strip()


def help_of(words: list[str]) -> tuple[str, list[str]]:
    """The help of a command such as ["hub"], and the names of its subcommands."""
    real = argparse.ArgumentParser.print_help
    with (
        patch.object(argparse.ArgumentParser, "print_help", autospec=True, side_effect=real) as print_help,
        patch.dict(os.environ, SAME_IN_ANY_TERMINAL),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        cli.main([*words, "--help"])
    if not output.getvalue():
        raise RuntimeError(f"cleanrl {' '.join(words)} --help printed no help.")
    actions = [action for call in print_help.call_args_list for action in call.args[0]._actions]
    subcommands = [name for action in actions if action.nargs == argparse.PARSER for name in action.choices]
    return tidied(output.getvalue()), subcommands


def sections(words: list[str]) -> Iterator[str]:
    text, subcommands = help_of(words)
    yield paragraphs(f"{'#' * (len(words) + 1)} `cleanrl {' '.join(words)}`", fenced(text, "text"))
    for name in subcommands:
        yield from sections([*words, name])


def commands_page() -> str:
    rows = [(f"[`cleanrl {name}`](#cleanrl-{name})", prose(job)) for name, job in cli.COMMANDS.items()]
    helps = [section for name in cli.COMMANDS for section in sections([name])]
    return paragraphs(INTRODUCTION, table(("Command", "Job"), rows), *helps)
