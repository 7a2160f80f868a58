"""Where the images are expected to lie: by the stage, a grid, or georeferencing."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.alignment.inputs import Member
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.options import FilePath
from tiepoint.core.transforms import affine
from tiepoint.io.grid import pixel_size
from tiepoint.io.lines import plain_name
from tiepoint.io.places import coordinate, read_places, read_text
from tiepoint.registration.grid import georeferenced_guess

FIJI_NAME = "TileConfiguration.txt"
ORDERS = ("rows", "snake", "columns", "snake-columns")
MAX_POSITION = 1e9  # px
_NAME_COLUMNS = ("name", "file", "filename", "file name", "file_name", "image", "path", "tile")
_FIJI_TILE = re.compile(r"""["\s]*([^;]*?)["\s]*;[^;]*;["\s]*\((.*)\)[";,\s]*""")


@dataclass(frozen=True, eq=False)
class Listed:
    """A positions file's (N, 2) `points`, in `unit` or else pixels, and its `names` if any."""

    path: FilePath
    points: np.ndarray
    names: list[str] | None
    unit: str = ""

    def rows(self, images: Sequence[str]) -> list[int | None]:
        """The row for each of these images: the one that ends in its name, or that it ends in."""
        assert self.names is not None
        index: dict[str, list[tuple[int, list[str]]]] = {}
        for row, name in enumerate(self.names):
            parts = plain_name(name).split("/")
            index.setdefault(parts[-1].casefold(), []).append((row, parts))
        rows: list[int | None] = []
        for image in images:
            own = plain_name(image).split("/")
            found = index.get(own[-1].casefold()) or index.get(Path(own[-1]).stem.casefold(), [])
            if len(found) > 1:
                found = [f for f in found if f[1] == own[-len(f[1]) :]] or found
            if len(found) > 1:
                raise InputError(f"{self.path} gives more than one position for {image!r}")
            rows.append(found[0][0] if found else None)
        return rows


def read_positions(path: FilePath) -> Listed:
    """Fiji's TileConfiguration.txt, or a CSV file with the columns x, y and perhaps name."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    if not any(_FIJI_TILE.fullmatch(line) and re.search(r"\(\s*[-+−.\d]", line) for line in lines):
        table = read_places(path)
        header = [cell.strip().lower() for cell in table.heading[-1]] if table.heading else []
        column = next((header.index(name) for name in _NAME_COLUMNS if name in header), None)
        column = 0 if not header and table.columns[0] else column
        if column is None and len(header) > 2:  # whichever column holds names of files
            columns = zip(*table.rows, strict=False)
            named = (all(re.search(r"\.[a-zA-Z]\w+\s*$", cell) for cell in c) for c in columns)
            column = next((k for k, found in enumerate(named) if found), None)
        names = (
            None
            if column is None
            else ["".join(r[column : column + 1]).strip() for r in table.rows]
        )
        return Listed(path, table.points, names, table.unit)
    names, points = [], []
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number}"
        if not line.strip('";, \t') or re.match(r'"?(#|(dim|multiseries)\s*=)', line):
            continue
        tile = _FIJI_TILE.fullmatch(line)
        if tile is None or len(words := tile[2].split(",")) not in (2, 3):
            raise InputError(f"{where}: expected a line such as: tile.tif; ; (1024.5, 0.0)")
        names.append(tile[1])
        points.append([coordinate(where, word) for word in words[:2]])
    # The series of one file are listed in order, under its one name.
    return Listed(path, np.array(points), names if len(set(names)) > 1 else None)


def listed_sources(listed: Listed, sources: list[Any]) -> list[Any]:
    """Those of a folder's files that a positions file names."""
    if listed.names is None:
        return sources
    rows = listed.rows([os.fspath(source) for source in sources])
    return [source for source, row in zip(sources, rows, strict=True) if row is not None] or sources


def expected_transforms(
    members: Sequence[Member], positions: Any, grid: Any, overlap: float | None, order: str
) -> np.ndarray | None:
    """(N, 3, 3) maps from each image to a common frame, or None if nothing says where they lie.

    `positions` is an array, a `Listed` or None.
    """
    check_choice("order", order, ORDERS)
    if grid is not None and positions is not None:
        raise InputError("give either positions or a grid")
    if grid is None and overlap is not None:
        raise InputError("an overlap needs a grid, such as 5x4")
    if grid is not None:
        points = _on_grid(members, grid, 0.1 if overlap is None else overlap, order)
    elif isinstance(positions, Listed):
        points = _from_file(members, positions)
    elif positions is not None:
        try:
            points = np.array(positions, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"positions must be numbers, or a file ({error})") from error
    else:
        return _from_metadata(members)
    if points.shape != (len(members), 2):
        given = f"{len(points)} positions" if points.shape[1:] == (2,) else f"shape {points.shape}"
        raise InputError(
            f"expected an (x, y) position for each of {len(members)} images; got {given}"
        )
    if not np.abs(points).max() < MAX_POSITION:
        raise InputError(f"positions must be finite, and within {MAX_POSITION:,.0f} px")
    return np.array([affine(np.eye(2), point) for point in points])


def _from_file(members: Sequence[Member], listed: Listed) -> np.ndarray:
    points = listed.points
    rows = listed.rows([member.name for member in members]) if listed.names else []
    # Arrays and the planes of a stack have no names, and take the rows in order.
    if rows and all(os.path.isfile(member.name) for member in members):
        if None in rows:
            raise InputError(
                f"{listed.path} has no position for {members[rows.index(None)].name!r}"
            )
        points = points[np.array(rows)]
    if not listed.unit:
        return points
    unit = pixel_size(1, 1, listed.unit)
    spacing = unit and members[0].raster.grid.pixel_size_in(unit[2])
    if spacing is None or members[0].raster.grid.pixel_size[2] == "in":  # type: ignore[index]
        raise InputError(f"{listed.path} is in {listed.unit}, but the images have no pixel size")
    return points / spacing


def _on_grid(members: Sequence[Member], grid: Any, overlap: Any, order: str) -> np.ndarray:
    try:
        counts = map(int, re.split("[x×,]", grid.lower())) if isinstance(grid, str) else grid
        columns, rows = (check_count("each side of the grid", count, 1) for count in counts)
    except (TypeError, ValueError) as error:
        raise InputError(f"the grid must be columns by rows, such as 5x4, not {grid!r}") from error
    if columns * rows != len(members):
        raise InputError(f"a grid of {columns}×{rows} does not hold {len(members)} images")
    if not (isinstance(overlap, int | float | np.number) and 0 < overlap < 1):
        raise InputError(f"the overlap is a share of a tile, such as 0.1, not {overlap!r}")
    run = rows if order.endswith("columns") else columns
    slow, fast = np.divmod(np.arange(len(members)), run)
    if order.startswith("snake"):
        fast = np.where(slow % 2, run - 1 - fast, fast)
    cells = np.column_stack([slow, fast] if order.endswith("columns") else [fast, slow])
    return cells * np.array(members[0].size) * (1 - overlap)


def _from_metadata(members: Sequence[Member]) -> np.ndarray | None:
    rasters = [member.raster for member in members]
    stage = [raster.position for raster in rasters]
    if None not in stage and len(set(stage)) > 1:
        return np.array([affine(np.eye(2), np.array(point)) for point in stage])
    if not all(raster.grid.georeferenced for raster in rasters) or rasters[0] is rasters[-1]:
        return None
    guesses = [georeferenced_guess(raster.grid, rasters[0].grid) for raster in rasters]
    return None if any(guess is None for guess in guesses) else np.round(np.array(guesses), 9)
