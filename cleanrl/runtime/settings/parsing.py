"""From a command line to `Args`. Precedence: script defaults, the run being resumed, the spec, the command line."""

import fractions
import gc
import io
import json
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro

from cleanrl.runtime.errors import BadInput, did_you_mean, exit_on_failure, notify, require
from cleanrl.runtime.settings.env_flags import TRUTH_WORDS, WholeTable, convert_dict, settled_env_kwargs, wrappers_over
from cleanrl.runtime.settings.flags import (
    CommonArgs,
    FlagKind,
    flag_kinds,
    flag_name,
    settings_after_cloning,
    settings_to_inherit,
)
from cleanrl.runtime.settings.specs import field_name, find_spec, read_spec, require_table_spelled_alike
from cleanrl.runtime.settings.stored import PER_COMMAND_FLAGS
from cleanrl.runtime.settings.trust import modules_named, require_trusted

ScriptArgs = TypeVar("ScriptArgs", bound=CommonArgs)

WORDS = tuple[str, ...]
DICT_FLAGS = tyro.constructors.ConstructorRegistry()


@DICT_FLAGS.primitive_rule
def dict_flag_rule(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    if info.type != dict[str, Any]:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="KEY=VALUE ...",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def main(args_class: type[ScriptArgs], train: Callable[[ScriptArgs], object]) -> None:
    """Run a script as a command."""
    spare_garbage_collector()
    escape_what_cannot_be_printed()
    with exit_on_failure():
        train(parse(args_class))


def spare_garbage_collector() -> None:
    """PyTorch and its compiler are a mass of objects that never die, and Python would search them again and again."""
    gc.set_threshold(20_000)


def escape_what_cannot_be_printed() -> None:
    """A pipe on Windows takes cp1252, which has no γ."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def parse(args_class: type[ScriptArgs], argv: Sequence[str] | None = None) -> ScriptArgs:
    """A script's `Args` from a command line, by default this process's own."""
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv:
        return call_tyro(args_class, ["--help"])
    kinds = flag_kinds(args_class)
    given = read_flags(argv, kinds)
    announce_idle_flags(given, kinds)
    named = dict(given)  # by the user, and not by a file
    stored = stored_values(settings_to_inherit(args_class, named), kinds)
    if given.get("spec"):
        path = find_spec(given["spec"], args_class.traits.based_on)
        from_spec = spec_values(path, kinds, given.get("env_id") or stored.get("env_id"), args_class.env_id)
        careful = settings_after_cloning(args_class, (stored | from_spec | given).get("init_from"))
        given = laid_over({name: from_spec[name] for name in from_spec if name not in careful}, given, kinds)
        require_trusted(given, path, named | {"allow_import": [*named.get("allow_import", ()), *modules_named(stored)]})
        if given.get("init_from") != named.get("init_from"):
            stored = stored_values(settings_to_inherit(args_class, named | {"init_from": given["init_from"]}), kinds)
    values = laid_over_stored(stored, given, kinds)
    if "env_kwargs" in given:
        # A word that a stored run took as text stays text.
        values["env_kwargs"] |= dict(
            pair for pair in stored.get("env_kwargs", {}).items() if pair in given["env_kwargs"].items()
        )
        values["env_kwargs"] = settled_env_kwargs(values["env_kwargs"], values.get("env_id", args_class.env_id))
    return build_args(args_class, values)


def stored_values(settings: Mapping[str, Any], kinds: Mapping[str, FlagKind]) -> dict[str, Any]:
    """The settings of a stored run that this script has flags for."""
    return {
        name: convert_value(kinds[name], value, f"{name} in config.json")
        for name, value in settings.items()
        if name in kinds and name not in PER_COMMAND_FLAGS
    }


def spec_values(path: Path, kinds: Mapping[str, FlagKind], env_id: str | None, default_env_id: str) -> dict[str, Any]:
    spec = read_spec(path, kinds)
    env_id = env_id or str(spec.defaults.get("env_id", default_env_id))
    if spec.envs and spec.table_name(env_id) is None:
        require_table_spelled_alike(spec, path, env_id)
        notify(f"{path} has no table for {env_id}, so only its top-level values apply.")
    defaults, table = (
        {name: convert_value(kinds[name], value, f"{name} in {path}") for name, value in values.items()}
        for values in (spec.defaults, spec.table_for(env_id))
    )
    return laid_over(defaults, table, kinds)


def laid_over(earlier: Mapping[str, Any], later: Mapping[str, Any], kinds: Mapping[str, FlagKind]) -> dict[str, Any]:
    """Whatever `later` sets takes effect, so an earlier flag that would replace it is dropped."""
    dropped = {rival for name in later for rival in rivals_of(name, kinds)}
    return merged({name: value for name, value in earlier.items() if name not in dropped}, later)


def laid_over_stored(
    stored: Mapping[str, Any], later: Mapping[str, Any], kinds: Mapping[str, FlagKind]
) -> dict[str, Any]:
    """Only a change drops a stored flag, so that the command which started a run continues it as it was."""
    changed = {name: new for name, new in later.items() if stored.get(name, new) != new and not kinds[name].fixed}
    values = merged(laid_over(stored, changed, kinds), later)
    if "wrappers" in later:
        values["wrappers"] = list(wrappers_over(stored.get("wrappers", ()), later["wrappers"]))
    return values


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A table such as env_kwargs is merged key by key. An empty one clears it."""
    values = {**earlier, **later}
    for name, table in later.items():
        if isinstance(table, dict) and isinstance(earlier.get(name), dict) and not isinstance(table, WholeTable):
            is_whole = isinstance(earlier[name], WholeTable)
            values[name] = (WholeTable if is_whole else dict)(earlier[name] | table) if table else WholeTable()
    return values


def rivals_of(name: str, kinds: Mapping[str, FlagKind]) -> list[str]:
    return [rival for rival in getattr(kinds.get(name), "replaced_by", ()) if rival in kinds and kinds[rival].optional]


def announce_idle_flags(values: Mapping[str, Any], kinds: Mapping[str, FlagKind]) -> None:
    """Of two flags from one source, neither is the later. One with several rivals is idle only if all are set."""
    for name in values:
        if (rivals := rivals_of(name, kinds)) and all(values.get(rival) is not None for rival in rivals):
            notify(f"{flag_name(name)} has no effect, since {flag_name(rivals[0])} {values[rivals[0]]} replaces it.")


def gather_repeats(argv: Sequence[str], names: Collection[str]) -> list[str]:
    """Each of these flags once, with the words of all its uses. A use with no word starts afresh."""
    groups: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    first_uses: dict[str, list[str]] = {}
    for group in groups[1:]:
        flag, equals, attached = group[0].partition("=")
        if field_name(flag) in names:
            words = [attached] * bool(equals) + group[1:]
            group.clear()
            first = first_uses.setdefault(field_name(flag), group)
            first[:] = [flag, *(first[1:] if words else []), *words]
    return [word for group in groups for word in group]


def read_flags(argv: Sequence[str], kinds: Mapping[str, FlagKind]) -> dict[str, Any]:
    """The values on a command line, in any of the spellings that people use."""
    groups: list[tuple[str, list[str]]] = []
    lists = [name for name, kind in kinds.items() if kind.base in (WORDS, dict[str, Any])]
    for word in gather_repeats(argv, lists):
        if word.startswith("--"):
            flag, equals, attached = word.partition("=")
            groups.append((flag, [attached] if equals else []))
        else:
            require(groups, f"{word} is not a flag. Settings are given as --name value; see --help.")
            groups[-1][1].append(word)

    values: dict[str, Any] = {}
    for flag, words in groups:
        name = field_name(flag)
        negated = name not in kinds and name.startswith("no_")
        name = name.removeprefix("no_") if negated else name
        if name not in kinds or (negated and kinds[name].base is not bool):
            raise BadInput(f"Unknown flag {flag}.{did_you_mean(flag, map(flag_name, kinds))} See --help.")
        kind = kinds[name]
        if kind.base is bool and not words:
            words = ["true"]
        value = convert_value(kind, words[0] if len(words) == 1 else words, flag)
        values[name] = not value if negated else value
    return values


def convert_value(kind: FlagKind, value: Any, where: str) -> Any:
    """One rule for values from the command line, a spec and config.json. Types not named here are left to tyro."""
    origin = typing.get_origin(kind.base)
    if kind.optional and value in (None, "None", "none"):
        return None
    if origin is dict:
        return convert_dict(value, where)
    if kind.base == WORDS:
        return list(map(str, value if isinstance(value, list | tuple) else [value]))
    if kind.base not in (bool, int, float, str) and origin is not Literal:
        return value
    require(value != [], f"{where} needs a value.")
    require(not isinstance(value, list | dict), f"{where} takes one value, not {value}.")
    text = str(value)
    if kind.base is bool:
        require(text.lower() in TRUTH_WORDS, f"{where} must be true or false, not {text}.")
        return TRUTH_WORDS[text.lower()]
    if origin is Literal:
        choices = [str(choice) for choice in typing.get_args(kind.base)]
        if text not in choices and text.lower() in ("true", "false") and {"on", "off"} <= set(choices):
            return "on" if text.lower() == "true" else "off"
        require(text in choices, f"{where} must be one of {', '.join(choices)}, not {text}.")
        return text
    if kind.base is str:
        return text
    try:
        number = fractions.Fraction(text) if "/" in text or text.isdigit() else fractions.Fraction(float(text))
        require(kind.base is float or number.denominator == 1, f"{where} must be a whole number, not {text}.")
        return kind.base(number)
    except (ValueError, ArithmeticError):
        raise BadInput(f"{where} must be a finite number such as 3, 0.5, 1e6 or 1/4, not {text}.") from None


def json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def build_args(args_class: type[ScriptArgs], values: Mapping[str, Any]) -> ScriptArgs:
    """`Args` from converted values. A user's own flags may have any type that tyro knows."""
    kinds = flag_kinds(args_class)
    argv = []
    for name, value in values.items():
        if kinds[name].base is bool and not kinds[name].optional:
            argv.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, list):
            # Such a word in a stored file could set any other flag.
            require(not any(str(word).startswith("--") for word in value), f"{flag_name(name)} has a flag for a value.")
            argv += [flag_name(name), *map(str, value)]
        else:
            argv.append(f"{flag_name(name)}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
    return call_tyro(args_class, argv)


def call_tyro(args_class: type[ScriptArgs], argv: list[str]) -> ScriptArgs:
    description = getattr(sys.modules.get(args_class.__module__), "__doc__", None)
    return tyro.cli(args_class, args=argv, description=description, registry=DICT_FLAGS)
