"""The network's input: an image with its local brightness and contrast removed."""

import cv2
import numpy as np

CELL = 8
SIGMA_CELLS = 2.0
FLOOR = 0.015  # contrast below this is not amplified further: it is mostly quantisation
CLIP = 4.0


def normalize_contrast(pixels: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
    """Subtract the local mean and divide by the local deviation.

    `pixels` is (H, W) float32 in 0-1, with sides that are multiples of 8. Pixels where `valid`
    (H, W) is zero take no part and come out as 0. The result is float32 within ±4.
    """
    height, width = pixels.shape

    def smooth(image: np.ndarray) -> np.ndarray:
        cells = cv2.resize(image, (width // CELL, height // CELL), interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(cells, (0, 0), SIGMA_CELLS, borderType=cv2.BORDER_REFLECT)

    def enlarge(cells: np.ndarray) -> np.ndarray:
        return cv2.resize(cells, (width, height), interpolation=cv2.INTER_LINEAR)

    if valid is None:
        detail = pixels - enlarge(smooth(pixels))
        power = smooth(detail * detail)
    else:
        weight = (valid > 0).astype(np.float32)
        share = smooth(weight) + 1e-6
        detail = (pixels - enlarge(smooth(pixels * weight) / share)) * weight
        power = smooth(detail * detail) / share
    detail *= enlarge(1 / np.sqrt(power + FLOOR**2))
    return np.clip(detail, -CLIP, CLIP, out=detail)
