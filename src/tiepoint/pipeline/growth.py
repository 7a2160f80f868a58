"""Matching at corners of our own choosing, from where known matches say that they must be."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales, transform
from tiepoint.pipeline.prepare import Prepared

MAX_TRIES = 2  # of one cell, from different sides
RING_CELLS = 3


def cell_corners(
    image: Prepared, side: float, region: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The most corner-like point of each cell of `side` px, and how well it stands out.

    The cells fill the image, or the box around the polygon `region`. Returns points
    (rows, columns, 2) in the image's pixels, and (rows, columns) strengths, which are above 1
    where the gradients in both directions exceed what noise would give.
    """
    level = int(np.clip(np.log2(side / 6), 0, len(image.pyramid) - 1))
    pixels, low = image.levels.pixels(level), np.zeros(2, int)
    if region is not None:
        low = np.clip(region.min(0) / 2**level, 0, np.subtract(pixels.shape[::-1], 1)).astype(int)
        high = np.maximum(np.ceil(region.max(0) / 2**level).astype(int), low + 1)
        pixels = pixels[low[1] : high[1], low[0] : high[0]]
    best = _strongest(cv2.cornerMinEigenVal(pixels, 5), side / 2**level)
    points = transform(image.pyramid[level].to_image, best[..., :2].reshape(-1, 2) + low)
    gradients = 255 / 2 * np.sqrt(best[..., 2].clip(0))  # grey levels a pixel
    return points.reshape(*best.shape[:2], 2), gradients / (1.2 + 40 * image.noise_sigma / 2**level)


@kernel
def _strongest(strengths: np.ndarray, side: float) -> np.ndarray:
    height, width = strengths.shape
    best = np.zeros((max(int(height / side), 1), max(int(width / side), 1), 3))
    for row in range(best.shape[0]):
        for column in range(best.shape[1]):
            cell = best[row, column]
            cell[2] = -1
            # A cell's last pixels are left out, so that its neighbour's point is not next door.
            top, left, span = int(row * side), int(column * side), max(int(0.75 * side), 1)
            for y in range(top, min(top + span, height)):
                for x in range(left, min(left + span, width)):
                    if strengths[y, x] > cell[2]:
                        cell[0], cell[1], cell[2] = x, y, strengths[y, x]
    return best


def guessed(anchors: Matches, points: np.ndarray, sigma: float) -> Matches:
    """Matches for (N, 2) `points` of image 0 by the affine maps of N `anchors`, taken to be good
    to `sigma` px of image 0."""
    zoom = scales(anchors.affines)
    steps = np.einsum("nij,nj->ni", anchors.affines, points - anchors.points0)
    sigmas = np.maximum(max(sigma, 1) * zoom, 1)
    return replace(
        anchors,
        points0=points,
        points1=anchors.points1 + steps,
        covariances=sigmas[:, None, None] ** 2 * np.eye(2),
    )


def grow(
    image: Prepared, seeds: Matches, side: float, verify: Callable[[Matches], Matches], rings: int
) -> Matches:
    """A new match for each empty cell of `side` px that can be reached from `seeds`, in so many
    `rings`. `image` is image 0. `verify` aligns guesses, and returns those that hold."""
    corners, _ = cell_corners(image, side)
    shape = corners.shape[:2]

    def cells(points: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(np.clip(points[:, ::-1] / side, 0, np.subtract(shape, 1)).astype(int).T)

    tries, found, front = np.zeros(shape, int), [Matches.empty()], seeds
    for _ in range(rings):
        if not len(front):
            break
        empty = np.ones(shape, np.uint8)
        empty[cells(front.points0)], tries[cells(front.points0)] = 0, MAX_TRIES
        distances, nearest = cv2.distanceTransformWithLabels(
            empty, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        ring, labels = (distances < RING_CELLS) & (tries < MAX_TRIES), nearest.astype(np.intp)
        tries += ring
        anchor_of = np.zeros(labels.max() + 1, int)
        anchor_of[labels[cells(front.points0)]] = np.arange(len(front))
        front = verify(guessed(front[anchor_of[labels[ring]]], corners[ring], side / 8))
        found.append(front)
    return Matches.join(found)
