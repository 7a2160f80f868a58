"""Whether matches hang together as those of surfaces do, which an epipolar line does not ask.

The windows of a façade, the squares of a board and the words of a page can each fit their line,
in any order along it.
"""

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches

NEIGHBOURS, TRIANGLES = 5, 500
SMOOTH_ERROR = 0.3  # of the distance to a neighbour
MAX_VOTERS = 200
TOLERATED = 0.05  # of the other matches: a near thing overtakes about so much of its background
ROUNDS = 6


def in_order(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """(N,) 0-1: how far each match belongs to the heaviest set in which no two swap sides."""
    voters = np.flatnonzero(weights > 0.2 * weights.max(initial=0))
    voters = voters[:: 1 + len(voters) // MAX_VOTERS]
    if not len(voters):
        return np.ones(len(matches))
    rows = np.hstack([matches.points0, matches.points1, matches.affines.reshape(-1, 4)])
    swapped, kept = _swapped(rows[voters], np.ascontiguousarray(rows.T)), np.ones(len(voters))
    among = swapped[:, voters]

    def belonging(votes: np.ndarray, swaps: np.ndarray, tolerated: float) -> np.ndarray:
        return 1 / (1 + ((votes / votes.sum()).astype(np.float32) @ swaps / tolerated) ** 4)

    # The worst offenders lose their votes first, which clears those that only they had crossed.
    for tolerated in np.geomspace(0.25, TOLERATED, ROUNDS):
        kept = belonging(weights[voters] * kept, among, tolerated)
    return belonging(weights[voters] * kept, swapped, TOLERATED).astype(float)


@kernel
def _swapped(voters: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(M, N) for (M, 8) and (8, N) points and affine maps: 1 where the step from one match to the
    other in image 1 runs against the one that their maps predict."""
    swapped = np.empty((len(voters), columns.shape[1]), np.float32)
    for i in range(len(voters)):
        x0, y0, x1, y1, a, b, c, d = voters[i]
        for j in range(columns.shape[1]):
            x, y = columns[0, j] - x0, columns[1, j] - y0
            u = (a + columns[4, j]) * x + (b + columns[5, j]) * y
            v = (c + columns[6, j]) * x + (d + columns[7, j]) * y
            swapped[i, j] = u * (columns[2, j] - x1) + v * (columns[3, j] - y1) < 0
    return swapped


def coherence(matches: Matches) -> tuple[float, float]:
    """Two shares, for matches at separate places: of neighbours that move as a match's affine map
    says, and of triangles that keep their handedness."""
    if len(matches) <= NEIGHBOURS:
        return 0.0, 0.5
    p, q = matches.points0 @ [1, 1j], matches.points1 @ [1, 1j]
    near = np.argpartition(np.abs(p[:, None] - p), NEIGHBOURS)[:, : NEIGHBOURS + 1]
    steps0, steps1 = (
        points[near] - points[:, None] for points in (matches.points0, matches.points1)
    )
    predicted = steps0 @ matches.affines.swapaxes(1, 2)
    misses, lengths = (np.square(steps).sum(2) for steps in (steps1 - predicted, predicted))
    smooth = (misses < SMOOTH_ERROR**2 * lengths).sum() / (len(p) * NEIGHBOURS)
    a, b, c = np.random.default_rng(0).integers(len(p), size=(3, TRIANGLES))
    areas0, areas1 = (((z[b] - z[a]).conj() * (z[c] - z[a])).imag for z in (p, q))
    sizes = np.sqrt(np.abs(areas0 * areas1))
    return float(smooth), float(sizes @ (areas0 * areas1 > 0) / (sizes.sum() + 1e-9))
