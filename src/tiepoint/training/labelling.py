"""Model-labelled correspondences in a folder of overlapping photos.

Tiepoint matches the pairs that it can. Chains through a third view then reach the points, and the
wide pairs, that it cannot match directly. Local affine, cycle and epipolar checks weed them.
"""

from collections.abc import Sequence
from itertools import combinations

import cv2
import numpy as np
from scipy.spatial import KDTree

import tiepoint
from tiepoint.core.transforms import determinants
from tiepoint.training.multiview import ties_between

Ties = dict[tuple[int, int], np.ndarray]

MAX_GAP = 15  # in a long sequence, photos further apart than this are neither matched nor chained
NEAR_GAP = 2  # photos further apart are matched only as long as the one before them matches
MIN_TIES, MAX_TIES = 25, 1000
NEIGHBOURS = 10
AFFINE_PX, LINK_PX, CYCLE_PX, EPIPOLAR_PX = 3.0, 8.0, 4.0, 2.0
ROUNDS = 3


def _pairs(count: int) -> list[tuple[int, int]]:
    return [(i, j) for i, j in combinations(range(count), 2) if j - i <= MAX_GAP]


def match_views(pixels: Sequence[np.ndarray]) -> Ties:
    """(N, 4) tie points of each pair i < j that Tiepoint matches."""
    images, found = [tiepoint.extract(view) for view in pixels], {}
    for i, j in _pairs(len(images)):
        # Failing takes far longer than succeeding, and chains reach most of what is left out.
        if j - i > NEAR_GAP and (i, j - 1) not in found:
            continue
        result = tiepoint.match(images[i], images[j], preset="fast", max_points=MAX_TIES)
        if result:
            found[i, j] = np.c_[result.points0, result.points1]
    return found


def _with_affines(points: np.ndarray) -> np.ndarray:
    """(N, 4) tie points to the (M, 8) that lie on one affine map with their neighbours."""
    offsets = points[KDTree(points[:, :2]).query(points[:, :2], NEIGHBOURS + 1)[1][:, 1:]]
    offsets -= points[:, None]
    here, there, weights = offsets[..., :2], offsets[..., 2:], np.ones((len(points), NEIGHBOURS, 1))
    for _ in range(4):
        weighted = (here * weights).swapaxes(1, 2)
        maps = np.linalg.solve(weighted @ here + np.eye(2), weighted @ there + np.eye(2))
        misses = np.linalg.norm(here @ maps - there, axis=2, keepdims=True)
        weights = 1 / (1 + misses**2)
    kept = (np.median(misses[..., 0], axis=1) < AFFINE_PX) & (determinants(maps) > 0.03)
    return np.c_[points, maps.swapaxes(1, 2).reshape(-1, 4)][kept]


def _follow(ties: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Carry (N, 2) points by the nearest of `ties`: their places, its map, and if it is near."""
    distances, index = KDTree(ties[:, :2]).query(points)
    maps = ties[index, 4:].reshape(-1, 2, 2)
    there = ties[index, 2:4] + np.einsum("nij,nj->ni", maps, points - ties[index, :2])
    return there, maps, distances < LINK_PX


def _chains(ties: Ties, i: int, j: int) -> list[np.ndarray]:
    """(N, 8) from view i to view j, through each third view that is tied to both."""
    chains = []
    for k in range(max(j - MAX_GAP, 0), i + MAX_GAP + 1):
        first, second = ties_between(ties, i, k), ties_between(ties, k, j)
        if len(first) and len(second):
            there, maps, near = _follow(second, first[:, 2:4])
            maps = maps @ first[:, 4:].reshape(-1, 2, 2)
            chains.append(np.c_[first[:, :2], there, maps.reshape(-1, 4)][near])
    return chains


def _agreed(routes: list[np.ndarray]) -> np.ndarray:
    """One tie for each place, from the first route that has one and that most others confirm."""
    ties = np.vstack(routes)
    a, b = KDTree(ties[:, :2]).query_pairs(LINK_PX / 2, output_type="ndarray").T
    steps = np.einsum("nij,nj->ni", ties[a, 4:].reshape(-1, 2, 2), ties[b, :2] - ties[a, :2])
    closes = np.linalg.norm(ties[a, 2:4] + steps - ties[b, 2:4], axis=1) < CYCLE_PX
    votes = np.bincount(np.r_[a, b], np.tile(2.0 * closes - 1, 2), len(ties))
    kept = votes >= 0
    kept[b[kept[a]]] = False
    return ties[kept]


def chain_ties(matched: Ties, count: int) -> Ties:
    """`match_views` of `count` views, to the ties of a `TiedScene`."""
    ties = {
        pair: _with_affines(p.astype(float)) for pair, p in matched.items() if len(p) >= MIN_TIES
    }
    for _ in range(ROUNDS):
        longer = {}
        for i, j in _pairs(count):
            found = _agreed([ties_between(ties, i, j), *_chains(ties, i, j)])
            if len(found) >= MIN_TIES:
                ends = found[:, :2].copy(), found[:, 2:4].copy()
                F, inliers = cv2.findFundamentalMat(*ends, cv2.USAC_DEFAULT, EPIPOLAR_PX)
                if F is not None and inliers.sum() >= max(MIN_TIES, 0.6 * len(found)):
                    longer[i, j] = found[inliers.ravel() > 0]
        ties = longer
    return {pair: found.astype(np.float32) for pair, found in ties.items()}
