"""As many tie points as the caller wants, from an alignment that has been accepted."""

from dataclasses import replace

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales, transform
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.pooling import spread
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.views import extent, overall_map, overlap

YIELD = 0.55  # the share of the overlap's cells that usually give a tie point
MIN_CELL_PX = 3.0  # of the coarser image; closer patches would say the same thing twice
MIN_CORRELATION = 0.85
MAX_SIGMA = 0.6  # px of the coarser image: more means an edge, along which a patch slides
MAX_TRIES = 2
MAX_ROUNDS = 60
PASSES = 3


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
    if len(own) < count and np.linalg.det(to_second) > 0:
        region = overlap(to_second, extent(first), extent(second)).astype(np.float32)
        side = np.sqrt(YIELD * cv2.contourArea(region) / count)
        least = MIN_CELL_PX / min(1, float(scales(to_second[:2, :2])))
        for _ in range(PASSES):
            points = Matches.join([points, _grown(alignment, points, max(side, least))])
            if len(points) >= count or side <= least:
                break
            side *= 0.85 * np.sqrt(len(points) / count)
    kept = spread(replace(points, scores=points.correlations), count)
    kept = points[points.among(kept)][:count]
    return replace(alignment, pool=alignment.matches[~alignment.inliers], guided=kept)


def cell_corners(image: Prepared, side: float) -> np.ndarray:
    """(rows, columns, 2): the most corner-like point of each cell of `side` px, in image pixels."""
    level = int(np.clip(np.log2(side / 6), 0, len(image.pyramid) - 1))
    strengths = cv2.cornerMinEigenVal(image.levels.pixels(level), 5)
    best = _strongest(strengths, side / 2**level)
    return transform(image.pyramid[level].to_image, best.reshape(-1, 2)).reshape(best.shape)


@kernel
def _strongest(strengths: np.ndarray, side: float) -> np.ndarray:
    height, width = strengths.shape
    best = np.zeros((max(int(height / side), 1), max(int(width / side), 1), 2))
    for row in range(best.shape[0]):
        for column in range(best.shape[1]):
            most = -np.inf
            # A cell's last pixels are left out, so that its neighbour's point is not next door.
            top, left, span = int(row * side), int(column * side), max(int(0.75 * side), 1)
            for y in range(top, min(top + span, height)):
                for x in range(left, min(left + span, width)):
                    if strengths[y, x] > most:
                        most, best[row, column, 0], best[row, column, 1] = strengths[y, x], x, y
    return best


def _grown(alignment: Alignment, seeds: Matches, side: float) -> Matches:
    """A new tie point for each empty cell that can be reached from `seeds`, ring by ring."""
    context, corners = alignment.context, cell_corners(alignment.context.first, side)
    shape = corners.shape[:2]

    def cells(points: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(np.minimum(points[:, ::-1] / side, np.subtract(shape, 1)).astype(int).T)

    tries, found, front = np.zeros(shape, int), [Matches.empty()], seeds
    for _ in range(MAX_ROUNDS):
        empty = np.ones(shape, np.uint8)
        empty[cells(front.points0)], tries[cells(front.points0)] = 0, MAX_TRIES
        distances, labels = cv2.distanceTransformWithLabels(
            empty, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        ring = (distances < 3) & (tries < MAX_TRIES)
        tries += ring
        anchor_of = np.zeros(labels.max() + 1, int)
        labels = labels.astype(int)
        anchor_of[labels[cells(front.points0)]] = np.arange(len(front))
        anchors, points = front[anchor_of[labels[ring]]], corners[ring]
        zoom = scales(anchors.affines)
        steps = np.einsum("nij,nj->ni", anchors.affines, points - anchors.points0)
        spreads = np.maximum(side / 8, np.maximum(1, 1 / zoom)) * zoom
        guesses = replace(
            anchors,
            points0=points,
            points1=anchors.points1 + steps,
            covariances=spreads[:, None, None] ** 2 * np.eye(2),
        )
        front = context.refine(guesses[context.second.shows(guesses.points1)])
        precise = front.sigmas < MAX_SIGMA * np.maximum(1, scales(front.affines)) * (
            1 + 20 * context.noise_sigma
        )
        aligned = front.correlations > MIN_CORRELATION - context.noise_sigma
        front = front[precise & aligned & alignment.fits(front)]
        if not len(front):
            break
        found.append(front)
    return Matches.join(found)
