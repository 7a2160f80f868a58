"""One set of keypoints an image, shared by all its pairs, with the precision of aligned patches.

A pair's matches end at places of their own. Ends that lie together become one keypoint. Each match
is also a local affine map between two neighbourhoods, so the keypoints of a track can then be moved
until they are the same point of the scene.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.pipeline.views import BASE_AREA

RADIUS = 3.5  # px of a standard view: ends this close are one keypoint
ROUNDS = 30
CHUNK = 100_000
TOLERANCE = 0.5  # px of a standard view, beyond which a match is dropped after the adjustment
# `row` is x0, y0, x1, y1, the affine map's four entries, its deviation and its correlation.
LINK = np.dtype([("ends", np.int32, 2), ("row", np.float32, 10)])


@dataclass(frozen=True, eq=False)
class Keypoints:
    """`points` (K, 2) of all images; those of image i start at `starts[i]`."""

    points: np.ndarray
    starts: np.ndarray
    pairs: np.ndarray
    scales: np.ndarray
    file: IO[bytes]
    offsets: np.ndarray

    def of(self, image: int) -> np.ndarray:
        """(N, 2), in upright pixels."""
        return self.points[self.starts[image] : self.starts[image + 1]]

    def matches(self, pair: int) -> tuple[np.ndarray, np.ndarray]:
        """A pair's one-to-one indices (N, 2) into its images' keypoints, and their (N,) scores."""
        links = _read(self.file, *self.offsets[pair : pair + 2])
        ends, rows = links["ends"], links["row"].astype(float)
        carried = (
            rows[:, 4:8].reshape(-1, 2, 2) @ (self.points[ends[:, 0]] - rows[:, :2])[..., None]
        )
        misses = np.hypot(*(rows[:, 2:4] + carried[..., 0] - self.points[ends[:, 1]]).T)
        order = np.argsort(misses, kind="stable")
        order = order[misses[order] < TOLERANCE * self.scales[self.pairs[pair, 1]] + rows[order, 8]]
        for side in (0, 1):
            order = order[np.sort(np.unique(ends[order, side], return_index=True)[1])]
        return ends[order] - self.starts[self.pairs[pair]], rows[order, 9]


def _read(file: IO[bytes], start: int, stop: int) -> np.ndarray:
    file.seek(start * LINK.itemsize)
    return np.frombuffer(file.read((stop - start) * LINK.itemsize), LINK).copy()


@contextmanager
def share_keypoints(
    sizes: Sequence[tuple[int, int]],
    pairs: np.ndarray,
    table: Callable[[int], np.ndarray],
    scratch: Path,
) -> Iterator[Keypoints]:
    """For images of these sizes, and the (P, 2) `pairs` whose (N, 10) rows `table` gives.

    The matches wait in a file in the folder `scratch`, so that memory does not grow with them.
    """
    scales = np.maximum(np.sqrt(np.prod(sizes, axis=1) / BASE_AREA), 1)
    with TemporaryFile(dir=scratch) as file:
        offsets = np.zeros(len(pairs) + 1, np.int64)
        for pair in range(len(pairs)):
            links = np.zeros(len(rows := table(pair)), LINK)
            links["row"], offsets[pair + 1] = rows, offsets[pair] + len(rows)
            file.write(links.tobytes())

        order = np.argsort(pairs.ravel(), kind="stable")
        places, starts = [np.zeros((0, 2))], [0]
        for image, mine in enumerate(
            np.split(order, np.searchsorted(pairs.ravel()[order], range(1, len(sizes))))
        ):
            parts = [
                (pair, side, _read(file, *offsets[pair : pair + 2]))
                for pair, side in zip(*np.divmod(mine, 2), strict=True)
            ]
            ends = [links["row"][:, 2 * side : 2 * side + 2] for _, side, links in parts]
            centres, labels = cluster(np.concatenate([places[0], *ends]), RADIUS * scales[image])
            for pair, side, links in parts:
                links["ends"][:, side], labels = (
                    starts[-1] + labels[: len(links)],
                    labels[len(links) :],
                )
                file.seek(offsets[pair] * LINK.itemsize)
                file.write(links.tobytes())
            places.append(centres)
            starts.append(starts[-1] + len(centres))

        points = np.concatenate(places)
        del places
        for step in range(ROUNDS):
            sums = np.zeros((len(points), 3), np.float32)
            tolerance = 1 + 12 * max(0.0, 1 - 2 * step / ROUNDS)
            for start in range(0, offsets[-1], CHUNK):
                links = _read(file, start, min(start + CHUNK, offsets[-1]))
                _pull(points, links["ends"].copy(), links["row"].copy(), tolerance, sums)
            points += 0.6 * sums[:, :2] / (sums[:, 2:] + 1e-12)
        yield Keypoints(points, np.array(starts), pairs, scales, file, offsets)


def cluster(points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Centres (K, 2), each one of the (N, 2) `points`, and each point's (N,) centre.

    The most crowded point takes all within `radius`, and so on.
    """
    order = np.lexsort(points.T)
    ordered = points[order]
    bands = np.searchsorted(ordered[:, 1], ordered[:, 1] + [[-radius], [radius]])
    crowded = np.argsort(-_crowds(ordered, bands, radius), kind="stable")
    leaders, labels = np.unique(_claim(ordered, bands, radius, crowded), return_inverse=True)
    return ordered[leaders], labels[np.argsort(order)]


@kernel
def _crowds(points: np.ndarray, bands: np.ndarray, radius: float) -> np.ndarray:
    crowds = np.zeros(len(points))
    for i in range(len(points)):
        for j in range(bands[0, i], bands[1, i]):
            square = (points[i, 0] - points[j, 0]) ** 2 + (points[i, 1] - points[j, 1]) ** 2
            crowds[i] += max(1 - square / radius**2, 0.0)
    return crowds


@kernel
def _claim(points: np.ndarray, bands: np.ndarray, radius: float, order: np.ndarray) -> np.ndarray:
    leaders = np.full(len(points), -1)
    for i in order:
        for j in range(bands[0, i], bands[1, i] if leaders[i] < 0 else 0):
            square = (points[i, 0] - points[j, 0]) ** 2 + (points[i, 1] - points[j, 1]) ** 2
            if leaders[j] < 0 and square < radius**2:
                leaders[j] = i
    return leaders


@kernel
def _pull(
    points: np.ndarray, ends: np.ndarray, rows: np.ndarray, tolerance: float, sums: np.ndarray
) -> None:
    """Add to each keypoint's `sums` the weighted step that each match asks, and the weight."""
    for n in range(len(ends)):
        i, j, row = ends[n, 0], ends[n, 1], rows[n]
        a, b, c, d, variance = row[4], row[5], row[6], row[7], row[8] ** 2 + 0.04
        x, y = points[i, 0] - row[0], points[i, 1] - row[1]
        u, v = row[2] + a * x + b * y - points[j, 0], row[3] + c * x + d * y - points[j, 1]
        weight = 1 / (variance + (u * u + v * v) / (2 * tolerance) ** 2)
        sums[j, 0] += weight * u
        sums[j, 1] += weight * v
        sums[j, 2] += weight
        det = a * d - b * c
        sums[i, 0] -= weight * (d * u - b * v)
        sums[i, 1] -= weight * (a * v - c * u)
        sums[i, 2] += weight * det
