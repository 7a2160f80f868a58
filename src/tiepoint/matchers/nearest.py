"""Nearest neighbours in descriptor space, with Lowe's ratio."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.core.threads import split_products
from tiepoint.core.weights import session

BLOCK_ROWS = 256  # keeps a block of products in the cache
# products (uint8[M, D] a, uint8[D, N] b) => (int32[M, N] c) { c = MatMulInteger(a, b) }
# NumPy has no quick product of integers. With both sides unsigned, no processor saturates.
PRODUCTS_GRAPH = Path(__file__).with_name("products.onnx")
BYTES_GAIN = 3  # so many products of bytes take the time of one of floats
_FAR = 2**31 - 1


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
    """Search (M, D) `second` for each row of (N, D) `first`. Both are float32, and not empty.

    They are compared as bytes, which is exact for whole numbers that span no more than 255.
    """
    low, high = min(first.min(), second.min()), max(first.max(), second.max())
    (ours, norms0), (theirs, norms1) = (
        _as_bytes(own, low, np.float32(255 / max(high - low, 255))) for own in (first, second)
    )
    nearest, runner_up, index = np.full((3, len(first)), _FAR, np.int32)
    multiply = session(PRODUCTS_GRAPH).run

    def scan(own: slice) -> np.ndarray:
        least = np.empty(len(second), np.int32)  # the least distance from each of `second`
        columns, found = ours[own].T.copy(), (nearest[own], runner_up[own], index[own])
        for start in range(0, len(second), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            [block] = multiply(["c"], {"a": theirs[rows], "b": columns})
            _scan(block, norms0[own], norms1[rows], start, *found, least[rows])
        return least

    backward = np.min(split_products(scan, len(first), len(second) // BYTES_GAIN), axis=0)
    ratio = np.divide(nearest, runner_up, out=np.ones(len(first)), where=runner_up > 0)
    return Neighbours(index.astype(np.intp), ratio, nearest <= backward[index])


@kernel
def _as_bytes(values: np.ndarray, low: float, gain: float) -> tuple[np.ndarray, np.ndarray]:
    """(N, D) uint8, and the (N,) sums of their squares."""
    rounded, norms = np.empty(values.shape, np.uint8), np.empty(len(values), np.int32)
    for i in range(len(values)):
        norm = np.int32(0)
        for k in range(values.shape[1]):
            value = np.int32((values[i, k] - low) * gain + np.float32(0.5))
            rounded[i, k], norm = value, np.int32(norm + value * value)
        norms[i] = norm
    return rounded, norms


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
        row, norm, position = products[j], norms1[j], np.int32(start + j)
        least = np.int32(_FAR)
        for i in range(len(row)):
            distance = np.int32(norms0[i] + norm - (row[i] + row[i]))
            best, second, chosen = nearest[i], runner_up[i], index[i]
            closer = distance < best
            loser = best if closer else distance
            runner_up[i] = loser if loser < second else second
            index[i] = position if closer else chosen
            nearest[i] = distance if closer else best
            least = min(least, distance)
        backward[j] = least
