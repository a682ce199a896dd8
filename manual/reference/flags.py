"""The page of flags: those of every script once, and then what each script adds or changes."""

import dataclasses
import json
import typing
from typing import Any, NamedTuple

from cleanrl.runtime import CommonArgs
from cleanrl.runtime.settings.flags import FlagKind, flag_kinds, flag_name
from cleanrl.tools.scripts import import_script, shipped_scripts
from manual.reference.source import class_fields
from manual.reference.text import paragraphs, prose, table

INTRODUCTION = """# Flags

A flag is a setting on a script's command line, such as `--seed 2`. Every flag here is
[stable](index.md#what-you-may-rely-on). A stored run keeps the values that it ran with, even if a default changes.

- Turn a flag that is `True` or `False` on with `--track`, and off with `--no-track` or `--track False`.
- A *fixed* flag cannot change when a run is resumed.
- A *shaping* flag is one that the networks are fitted to, so it is fixed, and `--init-from` cannot change it either.

## Common flags

Every script takes these. A script's own table repeats one only if it changes something about it."""
HEADER = ("Flag", "Default", "Meaning", "Values")
TYPES = {int: "a whole number", float: "a number"}


class Row(NamedTuple):
    flag: str
    default: str
    meaning: str
    values: str


def default_of(flag: dataclasses.Field[Any]) -> str:
    value = flag.default if flag.default_factory is dataclasses.MISSING else flag.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if value in ("", (), [], {}):
        return "empty"
    if isinstance(value, tuple | list):
        return f"`{' '.join(map(str, value))}`"
    return f"`{json.dumps(value) if isinstance(value, dict) else value}`"


def values_of(kind: FlagKind) -> str:
    values = kind.limits.in_words if kind.limits else TYPES.get(kind.base, "")
    if typing.get_origin(kind.base) is typing.Literal:
        values = ", ".join(f"`{choice}`" for choice in typing.get_args(kind.base))
    if values and kind.optional:
        values += ", or `None`"
    return "; ".join(filter(None, [values, "*shaping*" if kind.shaping else "*fixed*" * kind.fixed]))


def rows_of(args_class: type) -> dict[str, Row]:
    classes = [cls for cls in reversed(args_class.__mro__) if dataclasses.is_dataclass(cls)]
    notes = {name: field.note for cls in classes for name, field in class_fields(cls).items() if field.note}
    flags = {flag.name: flag for flag in dataclasses.fields(args_class)}
    return {
        name: Row(f"`{flag_name(name)}`", default_of(flags[name]), prose(notes.get(name, "")), values_of(kind))
        for name, kind in flag_kinds(args_class).items()
    }


def script_section(name: str, common: dict[str, Row]) -> str:
    script = import_script(name)
    rows = rows_of(script.Args)
    lacking = ", ".join(row.flag for flag, row in common.items() if flag not in rows)
    return paragraphs(
        f"## `{name}.py`",
        prose((script.__doc__ or "").partition("\n\n")[0]) + f" [Read the script](../../cleanrl/{name}.py).",
        table(HEADER, (row for flag, row in rows.items() if row != common.get(flag))),
        lacking and f"It does not take {lacking}.",
    )


def flags_page() -> str:
    common = rows_of(CommonArgs)
    sections = [script_section(name, common) for name in shipped_scripts()]
    return paragraphs(INTRODUCTION, table(HEADER, common.values()), *sections)
