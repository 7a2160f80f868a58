"""Multi-scale matching by iterative pruning (Lotfian and Foroosh).

One scale after another rejects the candidates beyond the widest margin between their distances.
Only the first scale compares all pairs of keypoints.
"""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.compiled import keep_least, kernel
from tiepoint.core.threads import split_products
from tiepoint.matchers.nearest import Neighbours, products

CANDIDATES = 16  # among all keypoints, the widest margin is in the far tail and rejects nothing


@dataclass(frozen=True)
class Pruning:
    """For descriptors of `scales` equal parts, largest support first, from either end."""

    scales: int
    downwards: bool

    def __call__(self, first: np.ndarray, second: np.ndarray) -> Neighbours:
        """As `nearest_neighbours`. The ratio is of all scales' distances, to the best rival's."""
        ours, theirs = (
            np.ascontiguousarray(d).reshape(len(d), self.scales, -1) for d in (first, second)
        )
        order = np.arange(self.scales)[:: 1 if self.downwards else -1].copy()
        top0, top1 = (np.ascontiguousarray(d[:, order[0]]) for d in (ours, theirs))
        halves = np.einsum("ij,ij->i", top1, top1) / 2
        candidates = np.empty((len(first), min(CANDIDATES, len(second))), np.int64)

        def scan(own: slice) -> tuple[np.ndarray, ...]:
            for rows, block in products(top0[own], top1):
                _shortlist(block, halves, candidates[own][rows])
            return _prune(ours[own], theirs, candidates[own], order)

        index, distances, rivals = map(
            np.concatenate, zip(*split_products(scan, len(first), len(second)), strict=True)
        )
        least = np.full(len(second), np.inf)
        np.minimum.at(least, index, distances)
        ratio = np.divide(distances, rivals, out=np.ones(len(first)), where=rivals > 0)
        return Neighbours(index, np.minimum(ratio, 1), distances <= least[index])


@kernel
def _shortlist(products: np.ndarray, halves: np.ndarray, candidates: np.ndarray) -> None:
    """Fill each row of `candidates` with the nearest columns, nearest first."""
    count, width = candidates.shape[1], products.shape[1]
    kept, lanes = np.empty(count, np.float32), np.empty(count, np.float32)
    for i in range(len(products)):
        row = products[i]
        for j in range(width):
            row[j] = halves[j] - row[j]
        # Each of `count` runs of the row holds a value within this bound, so few need sorting.
        for k in range(count):
            least = np.int32(2**31 - 1)
            for value in row[k * width // count : (k + 1) * width // count]:
                least = min(least, np.int32(value))
            lanes[k] = least
        worst = lanes.max() + np.float32(2)
        kept[:] = worst
        for j in range(width):
            if row[j] < worst:
                worst = keep_least(kept, candidates[i], row[j], j)


@kernel
def _squared(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += (a[k] - b[k]) * (a[k] - b[k])
    return total


@kernel
def within_margin(distances: np.ndarray) -> int:
    """How many of the sorted `distances` come before the widest gap between two of them."""
    count, widest = 1, -1.0
    for k in range(1, len(distances)):
        if distances[k] - distances[k - 1] > widest:
            count, widest = k, distances[k] - distances[k - 1]
    return count


@kernel
def _prune(
    ours: np.ndarray, theirs: np.ndarray, candidates: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each keypoint's survivor, and over all scales its squared distance and the best rival's."""
    total, count = candidates.shape
    index, chosen, rivals = np.empty(total, np.int64), np.empty(total), np.full(total, np.inf)
    squares, distances, alive = (
        np.empty((count, len(order))),
        np.empty(count),
        np.empty(count, np.int64),
    )
    for i in range(total):
        for k in range(count):
            alive[k] = k
            for scale in order:
                squares[k, scale] = _squared(ours[i, scale], theirs[candidates[i, k], scale])
        left = count
        for scale in order:
            for n in range(left):
                k, distance = alive[n], np.sqrt(squares[alive[n], scale])
                while n > 0 and distances[n - 1] > distance:
                    alive[n], distances[n] = alive[n - 1], distances[n - 1]
                    n -= 1
                alive[n], distances[n] = k, distance
            left = within_margin(distances[:left])
        index[i] = candidates[i, alive[0]]
        for k in range(count):
            if k == alive[0]:
                chosen[i] = squares[k].sum()
            else:
                rivals[i] = min(rivals[i], squares[k].sum())
    return index, chosen, rivals
