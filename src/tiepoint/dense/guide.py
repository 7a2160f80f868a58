"""The guide: a smooth map between the images, and the curves along which parallax departs from it.

Pixel p of image 0 lies at W(p + s·u + s²·c + t·n) in image 1. W is the smooth map, and u and c are
the direction and the bend of p's curve, whose normal is n. So the two unknowns of a pixel become s,
which is searched for, and t, which is small and smooth. A rigid scene's curves are its epipolar
lines, wherever the epipole is, and nothing needs rectifying.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.compiled import kernel


@dataclass(frozen=True)
class Window:
    """`shape` (rows, columns) pixels of image 0's pyramid `level`, from `corner` (x, y)."""

    level: int
    shape: tuple[int, ...]
    corner: tuple[int, int] = (0, 0)

    @property
    def pixels(self) -> np.ndarray:
        """(rows, columns, 2) float32: its pixels in those of the full-size image."""
        sides = zip(self.corner, self.shape[1::-1], strict=True)
        axes = (np.arange(first, first + count, dtype=np.float32) for first, count in sides)
        return np.dstack(np.meshgrid(*((axis + 0.5) * 2**self.level - 0.5 for axis in axes)))


@dataclass(frozen=True, eq=False)
class Guide:
    """`lattice` (rows, columns, 6) float32 holds W, u and c every `step` px, from `origin` px.

    `parallax` is the range of the tie points' s, in px. `rigid` says that the curves come from the
    epipolar geometry.
    """

    lattice: np.ndarray
    origin: float
    step: float
    parallax: tuple[float, float]
    rigid: bool

    def _to_nodes(self, window: Window) -> np.ndarray:
        """(x, y, scale): the window's pixel p is at node (x, y) + scale · p."""
        pitch = 2**window.level
        first = (np.add(window.corner, 0.5) * pitch - 0.5 - self.origin) / self.step
        return np.array([*first, pitch / self.step], np.float32)

    def places(self, window: Window, offsets: np.ndarray | None = None) -> np.ndarray:
        """(H, W, 2) full-size pixels of image 1, for s and t (2, H, W) in the window's pixels."""
        offsets = np.zeros((2, *window.shape), np.float32) if offsets is None else offsets
        return _places(self.lattice, self._to_nodes(window), offsets, np.float32(2**window.level))

    def curves(self, window: Window) -> np.ndarray:
        """(H, W, 4) float32: u and c, in the window's pixels."""
        (x, y, scale), pitch = self._to_nodes(window), 2**window.level
        return cv2.warpAffine(
            self.lattice[..., 2:] * np.array([1, 1, pitch, pitch], np.float32),
            np.array([[scale, 0, x], [0, scale, y]]),
            window.shape[::-1],
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def affines(self, points: np.ndarray) -> np.ndarray:
        """(N, 2, 2): the derivative of W near (N, 2) points of image 0."""
        x, y = np.rint((points - self.origin) / self.step).astype(int).T
        derivatives = np.gradient(self.lattice[..., :2].astype(float), self.step, axis=(1, 0))
        return np.stack(derivatives, axis=3)[y, x]


@kernel
def _between(lattice: np.ndarray, x: float, y: float, k: int) -> tuple[float, float]:
    """Channels k and k + 1 at a place between the nodes; beyond them, the edge goes on straight."""
    column = min(max(int(x), 0), lattice.shape[1] - 2)
    row = min(max(int(y), 0), lattice.shape[0] - 2)
    fx, fy = x - np.float32(column), y - np.float32(row)
    gx, gy = np.float32(1) - fx, np.float32(1) - fy
    i, j, i1, j1 = np.uint32(row), np.uint32(column), np.uint32(row + 1), np.uint32(column + 1)
    return (
        gy * (gx * lattice[i, j, k] + fx * lattice[i, j1, k])
        + fy * (gx * lattice[i1, j, k] + fx * lattice[i1, j1, k]),
        gy * (gx * lattice[i, j, k + 1] + fx * lattice[i, j1, k + 1])
        + fy * (gx * lattice[i1, j, k + 1] + fx * lattice[i1, j1, k + 1]),
    )


@kernel
def _places(lattice: np.ndarray, grid: np.ndarray, offsets: np.ndarray, pitch: float) -> np.ndarray:
    _, height, width = offsets.shape
    places = np.empty((height, width, 2), np.float32)
    for row in range(height):
        for column in range(width):
            x, y = grid[0] + grid[2] * np.float32(column), grid[1] + grid[2] * np.float32(row)
            s, t = offsets[0, row, column], offsets[1, row, column]
            if s != 0 or t != 0:
                ux, uy = _between(lattice, x, y, 2)
                cx, cy = _between(lattice, x, y, 4)
                x += grid[2] * (s * (ux + s * pitch * cx) - t * uy)
                y += grid[2] * (s * (uy + s * pitch * cy) + t * ux)
            places[row, column, 0], places[row, column, 1] = _between(lattice, x, y, 0)
    return places
