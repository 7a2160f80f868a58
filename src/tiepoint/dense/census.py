"""Describing every pixel by a soft census, which changes of light leave alone."""

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.dense.lanes import LANES

_AROUND = np.array(
    [(x, y) for y in range(-2, 3) for x in range(-2, 3) if x or y]
    + [(3, 0), (-3, 0), (0, 3), (0, -3)]
)


def describe(tones: np.ndarray, noise: float, gains: np.ndarray) -> np.ndarray:
    """(H, W, LANES) uint8 descriptors of (H, W, 3) tones: a census, then the tones times `gains`.

    Under `noise` grey levels, the census is wider, softer, and taken of a smoother image.
    """
    around = np.rint(_AROUND * min(1 + 0.1 * noise, 3)).astype(int)
    grey = np.ascontiguousarray(tones[..., 0])
    plain: np.ndarray = np.zeros((*tones.shape[:2], 4), np.uint8)
    if noise:
        grey = cv2.GaussianBlur(grey, (0, 0), min(0.3 + 0.03 * noise, 1.5))
        scaled = np.column_stack([np.diag(gains * [0.5, 1, 1]), [0, 128, 128]])[[0, 0, 1, 2]]
        plain = cv2.transform(cv2.GaussianBlur(tones, (0, 0), 0.1 * noise), scaled)
        plain = plain.clip(0, 255).astype(np.uint8)
    padded = np.pad(grey, around.max(), "edge")
    return _census(padded, around + around.max(), plain, np.float32(3 + 1.15 * noise))


@kernel
def _census(padded: np.ndarray, around: np.ndarray, plain: np.ndarray, soft: float) -> np.ndarray:
    height, width, _ = plain.shape
    reach = (padded.shape[0] - height) // 2
    found, line = np.empty((height, width, LANES), np.uint8), np.empty((LANES, width), np.uint8)
    for y in range(height):
        centre = padded[y + reach, reach:]
        for k in range(len(around)):
            neighbour = padded[y + around[k, 1], around[k, 0] :]
            for x in range(width):
                gap = neighbour[x] - centre[x]
                line[k, x] = np.int32(np.float32(128.5) + np.float32(32) * gap / (abs(gap) + soft))
        for x in range(width):
            for k in range(LANES - 4):
                found[y, x, k] = line[k, x]
            for k in range(4):
                found[y, x, LANES - 4 + k] = plain[y, x, k]
    return found
