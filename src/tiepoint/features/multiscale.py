"""Difference-of-Gaussian keypoints, described at several sizes of their support."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from tiepoint.core.features import Features
from tiepoint.core.transforms import corners, similarities, transform, turn
from tiepoint.core.view import View, build_pyramid, render
from tiepoint.core.weights import Weights
from tiepoint.features.classic import detect_dog, root
from tiepoint.features.network import DESCRIPTOR_LENGTH, describe, network_maps

PATCH_PX = 32
PATCH_SIZES = 6.0  # a patch's side, in a keypoint's sizes: that of SIFT's 4×4 cells
NETWORK_SIZE = 5.0  # px that a keypoint's size is scaled to for the network
SUPPORTS = (3.0, 1.0)  # the largest and the smallest, as multiples of the detected size
RIVALS_SUPPORTS = tuple(np.linspace(1 / 6, 3, 10).tolist())  # those of Yang et al.

# A view, with points (N, 2), sizes (N,) in px and angles (N,) in radians, to descriptors (N, D).
Describer = Callable[[View, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def whole(descriptors: np.ndarray) -> np.ndarray:
    """Rows scaled to the one length and rounded, as `Features` holds them."""
    lengths = np.linalg.norm(descriptors, axis=-1, keepdims=True)
    return np.rint(descriptors * (DESCRIPTOR_LENGTH / (lengths + 1e-9))).astype(np.float32)


def sift_at(view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Lowe's descriptor, each from the level of the scale space that suits its size."""
    levels = np.rint(3 * np.log2(sizes / 3.2)).astype(int)
    octaves = np.clip((levels - 1) // 3, -1, int(np.log2(min(view.size))) - 3)
    packed = (octaves & 255) | (np.clip(levels - 3 * octaves, 0, 5) << 8)
    rows = zip(
        points.tolist(), sizes.tolist(), np.degrees(angles).tolist(), packed.tolist(), strict=True
    )
    keypoints = [cv2.KeyPoint(x, y, size, angle, 0, octave) for (x, y), size, angle, octave in rows]
    return cv2.SIFT.create(enable_precise_upscale=True).compute(view.pixels, keypoints)[1]


def root_sift_at(
    view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray
) -> np.ndarray:
    """`sift_at` under the Hellinger distance."""
    return root(sift_at(view, points, sizes, angles))


def patches_at(
    view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray, side: int = PATCH_PX
) -> np.ndarray:
    """(N, side, side) uint8: each keypoint's support, turned upright."""
    steps, pyramid = sizes * PATCH_SIZES / side, build_pyramid(view.pixels, None)
    levels = np.clip(np.log2(steps) + 0.5, 0, len(pyramid) - 1).astype(int)
    grid = (np.mgrid[:side, :side][::-1].reshape(2, -1) - (side - 1) / 2).astype(np.float32)
    patches = np.empty((len(points), side * side), np.uint8)
    for k, level in enumerate(pyramid):
        chosen = np.flatnonzero(levels == k)
        for start in range(0, len(chosen), 4096):
            rows = chosen[start : start + 4096]
            middles = transform(np.linalg.inv(level.to_image), points[rows]).astype(np.float32)
            places = (
                similarities(steps[rows] / 2**k, angles[rows]).astype(np.float32) @ grid
                + middles[:, :, None]
            )
            patches[rows] = cv2.remap(
                level.pixels,
                places[:, 0].copy(),
                places[:, 1].copy(),
                cv2.INTER_LINEAR,
                borderMode=cv2.BORDER_REFLECT,
            )
    return patches.reshape(-1, side, side)


def raw_at(view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The 16×16 patch itself, less its mean."""
    patches = (
        patches_at(view, points, sizes, angles, 16).reshape(len(points), -1).astype(np.float32)
    )
    return whole(patches - patches.mean(1, keepdims=True))


@dataclass(frozen=True)
class NetworkAt:
    """Our network's descriptor, from views at every half octave and every 45°."""

    weights: Weights

    def __call__(
        self, view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray
    ) -> np.ndarray:
        pyramid = build_pyramid(view.pixels, None)
        halves = np.clip(
            np.rint(2 * np.log2(sizes / NETWORK_SIZE)), -1, 2 * len(pyramid) - 3
        ).astype(int)
        quarters, diagonal = np.divmod(np.rint(angles / (np.pi / 4)).astype(int) % 8, 2)
        parts, order = [], []
        for half, turned in np.unique(np.column_stack([halves, diagonal]), axis=0).tolist():
            seen = render(pyramid, turn(-turned * np.pi / 4) / 2 ** (half / 2), corners(view.size))
            maps = network_maps(seen, self.weights)
            for turns in range(4):
                rows = np.flatnonzero((halves == half) & (diagonal == turned) & (quarters == turns))
                found = describe(
                    maps.fine, maps.coarse, transform(np.linalg.inv(seen.to_image), points[rows])
                )
                parts.append(np.roll(found, turns * found.shape[1] // 4, axis=1))
                order.append(rows)
        return np.concatenate(parts)[np.argsort(np.concatenate(order))]


def stacked(levels: np.ndarray) -> np.ndarray:
    """(N, scales, D) side by side."""
    return levels.reshape(len(levels), -1)


def pooled(levels: np.ndarray) -> np.ndarray:
    """Domain-size pooling (Dong and Soatto, 2015), of histograms that OpenCV has normalised."""
    return whole(np.minimum(whole(levels.mean(1)), 0.2 * DESCRIPTOR_LENGTH))


def voted(levels: np.ndarray) -> np.ndarray:
    """Accumulated stability voting (Yang et al., 2016): how often a bin is in the steadier half."""
    votes = np.zeros_like(levels[:, 0])
    for a, b in combinations(range(levels.shape[1]), 2):
        change = np.abs(levels[:, a] - levels[:, b])
        votes += change <= np.sort(change, axis=1)[:, change.shape[1] // 2 - 1, None]
    return votes


def supports(count: int) -> tuple[float, ...]:
    """So many multiples of a keypoint's size, largest first. One alone is the size itself."""
    return tuple(np.geomspace(*SUPPORTS[::-1], count)[::-1].tolist())


@dataclass(frozen=True)
class MultiScale:
    """Describes each keypoint at `supports` times its size, and `combine`s those."""

    describer: Describer
    supports: tuple[float, ...]
    combine: Callable[[np.ndarray], np.ndarray] = stacked

    def __call__(self, view: View, limit: int) -> Features:
        points, sizes, angles = detect_dog(view, limit)
        count = len(self.supports)
        descriptors = np.zeros((0, 0), np.float32)
        if len(points):
            found = self.describer(
                view,
                points.repeat(count, 0),
                np.outer(sizes, self.supports).ravel(),
                angles.repeat(count),
            )
            descriptors = self.combine(found.reshape(len(points), count, -1))
        return Features(*view.map_back(points, similarities(sizes / 3, angles)), descriptors)
