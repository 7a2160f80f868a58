"""Gathering what speaks for a geometry, and what speaks against it."""

from dataclasses import replace

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, jacobians, transform
from tiepoint.geometry.estimate import Geometry
from tiepoint.geometry.models import Essential, Model, Planar
from tiepoint.geometry.ordering import coherence
from tiepoint.geometry.polish import INLIER_SIGMAS, agreement
from tiepoint.geometry.rivals import cells_of, conformity, place_weights, qualities, typical_zoom
from tiepoint.geometry.verdict import Evidence, standard_error
from tiepoint.matchers.guided import nearest_points
from tiepoint.pipeline.context import Context
from tiepoint.pipeline.growth import cell_corners, guessed
from tiepoint.pipeline.overlays import anchored
from tiepoint.pipeline.views import extent, overall_map, overlap

PROBES = 110  # places of the overlap at which a geometry is put to the test
MIN_PROBES, MIN_PROBE_PX = 16, 9
MAX_COHERENT = 150
SAME_STEP_PX, MIN_PERIOD_PX, MIN_SHARED = 2, 12, 3
MIN_CONTESTED = 0.05  # below this, a rival is about other places, and is not worth probing


def probe(context: Context, model: Model | None, inliers: Matches) -> tuple[float, float]:
    """Of the textured places that should be in both images, the share that align and fit any
    `model`; and that share among the places next to one of its `inliers`, which must exist."""
    anchors = most_reliable(inliers)
    to_second = overall_map(anchors)
    if not np.linalg.det(to_second) > 0:
        return 0.0, 0.0
    region = overlap(to_second, extent(context.first), extent(context.second))
    side = np.sqrt(cv2.contourArea(region.astype(np.float32)) / PROBES)
    side = max(side, MIN_PROBE_PX / min(1, typical_zoom(anchors)))
    corners, strengths = cell_corners(context.first, side, region)
    # Stars and beads pass for noise, which no corner then seems to exceed.
    points = corners[strengths > min(1, np.sort(strengths.ravel())[-MIN_PROBES:][0])]
    index, _ = nearest_points(points, anchors.points0)
    guesses = guessed(anchors[index], points, side / 24)
    if isinstance(model, Planar):
        guesses = _on_plane(context, model, guesses)
    found = context.aligned(guesses[context.usable(guesses)])
    near = nearest_points(found.points0, anchors.points0)[1] < 0.7 * side
    fits = model is None or model.errors(context.problem.weighed(found, model)) < INLIER_SIGMAS
    holds = fits * np.clip((found.correlations - 0.7 + context.noise_sigma) / 0.25, 0, 1)
    return float(holds.sum() / (len(holds) + 1)), float(holds @ near / (near.sum() + 1))


def _on_plane(context: Context, model: Planar, guesses: Matches) -> Matches:
    camera0, camera1 = context.problem.camera0, context.problem.camera1
    points = camera0.undistort(guesses.points0) if camera0 else guesses.points0
    with np.errstate(all="ignore"):
        there, affines = transform(model.matrix, points), jacobians(model.matrix, points)
    sound = np.isfinite(there).all(1) & (np.abs(affines).max((1, 2), initial=0) < 50)
    sound &= np.abs(np.linalg.det(np.nan_to_num(affines))) > 1e-3
    there = camera1.distort(there[sound]) if camera1 else there[sound]
    return replace(guesses[sound], points1=there, affines=affines[sound])


def _shifted(model: Planar, outliers: Matches) -> tuple[Planar, Matches] | None:
    """The plane moved by the step that most of its reliable outliers share, and those outliers.

    In a pattern, they scatter over too many periods for any to be found as a rival.
    """
    others = most_reliable(outliers)[:MAX_COHERENT]
    steps = (others.points1 - transform(model.matrix, others.points0)) @ [1, 1j]
    alike = (np.abs(steps[:, None] - steps) < SAME_STEP_PX) & (np.abs(steps) > MIN_PERIOD_PX)
    if not len(others) or (shared := alike[alike.sum(1).argmax()]).sum() < MIN_SHARED:
        return None
    step = steps[shared].mean()
    shift = affine(np.eye(2), np.array([step.real, step.imag]))
    return replace(model, left=shift @ model.left), others[shared]


