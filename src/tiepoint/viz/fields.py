"""Pictures of a dense result."""

import cv2
import numpy as np

from tiepoint.core.image import Image
from tiepoint.core.result import Result

UNKNOWN = 24  # the grey of what is not known


def dense_pictures(result: Result, image1: Image, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """By title, RGB uint8 pictures of (width, height) `size` that lie over image 0.

    They are image 1 warped by the flow, the certainty, and the depth where there is one. Without a
    flow there are none.
    """
    if result.flow is None or result.certainty is None:
        return {}
    x, y = (
        ((np.arange(count) + 0.5) * side / count).astype(int)
        for count, side in zip(size, result.size0, strict=True)
    )
    places = np.dstack(np.meshgrid(x, y)) + result.flow[np.ix_(y, x)]
    shrink = min(1, 2 * max(size) / max(image1.size))
    small = cv2.resize(image1.pixels, None, None, shrink, shrink, cv2.INTER_AREA)
    places = ((places + 0.5) * shrink - 0.5).astype(np.float32)
    warped = cv2.remap(small, places, None, cv2.INTER_LINEAR, borderValue=(UNKNOWN,) * 3)
    certainty = cv2.resize(result.certainty, size, interpolation=cv2.INTER_AREA)
    pictures = {
        "Second image, warped": np.dstack([warped] * (3 if warped.ndim == 2 else 1)),
        "Certainty (yellow is sure)": _coloured(certainty, cv2.COLORMAP_VIRIDIS),
    }
    if result.depth_map is not None:
        pictures["Depth (red is near)"] = depth_picture(result.depth_map[np.ix_(y, x)])
    return pictures


def depth_picture(depths: np.ndarray) -> np.ndarray:
    """(H, W) depths as RGB uint8, from red for the nearest to blue, evenly in inverse depth."""
    known = np.isfinite(depths)
    far, near = np.percentile(1 / depths[known], [1, 99]) if known.any() else (0, 1)
    nearness = (1 / np.where(known, depths, 1) - far) / max(near - far, 1e-12)
    picture = _coloured(0.08 + 0.87 * nearness.clip(0, 1), cv2.COLORMAP_TURBO)
    picture[~known] = UNKNOWN
    return picture


def _coloured(values: np.ndarray, colours: int) -> np.ndarray:
    levels = np.rint(255 * values).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(levels, colours), cv2.COLOR_BGR2RGB)
