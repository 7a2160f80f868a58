"""Pixel grids, and where they lie on the Earth."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import RasterioError
from rasterio.rpc import RPC
from rasterio.transform import from_gcps
from rasterio.warp import transform as reproject

from tiepoint.core.transforms import TO_CORNER, homogeneous, transform


@dataclass(frozen=True)
class Grid:
    """A raster's (width, height) and georeferencing, in values that JSON can hold.

    `crs` is WKT. `geotransform` is (a, b, c, d, e, f) in rasterio's order. `gcps` are (row, column,
    x, y, z) in `crs`. `rpcs` are rational polynomial coefficients.
    """

    size: tuple[int, int]
    crs: str | None = None
    geotransform: tuple[float, ...] | None = None
    gcps: tuple[tuple[float, ...], ...] = ()
    rpcs: dict[str, Any] | None = None

    @classmethod
    def of(cls, dataset: Any) -> Self:
        """Of a rasterio dataset."""
        gcps, crs = dataset.gcps
        placed = not dataset.transform.is_identity and not dataset.transform.is_degenerate
        crs = crs if gcps and not placed else dataset.crs
        return cls(
            (dataset.width, dataset.height),
            crs.to_wkt() if crs else None,
            tuple(dataset.transform)[:6] if placed else None,
            () if placed else tuple((p.row, p.col, p.x, p.y, p.z or 0) for p in gcps),
            dataset.rpcs.to_dict() if dataset.rpcs else None,
        )

    @property
    def profile(self) -> dict[str, Any]:
        """The options that create a rasterio dataset on this grid."""
        return {
            "width": self.size[0],
            "height": self.size[1],
            "crs": CRS.from_wkt(self.crs) if self.crs else CRS() if self.gcps else None,
            "transform": Affine(*self.geotransform) if self.geotransform else None,
            "gcps": [GroundControlPoint(*point) for point in self.gcps] or None,
            "rpcs": RPC(**self.rpcs) if self.rpcs else None,
        }

    @property
    def to_map(self) -> np.ndarray | None:
        """The affine 3×3 map from pixels to map coordinates: rough for control points, or None."""
        if self.geotransform:
            return np.reshape([*self.geotransform, 0, 0, 1], (3, 3)) @ TO_CORNER
        if len(self.gcps) >= 3 and not (fitted := from_gcps(self.profile["gcps"])).is_degenerate:
            return np.reshape(fitted, (3, 3)) @ TO_CORNER
        return None

    @property
    def units(self) -> str | None:
        """The name of the map's unit."""
        return CRS.from_wkt(self.crs).units_factor[0] if self.crs else None


def lattice(size: tuple[int, int], count: int) -> np.ndarray:
    """(count², 2) points spread evenly over an image, from corner pixel to corner pixel."""
    steps = np.linspace(0, 1, count)
    return np.stack(np.meshgrid(steps, steps), 2).reshape(-1, 2) * np.subtract(size, 1)


def within(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(N,): whether each of (N, 2) points is on an image."""
    return np.min((points >= -0.5) & (points <= np.subtract(size, 0.5)), axis=1)


def georeferenced_guess(fixed: Grid, moving: Grid) -> np.ndarray | None:
    """The affine 3×3 map from fixed to moving pixels that the georeferencing implies, if any."""
    from_fixed, from_moving = fixed.to_map, moving.to_map
    if from_fixed is None or from_moving is None:
        return None
    if fixed.crs == moving.crs or not (fixed.crs and moving.crs):
        return np.linalg.solve(from_moving, from_fixed)

    def carried(points: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
        assert source.to_map is not None
        assert target.to_map is not None
        places = reproject(source.crs, target.crs, *transform(source.to_map, points).T)
        return transform(np.linalg.inv(target.to_map), np.transpose(places))

    # Fitted over the smaller footprint, where the projections differ least from an affine map.
    options = []
    for source, target in ((fixed, moving), (moving, fixed)):
        points = lattice(source.size, 5)
        try:
            with np.errstate(invalid="ignore"):
                there = carried(points, source, target)
        except (CPLE_BaseError, RasterioError):  # outside a projection's domain, or no such path
            continue
        if np.isfinite(there).all() and np.ptp(there, axis=0).min() > 0:
            span = (np.ptp(there, axis=0) / target.size).prod()
            options.append((span, (points, there) if source is fixed else (there, points)))
    if not options:
        return None
    points0, points1 = min(options, key=lambda option: option[0])[1]
    return np.vstack([np.linalg.lstsq(homogeneous(points0), points1)[0].T, [0, 0, 1]])
