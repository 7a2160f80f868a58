"""Working on all the pixels of an image: in strips, and through its lens."""

from collections.abc import Iterator

import cv2
import numpy as np

from tiepoint.core.camera import Camera

STEP_PX = 8


class LensTable:
    """`camera.undistort` over an image of (width, height), interpolated between exact values."""

    def __init__(self, camera: Camera | None, size: tuple[int, int]) -> None:
        self._shifts = None
        if camera is not None:
            axes = (np.arange(-STEP_PX, side + STEP_PX, STEP_PX, dtype=float) for side in size)
            nodes = np.dstack(np.meshgrid(*axes))
            shifts = camera.undistort(nodes.reshape(-1, 2)).reshape(nodes.shape) - nodes
            self._shifts = shifts.astype(np.float32) if shifts.any() else None

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """Of (H, W, 2) float32 pixels."""
        if self._shifts is None:
            return points
        nodes = points / STEP_PX + 1
        return points + cv2.remap(self._shifts, nodes, None, cv2.INTER_LINEAR)


def strips(size: tuple[int, int], rows: int = 256) -> Iterator[tuple[slice, np.ndarray]]:
    """An image of (width, height), some `rows` at a time: which, and their pixels (rows, W, 2)."""
    x, y = (np.arange(side, dtype=np.float32) for side in size)
    for top in range(0, len(y), rows):
        yield np.s_[top : top + rows], np.dstack(np.meshgrid(x, y[top : top + rows]))
