"""The parts of DKM without weights. `training.warps` has them for batches on a GPU.

A warp (H, W, 2) holds, for each cell of view 0, its place in the pixels of view 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.features.network import Maps

TEMPERATURE = 0.07  # of the kernel on the descriptors' cosine
NOISE = 0.1  # the variance of the Gaussian process's observations
WAVELENGTH_PX = 64  # the shortest of the coordinate embedding
CONSENSUS = 2.0  # cells: how far neighbours share their posteriors
OUTSIDE = -0.2  # the correlation with a place beyond view 1
BLOCK = 256  # rows of the matrix of all cosines that are held at once
REACH, DOUBT = 3, 0.7  # cells from which a surer warp is adopted; and the logit that a cell costs


@dataclass(frozen=True)
class Stage:
    """A refiner works on cells of `stride` px, and looks `radius` cells around the warp."""

    stride: int
    radius: int

    @property
    def taps(self) -> int:
        """The places in a window."""
        return (2 * self.radius + 1) ** 2


STAGES = (Stage(8, 4), Stage(8, 3), Stage(8, 2), Stage(4, 2))
CONTEXT = 6  # a refiner's channels besides the windows


def _lengths(values: Any, xp: Any) -> Any:
    return xp.sqrt(xp.einsum("...k,...k->...", values, values) + 1e-20)[..., None]


def _unit(values: Any, xp: Any = np) -> Any:
    return values / _lengths(values, xp)


def cell_features(maps0: Maps, maps1: Maps) -> dict[int, list[np.ndarray]]:
    """For strides of 8 and 4, each view's (H / stride, W / stride, 97) features.

    They are a unit descriptor, and then its highest cosine with any cell of the other view. A
    correlation that falls short of that has a better rival.
    """

    def descriptors(maps: Maps, like: np.ndarray) -> np.ndarray:
        parts = [cv2.resize(part, like.shape[1::-1]) for part in (maps.coarse, maps.fine)]
        return _unit(np.concatenate(parts, 2))

    coarse = [descriptors(maps, maps.coarse) for maps in (maps0, maps1)]
    fine = [descriptors(maps, maps.fine) for maps in (maps0, maps1)]
    ours, theirs = (own.reshape(-1, own.shape[2]) for own in coarse)
    blocks = (ours[k : k + BLOCK] @ theirs.T for k in range(0, len(ours), BLOCK))
    rows, columns = zip(*((block.max(1), block.max(0)) for block in blocks), strict=True)
    rivals = np.concatenate(rows), np.max(columns, axis=0)
    return {
        stride: [
            np.dstack([own, cv2.resize(rival.reshape(like.shape[:2]), own.shape[1::-1])])
            for own, like, rival in zip(both, coarse, rivals, strict=True)
        ]
        for stride, both in ((8, coarse), (4, fine))
    }


def cell_centres(shape: tuple[int, ...], stride: int) -> np.ndarray:
    """(rows, columns, 2) float32 pixels."""
    cells = np.indices(shape[:2], np.float32)[::-1].transpose(1, 2, 0)
    return np.ascontiguousarray((cells + 0.5) * stride - 0.5)


def embedding_of(shape0: tuple[int, ...], shape1: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The tables of `global_warp` for two grids of (rows, columns) at stride 8.

    The places of view 1 at stride 16; their waves, and those of view 0's cells, each a cosine and
    a sine as one complex number; and the matrices that blur view 0 downwards and across.
    """
    periods = np.multiply(shape1[1::-1], 8) + WAVELENGTH_PX
    nx, ny = periods // WAVELENGTH_PX
    waves = np.mgrid[: nx + 1, -ny : ny + 1].reshape(2, -1).T[ny + 1 :] / periods
    waves = 2 * np.pi * waves[np.hypot(*waves.T) <= 1 / WAVELENGTH_PX]

    def embedded(shape: tuple[int, ...], stride: int) -> np.ndarray:
        down, across = (
            np.exp(1j * np.outer((np.arange(count) + 0.5) * stride, rates)).astype(np.complex64)
            for count, rates in zip(shape[:2], waves.T[::-1], strict=True)
        )
        return (down[:, None] * across).reshape(-1, len(waves))

    halved = shape1[0] // 2, shape1[1] // 2
    blurs = (
        np.exp(-0.5 * np.square(np.subtract.outer(cells, cells) / CONSENSUS).clip(0, 40))
        for cells in (np.arange(count, dtype=np.float32) for count in shape0[:2])
    )
    places = cell_centres(halved, 16).reshape(-1, 2)
    return places, embedded(halved, 16), embedded(shape0, 8), *blurs


def global_warp(
    ours: Any, theirs: Any, tables: Sequence[Any], xp: Any = np, solve: Any = np.linalg.solve
) -> tuple[Any, Any]:
    """A first warp (B, H, W, 2) between batches of `cell_features` at stride 8, and its logits.

    A Gaussian process regresses the cosine embedding of view 1's coordinates on its descriptors,
    at stride 16. Each of our cells takes the place whose embedding is nearest its posterior mean.
    `xp` is NumPy or PyTorch, and `tables` are those of `embedding_of`.
    """
    places, embedding, phases, down, across = tables
    count, rows, columns, channels = ours[..., :-1].shape
    support = sum(theirs[:, y::2, x::2, :-1] for y in (0, 1) for x in (0, 1))
    support, embedding = _unit(support, xp).reshape(count, -1, channels), embedding.view(xp.float32)

    def covariance(first: Any, second: Any) -> Any:
        return xp.exp((first @ second.mT - 1) / TEMPERATURE)

    exact = xp.asarray(support, dtype=xp.float64)  # a GPU's float32 products would drown NOISE
    gram = xp.asarray(covariance(exact, exact), dtype=xp.float32)
    gram += NOISE * xp.eye(len(places), dtype=xp.float32, device=gram.device)
    means = covariance(ours[..., :-1].reshape(count, -1, channels), support)
    means = means @ solve(gram, embedding[None])
    means /= _lengths(means, xp) ** 0.5
    # Less its own phase, a cell's posterior is one of displacements, which neighbours can share.
    shared = (means.view(xp.complex64) * phases.conj()).view(xp.float32)
    shared = across @ (down @ shared.reshape(count, rows, -1)).reshape(count, rows, columns, -1)
    means = (shared.reshape(means.shape).view(xp.complex64) * phases).view(xp.float32)
    agreement = (_unit(means, xp) @ embedding.mT).reshape(count, rows, columns, -1)
    return places[agreement.argmax(-1)], 8 * xp.amax(agreement, -1) / phases.shape[1] ** 0.5 - 5


