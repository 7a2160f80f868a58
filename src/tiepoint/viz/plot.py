"""A picture of the matches."""

import os

import cv2
import numpy as np
import PIL.Image

from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.image import Image
from tiepoint.core.result import Result
from tiepoint.core.transforms import affine
from tiepoint.core.view import View
from tiepoint.viz.fields import dense_pictures

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
PANEL_PX = 900
GAP_PX = 12
CAPTION_PX = 34
MAX_LINES = 60
_SUBPIXEL_BITS = 4


def _panel(image: Image) -> View:
    scale = min(PANEL_PX / max(image.size), 3)
    size = np.maximum(np.rint(np.multiply(image.size, scale)), 1).astype(int)
    pixels = cv2.resize(image.pixels, tuple(size), interpolation=cv2.INTER_AREA)
    steps = image.size / size
    return View(pixels, None, affine(np.diag(steps), (steps - 1) / 2))


def draw(result: Result, image0: Image, image1: Image) -> np.ndarray:
    """Both images side by side, RGB uint8. A tie point has one colour in both; some get lines.

    A dense result has a second row: the warped image, the certainty and the depth.
    """
    panels = _panel(image0), _panel(image1)
    offsets = [(0, CAPTION_PX), (panels[0].size[0] + GAP_PX, CAPTION_PX)]
    width = max(offsets[1][0] + panels[1].size[0], 640)
    canvas = np.full((CAPTION_PX + max(p.size[1] for p in panels), width, 3), 24, np.uint8)
    ends = []
    for panel, (x, y), points in zip(
        panels, offsets, (result.points0, result.points1), strict=True
    ):
        canvas[y : y + panel.size[1], x : x + panel.size[0]] = np.atleast_3d(panel.pixels)
        placed = (points - panel.to_image[:2, 2]) / panel.to_image.diagonal()[:2] + (x, y)
        ends.append(np.rint(placed * 2**_SUBPIXEL_BITS).astype(int).tolist())
    hues = (result.points0 / image0.size).mean(1) * 300
    every = -(-len(hues) // MAX_LINES)
    for i, (start, end, hue) in enumerate(zip(*ends, hues, strict=True)):
        hsv = np.array([[[hue, 0.85, 1]]], np.float32)
        colour = (cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0] * 255).tolist()
        if i % every == 0:
            cv2.line(canvas, start, end, colour, 1, cv2.LINE_AA, _SUBPIXEL_BITS)
        for centre in (start, end):
            cv2.circle(canvas, centre, 2 << _SUBPIXEL_BITS, colour, -1, cv2.LINE_AA, _SUBPIXEL_BITS)
    caption = (
        f"{len(hues)} tie points, {result.model or result.case}"
        if result.ok
        else f"No match: {result.reason}"
    )
    _caption(canvas, caption, 0)
    if result.flow is None:
        return canvas
    return np.vstack([canvas, _dense_row(result, image1, width)])


def _caption(canvas: np.ndarray, text: str, x: int) -> None:
    cv2.putText(
        canvas, text, (x + 8, 23), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (240,) * 3, 1, cv2.LINE_AA
    )


def _dense_row(result: Result, image1: Image, width: int) -> np.ndarray:
    pitch = (width + GAP_PX) // (2 if result.depth_map is None else 3)
    scale = min((pitch - GAP_PX) / result.size0[0], PANEL_PX / result.size0[1])
    across, down = (max(round(side * scale), 1) for side in result.size0)
    row = np.full((CAPTION_PX + down, width, 3), 24, np.uint8)
    for k, (title, picture) in enumerate(dense_pictures(result, image1, (across, down)).items()):
        row[CAPTION_PX:, k * pitch : k * pitch + across] = picture
        _caption(row, title, k * pitch)
    return row


def save_plot(result: Result, image0: Image, image1: Image, path: str | os.PathLike[str]) -> None:
    """Write `draw`'s picture, atomically."""
    check_target(path, SUFFIXES)
    with atomic_path(path) as partial:
        PIL.Image.fromarray(draw(result, image0, image1)).save(
            partial, quality=90, compress_level=3
        )
