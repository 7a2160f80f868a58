"""Tables of (x, y) places in CSV files, with whatever other columns they have."""

import csv
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath

MAX_BYTES = 500_000_000
MAX_TITLE_LINES = 20
# x, X (px), x_um, PositionX, stage x [µm], Centroid X px
_AXIS = re.compile(
    r"(?:(?:stage|position|pos|centroid)[ _]?)*([xy])(?:[ _]?pos(?:ition)?)?"
    r"(?:[ _]*[(\[]?(px|pixels?|[nµμumc]?m)[)\]]?)?"
)


@dataclass(frozen=True, eq=False)
class Places:
    """The `rows` of a table under its `heading` lines, of which the last names the columns if any.

    `points` (N, 2) are the numbers in the two `columns`, in `unit`, which is empty for pixels.
    `lines` are the rows' numbers in the file.
    """

    heading: list[list[str]]
    rows: list[list[str]]
    lines: list[int]
    columns: tuple[int, int]
    points: np.ndarray
    unit: str
    delimiter: str

    def write(self, path: FilePath, points: np.ndarray) -> None:
        """Write the table with other points. One that is NaN leaves its cells empty."""
        with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            table = csv.writer(file, delimiter=self.delimiter)
            table.writerows(self.heading)
            for row, point in zip(self.rows, points.tolist(), strict=True):
                moved = dict(zip(self.columns, point, strict=True))
                texts = {k: "" if np.isnan(value) else f"{value:.4f}" for k, value in moved.items()}
                table.writerow(texts.get(k, cell) for k, cell in enumerate(row))


def read_text(path: FilePath) -> str:
    """The whole of a UTF-8 file."""
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes")
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def coordinate(where: str, word: str) -> float:
    """A finite number, or an error that says `where` it stands."""
    try:
        if np.isfinite(value := float(word.replace("−", "-"))):
            return value
    except ValueError:
        if re.search(r"\d,\d", word):
            raise InputError(f"{where}: {word!r} has a comma; write 1234.5") from None
    raise InputError(f"{where}: {word[:50]!r} is not a number")


def read_places(path: FilePath) -> Places:
    """A table with the columns x and y; or without a header, one whose last columns they are."""
    text = read_text(path)
    tables = {mark: _rows(path, text, mark) for mark in ",;\t|"}
    for mark, rows in tables.items():
        for start, (line, header) in enumerate(rows[:MAX_TITLE_LINES], 1):
            found = [
                (k, m)
                for k, cell in enumerate(header)
                if (m := _AXIS.fullmatch(cell.strip().lower()))
            ]
            if {m[1] for _, m in found} == {"x", "y"}:
                if len(found) > 2 or found[0][1][2] != found[1][1][2]:
                    raise InputError(f"{path}, line {line}: expected one x and one y, in one unit")
                (x, named), (y, _) = sorted(found, key=lambda each: each[1][1])
                unit = "" if (named[2] or "p").startswith("p") else named[2]
                return _places(path, rows[:start], rows[start:], (x, y), unit, mark)
    for mark, rows in tables.items():
        width = len(rows[0][1]) if rows and re.search(r"\d", rows[0][1][-1]) else 0
        if width == 2 or (width == 3 and not re.fullmatch(r"[-+\d.e\s]*", rows[0][1][0])):
            return _places(path, [], rows, (width - 2, width - 1), "", mark)
    raise InputError(f"{path} has no columns named x and y")


def _rows(path: FilePath, text: str, mark: str) -> list[tuple[int, list[str]]]:
    table = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
    try:
        return [(table.line_num, row) for row in table if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {table.line_num}: {error}") from error


def _places(
    path: FilePath, heading: list, body: list, columns: tuple[int, int], unit: str, mark: str
) -> Places:
    body = [(line, row) for line, row in body if len(row) > max(columns) or row[0][:1] != "#"]
    points = []
    for line, row in body:
        width = len((heading or body)[-1 if heading else 0][1])
        if len(row) <= max(columns) or "".join(row[width:]).strip():
            raise InputError(f"{path}, line {line}: expected {width} fields, but found {len(row)}")
        points.append([coordinate(f"{path}, line {line}", row[k]) for k in columns])
    lines, rows = [line for line, _ in body], [row for _, row in body]
    top = [row for _, row in heading]
    return Places(top, rows, lines, columns, np.reshape(points, (-1, 2)), unit, mark)
