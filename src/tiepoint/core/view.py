"""Views: resampled copies of an image that remember the way back."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.transforms import affine, corners, transform, turn

SIDE_MULTIPLE = 16
ANTIALIAS = 0.35  # blur, in view pixels, when a view shrinks the image


@dataclass(frozen=True, eq=False)
class View:
    """`pixels` (H, W) uint8; `valid` (H, W) uint8, zero to ignore, or None if all is valid.

    `to_image` is the affine 3×3 map from the view's pixels to those of the full-size image.
    """

    pixels: np.ndarray
    valid: np.ndarray | None
    to_image: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.pixels.shape[1], self.pixels.shape[0]

    def map_back(self, points: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points (N, 2) and their local frames (N, 2, 2), from the view to the image."""
        return transform(self.to_image, points), self.to_image[:2, :2] @ frames

    def turned(self, turns: int) -> View:
        """Turned as by `np.rot90`."""
        linear = np.rint(turn(-turns * np.pi / 2))
        to_turned = affine(linear, -0.5 - (corners(self.size) @ linear.T).min(0))
        valid = None if self.valid is None else np.rot90(self.valid, turns).copy()
        return View(
            np.rot90(self.pixels, turns).copy(), valid, self.to_image @ np.linalg.inv(to_turned)
        )

    def clear(self, points: np.ndarray, margin: int) -> np.ndarray:
        """(N,): whether each of (N, 2) points is at least `margin` pixels from what is ignored."""
        if (interior := self.interior(margin)) is None:
            return np.ones(len(points), bool)
        x, y = np.rint(points).clip(0, np.subtract(self.size, 1)).astype(int).T
        return interior[y, x] > 0

    def interior(self, margin: int) -> np.ndarray | None:
        """`valid`, less `margin` pixels around what is ignored."""
        if self.valid is None:
            return None
        return cv2.erode(self.valid, np.ones((2 * margin + 1,) * 2, np.uint8))


def build_pyramid(pixels: np.ndarray, valid: np.ndarray | None) -> tuple[View, ...]:
    """The image and its successive halvings. A pixel is valid if all that it averages are."""

    def halve(image: np.ndarray) -> np.ndarray:
        h, w = (side // 2 for side in image.shape)
        return cv2.resize(image[: 2 * h, : 2 * w], (w, h), interpolation=cv2.INTER_AREA)

    levels = [View(pixels, valid, np.eye(3))]
    while min(levels[-1].size) >= 32:
        last = levels[-1]
        valid = None if last.valid is None else _whole(halve(last.valid))
        levels.append(View(halve(last.pixels), valid, last.to_image @ affine(2 * np.eye(2), 0.5)))
    return tuple(levels)


def _whole(coverage: np.ndarray) -> np.ndarray:
    return cv2.threshold(coverage, 254, 255, cv2.THRESH_BINARY)[1]


def render(pyramid: tuple[View, ...], linear: np.ndarray, region: np.ndarray) -> View:
    """The view of the polygon `region` (N, 2) under the 2×2 map `linear`, image to view.

    Its sides are multiples of 16; whatever falls outside the image is marked invalid.
    """
    mapped = region @ linear.T
    extent = np.ptp(mapped, axis=0)
    width, height = (max(1, int(np.ceil(e / SIDE_MULTIPLE - 0.1))) * SIDE_MULTIPLE for e in extent)
    padding = np.rint(([width, height] - extent) / 2)  # whole pixels, so that a copy stays sharp
    to_image = np.linalg.inv(affine(linear, padding - 0.5 - mapped.min(0)))

    finest_step = 1 / np.linalg.norm(linear, 2)
    level = pyramid[int(np.clip(np.log2(finest_step * 1.1), 0, len(pyramid) - 1))]
    to_level = np.linalg.inv(level.to_image) @ to_image
    needed = transform(to_level, corners((width, height)))
    low = np.clip(needed.min(0) - 4, 0, np.subtract(level.size, 1)).astype(int)
    high = np.clip(needed.max(0) + 6, low + 1, level.size).astype(int)
    window = np.s_[low[1] : high[1], low[0] : high[0]]
    to_window = (affine(np.eye(2), -low) @ to_level)[:2]

    def warp(source: np.ndarray, flags: int, border: int) -> np.ndarray:
        flags |= cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(source, to_window, (width, height), flags=flags, borderMode=border)

    source = _antialias(level.pixels[window], to_level[:2, :2])
    smooth = cv2.INTER_CUBIC if finest_step < 0.9 else cv2.INTER_LINEAR
    pixels = warp(source, smooth, cv2.BORDER_REPLICATE)
    if level.valid is None and needed.min() > -0.51 and (needed + 0.49 < level.size).all():
        return View(pixels, None, to_image)
    known = np.full_like(source, 255) if level.valid is None else level.valid[window]
    valid = warp(known, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
    return View(pixels, None if valid.all() else valid, to_image)


def shrunk(view: View, max_area: float) -> View:
    """The view, reduced to about `max_area` px² if it is larger."""
    if (shrink := np.sqrt(max_area / view.pixels.size)) >= 1:
        return view
    smaller = render(build_pyramid(view.pixels, view.valid), shrink * np.eye(2), corners(view.size))
    return replace(smaller, to_image=view.to_image @ smaller.to_image)


def _antialias(pixels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Blur along the directions in which the 2×2 map `steps` skips pixels."""
    axes, lengths, _ = np.linalg.svd(steps)
    sigmas = ANTIALIAS * np.sqrt(np.maximum(lengths**2 - 1, 0.3))
    if lengths[0] < 1.25:
        return pixels
    if lengths[0] < 1.1 * lengths[1]:
        return cv2.GaussianBlur(pixels, (0, 0), sigmas[0])
    radius = int(np.ceil(2 * sigmas[0]))
    offsets = np.stack(np.meshgrid(*[np.arange(-radius, radius + 1)] * 2), axis=-1)
    kernel = np.exp(-0.5 * np.sum((offsets @ axes / np.maximum(sigmas, 0.4)) ** 2, axis=-1))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())
