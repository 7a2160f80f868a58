"""From the overviews' matches to a warp at full resolution, and its quality."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import inverses, scales
from tiepoint.geometry.estimate import MIN_MATCHES
from tiepoint.geometry.polish import INLIER_SIGMAS
from tiepoint.registration.choose import MIN_SPAN, Choice, choose_warp
from tiepoint.registration.result import Registration
from tiepoint.registration.tiles import Look, overlap_points, tile_matches
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Source

GUIDES = ("similarity", "homography", "local")
MAX_PASSES = 3
# The most that held-out points may miss by: of the overlap's diagonal, and in overview pixels.
MAX_MISS_SHARE, MAX_MISS = 0.01, 15
COVERAGE_CELLS = 10  # a side


@dataclass(frozen=True, eq=False)
class Rough:
    """What the overviews gave: `matches` in the rasters' pixels, on top of the warp `base`.

    pixel: an overview pixel, in moving pixels. look: how the images matched.
    """

    matches: Matches
    base: Warp
    pixel: float
    look: Look


def fit_warp(
    found: Registration,
    fixed: Source,
    moving: Source,
    rough: Rough,
    models: Sequence[str],
    seed: int,
) -> Registration:
    """`found`, with the best of `models` and its quality, or with the reason that none fits."""
    failed = replace(found, reason=f"the images overlap, but no {' or '.join(models)} model fits")
    matches, radius, least = rough.matches, rough.look.radius, rough.pixel / 4
    reach = 1.5 * radius * max(1, 1 / float(np.median(scales(matches.affines))))
    choice = choose_warp(matches, reach * rough.pixel, GUIDES, rough.base, seed)
    if choice is None:
        return failed
    overlap = overlap_points(choice.warp, moving.size, matches.points0)
    for _ in range(MAX_PASSES):
        guide = choice.warp
        doubt = max(float(np.quantile(np.fmin(np.hypot(*choice.residuals.T), 1e3), 0.75)), least)
        tiled = tile_matches(fixed, moving, guide, overlap, doubt, rough.look)
        # Between two kinds of sensor few patches align, and the network's matches are the better.
        plenty = len(tiled) > 4 * MIN_MATCHES and np.median(tiled.correlations) > 0.8
        used = tiled if plenty else Matches.join([matches, tiled])
        span = _hull_area(used.points0) / (_hull_area(overlap) + 1)
        held = [name for name in models if len(models) == 1 or span >= MIN_SPAN.get(name, 0)]
        if (choice := choose_warp(used, reach, held, rough.base, seed)) is None:
            return failed
        change = np.nan_to_num(np.hypot(*(choice.warp(overlap) - guide(overlap)).T))
        if choice.warp.model != "local" or np.quantile(change, 0.9) < 0.5:
            break
        least = 0.25
    # A model that was asked for, and cannot do it, must not pass for a registration.
    misses = np.hypot(*(choice.warp(matches.points0) - matches.points1).T)
    tolerance = 0.02 * np.hypot(*np.ptp(matches.points1, axis=0)) + 3 * np.median(matches.sigmas)
    if (misses < tolerance).mean() <= 0.5:
        return failed
    judged = _judged(found, choice, used, overlap)
    # Whatever the search believed, a warp that misses its own held-out points is no match.
    overview_pixel = rough.pixel / float(np.median(scales(matches.affines)))
    limit = min(MAX_MISS_SHARE * np.hypot(*np.ptp(overlap, axis=0)), MAX_MISS * overview_pixel)
    if judged.rmse_px is not None and not judged.rmse_px <= max(limit, 3 * overview_pixel):
        miss = f"misses held-out tie points by {judged.rmse_px:.0f} px"
        return replace(found, reason=f"the images overlap, but the model {judged.model} {miss}")
    return judged


def _hull_area(points: np.ndarray) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32)))


def _judged(
    found: Registration, choice: Choice, matches: Matches, overlap: np.ndarray
) -> Registration:
    fits = choice.errors < INLIER_SIGMAS * max(1, float(np.median(choice.errors)))
    # A patch on a bare edge helps the fit, but it is not a point.
    located = matches.sigmas <= 3 * np.median(matches.sigmas)
    kept = fits & located
    if kept.sum() < MIN_MATCHES:
        return replace(found, reason="the images overlap, but too few tie points agree")
    points0 = matches.points0[kept]
    residuals = (inverses(choice.warp.slopes(points0)) @ choice.residuals[kept, :, None])[..., 0]
    low, side = overlap.min(0), (np.ptp(overlap, axis=0) + 1) / COVERAGE_CELLS
    wanted, held = (np.unique(np.floor((p - low) / side) @ [1, 1j]) for p in (overlap, points0))
    return replace(
        found,
        ok=True,
        reason=f"the model {choice.warp.model} fits the tie points",
        warp=choice.warp,
        points0=points0,
        points1=matches.points1[kept],
        residuals=residuals,
        coverage=float(np.isin(wanted, held).mean()),
        rejected=int((located & ~fits).sum()),
    )
