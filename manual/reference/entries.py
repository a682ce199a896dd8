"""The entry of one function, class or type, with a mark on whatever users may not rely on."""

import dataclasses
import inspect
import re
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

from cleanrl.runtime import CommonArgs
from manual.reference.source import (
    class_fields,
    docstring,
    instance_attributes,
    module_variables,
    signature,
)
from manual.reference.text import fenced, paragraphs, prose, table

OPERATORS = {"__len__": "len({})", "__getitem__": "{}[rows]", "__setitem__": "{}[rows] = ..."}


def function_entry(function: Any, name: str) -> str:
    return paragraphs(fenced(signature(function, name)), prose(docstring(function)))


def type_entry(module: ModuleType, name: str) -> str:
    variable, markers = module_variables(module)[name], getattr(getattr(module, name), "__metadata__", ())
    limits = [marker.in_words for marker in markers if hasattr(marker, "in_words")]
    if limits:
        return f"The type of a flag that is {limits[0]}."
    return paragraphs(fenced(variable.statement), variable.note and f"`{name}`: {prose(variable.note)}.")


def fields_table(cls: type) -> str:
    rows = []
    for statement, note in class_fields(cls).values():
        statement = re.sub(r"field\(default=(.*)\)", r"\1", statement)
        statement = re.sub(r"field\(default_factory=(.*)\)", r"\1()", statement)
        rows.append((f"`{statement}`", prose(note)))
    return table(("Field", "Holds"), rows)


def members(cls: type, public: Collection[Any]) -> dict[str, Any]:
    """Methods, properties, and attributes by their notes. Those of a base that has an entry are left to that entry."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("cleanrl.")]
    inherited = {base for parent in ours[:-1] if parent in public for base in parent.__mro__}
    of_libraries = {name for base in cls.__mro__ if base not in ours for name in vars(base)}  # such as zero_grad
    found: dict[str, Any] = {}
    for base in (base for base in ours if base not in inherited):
        found |= {name: each.note for name, each in (instance_attributes(base) | class_fields(base)).items()}
        for name, member in vars(base).items():
            is_mere_override = any(name in vars(other) for other in inherited) and not member.__doc__
            if isinstance(member, FunctionType | property | classmethod | staticmethod) and not is_mere_override:
                found[name] = member
    names = [name for name in found if name not in of_libraries and (not name.startswith("_") or name in OPERATORS)]
    return {name: found[name] for name in names}


def members_entry(cls: type, public: Collection[Any], used: Collection[str]) -> str:
    values, methods, internal = [], [], []
    for name, member in members(cls, public).items():
        if name in OPERATORS:
            values.append((f"`{OPERATORS[name].format(cls.__name__.lower())}`", prose(docstring(member))))
        elif name not in used:
            internal += [] if isinstance(member, str) else [f"`{name}`"]
        elif isinstance(member, str | property):
            values.append((f"`{name}`", prose(member if isinstance(member, str) else docstring(member.fget))))
        else:
            methods += [f"#### `{cls.__name__}.{name}`", function_entry(member, name)]
    bare = ", ".join(name for name, note in values if not note)
    noted = [(name, note) for name, note in values if note]
    return paragraphs(
        table(("Attribute", "Holds"), noted) if noted else "",
        bare and f"It{' also' * bool(noted)} has {bare}.",
        *methods,
        f"*Internal to `{cls.__name__}`, and free to change:* {', '.join(internal)}." if internal else "",
    )


def class_entry(cls: type, public: Collection[Any], used: Collection[str]) -> str:
    about = prose(docstring(cls))
    if cls is CommonArgs:
        return paragraphs(
            about, "A script's `Args` inherits it. Its fields are the [common flags](flags.md#common-flags)."
        )
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        return paragraphs(about, fields_table(cls))
    constructor = inspect.getattr_static(cls, "__init__")
    is_ours = getattr(constructor, "__module__", "").startswith("cleanrl.")
    base = next(base for base in cls.__mro__[1:] if base in public or not base.__module__.startswith("cleanrl."))
    return paragraphs(
        fenced(signature(constructor, cls.__name__)) if is_ours else "",
        about,
        "" if base is object else f"It is a kind of `{base.__name__}`, and has that class's members too.",
        members_entry(cls, public, used),
    )


def entry(module: ModuleType, name: str, public: Collection[Any], used: Collection[str]) -> str:
    thing = getattr(module, name)
    if inspect.isfunction(inspect.unwrap(thing)):
        body = function_entry(thing, name)
    elif isinstance(thing, type) and thing.__module__.startswith("cleanrl."):
        body = class_entry(thing, public, used)
    else:
        body = type_entry(module, name)
    return paragraphs(f"### `{name}`", body)