def most_reliable(matches: Matches) -> Matches:
    """Those that are at least half as good as the tenth best by their `qualities`, best first."""
    worth = qualities(matches)
    order = np.argsort(-worth, kind="stable")
    return matches[order[worth[order] >= 0.5 * worth[order[:10]].min(initial=1)]]


def gather(context: Context, geometry: Geometry, pool: Matches, errors: np.ndarray) -> Evidence:
    """The evidence in `pool`, whose (N,) `errors` under `geometry` make some of it inliers."""
    problem, model, fits = context.problem, geometry.fit.model, errors < INLIER_SIGMAS
    sizes = problem.size0, problem.size1
    weights = place_weights(pool, cells_of(pool, *sizes))
    conforms = conformity(model, pool)
    inliers, shares = pool[fits], (weights[fits] + 1e-9) / (weights[fits] + 1e-9).sum()
    # The area of a uniform rectangle with the same moments, which one stray inlier cannot inflate.
    spread = max(
        12
        * np.sqrt(max(np.linalg.det(np.cov(points.T, aweights=shares, ddof=0)), 0))
        / np.prod(size)
        for points, size in zip((inliers.points0, inliers.points1), sizes, strict=True)
    )
    held, nearby = probe(context, model, inliers)
    contrast = 3.0
    # A pattern that fills both images aligns everywhere under its rival too, however weak that is.
    pattern = isinstance(model, Planar) and held > 0.5
    if geometry.rivals and (pattern or geometry.contest.contested > MIN_CONTESTED):
        rival = geometry.rivals[0].model
        theirs = pool[rival.errors(problem.weighed(pool, rival)) < INLIER_SIGMAS]
        if len(theirs):
            contrast = np.log((1.03 - probe(context, rival, theirs)[0]) / (1.03 - held))
    if isinstance(model, Planar) and pattern and (twin := _shifted(model, pool[~fits])):
        contrast = min(contrast, np.log((1.03 - probe(context, *twin)[0]) / (1.03 - held)))
    ratio = np.hypot(*sizes[0]) * typical_zoom(inliers) / np.hypot(*sizes[1])
    cells = cells_of(pool, *sizes, 1.5)[1]
    occupied = len(np.unique(cells[fits]))
    best_first = np.flatnonzero(fits)[np.argsort(-weights[fits], kind="stable")]
    apart = best_first[np.sort(np.unique(cells[best_first], return_index=True)[1])]
    smooth, handed = coherence(pool[apart[:: 1 + len(apart) // MAX_COHERENT]])
    return Evidence(
        smooth=smooth,
        handed=handed,
        support=float(agreement(errors) @ (weights * conforms)),
        occupied_cells=occupied,
        aligned_cells=len(np.unique(cells[fits & (pool.correlations > 0)])),
        cell_share=occupied / (cells.max() + 3),
        share=float(weights[fits].sum() / (weights.sum() + 1)),
        reliability=float(np.sort(inliers.reliabilities)[-10:].sum() / 10),
        conformity=float(shares @ conforms[fits]),
        correlation=float(shares @ inliers.correlations),
        score=float(shares @ inliers.scores),
        spread=float(spread),
        standard_error=standard_error(geometry, problem),
        lead=geometry.contest.lead,
        margin=geometry.contest.margin,
        contested=geometry.contest.contested,
        agreement=held,
        nearby=nearby,
        contrast=float(contrast),
        moving=float(shares @ ~anchored(inliers, *context.images)),
        planar=isinstance(model, Planar),
        posed=isinstance(model, Essential) and geometry.direction_known,
        gap=float(max(ratio, 1 / ratio)),
        noise_sigma=context.noise_sigma,
    )
