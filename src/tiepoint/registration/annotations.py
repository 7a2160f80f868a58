"""Points in CSV and shapes in GeoJSON, carried from one image of a pair to the other."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath
from tiepoint.core.transforms import transform
from tiepoint.io.grid import Grid
from tiepoint.io.places import read_places, read_text
from tiepoint.registration.grid import WGS84, from_map, on_map, within

TABLES, SHAPES = (".csv", ".tsv"), (".geojson", ".json")
EDGE = 16  # px: a curved warp bends straight edges, so they get a vertex at least this often
MAX_PIECES = 1000  # of one edge
# How deep in lists a geometry's runs of positions lie.
_DEPTHS = {"MultiPoint": 0, "LineString": 0, "MultiLineString": 1, "Polygon": 1, "MultiPolygon": 2}


@dataclass(frozen=True, eq=False)
class Route:
    """`move` takes (N, 2) pixels of the `source` grid to the `target`, and the 3×3 map `to_output`
    on to the image that is written. If `curved`, straight lines may not stay so."""

    move: Callable[[np.ndarray], np.ndarray]
    source: Grid
    target: Grid
    to_output: np.ndarray
    curved: bool


def kind_of(path: FilePath) -> tuple[str, ...]:
    """The suffixes of this file's kind of annotations, or none if it is an image."""
    return next((kind for kind in (TABLES, SHAPES) if Path(path).suffix.lower() in kind), ())


def carry(path: FilePath, out: FilePath, route: Route) -> None:
    """Write the annotations in `path` to `out`, with new coordinates and all else unchanged."""
    if kind_of(path) == SHAPES:
        return _carry_shapes(path, out, route)
    table = read_places(path)
    if table.unit:
        raise InputError(f"{path} is in {table.unit}, but points must be in pixels")
    _check_on_image(path, table.points, route.source)
    table.write(out, transform(route.to_output, route.move(table.points)))


def _check_on_image(path: FilePath, pixels: np.ndarray, grid: Grid) -> None:
    if len(pixels) and not within((pixels + np.divide(grid.size, 10)) / 1.2, grid.size).any():
        size = "{}×{}".format(*grid.size)
        raise InputError(f"nothing in {path} lies on the {size} image: is it in other coordinates?")


def _carry_shapes(path: FilePath, out: FilePath, route: Route) -> None:
    runs: list[tuple[list, bool]] = []
    try:
        document = json.loads(read_text(path))
        _collect(document, runs)
        positions = [np.array([position[:2] for position in run], float) for run, _ in runs]
        points = np.concatenate([p.reshape(len(p), 2) for p in positions] or [np.zeros((0, 2))])
        named = document.get("crs") if isinstance(document, dict) else None
        crs = CRS.from_string(_crs_code(named["properties"]["name"])).to_wkt() if named else None
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError, CRSError) as error:
        raise InputError(f"{path} is not GeoJSON ({error})") from error
    # As QuPath and GDAL have it, pixel coordinates count from the first pixel's corner.
    pixels, mapped = points - 0.5, False
    if route.source.crs or route.source.rpcs:
        # Without a CRS, GeoJSON is in degrees; but programs leave it out for a map's own units too.
        for crs in [crs] if crs else [WGS84, route.source.crs]:  # noqa: B020
            there = from_map(route.source, points, crs)
            if named or within(there, route.source.size).any():
                pixels, mapped = there, True
                break
    _check_on_image(path, pixels, route.source)
    starts = np.cumsum([len(p) for p in positions])[:-1]
    split = [
        _split(run, part, line and route.curved)
        for (run, line), part in zip(runs, np.split(pixels, starts), strict=False)
    ]
    moved = route.move(np.concatenate([part for part, _ in split] or [np.zeros((0, 2))]))
    if mapped and (route.target.crs or route.target.rpcs):
        moved = on_map(route.target, moved, crs) if len(moved) else moved
    else:
        moved = transform(route.to_output, moved) + 0.5
        if named:
            del document["crs"]
    if not np.isfinite(moved).all():
        raise InputError(f"some of {path} lies where the transform does not reach")
    rest = iter(moved.tolist())
    for (run, _), (_, extras) in zip(runs, split, strict=True):
        changed = [next(rest) + extra for extra in extras]
        for old, new in zip(run, changed, strict=False):
            old[:] = new  # a point's one position is held by its geometry, and not by `run`
        run[len(run) :] = changed[len(run) :]
    with atomic_path(out) as partial:
        partial.write_text(json.dumps(document) + "\n", "ascii")


def _crs_code(name: str) -> str:
    """EPSG's code in a GeoJSON CRS's name. GDAL would take other names for files or addresses."""
    code = name.replace("/", ":").rpartition(":")[2]
    return WGS84 if code == "CRS84" else f"EPSG:{int(code)}"


def _collect(node: Any, runs: list[tuple[list, bool]]) -> None:
    """Gather every run of positions, with whether it is a line; and drop the bounding boxes."""
    if isinstance(node, list):
        for item in node:
            _collect(item, runs)
    elif isinstance(node, dict):
        node.pop("bbox", None)
        if node["type"] == "Point":
            runs += [([node["coordinates"]], False)] * bool(node["coordinates"])
        elif node["type"] in _DEPTHS:
            found = [node["coordinates"]]
            for _ in range(_DEPTHS[node["type"]]):
                found = [inner for outer in found for inner in outer]
            runs += [(run, node["type"] != "MultiPoint") for run in found]
        for key in ("features", "geometries", "geometry", "nucleusGeometry"):
            _collect(node.get(key), runs)


def _split(run: list, pixels: np.ndarray, bent: bool) -> tuple[np.ndarray, list[list]]:
    """A run's (N, 2) pixels, with more along long edges if it is `bent`; and each one's height."""
    if not bent or len(run) < 2 or not np.isfinite(pixels).all():
        return pixels, [position[2:] for position in run]
    pieces = np.ceil(np.hypot(*np.diff(pixels, axis=0).T) / EDGE).clip(1, MAX_PIECES).astype(int)
    along = np.concatenate([*(k + np.arange(n) / n for k, n in enumerate(pieces)), [len(pieces)]])
    points = np.column_stack([np.interp(along, np.arange(len(run)), axis) for axis in pixels.T])
    return points, [run[k][2:] for k in np.rint(along).astype(int).tolist()]
