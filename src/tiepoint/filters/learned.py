"""The outlier-removal network: a binary classifier over correspondences (Li et al., 2024).

Each match is judged by its own score and by how the matches nearest to it, in both images at once,
move with it. It sees only offsets in the match's own frame, so turn and zoom do not matter.
"""

from dataclasses import replace

import numpy as np

from tiepoint.core.compiled import keep_least, kernel
from tiepoint.core.features import Matches
from tiepoint.core.weights import Weights
from tiepoint.matchers.base import Proposals

FILTER_FILE = "filter.onnx"
NEIGHBOURS = 10
MAX_MATCHES = 1500
UNITS_PER_SIDE = 16  # offsets are measured in this fraction of the image's side
DISAGREEMENT_WEIGHT = 4.0
THRESHOLD = 0.4


def filter_inputs(found: Proposals, area1: float) -> tuple[Matches, dict[str, np.ndarray]]:
    """The best matches, which must be more than NEIGHBOURS, and the network's inputs for them.

    own (N, 2): score and mutuality. neighbours (N, K): indices. offsets (N, K, 4): from each match
    to its neighbours in image 0, carried over by its affine map, and in image 1.
    """
    best = np.argsort(-found.matches.scores - 0.1 * found.mutual, kind="stable")[:MAX_MATCHES]
    matches = found.matches[best]
    unit = np.sqrt(area1) / UNITS_PER_SIDE
    ends = np.vstack([matches.points0.T, matches.points1.T]).astype(
        np.float32, order="C"
    ) / np.float32(unit)
    neighbours, offsets = nearest_matches(
        ends, matches.affines.astype(np.float32, order="C"), NEIGHBOURS
    )
    own = np.column_stack([matches.scores.clip(0, 1), found.mutual[best]]).astype(np.float32)
    return matches, {"own": own, "neighbours": neighbours, "offsets": offsets}


def learned(found: Proposals, areas: tuple[float, float], weights: Weights) -> Matches:
    """The likely matches, scored by their probability, each with its neighbourhood's affine map."""
    if len(found.matches) <= NEIGHBOURS:
        return Matches.empty()
    matches, inputs = filter_inputs(found, areas[1])
    logits, corrections = weights.network(FILTER_FILE).run(None, inputs)
    chances = 0.5 + 0.5 * np.tanh(logits.astype(float) / 2)
    matches = replace(matches, affines=corrections @ matches.affines)
    return matches[(chances > THRESHOLD) & (np.linalg.det(corrections) > 0.1)]


@kernel
def nearest_matches(
    ends: np.ndarray, affines: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For matches (4, N) as x0, y0, x1, y1: the `count` that lie nearest and move most alike."""
    total = ends.shape[1]
    neighbours, offsets = (
        np.empty((total, count), np.int64),
        np.empty((total, count, 4), np.float32),
    )
    distances, kept = np.empty(total, np.float32), np.empty(count, np.float32)
    x0, y0, x1, y1 = ends[0], ends[1], ends[2], ends[3]
    weight, same, far = np.float32(DISAGREEMENT_WEIGHT), np.float32(1e-4), np.float32(1e9)
    for i in range(total):
        a, b, c, d = affines[i, 0, 0], affines[i, 0, 1], affines[i, 1, 0], affines[i, 1, 1]
        px, py, qx, qy = x0[i], y0[i], x1[i], y1[i]
        for j in range(total):
            x, y = a * (x0[j] - px) + b * (y0[j] - py), c * (x0[j] - px) + d * (y0[j] - py)
            u, v = x1[j] - qx, y1[j] - qy
            here, there = x * x + y * y, u * u + v * v
            distance = here + there + weight * ((u - x) ** 2 + (v - y) ** 2)
            distances[j] = far if (here < same) | (there < same) else distance  # no second opinion
        for k in range(count):
            kept[k], neighbours[i, k] = np.inf, i
        worst = np.float32(np.inf)
        for j in range(total):
            if distances[j] < worst:
                worst = keep_least(kept, neighbours[i], distances[j], j)
        for k in range(count):
            j = neighbours[i, k]
            offsets[i, k, 0] = a * (x0[j] - px) + b * (y0[j] - py)
            offsets[i, k, 1] = c * (x0[j] - px) + d * (y0[j] - py)
            offsets[i, k, 2], offsets[i, k, 3] = x1[j] - qx, y1[j] - qy
    return neighbours, offsets
