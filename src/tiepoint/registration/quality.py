"""How good a warp is, and where: by held-out tie points, and by how far the rest lies from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import inverses, scales, transform
from tiepoint.geometry.estimate import MIN_MATCHES
from tiepoint.geometry.polish import INLIER_SIGMAS
from tiepoint.pipeline.prepare import Prepared
from tiepoint.registration.choose import Choice
from tiepoint.registration.grid import fit_affine
from tiepoint.registration.result import Registration

COVERAGE_CELLS = 10  # a side
CELLS = 24  # along the overlap's longer side
MIN_CELL = 16  # px
MAP_AREA = 300_000  # samples of the maps of contrast
BARE = 0.06  # of the contrast at the search's matches: less than this is empty background


@dataclass(frozen=True, eq=False)
class Scenery:
    """Where two images have something to see: a bool map of each, and the 3×3 map to that from the
    image's pixels."""

    maps: tuple[np.ndarray, ...]
    to_maps: tuple[np.ndarray, ...]

    @classmethod
    def of(
        cls, images: Sequence[Prepared], to_rasters: Sequence[np.ndarray], matches: Matches
    ) -> Scenery:
        """From two overviews, their maps to the rasters, and the matches between those."""
        maps, to_maps = [], []
        for image, to_raster, points in zip(
            images, to_rasters, (matches.points0, matches.points1), strict=True
        ):
            level = next((v for v in image.pyramid if v.pixels.size < MAP_AREA), image.pyramid[-1])
            grey = level.pixels.astype(np.float32)
            detail = cv2.blur(grey, (2, 2)) - cv2.blur(grey, (8, 8))
            contrast = np.sqrt(cv2.blur(detail * detail, (7, 7)).clip(0))
            to_maps.append(np.linalg.inv(to_raster @ level.to_image))
            usual = np.median(_at(contrast, transform(to_maps[-1], points)))
            maps.append(contrast > BARE * usual)
        return cls(tuple(maps), tuple(to_maps))

    def shown(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """(N,): whether both images have something to see at these (N, 2) points."""
        parts = zip(self.maps, self.to_maps, (points0, points1), strict=True)
        first, second = (_at(seen, transform(H, points)) for seen, H, points in parts)
        return first & second


def _at(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = np.rint(np.nan_to_num(points)).clip(0, np.subtract(values.shape[::-1], 1)).astype(int).T
    return values[y, x]


def assess(
    found: Registration, choice: Choice, matches: Matches, overlap: np.ndarray, scenery: Scenery
) -> Registration:
    """`found` with the chosen warp, its tie points and its quality over the `overlap`'s points."""
    warp = choice.warp
    fits = choice.errors < INLIER_SIGMAS * max(1, float(np.median(choice.errors)))
    # A patch on a bare edge helps the fit, but it is not a point.
    located = matches.sigmas <= 3 * np.median(matches.sigmas)
    kept = fits & located
    if kept.sum() < MIN_MATCHES:
        return replace(found, reason="the images overlap, but too few tie points agree")
    with np.errstate(invalid="ignore"):
        residuals = (inverses(warp.slopes(matches.points0)) @ choice.residuals[..., None])[..., 0]
    points0, low, span = matches.points0[kept], overlap.min(0), np.ptp(overlap, axis=0) + 1
    wanted, held = (
        np.unique(np.floor((p - low) / span * COVERAGE_CELLS) @ [1, 1j]) for p in (overlap, points0)
    )
    found = replace(
        found,
        ok=True,
        reason=f"the model {warp.model} fits the tie points",
        warp=warp,
        points0=points0,
        points1=matches.points1[kept],
        residuals=residuals[kept],
        coverage=float(np.isin(wanted, held).mean()),
        rejected=int((located & ~fits).sum()),
    )
    counts = np.maximum(np.rint(span / max(span.max() / CELLS, MIN_CELL)), 1).astype(int)
    side = span / counts

    def by_cell(points: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        column, row = ((points - low) // side).clip(0, counts - 1).astype(int).T
        return np.bincount(row * counts[0] + column, values, counts.prod())

    agreeing, rejected = by_cell(points0), by_cell(matches.points0[located & ~fits])
    seen = by_cell(overlap, scenery.shown(overlap, warp(overlap))) > 0.3 * by_cell(overlap)
    rows = np.flatnonzero(seen | (agreeing > 0))
    starts = low + np.column_stack(np.divmod(rows, counts[0]))[:, ::-1] * side
    centres = starts + side / 2
    gaps = np.sqrt(_squared_distances(centres, points0).min(1))
    supported = (gaps < side.max()) & (agreeing[rows] >= rejected[rows])
    # Rejected points count too, if not in full: some are false, and some show the warp to be.
    squares = np.nan_to_num(np.square(residuals[located]).sum(1), nan=np.inf)
    squares = np.minimum(squares, max(np.square(found.residuals).sum(1).max() * 4, 1e-12))
    totals, numbers = by_cell(matches.points0[located], squares)[rows], (agreeing + rejected)[rows]
    variances = (totals + squares.mean()) / (numbers + 1)
    variances += np.where(numbers > 0, 0, _extrapolation(found, gaps))
    cells = np.hstack([starts, starts + side])
    return replace(found, cells=cells, supported=supported, cell_errors=np.sqrt(variances))


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.square(first[:, :1] - second[:, 0]) + np.square(first[:, 1:] - second[:, 1])


def _extrapolation(found: Registration, gaps: np.ndarray) -> np.ndarray:
    """The variance to add, in fixed px², at places these `gaps` from the nearest tie point.

    It is how much the tie points' departures from a global map differ over such a distance.
    """
    assert found.warp is not None
    every = slice(None, None, 1 + len(found.points0) // 400)
    points0, points1 = found.points0[every], found.points1[every]
    flat = replace(found.warp, field=None, flow=None)(points0)
    departures = points1 - flat
    if found.warp.field is not None:
        departures -= transform(fit_affine(points0, departures), points0)
    departures /= np.median(scales(found.warp.slopes(points0)))
    pairs = np.triu_indices(len(points0), 1)
    distances = np.sqrt(_squared_distances(points0, points0)[pairs])
    order = np.argsort(distances, kind="stable")
    differences = _squared_distances(departures, departures)[pairs][order]
    # In bins of doubling size, since what matters is how it grows at first.
    starts = np.unique(np.minimum([0, *(100 * 2 ** np.arange(10))], len(order) - 1))
    sizes = np.diff(starts, append=len(order))
    apart, differ = (np.add.reduceat(v, starts) / sizes for v in (distances[order], differences))
    differ[sizes < min(50, sizes.max())] = 0
    return np.interp(gaps, apart, np.maximum.accumulate(differ)) - differ[0] / 2
