"""Points on pixel grids, and what georeferencing says about a pair of grids."""

import numpy as np
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from rasterio.warp import transform as reproject

from tiepoint.core.transforms import homogeneous, transform
from tiepoint.io.gdal import ERRORS
from tiepoint.io.grid import Grid

WGS84 = "EPSG:4326"


def lattice(size: tuple[int, int], count: int) -> np.ndarray:
    """(count², 2) points spread evenly over an image, from corner pixel to corner pixel."""
    steps = np.linspace(0, 1, count)
    return np.stack(np.meshgrid(steps, steps), 2).reshape(-1, 2) * np.subtract(size, 1)


def within(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(N,): whether each of (N, 2) points is on an image."""
    return np.min((points >= -0.5) & (points <= np.subtract(size, 0.5)), axis=1)


def fit_affine(points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
    """The affine 3×3 map that takes (N, 2) `points0` nearest to `points1`."""
    return np.vstack([np.linalg.lstsq(homogeneous(points0), points1)[0].T, [0, 0, 1]])


def _by_rpcs(grid: Grid) -> bool:
    return bool(grid.rpcs) and not grid.geotransform


def _crs(grid: Grid) -> str | None:
    return WGS84 if _by_rpcs(grid) else grid.crs


def reprojected(places: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """(N, 2) map coordinates in another CRS; NaN where there is no way there."""
    if source == target or not (source and target):
        return places
    try:
        there = np.transpose(reproject(source, target, *places.T))
    except ERRORS:  # outside a projection's domain, or no such path
        return np.full(places.shape, np.nan)
    return np.where(np.isfinite(there), there, np.nan)


def on_map(grid: Grid, points: np.ndarray, crs: str | None) -> np.ndarray:
    """Where a grid puts its (N, 2) pixels in `crs`, or NaN. RPCs are taken at their mean height."""
    places = np.full(points.shape, np.nan)
    if grid.rpcs and _by_rpcs(grid):
        with RPCTransformer(RPC(**grid.rpcs), rpc_pixel_error_threshold=0.001) as rpcs:
            heights = np.full(len(points), grid.rpcs["height_off"])
            places = np.transpose(rpcs.xy(points[:, 1], points[:, 0], heights))
    elif grid.to_map is not None:
        places = transform(grid.to_map, points)
    return reprojected(places, _crs(grid), crs) if np.isfinite(places).all() else places * np.nan


def from_map(grid: Grid, places: np.ndarray, crs: str | None) -> np.ndarray:
    """The pixels at which a grid puts (N, 2) `places` in `crs`, or NaN."""
    if not (len(places) and np.isfinite(places).all()):
        return places * np.nan
    places = reprojected(places, crs, _crs(grid))
    if np.isfinite(places).all() and grid.rpcs and _by_rpcs(grid):
        with RPCTransformer(RPC(**grid.rpcs)) as rpcs:
            heights = np.full(len(places), grid.rpcs["height_off"])
            return np.transpose(rpcs.rowcol(*places.T, heights, op=np.positive))[:, ::-1] - 0.5
    if grid.to_map is None:
        return places * np.nan
    return transform(np.linalg.inv(grid.to_map), places)


def same_ground(points: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """The pixels of `target` that georeferencing puts at (N, 2) pixels of `source`, or NaN."""
    return from_map(target, on_map(source, points, _crs(source)), _crs(source))


def georeferenced_guess(fixed: Grid, moving: Grid) -> np.ndarray | None:
    """The affine 3×3 map from fixed to moving pixels that the georeferencing implies, if any."""
    # Fitted over the smaller footprint, where the projections differ least from an affine map.
    options = []
    for source, target in ((fixed, moving), (moving, fixed)):
        points = lattice((max(source.size[0], 2), max(source.size[1], 2)), 5)
        there = same_ground(points, source, target)
        if np.isfinite(there).all() and np.ptp(there, axis=0).min() > 0:
            span = (np.ptp(there, axis=0) / target.size).prod()
            options.append((span, (points, there) if source is fixed else (there, points)))
    return fit_affine(*min(options, key=lambda option: option[0])[1]) if options else None


def metres_between(start: np.ndarray, end: np.ndarray, crs: str) -> np.ndarray:
    """The step from one (2,) place to another in metres on the ground, along the CRS's axes."""
    ends = reprojected(np.array([start, end]), crs, WGS84)
    if not np.isfinite(ends).all():  # another planet, or a site's own grid
        return (end - start) * CRS.from_wkt(crs).units_factor[1]
    local = f"+proj=aeqd +lon_0={ends[0, 0]} +lat_0={ends[0, 1]} +datum=WGS84"
    ground = reprojected(ends[1:], WGS84, local)[0]
    if CRS.from_wkt(crs).is_geographic or not (end - start).any():
        return ground
    return (end - start) * np.hypot(*ground) / np.hypot(*(end - start))
