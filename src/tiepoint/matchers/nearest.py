"""Nearest neighbours in descriptor space, with Lowe's ratio."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.core.threads import split_products

BLOCK_ROWS = 256  # keeps a block of products in the cache


@dataclass(frozen=True, eq=False)
class Neighbours:
    """For each of N descriptors: the `index` of its nearest in the other set, the `ratio` of that
    squared distance to the second nearest's, and whether the choice is `mutual`."""

    index: np.ndarray
    ratio: np.ndarray
    mutual: np.ndarray


def products(left: np.ndarray, right: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """`left @ right.T`, some rows at a time. Each block overwrites the one before."""
    block = np.empty((BLOCK_ROWS, len(right)), np.float32)
    for start in range(0, len(left), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        yield rows, np.matmul(left[rows], right.T, out=block[: len(left[rows])])


def nearest_neighbours(first: np.ndarray, second: np.ndarray) -> Neighbours:
    """Search (M, D) `second` for each row of (N, D) `first`. Both are float32, and not empty."""
    norms0, norms1 = (np.einsum("ij,ij->i", d, d) for d in (first, second))
    nearest, runner_up, chosen = np.full((3, len(first)), np.inf, np.float32)

    def scan(own: slice) -> np.ndarray:
        least = np.empty(len(second), np.int32)  # the least distance from each of `second`
        for rows, block in products(second, first[own]):
            _scan(
                block,
                norms0[own],
                norms1[rows],
                rows.start,
                nearest[own],
                runner_up[own],
                chosen[own],
                least[rows],
            )
        return least

    backward = np.min(split_products(scan, len(first), len(second)), axis=0)
    index = chosen.astype(np.intp)
    ratio = np.divide(nearest, runner_up, out=np.ones(len(first)), where=runner_up > 0)
    return Neighbours(index, ratio, nearest <= backward[index])


def neighbours_within(
    centres: np.ndarray, points: np.ndarray, radius: float, first: np.ndarray, second: np.ndarray
) -> Neighbours:
    """`nearest_neighbours`, where row i of `first` may only choose among the rows of `second` whose
    `points` (M, 2) are within `radius` of `centres[i]`. One without a rival has the ratio 1."""
    arrays = map(np.ascontiguousarray, (centres, points, first, second))
    index, nearest, runner_up, backward = _scan_within(*arrays, radius)
    rivalled = np.isfinite(runner_up) & (runner_up > 0)
    ratio = np.divide(nearest, runner_up, out=np.ones(len(first)), where=rivalled)
    return Neighbours(index, ratio, np.isfinite(nearest) & (nearest <= backward[index]))


@kernel
def _scan_within(
    centres: np.ndarray, points: np.ndarray, first: np.ndarray, second: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    index, backward = np.zeros(len(first), np.int64), np.full(len(second), np.inf)
    nearest, runner_up = np.full(len(first), np.inf), np.full(len(first), np.inf)
    norms = np.empty(len(second))
    for j in range(len(second)):
        norms[j] = dot(second[j], second[j])
    for i in range(len(first)):
        norm = dot(first[i], first[i])
        for j in range(len(second)):
            x, y = points[j, 0] - centres[i, 0], points[j, 1] - centres[i, 1]
            if x * x + y * y <= radius * radius:
                distance = norm + norms[j] - 2 * dot(first[i], second[j])
                backward[j] = min(backward[j], distance)
                runner_up[i] = min(runner_up[i], max(nearest[i], distance))
                if distance < nearest[i]:
                    nearest[i], index[i] = distance, j
    return index, nearest, runner_up, backward


@kernel
def _scan(
    products: np.ndarray,
    norms0: np.ndarray,
    norms1: np.ndarray,
    start: int,
    nearest: np.ndarray,
    runner_up: np.ndarray,
    index: np.ndarray,
    backward: np.ndarray,
) -> None:
    for j in range(len(products)):
        row, norm, position = products[j], norms1[j], np.float32(start + j)
        least = np.int32(2**31 - 1)  # a minimum of whole numbers vectorises; one of floats does not
        for i in range(len(row)):
            distance = norms0[i] + norm - (row[i] + row[i])
            best, second, chosen = nearest[i], runner_up[i], index[i]
            closer = distance < best
            loser = best if closer else distance
            runner_up[i] = loser if loser < second else second
            index[i] = position if closer else chosen
            nearest[i] = distance if closer else best
            least = min(least, np.int32(distance))
        backward[j] = least
