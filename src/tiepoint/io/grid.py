"""Pixel grids: their size, their pixels' size, and where they lie on the Earth."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tiepoint.core.transforms import TO_CORNER, homogeneous

TILE = 512
# Units of length, as OME spells them, in micrometres.
MICROMETRES = {"Å": 1e-4, "nm": 1e-3, "µm": 1.0, "mm": 1e3, "cm": 1e4, "in": 25400.0, "m": 1e6}


class Window(NamedTuple):
    """A rectangle of pixels: the column and row of its first one, and its size."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and columns."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


def tile_windows(size: tuple[int, int], width: int = TILE, height: int = TILE) -> list[Window]:
    """The windows that cover an image of (width, height) `size`, row by row."""
    starts = product(range(0, size[1], height), range(0, size[0], width))
    return [Window(x, y, min(width, size[0] - x), min(height, size[1] - y)) for y, x in starts]


@dataclass(frozen=True)
class Grid:
    """A raster's (width, height), georeferencing and calibration, in values that JSON can hold.

    `crs` is WKT. `geotransform` is (a, b, c, d, e, f) in rasterio's order. `gcps` are (row, column,
    x, y, z) in `crs`. `rpcs` are rational polynomial coefficients. `pixel_size` is a microscope's
    or a scanner's (width, height, unit) of a pixel, in one of the units in MICROMETRES.
    """

    size: tuple[int, int]
    crs: str | None = None
    geotransform: tuple[float, ...] | None = None
    gcps: tuple[tuple[float, ...], ...] = ()
    rpcs: dict[str, Any] | None = None
    pixel_size: tuple[float, float, str] | None = None

    @property
    def georeferenced(self) -> bool:
        """Whether it has any of a CRS, a geotransform, control points and RPCs."""
        return bool(self.crs or self.geotransform or self.gcps or self.rpcs)

    @property
    def to_map(self) -> np.ndarray | None:
        """The affine 3×3 map from pixels to map coordinates: rough for control points, or None."""
        if self.geotransform:
            return np.reshape([*self.geotransform, 0, 0, 1], (3, 3)) @ TO_CORNER
        if len(self.gcps) >= 3:
            gcps = np.array(self.gcps)
            fitted, _, rank, _ = np.linalg.lstsq(homogeneous(gcps[:, 1::-1]), gcps[:, 2:4])
            if rank == 3 and np.linalg.matrix_rank(fitted[:2]) == 2:
                return np.vstack([fitted.T, [0, 0, 1]]) @ TO_CORNER
        return None

    @property
    def units(self) -> str | None:
        """The name of the map's unit."""
        from rasterio.crs import CRS

        return CRS.from_wkt(self.crs).units_factor[0] if self.crs else None

    def pixel_size_in(self, unit: str) -> np.ndarray | None:
        """The (width, height) of a pixel in one of the units in MICROMETRES, if it is known."""
        if self.pixel_size is None:
            return None
        return np.array(self.pixel_size[:2]) * (MICROMETRES[self.pixel_size[2]] / MICROMETRES[unit])

    def regridded(self, size: tuple[int, int], to_old: np.ndarray) -> Grid:
        """The grid of `size` from whose pixels the affine 3×3 map `to_old` leads to these.

        RPCs follow a shift and a change of scale, and are dropped under any other map.
        """
        corner = TO_CORNER @ to_old @ np.linalg.inv(TO_CORNER)
        geotransform, rpcs, pixel_size = None, None, None
        if self.geotransform:
            geotransform = tuple((np.reshape(self.geotransform, (2, 3)) @ corner).ravel().tolist())
        gcps = np.reshape(self.gcps, (-1, 5)).astype(float)
        gcps[:, 1::-1] = homogeneous(gcps[:, 1::-1]) @ np.linalg.inv(corner)[:2].T
        if self.rpcs and not to_old[0, 1] and not to_old[1, 0]:
            rpcs = dict(self.rpcs)
            for k, axis in enumerate(("samp", "line")):
                rpcs[f"{axis}_off"] = float((rpcs[f"{axis}_off"] - to_old[k, 2]) / to_old[k, k])
                rpcs[f"{axis}_scale"] = float(rpcs[f"{axis}_scale"] / to_old[k, k])
        if self.pixel_size:
            x, y = np.hypot(*(np.diag(self.pixel_size[:2]) @ to_old[:2, :2])).tolist()
            pixel_size = x, y, self.pixel_size[2]
        points = tuple(map(tuple, gcps.tolist()))
        return Grid(size, self.crs, geotransform, points, rpcs, pixel_size)


def pixel_size(width: object, height: object, unit: object) -> tuple[float, float, str] | None:
    """A `Grid.pixel_size` from what a file says, or None if that is no length."""
    unit = _SPELLINGS.get(str(unit).lower(), str(unit))
    try:
        x, y = float(str(width)), float(str(height))
    except ValueError:
        return None
    return (x, y, unit) if unit in MICROMETRES and 0 < x < np.inf and 0 < y < np.inf else None


_SPELLINGS = dict.fromkeys(("um", "μm", "micron", "microns", "micrometer", r"\u00b5m"), "µm")
_SPELLINGS |= {"inch": "in", "inches": "in", "meter": "m", "angstrom": "Å", r"\u00c5": "Å"}
