"""Synthetic 3D scenes: photos draped over a relief, with parallax, occlusion and shadows."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numba
import numpy as np

SIDE = 384
RELIEF_PX = 28.0  # heights stay within ± this, in scene pixels


@dataclass(frozen=True)
class Scene:
    """`albedo` is (S, S, 3) float32 in 0-1; `height` is (S, S) float32 in scene pixels."""

    albedo: np.ndarray
    height: np.ndarray


@dataclass(frozen=True)
class Viewpoint:
    """The scene point p = (u, v) at height h appears at H · (p - h · lean) / (1 - h · nearness).

    For an eye above the point e at height z, `lean` is e / z and `nearness` is 1 / z.
    """

    H: np.ndarray
    lean: np.ndarray
    nearness: float = 0.0

    def project(self, surface: np.ndarray) -> np.ndarray:
        """(..., 3) scene points to (..., 2) pixels."""
        flat, h = surface[..., :2], surface[..., 2:]
        ground = ((flat - h * self.lean) / (1 - h * self.nearness)).astype(np.float32)
        return cv2.perspectiveTransform(ground.reshape(1, -1, 2), self.H).reshape(ground.shape)


def smooth_noise(rng: np.random.Generator, side: int, cells: int) -> np.ndarray:
    """A (side, side) field of about unit deviation that varies over `cells` steps."""
    grid = rng.standard_normal((cells + 1, cells + 1), np.float32)
    return cv2.resize(grid, (side, side), interpolation=cv2.INTER_CUBIC)


def crop(photo: np.ndarray, rng: np.random.Generator, side: int) -> np.ndarray:
    """A random square of a uint8 photo, mirrored at random, as (side, side, 3) float32."""
    shortest = min(photo.shape[:2])
    size = min(shortest, round(side * rng.uniform(0.75, 1.4)))
    y, x = (rng.integers(extent - size + 1) for extent in photo.shape[:2])
    square = cv2.resize(photo[y : y + size, x : x + size], (side, side))
    return (cv2.flip(square, 1) if rng.random() < 0.5 else square) * np.float32(1 / 255)


def _outline(rng: np.random.Generator, side: int) -> np.ndarray:
    mask = np.zeros((side, side), np.uint8)
    centre, size = rng.uniform(0.15, 0.85, 2) * side, np.exp(rng.uniform(2.5, 5, 2))
    angle = rng.choice([0, rng.uniform(0, 180)])
    box = (tuple(centre), tuple(size), float(angle))
    if rng.random() < 0.3:
        cv2.ellipse(mask, box, 1, -1)
    else:
        corners = cv2.boxPoints(box) + rng.normal(0, rng.choice([0, 8]), (4, 2))
        cv2.fillPoly(mask, [corners.astype(np.int32)], 1)
    return mask > 0


def _repeat(albedo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Tile a part of the picture, as on a facade, with a trace of the rest to tell tiles apart."""
    side = len(albedo)
    h, w = rng.integers(24, 80, 2)
    y, x = rng.integers(side - 80, size=2)
    tiles = np.tile(albedo[y : y + h, x : x + w], (side // h + 1, side // w + 1, 1))
    trace = float(rng.uniform(0.15, 0.5))
    return tiles[:side, :side] * (1 - trace) + albedo * trace


def make_scene(photos: Sequence[np.ndarray], rng: np.random.Generator, side: int = SIDE) -> Scene:
    """A relief of hills, folds and blocks, textured from uint8 RGB `photos` or left bare."""

    def texture() -> np.ndarray:
        return crop(photos[int(rng.integers(len(photos)))], rng, side)

    def cells(low: int, high: int) -> int:
        return int(rng.integers(low, high)) * side // SIDE

    albedo = texture()
    if rng.random() < 0.08:
        albedo = _repeat(albedo, rng)
    height = smooth_noise(rng, side, cells(2, 6)) * float(rng.uniform(0, 12))
    if rng.random() < 0.4:
        height += (np.abs(smooth_noise(rng, side, cells(2, 6))) - 0.7) * float(rng.uniform(-20, 20))
    if rng.random() < 0.5:  # relief that follows the picture's own shapes
        shapes = cv2.GaussianBlur(albedo[..., rng.integers(3)], (0, 0), rng.uniform(1.5, 4))
        height += (shapes - shapes.mean()) * float(rng.uniform(-22, 22))
    bare = rng.random() < 0.14
    if bare or rng.random() < 0.15:
        count = cells(8, 36)
        bumps = smooth_noise(rng, side, count)
        height += (np.abs(bumps) if rng.random() < 0.6 else bumps) * float(
            rng.uniform(-0.4, 0.4) * side / count
        )
    if rng.random() < 0.65:
        other = texture()
        for _ in range(int(rng.integers(1, 7)) * side // SIDE):
            inside = _outline(rng, side)
            height[inside] += rng.uniform(-8, 24)
            if rng.random() < 0.6:
                albedo[inside] = other[inside]
    if bare:
        albedo = 0.65 + (albedo - 0.5) * float(rng.uniform(0, 0.25))
    if rng.random() < 0.12:  # a shape against a night, a sky or a backdrop
        behind = smooth_noise(rng, side, cells(3, 12)) > rng.uniform(0.1, 0.8)
        albedo[behind], height[behind] = rng.choice([0, 0.03, 3, rng.random()]), -RELIEF_PX
    return Scene(albedo, cv2.GaussianBlur(np.clip(height, -RELIEF_PX, RELIEF_PX), (0, 0), 0.8))


@numba.njit(cache=True, fastmath=True, inline="always")
def _height_at(height: np.ndarray, u: float, v: float) -> float:
    last = len(height) - 1
    return height[min(max(int(v + 0.5), 0), last), min(max(int(u + 0.5), 0), last)]


@numba.njit(cache=True, fastmath=True)
def _cast(
    height: np.ndarray, inverse: np.ndarray, lean: np.ndarray, nearness: float, side: int
) -> np.ndarray:
    top, bottom = height.max() + 1e-3, height.min()
    surface = np.empty((side, side, 3), np.float32)
    for y in range(side):
        for x in range(side):
            w = 1 / (inverse[2, 0] * x + inverse[2, 1] * y + inverse[2, 2])
            u = (inverse[0, 0] * x + inverse[0, 1] * y + inverse[0, 2]) * w
            v = (inverse[1, 0] * x + inverse[1, 1] * y + inverse[1, 2]) * w
            du, dv = lean[0] - u * nearness, lean[1] - v * nearness
            steps = 2 + int((top - bottom) * min(np.sqrt(du * du + dv * dv), 3) / 2)
            drop = (top - bottom) / steps
            h, above = top, drop
            for _ in range(steps + 1):
                gap = h - _height_at(height, u + h * du, v + h * dv)
                if gap <= 0:
                    h += drop * gap / (gap - above)
                    break
                h, above = h - drop, gap
            surface[y, x, 0], surface[y, x, 1] = u + h * du, v + h * dv
            surface[y, x, 2] = h
    return surface


def cast_rays(scene: Scene, viewpoint: Viewpoint, side: int) -> np.ndarray:
    """The scene point (u, v, h) that each pixel of a (side, side) view sees."""
    return _cast(scene.height, np.linalg.inv(viewpoint.H), viewpoint.lean, viewpoint.nearness, side)


@numba.njit(cache=True, fastmath=True)
def shade(height: np.ndarray, sun: np.ndarray, ambient: float, shadows: bool) -> np.ndarray:
    """Lambertian brightness of a relief under the unit vector `sun`, with cast shadows."""
    side = len(height)
    light = np.empty((side, side), np.float32)
    du, dv = sun[0] / sun[2], sun[1] / sun[2]
    for v in range(side):
        for u in range(side):
            gu = (height[v, min(u + 1, side - 1)] - height[v, max(u - 1, 0)]) / 2
            gv = (height[min(v + 1, side - 1), u] - height[max(v - 1, 0), u]) / 2
            up = 1 / np.sqrt(1 + gu * gu + gv * gv)
            direct = max(0.0, (sun[2] - gu * sun[0] - gv * sun[1]) * up)
            if shadows:
                cover = 0.0
                for rise in (2.0, 5.0, 9.0, 14.0):
                    ahead = _height_at(height, u + rise * du, v + rise * dv)
                    cover = max(cover, ahead - height[v, u] - rise)
                direct *= max(0.0, 1 - cover / 2)
            light[v, u] = ambient * (0.5 + 0.5 * up) + (1 - ambient) * direct / sun[2]
    return light
