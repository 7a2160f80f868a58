"""Spot-guided attention: each cell attends to a few cells of the other image.

A graph could only do this through a dense product or a large gather.
"""

import numpy as np

from tiepoint.core.compiled import dot, kernel

TOTAL_GAIN = 0.25
EVEN_PRIOR = np.float32(0.25)


@kernel
def _shares(
    query: np.ndarray, values: np.ndarray, keys: np.ndarray, priors: np.ndarray, shares: np.ndarray
) -> tuple[int, np.float32]:
    """Fill `shares` with prior × exp(query · value), normalised. Returns the count and sum."""
    count, total = 0, np.float32(1e-30)
    while count < len(keys) and keys[count] >= 0:
        shares[count] = priors[count] * np.exp(dot(query, values[keys[count]]))
        total += shares[count]
        count += 1
    for n in range(count):
        shares[n] /= total
    return count, total


@kernel
def attend(
    queries: np.ndarray, values: np.ndarray, keys: np.ndarray, priors: np.ndarray
) -> np.ndarray:
    """(N, D + 2) for queries (N, D), the other image's descriptors (M, D), and `Spots`' arrays.

    The columns are the mean descriptor under the attention, a quarter of the log of the attention's
    total weight, and its mean prior.
    """
    depth = values.shape[1]
    read, shares = (
        np.zeros((len(queries), depth + 2), np.float32),
        np.empty(keys.shape[1], np.float32),
    )
    for p in range(len(queries)):
        count, total = _shares(queries[p], values, keys[p], priors[p], shares)
        row = read[p]
        for n in range(count):
            share, value = shares[n], values[keys[p, n]]
            for k in range(depth):
                row[k] += share * value[k]
            row[depth + 1] += share * priors[p, n]
        row[depth] = TOTAL_GAIN * np.log(total)
    return read


def attend_everywhere(queries: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`attend` without spots, for comparison: every cell is a key, of one prior."""
    read = []
    for rows in np.array_split(queries, 1 + len(queries) // 256):
        weights = EVEN_PRIOR * np.exp(rows @ values.T)
        total = weights.sum(1, keepdims=True)
        read.append(
            np.hstack(
                [
                    weights @ values / total,
                    TOTAL_GAIN * np.log(total),
                    np.full_like(total, EVEN_PRIOR),
                ]
            )
        )
    return np.vstack(read)
