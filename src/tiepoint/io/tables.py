"""Tables in text files. Every row comes with where it stands, for use in messages."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.io.lines import read_lines

_BETWEEN = re.compile(r"\s*[,;]\s*|\s+")
# A cell that holds a spreadsheet's error is no comment.
_COMMENT = re.compile(r'"?#(?!DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)')


def read_rows(path: str | os.PathLike[str]) -> Iterator[tuple[str, list[str]]]:
    """The words of each line, split at spaces, tabs, commas or semicolons. # starts a comment."""
    for where, line in read_lines(path):
        if not _COMMENT.match(line):
            if re.search(r"\d,\d", line) and re.search(r"\d(;|\s+[-+.\d])", line):
                raise InputError(f"{where}: it seems to have decimal commas; write 0.5, not 0,5")
            yield where, _BETWEEN.split(line.replace('"', "").strip())


def read_columns(
    path: str | os.PathLike[str], names: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """The named columns of a CSV or tab-separated file with a header, in the order of `names`."""
    lines = read_lines(path, tabbed=True)
    where, header = next(lines, (str(path), ""))
    delimiter = max(",\t;", key=header.count)
    found = [
        name.strip().lower()
        for name in next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
    ]
    for name in names:
        if found.count(name) != 1:
            raise InputError(f"{where}: expected one column named {name}")
    columns = [found.index(name) for name in names]
    for where, line in lines:
        try:
            [row] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{where}: {error}") from error
        if not max(columns) < len(row) <= len(found):
            raise InputError(f"{where}: expected {len(found)} fields, but found {len(row)}")
        yield where, [row[column].strip() for column in columns]


def numbers(where: str, words: Sequence[str], *counts: int) -> np.ndarray:
    """`words` as finite floats, of which there must be one of `counts`."""
    if len(words) not in counts:
        expected = " or ".join(map(str, counts))
        raise InputError(f"{where}: expected {expected} numbers, but found {len(words)} fields")
    try:
        values = np.array(words, float)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{where}: the numbers must be finite")
    return values


def read_matrix(path: str | os.PathLike[str]) -> np.ndarray:
    """An invertible 3×3 matrix, a row to a line."""
    rows = [numbers(where, words, 3) for where, words in read_rows(path)]
    if len(rows) != 3 or np.linalg.det(rows) == 0:
        raise InputError(f"{path} must hold an invertible matrix, in three rows of three numbers")
    return np.array(rows)


def write_table(
    path: str | os.PathLike[str],
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    guard: bool = True,
) -> None:
    """Write a CSV file, whose text a spreadsheet will not run unless `guard` is off."""

    def safe(cell: Any) -> Any:  # "./" keeps a path the same path
        risky = guard and isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@＝＋－＠"))
        return f"./{cell}" if risky else cell

    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC if guard else csv.QUOTE_MINIMAL)
        table.writerow(header)
        table.writerows([safe(cell) for cell in row] for row in rows)
