"""Nearest neighbours in descriptor space, with Lowe's ratio."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tiepoint.core.compiled import kernel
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
