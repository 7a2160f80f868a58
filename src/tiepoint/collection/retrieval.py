"""One vector an image, to find the images that show the same things (VLAD, Jégou et al., 2010)."""

from collections.abc import Iterator
from functools import cache

import numpy as np

CELLS = 64  # each in four turned copies
KEYPOINTS = 2500
BLOCK = 256


@cache
def _centres(length: int) -> np.ndarray:
    """(4, CELLS, length). Our descriptors fill the sphere evenly, so random centres will do."""
    centres = np.random.default_rng(0).choice(np.float32([-1, 1]), (CELLS, length))
    return np.stack([np.roll(centres, turn * length // 4, 1) for turn in range(4)])


def signature(descriptors: np.ndarray) -> np.ndarray:
    """(4, CELLS, D) int8, from (N, D) descriptors of the network."""
    descriptors, centres = descriptors[:KEYPOINTS], _centres(descriptors.shape[1])
    flat = centres.reshape(4 * CELLS, -1)
    sums = np.zeros(flat.shape)
    np.add.at(sums, (descriptors @ flat.T).argmax(1), descriptors)
    sums -= flat * (sums * flat).mean(1, keepdims=True)  # what the cell alone already says
    sums /= np.linalg.norm(sums, axis=1, keepdims=True) + 1e-9
    return np.rint(200 * sums).clip(-127, 127).astype(np.int8).reshape(centres.shape)


def similarities(queries: np.ndarray, known: np.ndarray) -> Iterator[np.ndarray]:
    """For each of the `queries`, its (N,) likeness to the `known` signatures at its best turn."""
    usual = known.mean(0, dtype=np.float32) * (len(known) > 8)

    def centred(block: np.ndarray) -> np.ndarray:
        rows = (block - usual).reshape(len(block), -1)
        return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)

    group = known.shape[3] // 4
    for start in range(0, len(queries), BLOCK):
        block = queries[start : start + BLOCK]
        turned = np.concatenate([centred(np.roll(block, (k, k * group), (1, 3))) for k in range(4)])
        products = [turned @ centred(known[i : i + BLOCK]).T for i in range(0, len(known), BLOCK)]
        yield from np.hstack(products).reshape(4, len(block), -1).max(0)
