"""Nearest neighbours in descriptor space, with Lowe's ratio."""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.compiled import kernel

BLOCK_ROWS = 256  # keeps a block of products in the cache


@dataclass(frozen=True, eq=False)
class Neighbours:
    """For each of N descriptors: the `index` of its nearest in the other set, the `ratio` of that
    squared distance to the second nearest's, and whether the choice is `mutual`."""

    index: np.ndarray
    ratio: np.ndarray
    mutual: np.ndarray


def nearest_neighbours(first: np.ndarray, second: np.ndarray) -> Neighbours:
    """Search (M, D) `second` for each row of (N, D) `first`. Both are float32, and not empty."""
    norms0, norms1 = (np.einsum("ij,ij->i", d, d) for d in (first, second))
    nearest, runner_up, chosen = np.full((3, len(first)), np.inf, np.float32)
    backward = np.empty(len(second), np.int32)  # the least distance from each of `second`
    products = np.empty((BLOCK_ROWS, len(first)), np.float32)
    for start in range(0, len(second), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        block = np.matmul(second[rows], first.T, out=products[: len(second[rows])])
        _scan(block, norms0, norms1[rows], start, nearest, runner_up, chosen, backward[rows])
    index = chosen.astype(np.intp)
    ratio = np.divide(nearest, runner_up, out=np.ones(len(first)), where=runner_up > 0)
    return Neighbours(index, ratio, nearest <= backward[index])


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
