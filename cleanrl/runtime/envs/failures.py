"""Telling the user, without a traceback, what their env raised, what it lacks, and how many copies of it fit."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from cleanrl.runtime.compute.limits import allowed_memory
from cleanrl.runtime.errors import BadInput, Failure
from cleanrl.runtime.settings.flags import CommonArgs


class EnvFailure(Failure):
    """An env failed in a way that leaves no exception of its own in this process."""


class TooManyEnvs(BadInput):
    """An env could be built, but not once more beside the others."""


def error_in_words(error: BaseException) -> str:
    """The error as a sentence, with the last line of the user's own code that it passed, or else of a library's."""
    if isinstance(error, Failure):
        return str(error)
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("cleanrl.runtime")
    ]
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
    places = [place for place in places if not place[0].startswith(libraries)] or places
    where = [f" ({path}, line {line}: {linecache.getline(path, line).strip()})" for path, line in places[-1:]]
    return f"{type(error).__name__}: {error}".rstrip(":. ") + "".join(where) + "."


def blame_env(error: Exception) -> None:
    """A Python caller still gets the env's own exception. A command prints this message in place of its traceback."""
    if not isinstance(error, Failure):
        vars(error)["short_message"] = f"The env raised {error_in_words(error)}"


def is_env_failure(error: BaseException) -> bool:
    return isinstance(error, EnvFailure) or hasattr(error, "short_message")


def one_too_many(error: Exception) -> TooManyEnvs:
    return TooManyEnvs(
        f"The env could be built, but not again beside the others: {error_in_words(error)} "
        "Lower --num-envs, to 1 if it allows only one instance."
    )


def require_room(count: int, bytes_each: float, what: str) -> None:
    """Refuse before the envs are built, which could take minutes and would end with the process killed."""
    memory = allowed_memory()
    if count * bytes_each > memory:
        raise TooManyEnvs(
            f"--num-envs {count:,} does not fit in {memory / 1e9:.1f} GB of memory. Each {what} takes about "
            f"{bytes_each / 1e6:.3g} MB, so the limit here is {int(memory // bytes_each):,}."
        )


@contextmanager
def blaming_env_kwargs(args: CommonArgs) -> Iterator[None]:
    """For a block that calls the env's constructor."""
    try:
        yield
    except (TypeError, ValueError, AssertionError, KeyError, OSError) as error:
        if not args.env_kwargs:
            raise
        raise BadInput(f"{args.env_id} rejects --env-kwargs {args.env_kwargs}: {error}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into the command that mends it."""
    try:
        yield
    except ImportError as error:
        if "libQt5" in f"{error} {error.__cause__}":
            raise BadInput("Procgen needs the Qt 5 libraries. On Debian or Ubuntu: apt install libqt5gui5") from error
        reason = str(error).partition("\n")[0]
        raise BadInput(
            f'This needs the {extra} extra ({reason}). In the project\'s folder: pip install -e ".[{extra}]"'
        ) from error
