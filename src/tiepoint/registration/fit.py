"""From the overviews' matches to a warp at full resolution, and its quality."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales, transform
from tiepoint.geometry.estimate import MIN_MATCHES
from tiepoint.pipeline.plan import Plan
from tiepoint.registration.choose import MIN_SPAN, Choice, choose_warp, first_unbeaten
from tiepoint.registration.dense import dense_warp
from tiepoint.registration.edges import edge_matches
from tiepoint.registration.quality import Scenery, assess
from tiepoint.registration.result import Registration
from tiepoint.registration.shifts import WHOLE_AREA, Reader, refine_pixels
from tiepoint.registration.tiles import Look, overlap_points, tile_matches
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Source

GUIDES = ("similarity", "homography", "local")
MAX_PASSES = 3
ALIKE = 0.87  # the usual correlation of patches, between images of one kind
# The most that held-out points may miss by: of the overlap's diagonal, and in overview pixels.
MAX_MISS_SHARE, MAX_MISS = 0.01, 15
PRECISE = 0.004  # px: a large overlap's tie points that fix the warp this well need no more
MAX_SAMPLES = 3_000_000
DENSE_AREA, AUTO_DENSE_AREA = 16_000_000, 4_000_000  # samples of the flow
RELIEF = 1.0  # samples: if a tenth of the points miss the local model by more, auto tries dense


@dataclass(frozen=True, eq=False)
class Rough:
    """What the overviews gave: `matches` in the rasters' pixels, on top of the warp `base`.

    pixel: an overview pixel, in moving pixels. look: how the images matched. scenery: where they
    have something to see. outliers: the search's other matches, which may be right where the scene
    is not rigid. relief: whether the search took the scene to have depth.
    """

    matches: Matches
    base: Warp
    pixel: float
    look: Look
    scenery: Scenery
    outliers: Matches = field(default_factory=Matches.empty)
    relief: bool = False


def fit_warp(
    found: Registration,
    fixed: Source,
    moving: Source,
    rough: Rough,
    models: Sequence[str],
    plan: Plan,
) -> Registration:
    """`found`, with the best of `models` and its quality, or with the reason that none fits."""
    failed = replace(found, reason=f"the images overlap, but no {' or '.join(models)} model fits")
    seed, smooth = plan.seed, ["local"] if models == ["dense"] else models
    matches, radius, least = rough.matches, rough.look.radius, rough.pixel / 4
    zoom = float(np.median(scales(matches.affines)))
    reach = 1.5 * radius * max(1, 1 / zoom)
    choice = choose_warp(matches, reach * rough.pixel, GUIDES, rough.base, seed)
    if choice is None:
        return failed
    for _ in range(MAX_PASSES):
        guide = choice.warp
        overlap = overlap_points(guide, moving.size, matches.points0)
        if not np.isfinite(guide.slopes(overlap)).all():  # it reaches its horizon
            return failed
        doubt = max(float(np.quantile(np.fmin(np.hypot(*choice.residuals.T), 1e3), 0.75)), least)
        tiled = tile_matches(fixed, moving, guide, overlap, doubt, rough.look, rough.scenery)
        # Between two sensors or stains patches align poorly, and need all the help there is.
        plenty = len(tiled) > 4 * MIN_MATCHES
        alike, used = plenty and np.median(tiled.correlations) > ALIKE, tiled
        if not alike:
            edges = edge_matches(fixed, moving, guide, overlap, rough.scenery)
            used = Matches.join([matches, tiled, edges])
        span = _hull_area(used.points0) / (_hull_area(overlap) + 1)
        held = [name for name in smooth if len(models) == 1 or span >= MIN_SPAN.get(name, 0)]
        if (choice := choose_warp(used, reach, held, rough.base, seed)) is None:
            return failed
        change = np.nan_to_num(np.hypot(*(choice.warp(overlap) - guide(overlap)).T))
        if choice.warp.model != "local" or np.quantile(change, 0.9) < 0.5:
            break
        least = 0.25
    overlap = overlap[np.isfinite(choice.warp.slopes(overlap)).all((1, 2))]
    if not len(overlap):
        return failed
    if "dense" in models:
        asked, area = len(models) == 1, DENSE_AREA if len(models) == 1 else AUTO_DENSE_AREA
        sample = max(1, zoom, zoom * np.sqrt(np.ptp(overlap, axis=0).prod() / area))
        relief = np.quantile(np.fmin(np.hypot(*choice.residuals.T), 1e3), 0.9) > RELIEF * sample
        if asked or (alike and relief):
            ties = Matches.join([matches, rough.outliers])
            warp = dense_warp(choice.warp, (fixed, moving), ties, overlap, rough.look, plan, area)
            if warp is None and asked:
                return failed
            if warp and (asked or first_unbeaten([choice.errors, warp.errors(used)])):
                used = tiled if plenty else used
                choice = Choice(warp, used.points1 - warp(used.points0), warp.errors(used))
    # A model that was asked for, and cannot do it, must not pass for a registration.
    misses = np.hypot(*(choice.warp(matches.points0) - matches.points1).T)
    tolerance = 0.02 * np.hypot(*np.ptp(matches.points1, axis=0)) + 3 * np.median(matches.sigmas)
    if (misses < tolerance).mean() <= 0.5:
        return failed
    judged = assess(found, choice, used, overlap, rough.scenery)
    if judged.warp is None:
        return judged
    # Whatever the search believed, a warp that misses its own held-out points is no match.
    scatter, pixel = float(np.sqrt(np.square(judged.residuals).sum(1).mean())), rough.pixel / zoom
    limit = min(MAX_MISS_SHARE * np.hypot(*np.ptp(overlap, axis=0)), MAX_MISS * pixel)
    if not scatter <= max(limit, 3 * pixel):
        miss = f"misses held-out tie points by {scatter:.0f} px"
        return replace(found, reason=f"the images overlap, but the model {judged.model} {miss}")
    if judged.warp.bent or rough.look.negative or rough.look.filtered:
        return judged
    return replace(judged, warp=_polished(judged.warp, fixed, moving, judged.points0, scatter))


def _polished(
    warp: Warp, fixed: Source, moving: Source, points: np.ndarray, scatter: float
) -> Warp:
    """A global warp as the whole overlap's pixels put it, if its tie `points` bear that out.

    They miss it by `scatter` fixed pixels.
    """
    unsure = scatter / np.sqrt(len(points)) > PRECISE
    if not unsure and np.ptp(points, axis=0).prod() > WHOLE_AREA:
        return warp
    found = refine_pixels(Reader(fixed), Reader(moving), warp.H, warp.model, 1, MAX_SAMPLES)
    if found is None:
        return warp
    change = np.hypot(*(warp.inverse(transform(found.H, points)) - points).T)
    return replace(warp, H=found.H) if np.mean(change) < max(scatter / 2, 0.1) else warp


def _hull_area(points: np.ndarray) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32)))
