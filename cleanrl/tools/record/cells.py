"""The columns of a log as numbers, flags and times. A cell that is none of these is refused by its row and column."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cleanrl.runtime.errors import BadInput, did_you_mean, require

MAX_ROWS = 20_000_000
MAX_LISTED_NAMES = 20
EXAMPLE_TIME_FORMAT = '"%d/%m/%Y %H:%M:%S"'
FLAG_WORDS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}


def first_row(is_bad: np.ndarray) -> list[int]:
    """A list of the first row in which anything is bad, or an empty one."""
    return np.flatnonzero(is_bad.any(tuple(range(1, is_bad.ndim))))[:1].tolist()


def plain_name(name: str) -> str:
    return " ".join(name.casefold().split())


def position_of(name: str, names: Sequence[str], file: str) -> int:
    """Case and spare spaces count only where they tell two names apart."""
    found = [index for index, other in enumerate(names) if other == name]
    found = found or [index for index, other in enumerate(names) if plain_name(other) == plain_name(name)]
    listed = ", ".join(other[:40] for other in names[:MAX_LISTED_NAMES])
    require(found, f"{file} has nothing named {name}.{did_you_mean(name, names)} It has: {listed}")
    require(len(found) == 1, f"{file} has {len(found)} columns named {name}. Rename all but one.")
    return found[0]


def require_few_enough(rows: int, file: str) -> None:
    require(rows, f"{file} has no rows.")
    require(rows <= MAX_ROWS, f"{file} has {rows:,} rows, and the limit is {MAX_ROWS:,}. Split it between episodes.")


@dataclass
class Cells:
    columns: Mapping[str, np.ndarray]  # by the names that the user gave
    row_numbers: Sequence[int]  # as the user would count them in the file
    decimal_comma: bool = False

    def row(self, index: int) -> str:
        return f"row {self.row_numbers[index]}"

    def refusal(self, name: str, index: int, wanted: str) -> BadInput:
        cell, where = self.columns[name][index], f"In {self.row(index)}, {name}"
        if np.ndim(cell) == 0 and (pd.isna(cell) or not str(cell).strip()):
            return BadInput(
                f"{where} is missing. Fill it in, or delete the row and end the episode before it. "
                "Rows of units, totals or notes must go too."
            )
        return BadInput(f"{where} is {str(cell)!r:.60}, which is not {wanted}")

    def single(self, name: str) -> pd.Series:
        column = self.columns[name]
        require(column.size == len(column), f"{name} must have one value in each row, not the shape {column.shape}.")
        return pd.Series(column.ravel())

    def parsed(self, name: str) -> np.ndarray:
        """NaN where a cell is no number."""
        if (column := self.columns[name]).dtype.kind in "biuf":
            return column
        texts = self.single(name).astype(str).str.strip().str.replace("−", "-")
        if self.decimal_comma:  # a point then separates thousands, or is a slip
            texts = texts.mask(texts.str.contains(".", regex=False)).str.replace(",", ".")
        values = pd.to_numeric(texts, errors="coerce").astype(float)
        return values.fillna(texts[values.isna()].str.lower().map(FLAG_WORDS)).to_numpy(float)

    def numbers(self, names: Collection[str], dtype: type, is_unused: Any = False) -> np.ndarray:
        """Several columns are joined into vectors, and one keeps its shape. Rows that are unused may hold anything."""
        parts = []
        for name in names:
            with np.errstate(over="ignore"):
                values: np.ndarray = self.parsed(name).astype(dtype, copy=False)
            flat = values.reshape(len(values), -1)
            for index in first_row(~np.isfinite(flat).all(1) & ~np.asarray(is_unused)):
                example = "1234,5" if self.decimal_comma else "1234.5"
                may_be_decimal = bool(re.search(r"\d,\d+$", str(self.columns[name][index]))) and not self.decimal_comma
                hint = " If its comma stands for a point, add --decimal-comma." * may_be_decimal
                raise self.refusal(name, index, f"a finite number. Write it as in {example}, with no unit.{hint}")
            parts.append(values if len(names) == 1 and values.ndim > 1 else flat)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def flags(self, name: str | None) -> np.ndarray:
        if name is None:
            return np.zeros(len(self.row_numbers), bool)
        self.single(name)
        values = self.parsed(name).ravel()
        for index in first_row(~np.isin(values, (0, 1))):
            raise self.refusal(name, index, "true or false. Write 1 or 0.")
        return values == 1

    def labels(self, name: str) -> np.ndarray:
        """Each distinct value as a number, in the order of their first rows."""
        column = self.single(name)
        codes = pd.factorize(column if column.dtype.kind in "biuf" else column.astype(str).str.strip())[0]
        for index in first_row(codes < 0):
            raise self.refusal(name, index, "the name of an episode.")
        return codes

    def times(self, name: str, time_format: str | None) -> np.ndarray:
        """Dates give seconds."""
        column = self.single(name)
        if column.dtype.kind == "m":
            times = column.dt.total_seconds().to_numpy()
        elif time_format or column.dtype.kind == "M" or np.isnan(times := self.parsed(name).ravel()).all():
            written = column if column.dtype.kind == "M" else column.astype(str).str.strip()
            try:
                dates = pd.to_datetime(written, format=time_format or "ISO8601", utc=True, errors="coerce")
            except ValueError as error:
                raise BadInput(f"--time-format is wrong: {error}. Write it as in {EXAMPLE_TIME_FORMAT}.") from error
            times = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
        for index in first_row(~np.isfinite(times)):
            form = f"in the form {time_format}" if time_format else "as in 2024-01-31 14:05:00, or a number"
            raise self.refusal(name, index, f"a date {form}. Give its form, as in --time-format {EXAMPLE_TIME_FORMAT}")
        return times.astype(float)
