"""As many tie points as the caller wants, from an alignment that has been accepted."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.growth import grow
from tiepoint.pipeline.pooling import spread
from tiepoint.pipeline.views import extent, overall_map, overlap

YIELD = 0.55  # the share of the overlap's cells that usually give a tie point
MIN_CELL_PX = 3.0  # of the coarser image; closer patches would say the same thing twice
MIN_CORRELATION = 0.85
MAX_SIGMA = 0.6  # px of the coarser image: more means an edge, along which a patch slides
MAX_RINGS = 60
PASSES = 3
SURPLUS = 1.7  # times as many are grown, so that those at edges of depth can be left out
NEIGHBOURS = 12


def densify(alignment: Alignment, count: int | None) -> Alignment:
    """With at most `count` inliers, spread over the overlap; as it is for None.

    Points beyond its own are grown from them. They join the guided matches, and change neither
    the geometry nor the verdict.
    """
    if count is None or not alignment.accepted:
        return alignment
    own, (first, second) = alignment.tie_points, alignment.context.images
    if len(own) < 3:
        own = alignment.matches[alignment.inliers]
    points, to_second = own, overall_map(own)
    if len(own) < count and abs(np.linalg.det(to_second)) > 1e-6:
        region = overlap(to_second, extent(first), extent(second)).astype(np.float32)
        wanted = SURPLUS * count
        side = np.sqrt(YIELD * cv2.contourArea(region) / wanted)
        least = MIN_CELL_PX / min(1, float(scales(to_second[:2, :2])))
        verify = partial(_verified, alignment)
        for _ in range(PASSES):
            points = Matches.join(
                [points, grow(first, points, max(side, least), verify, MAX_RINGS)]
            )
            if len(points) >= 0.9 * wanted or side <= least:
                break
            side *= 0.85 * np.sqrt(len(points) / wanted)
        points = _smoothest(points, max(count, round(len(points) / SURPLUS)))
    kept = spread(replace(points, scores=points.correlations), count)
    kept = points[points.among(kept)][:count]
    outliers = alignment.matches[~(alignment.inliers | alignment.reported)]
    return replace(alignment, pool=outliers, guided=kept)


def _smoothest(matches: Matches, count: int) -> Matches:
    """The `count` whose affine maps best predict their neighbours, in the same order.

    A patch across an edge of depth moves with the nearer side, wherever its centre lies.
    """
    if len(matches) <= max(count, NEIGHBOURS):
        return matches
    points = matches.points0.astype(np.float32)
    tree = cv2.flann.Index(points, {"algorithm": 4})  # one exact k-d tree
    neighbours = tree.knnSearch(points, NEIGHBOURS, params={"checks": -1})[0]
    roughness = np.zeros(len(matches))
    for rows in neighbours.T:
        steps = np.einsum("nij,nj->ni", matches.affines, matches.points0[rows] - matches.points0)
        roughness += np.hypot(*(matches.points1[rows] - matches.points1 - steps).T)
    return matches[np.sort(np.argsort(roughness / scales(matches.affines), kind="stable")[:count])]


def _verified(alignment: Alignment, guesses: Matches) -> Matches:
    """The guesses that align well, are fixed in both directions, and fit the geometry."""
    context = alignment.context
    found = context.refine(guesses[context.second.shows(guesses.points1)])
    limit = MAX_SIGMA * np.maximum(1, scales(found.affines)) * (1 + 20 * context.noise_sigma)
    aligned = found.correlations > MIN_CORRELATION - context.noise_sigma
    return found[aligned & (found.sigmas < limit) & alignment.fits(found)]
