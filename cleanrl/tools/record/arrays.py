"""Reading the named arrays of an .npz file."""

import zipfile
import zlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cleanrl.runtime.errors import BadInput, require
from cleanrl.tools.record.cells import Cells, position_of, require_few_enough
from cleanrl.tools.record.logs import MAX_FILE_BYTES, logged_recording, names_used, require_file
from cleanrl.tools.record.writing import Recording

# Minari's names, and D4RL's.
USUAL_NAMES = {"terminated": ("terminations", "terminals"), "truncated": ("truncations", "timeouts")}


@contextmanager
def recording(options: Namespace) -> Iterator[Recording]:
    path = options.file
    require_file(path)
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:
            unpacked = sum(member.file_size for member in file.zip.infolist()) if file.zip else 0
            require(unpacked <= MAX_FILE_BYTES, f"{path} unpacks into more than the limit of 2 GB. Split it.")
            adopt_usual_names(options, file.files)
            found = {name: file.files[position_of(name, file.files, path.name)] for name in names_used(options)}
            columns = {name: np.atleast_1d(file[key]) for name, key in found.items()}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(
            f"{path} cannot be read: {error}. Write it with numpy.savez, from arrays of numbers. "
            "Python objects are never loaded, since they could run code."
        ) from error

    rows = len(columns[options.reward])
    require_few_enough(rows, path.name)
    for name, column in columns.items():
        require(
            len(column) == rows and column.size,
            f"{name} has the shape {column.shape}, and {options.reward} has {rows:,} rows. Give each array one row for "
            "each step, and put what the actions led to into next_observations.",
        )
    yield logged_recording(Cells(columns, range(rows)), options)


def adopt_usual_names(options: Namespace, present: list[str]) -> None:
    unused = set(present) - set(names_used(options))
    for flag, names in USUAL_NAMES.items():
        setattr(options, flag, getattr(options, flag) or next((name for name in names if name in unused), None))
    if "next_observations" in unused and not options.next_observations:
        options.next_observations = ["next_observations"]