def refiner_inputs(
    stage: Stage, ours: np.ndarray, theirs: np.ndarray, warp: np.ndarray, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The warp at the stage's stride, and what its refiner reads, (H, W, 2 · taps + CONTEXT).

    That is each cell's correlation with the window around its warp; the same, averaged with its
    neighbours'; how the warp departs from theirs; the last logit; the cell's best rival; and
    whether the warp leaves view 1.
    """
    size, centres = ours.shape[1::-1], cell_centres(ours.shape, stage.stride)
    shifts = warp - cell_centres(warp.shape, stage.stride * len(ours) // len(warp))
    if warp.shape[:2] != ours.shape[:2]:
        shifts = cv2.resize(shifts, size, interpolation=cv2.INTER_NEAREST_EXACT)
        logits = cv2.resize(logits, size)
    else:
        shifts, logits = _adopted(shifts, np.ascontiguousarray(logits))
    warp, shifts = centres + shifts, shifts / stage.stride
    cells = (warp + 0.5) / stage.stride - 0.5
    windows = correlate(ours, theirs, cells, stage.radius)
    departures = np.tanh((cv2.blur(shifts, (5, 5), borderType=cv2.BORDER_REPLICATE) - shifts) / 2)
    outside = cv2.inRange(cells, (0, 0), (theirs.shape[1] - 1, theirs.shape[0] - 1)) == 0
    context = departures, np.hypot(*departures.T).T, logits / 4, 4 * ours[..., -1] - 3, outside
    parts = windows, _with_neighbours(windows, shifts, stage.radius), *context
    return warp, np.concatenate([np.atleast_3d(part) for part in parts], 2, dtype=np.float32)


@kernel
def _adopted(shifts: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell takes the shift of a neighbour that is much surer, so that right warps spread."""
    height, width = logits.shape
    taken, best = shifts.copy(), logits.copy()
    for y in range(height):
        for x in range(width):
            for v in range(max(y - REACH, 0), min(y + REACH + 1, height)):
                for u in range(max(x - REACH, 0), min(x + REACH + 1, width)):
                    offer = logits[v, u] - DOUBT * (1 + np.sqrt((v - y) ** 2 + (u - x) ** 2))
                    if offer > best[y, x]:
                        best[y, x] = offer
                        taken[y, x, 0], taken[y, x, 1] = shifts[v, u, 0], shifts[v, u, 1]
    return taken, best


@kernel
def correlate(ours: np.ndarray, theirs: np.ndarray, cells: np.ndarray, radius: int) -> np.ndarray:
    """(H, W, taps): each cell's cosine with the bilinear window around its place in `cells`, less
    half that of the best rival there."""
    height, width, _ = ours.shape
    side = 2 * radius + 1
    found = np.empty((height, width, side * side), np.float32)
    whole = np.empty((side + 1, side + 1), np.float32)
    for y in range(height):
        for x in range(width):
            left, top = int(np.floor(cells[y, x, 0])), int(np.floor(cells[y, x, 1]))
            for i in range(side + 1):
                for j in range(side + 1):
                    row, column = top + i - radius, left + j - radius
                    whole[i, j] = OUTSIDE
                    if 0 <= row < theirs.shape[0] and 0 <= column < theirs.shape[1]:
                        other = theirs[row, column]
                        whole[i, j] = dot(ours[y, x, :-1], other) - other[-1] / 2
            fx, fy = cells[y, x, 0] - left, cells[y, x, 1] - top
            for i in range(side):
                for j in range(side):
                    upper = whole[i, j] + fx * (whole[i, j + 1] - whole[i, j])
                    lower = whole[i + 1, j] + fx * (whole[i + 1, j + 1] - whole[i + 1, j])
                    found[y, x, i * side + j] = upper + fy * (lower - upper)
    return found


@kernel
def _with_neighbours(windows: np.ndarray, shifts: np.ndarray, radius: int) -> np.ndarray:
    """The mean over 3×3 cells, two apart, of their correlations at the same displacements."""
    height, width, _ = windows.shape
    side = 2 * radius + 1
    found = np.zeros_like(windows)
    for y in range(height):
        for x in range(width):
            for v in range(y - 2, y + 3, 2):
                for u in range(x - 2, x + 3, 2):
                    if not (0 <= v < height and 0 <= u < width):
                        continue
                    dx = round(shifts[y, x, 0] - shifts[v, u, 0])
                    dy = round(shifts[y, x, 1] - shifts[v, u, 1])
                    for i in range(max(0, -dy), min(side, side - dy)):
                        for j in range(max(0, -dx), min(side, side - dx)):
                            tap = np.uint32((i + dy) * side + j + dx)
                            found[y, x, np.uint32(i * side + j)] += windows[v, u, tap]
    return found * np.float32(1 / 9)
