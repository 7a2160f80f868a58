"""Running the small networks of dense matching, and describing every pixel with one of them."""

from collections.abc import Sequence

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.weights import Weights
from tiepoint.dense.pair import blurred

DESCRIBER_FILE = "dense-describer.onnx"
BANDS, FEATURES = 5, 28  # the channels that it reads, and those that it gives
MULTIPLE = 8  # of the sides that the networks take
STRIP_PIXELS, CONTEXT = 450_000, 48  # described at once, at 500 bytes each; and the rows around them


def squashed(values: np.ndarray, soft: float) -> np.ndarray:
    """Within ±3, and nearly linear up to `soft`."""
    return cv2.divide(values, np.abs(values) + np.float32(2 * soft), scale=3)


def bands(tones: np.ndarray, noise: float) -> list[np.ndarray]:
    """BANDS (H, W) maps of the detail in (H, W, 3) tones with `noise` grey levels."""
    grey, *chroma = cv2.split(tones)
    details = [grey - blurred(grey, 1.5), *(own - blurred(own, 6) for own in (grey, *chroma))]
    return [*(squashed(own, 4 + noise) for own in details), np.full_like(grey, noise / 15)]


def run(weights: Weights, file: str, maps: Sequence[np.ndarray]) -> np.ndarray:
    """A network's outputs for (H, W) `maps`, as (channels, 2, 2, H/2, W/2).

    It works at half resolution, so a pixel is found by its row and column within its cell.
    """
    height, width = maps[0].shape
    below, beside = -height % MULTIPLE, -width % MULTIPLE
    inputs = np.empty((1, len(maps), height + below, width + beside), np.float32)
    for values, padded in zip(maps, inputs[0], strict=True):
        cv2.copyMakeBorder(values, 0, below, 0, beside, cv2.BORDER_REPLICATE, padded)
    (found,) = weights.network(file).run(None, {"inputs": inputs})
    return found.reshape(-1, 2, 2, *found.shape[2:])


def features(weights: Weights, tones: np.ndarray, noise: float, out: np.ndarray) -> None:
    """Describe (H, W, 3) tones in the first FEATURES lanes of `out`, (H, W, lanes) uint8."""
    maps, rows = bands(tones, noise), max(STRIP_PIXELS // out.shape[1], 4 * CONTEXT)
    rows -= rows % MULTIPLE
    for top in range(0, len(out), rows):
        above = min(top, CONTEXT)
        strip = [values[top - above : top + rows + CONTEXT] for values in maps]
        _as_bytes(run(weights, DESCRIBER_FILE, strip), above, out[top : top + rows])


@kernel
def _as_bytes(found: np.ndarray, above: int, out: np.ndarray) -> None:
    height, width, _ = out.shape
    line = np.empty((2, len(found), found.shape[4]), np.uint8)
    for y in range(height):
        for k in range(len(found)):
            for odd in range(2):
                row = found[k, y & 1, odd, (above + y) >> 1]
                for x in range(len(row)):
                    value = min(max(row[x], np.float32(-128)), np.float32(127))
                    line[odd, k, x] = np.int32(value + np.float32(128.5))
        for x in range(width):
            for k in range(FEATURES):
                out[y, x, k] = line[x & 1, k, x >> 1]
