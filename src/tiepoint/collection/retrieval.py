"""One vector an image, to find the images that show the same things (VLAD, Jégou et al., 2010)."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

CELLS = 384
KEYPOINTS = 2500  # of each view
BURSTS = 0.6  # a cell is divided by this power of its length, so repeated texture counts less
BLOCK = 128


@cache
def _centres(length: int) -> np.ndarray:
    """(CELLS, length). Our descriptors fill the sphere evenly, so random centres will do."""
    return np.random.default_rng(0).choice([-1, 1], (CELLS, length)).astype(np.float32)


def signature(views: Sequence[np.ndarray]) -> np.ndarray:
    """(CELLS × D,) int8, from the network's (N, D) descriptors of the views at 0° and 45°.

    Each descriptor is taken at the quarter turn that suits a cell best, so rotation cancels.
    """
    descriptors = np.vstack([view[:KEYPOINTS] for view in views])
    count, length = descriptors.shape
    centres = _centres(length)
    turned = np.stack([np.roll(descriptors, k * length // 4, 1) for k in range(4)], axis=1)
    likeness = (turned.reshape(-1, length) @ centres.T).reshape(count, 4 * CELLS)
    turns, cells = np.divmod(likeness.argmax(1), CELLS)
    sums = np.zeros_like(centres)
    order = np.argsort(cells, kind="stable")
    used, starts = np.unique(cells[order], return_index=True)
    sums[used] = np.add.reduceat(turned[order, turns[order]], starts)
    sums -= centres * (sums * centres).mean(1, keepdims=True)  # what the cell alone already says
    sums /= (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-6) ** BURSTS
    return np.rint(15 * sums / (sums.std() + 1e-6)).clip(-127, 127).astype(np.int8).ravel()


class Signatures:
    """Rows that wait in a temporary file, so that memory does not grow with the collection."""

    def __init__(self, rows: Iterable[np.ndarray], scratch: Path) -> None:
        self.file = TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.count = self.width = 0
        for row in rows:
            self.width, self.count = self.file.write(row.tobytes()), self.count + 1

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, which: slice | list[int] | np.ndarray) -> np.ndarray:
        numbers = np.arange(self.count)[which].tolist()
        rows = np.empty((len(numbers), self.width), np.int8)
        for row, number in zip(rows, numbers, strict=True):
            self.file.seek(number * self.width)
            self.file.readinto(row.data)
        return rows


def similarities(
    queries: np.ndarray | Signatures, known: np.ndarray | Signatures
) -> Iterator[np.ndarray]:
    """For each of the signatures `queries`, its (N,) cosines to the `known` ones."""
    starts = range(0, len(known), BLOCK)
    total = sum(known[start : start + BLOCK].sum(0, dtype=np.float32) for start in starts)
    usual = total * np.float32((len(known) > 8) / len(known))

    def centred(signatures: np.ndarray | Signatures, start: int) -> np.ndarray:
        rows = signatures[start : start + BLOCK] - usual
        return rows / (np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-6)

    for start in range(0, len(queries), BLOCK):
        block = centred(queries, start)
        yield from np.hstack([block @ centred(known, i).T for i in starts])
