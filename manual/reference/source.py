"""What the source says of a name and Python does not keep: the help of a field, and a signature as it is written."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_LINE = 88


class Variable(NamedTuple):
    statement: str
    note: str


@functools.cache
def parsed(thing: Any) -> tuple[ast.Module, list[str]]:
    text = textwrap.dedent(inspect.getsource(thing))
    return ast.parse(text), text.splitlines()


def assignments(body: list[ast.stmt], lines: list[str], owner: str = "") -> Iterator[tuple[str, Variable]]:
    """A name's note is the string below it, or else the comment beside it."""
    for node, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.With | ast.Try):
            yield from assignments(node.body, lines, owner)
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        beside = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode()
        note = beside.partition("# ")[2]
        if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            note = str(after.value.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in map(ast.unparse, getattr(target, "elts", [target])):
                if name := re.fullmatch(rf"{re.escape(owner)}([A-Za-z]\w*)", part):
                    yield name[1], Variable(ast.unparse(node), " ".join(note.split()))


def module_variables(module: Any) -> dict[str, Variable]:
    tree, lines = parsed(module)
    return dict(assignments(tree.body, lines))


def class_body(cls: type) -> tuple[list[ast.stmt], list[str]]:
    tree, lines = parsed(cls)
    return getattr(tree.body[0], "body", []), lines


@functools.cache
def class_fields(cls: type) -> dict[str, Variable]:
    """Those that the class itself declares."""
    return dict(assignments(*class_body(cls)))


def instance_attributes(cls: type) -> dict[str, Variable]:
    body, lines = class_body(cls)
    makers = [node for node in body if isinstance(node, ast.FunctionDef) and node.name in ("__init__", "__enter__")]
    return dict(reversed([pair for maker in makers for pair in assignments(maker.body, lines, "self.")]))


def definition(function: Any) -> Any:
    return parsed(inspect.unwrap(function))[0].body[0]


def docstring(thing: Any) -> str:
    """Not `__doc__`, which a dataclass makes up if there is none."""
    return ast.get_docstring(definition(thing)) or ""


def signature(function: Any, name: str) -> str:
    node = copy.deepcopy(definition(function))
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    arguments = ast.unparse(node.args)
    if len(name + arguments + result) > MAX_LINE:
        arguments = "\n    " + re.sub(r", (?=\*|\w+:)", ",\n    ", arguments) + ",\n"
    return f"{name}({re.sub(r'(?<=[^ ])=', ' = ', arguments)}){result}"
