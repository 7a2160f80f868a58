"""The grid that a registered image is written on."""

from dataclasses import replace

import numpy as np
from rasterio.crs import CRS

from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.transforms import TO_CORNER, affine, corners, scales, transform
from tiepoint.io.grid import Grid
from tiepoint.registration.grid import fit_affine, lattice, on_map
from tiepoint.registration.warp import Warp

OUTPUTS = ("resampled", "geotransform", "gcps")
AFFINE_MODELS = ("translation", "rigid", "similarity", "affine")
GCP_CELLS = 12  # a side
MAX_GEOTRANSFORM_MISS = 0.5  # px
MAX_GROWTH = 50  # how many times the two images' area their union may take


def check_options(write: str, extent: str, resolution: str, inverse: bool = False) -> None:
    """Refuse options that do not exist, or do not go together."""
    check_choice("write", write, OUTPUTS)
    check_choice("extent", extent, ("fixed", "union"))
    check_choice("resolution", resolution, ("fixed", "moving"))
    if (write != "resampled") + inverse + ((extent, resolution) != ("fixed", "fixed")) > 1:
        raise InputError("choose one of write, inverse, and extent or resolution")


def check_mapped(fixed: Grid, write: str) -> None:
    """Refuse to georeference by an image that has no place itself."""
    if write != "resampled" and not fixed.geotransform:
        raise InputError(f"cannot write {write}: the fixed image has no geotransform")


def canvas(
    warp: Warp, moving: Grid, points0: np.ndarray, extent: str, resolution: str
) -> tuple[tuple[int, int], np.ndarray]:
    """An output's (width, height), and the 3×3 map from its pixels to the fixed image's.

    `points0` are the tie points, at which the moving image's resolution is measured.
    """
    check_options("resampled", extent, resolution)
    zoom = float(np.median(scales(warp.slopes(points0))))
    step = 1 / zoom if resolution == "moving" else 1.0
    reach = corners(warp.size)
    if extent == "union":
        outline = lattice((moving.size[0] + 1, moving.size[1] + 1), 20) - 0.5
        reach = np.vstack([reach, warp.inverse(outline)])
        if warp.bent:  # where one folds, a few points have no inverse
            reach = reach[np.isfinite(reach).all(1)]
        areas = np.prod(warp.size) + np.prod(moving.size) / zoom**2
        if not np.ptp(reach, axis=0).prod() < MAX_GROWTH * areas:
            raise InputError("the union has no bounds: the moving image reaches the horizon")
    # The first fixed pixel's corner stays a corner, so that the grids nest.
    low = np.floor((reach.min(0) + 0.5) / step + 0.25)
    high = np.ceil((reach.max(0) + 0.5) / step - 0.25)
    width, height = np.maximum(high - low, 1).astype(int).tolist()
    return (width, height), affine(step * np.eye(2), (low + 0.5) * step - 0.5)


def calibrated(target: Grid, source: Grid, slope: np.ndarray) -> Grid:
    """The target grid, with the source's pixel size under the 2×2 `slope` if it lacks its own.

    Dots per inch are often only a program's default, so a microscope's pixel size comes first.
    """
    own, theirs = target.pixel_size, source.pixel_size
    if theirs is None or (own is not None and (own[2] != "in" or theirs[2] == "in")):
        return target
    x, y = (float(f"{side:.9g}") for side in np.hypot(*(np.diag(theirs[:2]) @ slope)))
    return replace(target, pixel_size=(x, y, theirs[2]))


def by_geotransform(warp: Warp, fixed: Grid, moving: Grid, points0: np.ndarray) -> Grid:
    """The moving image's own pixels and CRS, under the geotransform that the warp implies."""
    check_mapped(fixed, "geotransform")
    if warp.model not in AFFINE_MODELS:
        raise InputError(f"a geotransform cannot hold the model {warp.model}: write gcps")
    crs = moving.crs if moving.crs and moving.geotransform and fixed.crs else fixed.crs
    if crs and fixed.crs and CRS.from_wkt(crs) == CRS.from_wkt(fixed.crs):
        crs = fixed.crs
    pixels, places = warp(points0), on_map(fixed, points0, crs)
    if np.isfinite(places).all():
        to_map = fit_affine(pixels, places)
        if np.abs(transform(np.linalg.inv(to_map), places) - pixels).max() < MAX_GEOTRANSFORM_MISS:
            return Grid(moving.size, crs, tuple((to_map @ np.linalg.inv(TO_CORNER))[:2].flat))
    raise InputError("no geotransform in the moving image's CRS holds the warp: write gcps")


def by_gcps(warp: Warp, fixed: Grid, moving: Grid, points0: np.ndarray) -> Grid:
    """The moving image's own pixels, with control points on the fixed image's map."""
    check_mapped(fixed, "gcps")
    cells = np.floor(GCP_CELLS * (points0 - points0.min(0)) / (np.ptp(points0, axis=0) + 1))
    points = points0[np.unique(cells @ [1, 1j], return_index=True)[1]]
    # On the fitted warp, which has averaged out the noise of single points.
    pixels = transform(TO_CORNER, warp(points))[:, ::-1]
    rows = np.column_stack([pixels, on_map(fixed, points, fixed.crs), np.zeros(len(points))])
    return Grid(moving.size, fixed.crs, gcps=tuple(map(tuple, rows.tolist())))
