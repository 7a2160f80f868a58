"""Layered scenes: cut-outs and thin bars on planes at several depths, seen by a moving camera.

They have what rendered rooms are short of: many depth edges, between views from nearby.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tiepoint.core.transforms import affine
from tiepoint.dense.guide import Window
from tiepoint.training.scenes import smooth_noise

BORDER = 0.2  # of the width: how far the layers reach beyond the first view
STEEP = 0.4  # px of parallax per px, as on a floor
CHANGED = 0.04  # the share of wild layers that show something else in the second view


@dataclass(frozen=True, eq=False)
class Layered:
    """Two (H, W, 3) uint8 `images` by the camera `K`, which moves by X1 = X0 + `t`.

    For each pixel of the first: its `flow` (H, W, 2), whether it stays `visible`, and the `depths`
    of its plane.
    """

    images: tuple[np.ndarray, np.ndarray]
    K: np.ndarray
    t: np.ndarray
    flow: np.ndarray
    depths: np.ndarray
    visible: np.ndarray


def _outline(rng: np.random.Generator, side: int, wild: bool) -> np.ndarray:
    """(side, side) opacity: a box, an ellipse or bars; or, if `wild`, also leaves."""
    mask, centre = np.zeros((side, side), np.uint8), rng.uniform(0.15, 0.85, 2) * side
    sides = np.exp(rng.uniform(-2.8, -0.4 if wild else -1.4, 2)) * side
    kind, angle = rng.integers(3 + wild), rng.choice([rng.uniform(0, 180), 90 * rng.integers(2)])
    boxes: list[Any] = [(tuple(centre), tuple(sides), angle)]
    if kind == 2:
        width, pitch = np.exp(rng.uniform(0.3, 2.3)), rng.normal(0, 18, 2)
        boxes = [
            (tuple(centre + k * pitch), (width, 2 * sides[1]), angle + k * rng.normal(0, 8))
            for k in range(rng.integers(1, 5) if wild else 1)
        ]
    for box in boxes:
        if kind in (1, 3):
            cv2.ellipse(mask, box, 255, -1)
        else:
            cv2.fillPoly(mask, [np.rint(16 * cv2.boxPoints(box)).astype(np.int32)], 255, shift=4)
    alpha = cv2.GaussianBlur(mask / np.float32(255), (3, 3), rng.uniform(0.4, 0.7))
    if kind == 3:
        leaves = smooth_noise(rng, side, int(rng.integers(5, 24)))
        alpha = cv2.blur(alpha, (15, 15)) * 2 + 0.8 * leaves.clip(None, 1.2) - 1.3
        alpha = (8 * alpha + 0.5).clip(0, 1)
    return alpha


def _texture(photo: np.ndarray, rng: np.random.Generator, side: int, faint: float) -> np.ndarray:
    size = min(*photo.shape[:2], round(side * rng.uniform(0.8, 2.2)))
    y, x = (rng.integers(extent - size + 1) for extent in photo.shape[:2])
    square = cv2.resize(photo[y : y + size, x : x + size], (side, side))
    contrast = np.exp(rng.uniform(-3.5, -1)) if rng.random() < faint else 1
    mean = np.array(cv2.mean(square)[:3])
    fade = np.column_stack([contrast * np.eye(3), (1 - contrast) * mean])
    return cv2.transform(square.astype(np.float32), fade)


def layered(
    photos: Sequence[np.ndarray],
    rng: np.random.Generator,
    t: Sequence[float] | np.ndarray,
    size: tuple[int, int],
    count: int,
    faint: float = 0.0,
    wild: bool = False,
) -> Layered:
    """`count` layers of RGB `photos` at depths from 1 to 4. A share, `faint`, has little texture.

    A `wild` scene, for a sideways `t`, has ragged layers that are steep, curved, glossy or changed.
    """
    K = np.array([[size[0], 0, (size[0] - 1) / 2], [0, size[0], (size[1] - 1) / 2], [0, 0, 1]])
    border, grid = round(BORDER * size[0]), Window(0, size[::-1]).pixels
    side, t = max(size) + 2 * border, np.array(t, float)
    images: list[np.ndarray] = [np.zeros((*size[::-1], 3), np.float32)] * 2
    owners = np.zeros((2, *size[::-1]), np.uint8)
    places, nearness = grid.copy(), np.zeros(size[::-1], np.float32)
    for k, middle in enumerate([0.25, *np.sort(rng.uniform(0.26, 1, count - 1))]):
        texture = _texture(photos[int(rng.integers(len(photos)))], rng, side, faint)
        alpha = _outline(rng, side, wild) if k else np.ones((side, side), np.float32)
        steep = STEEP / np.linalg.norm(t) / middle
        slant = rng.choice([0.06, 0.6, 0.6, 0.6, 0.3 * steep, steep]) if wild else 0.6
        changed = wild and rng.random() < CHANGED
        plane = np.append(rng.uniform(-slant, slant, 2), 1) * middle @ np.linalg.inv(K)
        H, first = np.eye(3) + np.outer(K @ t, plane), grid
        if wild and rng.random() < 0.6:
            cells = int(rng.integers(2, 14))
            relief = smooth_noise(rng, side, cells) * float(rng.uniform(0, 7) / cells)
            relief += cv2.blur(cv2.blur(alpha, (11, 11)), (7, 7)) * float(rng.uniform(0, 3))
            relief = relief[border : border + size[1], border : border + size[0]]
            first = grid + cv2.merge([relief * float(v) for v in t[:2] / np.hypot(*t[:2])])
        there = cv2.perspectiveTransform(first, H)
        to_texture = affine(np.eye(2), border + rng.uniform(-0.5, 0.5, 2))
        sources = (first, to_texture), (grid, to_texture @ np.linalg.inv(H))
        for view, (pixels, back) in enumerate(sources):
            at = cv2.perspectiveTransform(pixels, back)
            if view and changed:
                texture = cv2.flip(texture, -1)
            colours, cover = (
                cv2.remap(values, at, None, how, None, cv2.BORDER_REFLECT)
                for values, how in ((texture, cv2.INTER_CUBIC), (alpha, cv2.INTER_LINEAR))
            )
            if view and wild and rng.random() < 0.25:
                gloss = smooth_noise(rng, max(size), int(rng.integers(2, 16))) * rng.uniform(0, 10)
                colours += gloss[: size[1], : size[0], None]
            images[view] = cv2.blendLinear(colours, images[view], cover, 1 - cover)
            owners[view][cover > 0.5] = 255 if view and changed else k
        own = (owners[0] == k).view(np.uint8)
        cv2.copyTo(there, own, places)
        cv2.copyTo(cv2.transform(grid, plane[None]), own, nearness)
    seen = cv2.remap(owners[1], places, None, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, 255)
    first, second = np.rint(images).clip(0, 255).astype(np.uint8)
    return Layered((first, second), K, t, places - grid, 1 / nearness, seen == owners[0])
