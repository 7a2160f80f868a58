"""Keypoints and descriptors from our network, in int8 on ONNX Runtime."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.core.features import Features
from tiepoint.core.transforms import turn
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.contrast import normalize_contrast

NETWORK_FILE, FLOAT_NETWORK_FILE = "network.onnx", "network-float.onnx"
DESCRIPTOR_LENGTH = 512
MIN_STRENGTH = 0.1
MIN_RANGE = 4  # grey levels around a keypoint
BORDER_PX = 4
SHARPENING = 8
MASK_MARGIN_PX = 6
_NEARBY = np.ones((7, 7), np.uint8)


@dataclass(frozen=True, eq=False)
class Maps:
    """The network's output. corners (H/2, W/2): corner strength. fine (H/4, W/4, 32) and coarse
    (H/8, W/8, 64): the descriptor's two parts. trust (H/8, W/8, 4): logits of being matched."""

    corners: np.ndarray
    fine: np.ndarray
    coarse: np.ndarray
    trust: np.ndarray

    def turned(self, turns: int) -> Maps:
        """As if the view had first been turned by `np.rot90(pixels, turns)`."""
        shifted = (
            np.roll(values, turns * values.shape[2] // 4, axis=2)
            for values in (self.fine, self.coarse, self.trust)
        )
        return Maps(
            *(np.ascontiguousarray(np.rot90(values, turns)) for values in (self.corners, *shifted))
        )


def network_maps(view: View, weights: Weights, name: str = NETWORK_FILE) -> Maps:
    """Run the network of `weights` on a view whose sides are multiples of 16."""
    image = normalize_contrast(view.pixels * np.float32(1 / 255), view.valid)
    outputs = weights.network(name).run(None, {"image": image[None, None]})
    return Maps(*(values[0] for values in outputs))


@dataclass(frozen=True)
class NetworkExtractor:
    """Runs the network of `weights`."""

    weights: Weights

    def __call__(self, view: View, limit: int) -> Features:
        """The best `limit` keypoints of a view whose sides are multiples of 16."""
        maps = network_maps(view, self.weights)
        points = keypoints(view, maps.corners, maps.trust, limit)
        frames = np.broadcast_to(np.eye(2), (len(points), 2, 2))
        return Features(*view.map_back(points, frames), describe(maps.fine, maps.coarse, points))


def keypoints(view: View, corners: np.ndarray, trust: np.ndarray, limit: int) -> np.ndarray:
    """The best `limit` peaks (N, 2) of a half-resolution map, in the view's pixels."""
    # The map is an average over views, so smooth that neighbouring corners merge.
    corners = corners + SHARPENING * (corners - cv2.GaussianBlur(corners, (0, 0), 1))
    points, strengths = find_peaks(corners, MIN_STRENGTH, BORDER_PX // 2)
    points = points * 2 + 0.5
    x, y = (points + 0.5).astype(int).T
    scores = strengths / (1 + np.exp(-trust[y // 8, x // 8].mean(1)))
    # Blank areas have nothing to match by but their distance from the border.
    scores *= cv2.morphologyEx(view.pixels, cv2.MORPH_GRADIENT, _NEARBY)[y, x] >= MIN_RANGE
    scores *= view.clear(points, MASK_MARGIN_PX)
    # Scores in the high bits and places in the low: a plain sort is quick, and keeps ties in order.
    keys = scores.astype(np.float32).view(np.int32).astype(np.int64) << 32
    best = np.sort(np.arange(len(keys)) - keys)[: min(limit, np.count_nonzero(scores))]
    return points[best & 0xFFFFFFFF]


def quarter_turned(features: Features, turns: int) -> Features:
    """The features as if their view had first been turned by `np.rot90(pixels, turns)`."""
    shift = turns * features.descriptors.shape[1] // 4
    return replace(
        features,
        frames=(features.frames.reshape(-1, 2) @ turn(turns * np.pi / 2)).reshape(-1, 2, 2),
        descriptors=np.roll(features.descriptors, shift, axis=1),
    )


@kernel
def find_peaks(strength: np.ndarray, floor: float, border: int) -> tuple[np.ndarray, np.ndarray]:
    """3×3 maxima above `floor`: sub-pixel (x, y), (N, 2), and their values. `border` ≥ 1."""
    height, width = strength.shape
    found = np.empty((height * width // 4 + height + width, 3))
    count = 0
    for y in range(border, height - border):
        up, row, down = strength[y - 1], strength[y], strength[y + 1]
        for x in range(border, width - border):
            value = row[x]
            # Ties go to the first of the equal pixels.
            before = max(up[x - 1], up[x], up[x + 1], row[x - 1], floor)
            after = max(row[x + 1], down[x - 1], down[x], down[x + 1])
            if (value > before) & (value >= after):
                dx = _vertex(value - row[x - 1], value - row[x + 1])
                dy = _vertex(value - up[x], value - down[x])
                found[count, 0], found[count, 1], found[count, 2] = x + dx, y + dy, value
                count += 1
    return found[:count, :2], found[:count, 2]


@kernel
def _vertex(drop_before: float, drop_after: float) -> float:
    """Offset of a parabola's top from the middle one of three samples."""
    offset = (drop_before - drop_after) / (2 * (drop_before + drop_after) + 1e-9)
    return min(max(offset, -0.5), 0.5)  # rounding can throw a near tie far off


@kernel
def _sample(maps: np.ndarray, x: float, y: float, stride: int, out: np.ndarray) -> None:
    """Bilinear values of (H, W, C) `maps` at a pixel, into `out` (C,)."""
    x = min(max((x + 0.5) / stride - 0.5, 0.0), maps.shape[1] - 1.001)
    y = min(max((y + 0.5) / stride - 0.5, 0.0), maps.shape[0] - 1.001)
    col, row = int(x), int(y)
    fx, fy = np.float32(x - col), np.float32(y - row)
    a, b, c, d = maps[row, col], maps[row, col + 1], maps[row + 1, col], maps[row + 1, col + 1]
    for k in range(len(out)):
        top, low = a[k] + fx * (b[k] - a[k]), c[k] + fx * (d[k] - c[k])
        out[k] = top + fy * (low - top)


@kernel
def describe(fine: np.ndarray, coarse: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Descriptors (N, D) from channels-last maps at strides 4 and 8, in four groups by turn."""
    split, length = fine.shape[2], fine.shape[2] + coarse.shape[2]
    descriptors, values = np.empty((len(points), length), np.float32), np.empty(length, np.float32)
    places = np.arange(length)
    order = np.hstack((places[:split].reshape(4, -1), places[split:].reshape(4, -1)))
    order = order.ravel().astype(np.uint32)
    for i in range(len(points)):
        _sample(fine, points[i, 0], points[i, 1], 4, values[:split])
        _sample(coarse, points[i, 0], points[i, 1], 8, values[split:])
        gain = np.float32(DESCRIPTOR_LENGTH / np.sqrt(dot(values, values) + 1e-12))
        for k in range(length):
            descriptors[i, k] = np.rint(values[order[k]] * gain)
    return descriptors
