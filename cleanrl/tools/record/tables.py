"""Reading the named columns of a CSV or Parquet file."""

import csv
import itertools
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from cleanrl.runtime.errors import BadInput, require
from cleanrl.tools.record.cells import MAX_ROWS, Cells, plain_name, position_of, require_few_enough
from cleanrl.tools.record.logs import logged_recording, names_used, require_file
from cleanrl.tools.record.writing import Recording, require_extra

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_PARQUET_CELLS = 500_000_000  # since a small file may unpack into any size


@contextmanager
def recording(options: Namespace) -> Iterator[Recording]:
    path, names = options.file, names_used(options)
    require_file(path)
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    table = read_parquet(path, names) if is_parquet else read_csv(path, names, options.decimal_comma)
    require_few_enough(len(table), path.name)
    cells = Cells({name: table[name].to_numpy() for name in names}, table.index, options.decimal_comma)
    yield logged_recording(cells, options)


def read_parquet(path: Path, names: list[str]) -> pd.DataFrame:
    require_extra("pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            heading, rows = file.schema_arrow.names, file.metadata.num_rows
            found = [heading[position_of(name, heading, path.name)] for name in names]
            require_few_enough(rows, path.name)
            require(rows * len(names) <= MAX_PARQUET_CELLS, f"{path} is over the limit of 500 million cells. Split it.")
            table = file.read(found).to_pandas(ignore_metadata=True)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path} cannot be read as Parquet: {error} Save it again.") from error
    return table[found].set_axis(names, axis=1).set_axis(range(1, rows + 1))


def read_csv(path: Path, names: list[str], decimal_comma: bool) -> pd.DataFrame:
    """The index counts rows as a spreadsheet shows them."""
    try:
        with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop the end of a row that is too long
            title_lines, separator, heading = find_heading(list(itertools.islice(file, MAX_TITLE_LINES)), names)
            require(heading, f"{path} is empty.")
            positions = [position_of(name, heading, path.name) for name in names]
            file.seek(0)
            for _ in range(title_lines):
                file.readline()
            table = pd.read_csv(
                file,
                sep=separator,
                decimal="," if decimal_comma else ".",
                nrows=MAX_ROWS + 1,
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or as a .parquet file.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except csv.Error as error:
        raise BadInput(f"{path} is not a table: {error}. Save it as CSV.") from error
    except (ValueError, pd.errors.ParserWarning) as error:
        row = "".join(f", row {int(line) + title_lines}," for line in re.findall(r" in line (\d+)", str(error)))
        raise BadInput(
            f"A row of {path}{row} does not fit its heading. Close every quote, and quote any value with {separator!r}."
        ) from error
    require(len(table) <= MAX_ROWS, f"{path} has more rows than the limit of {MAX_ROWS:,}. Split it between episodes.")
    table.index += title_lines + 2
    return table.dropna(how="all").iloc[:, positions].set_axis(names, axis=1)


def find_heading(lines: list[str], names: list[str]) -> tuple[int, str, list[str]]:
    """The line and the separator that give the most of the user's names, and that line's cells."""
    wanted = set(map(plain_name, names))
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    return max(
        candidates,
        key=lambda candidate: (len(wanted.intersection(map(plain_name, candidate[2]))), len(candidate[2]) > 1),
        default=(0, ",", []),
    )
