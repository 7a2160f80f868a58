"""Guided matching: look for each keypoint where the verified matches around it say it must be."""

from dataclasses import replace

import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.core.features import Features, Matches
from tiepoint.core.transforms import scales

TAKEN = 3.0  # frame units: a keypoint this near to a match has been matched already
# The search radius: frame units, and a share of the distance to the anchor.
NEAR, FURTHER = 5.0, 0.2
MIN_COSINE = 0.55


def extended(anchors: Matches, points: np.ndarray) -> tuple[Matches, np.ndarray]:
    """Guesses for (N, 2) `points` of image 0, from each one's nearest anchor; and its distance."""
    index, distances = nearest_points(points, anchors.points0)
    anchors = anchors[index]
    predicted = anchors.points1 + np.einsum("nij,nj->ni", anchors.affines, points - anchors.points0)
    drift = (1 + distances / 20) * scales(anchors.affines)
    covariances = anchors.covariances + drift[:, None, None] ** 2 * np.eye(2)
    guesses = Matches(points, predicted, anchors.scores, anchors.affines, covariances, 0 * drift)
    return guesses, distances


def guided_matches(
    first: Features, second: Features, anchors: Matches, taken: np.ndarray
) -> Matches:
    """Unverified matches for the keypoints of `first` that are not near the (M, 2) points `taken`.

    Each takes the most similar keypoint of `second` near the place that the nearest of `anchors`
    predicts. Failing that, one that is close to its anchor takes the predicted place itself.
    """
    units = scales(first.frames)
    first = first[nearest_points(first.points, taken)[1] > TAKEN * units]
    units = scales(first.frames)
    anchors, distances = extended(anchors, first.points)
    predicted, zoom = anchors.points1, scales(anchors.affines)
    radii = (NEAR * units + FURTHER * distances) * zoom
    second = second[np.argsort(second.points[:, 1], kind="stable")]
    bands = np.searchsorted(second.points[:, 1], predicted[:, 1] + [-radii, radii])
    chosen, cosines = _most_similar(
        first.descriptors, predicted, radii, second.descriptors, second.points, bands
    )
    found = cosines > MIN_COSINE
    predicted[found] = second.points[chosen[found]]
    matches = replace(
        anchors,
        points1=predicted,
        scores=np.clip(cosines, 0, 1) * anchors.scores,
        covariances=(units * zoom)[:, None, None] ** 2 * np.eye(2),
    )
    return matches[found | (distances < 20 * units)]


@kernel
def nearest_points(points: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of (N, 2) `points`: the nearest of (M, 2) `others`, and its distance."""
    index, distances = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    xs, ys = points[:, 0].copy(), points[:, 1].copy()
    for j in range(len(others)):  # the inner loop has no reduction, and so vectorises
        x, y = others[j, 0], others[j, 1]
        for i in range(len(xs)):
            square, least, chosen = (xs[i] - x) ** 2 + (ys[i] - y) ** 2, distances[i], index[i]
            index[i] = j if square < least else chosen
            distances[i] = square if square < least else least
    return index, np.sqrt(distances)


@kernel
def _most_similar(
    wanted: np.ndarray,
    centres: np.ndarray,
    radii: np.ndarray,
    offered: np.ndarray,
    points: np.ndarray,
    bands: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The best of `offered`, whose `points` are sorted by y, within each circle; its cosine."""
    chosen, cosines = np.zeros(len(wanted), np.int64), np.zeros(len(wanted))
    gains = np.empty(len(offered))
    for j in range(len(offered)):
        gains[j] = 1 / np.sqrt(dot(offered[j], offered[j]) + 1)
    for i in range(len(wanted)):
        x, y, reach = centres[i, 0], centres[i, 1], radii[i] ** 2
        gain = 1 / np.sqrt(dot(wanted[i], wanted[i]) + 1)
        for j in range(bands[0, i], bands[1, i]):
            if (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 < reach:
                cosine = dot(wanted[i], offered[j]) * gain * gains[j]
                if cosine > cosines[i]:
                    chosen[i], cosines[i] = j, cosine
    return chosen, cosines
