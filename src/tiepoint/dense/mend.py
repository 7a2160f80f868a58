"""The last step: a network mends the polished flow, and says how certain it is.

Each pixel takes a small step, and then chooses whose parallax to keep. So edges move to where they
belong without being blurred.
"""

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.weights import Weights
from tiepoint.dense.pair import blurred
from tiepoint.dense.polish import Polished

MENDER_FILE = "dense-mender.onnx"
SIGNS = 20
MULTIPLE = 8  # of the sides that the network takes
# Where a pixel may take its parallax from: itself, these neighbours, or (last) the sweep.
SOURCES = np.array(
    [(0, 0)] + [(r * x, r * y) for r in (1, 3, 7) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]
)
CHOICES = len(SOURCES) + 1
LIMITS_PX = (0.5, 1, 2)  # the mender gives the logit of being right within each


def _squashed(values: np.ndarray, soft: float) -> np.ndarray:
    """Within ±3, and nearly linear up to `soft`."""
    return cv2.divide(values, np.abs(values) + np.float32(2 * soft), scale=3)


def signs(
    polished: Polished, mutual: np.ndarray, logits: np.ndarray, halvings: int, noise: float
) -> list[np.ndarray]:
    """The SIGNS (H, W) maps that the mender reads, given a sweep `halvings` levels coarser."""
    s, (ux, uy), soft = polished.offsets[0], polished.directions, 2 + 0.3 * noise

    def along(values: np.ndarray) -> np.ndarray:
        gx, gy = (cv2.Sobel(values, -1, k, 1 - k, ksize=1, scale=0.5) for k in (1, 0))
        return gx * ux + gy * uy

    ours, theirs = polished.ours, polished.theirs
    slope, gap = along(ours + theirs) / 2, ours - theirs
    grey, *chroma = cv2.split(polished.tones)
    details = [grey - blurred(grey, 1.5), *(own - blurred(own, 6) for own in (grey, *chroma))]
    return [
        *(_squashed(own, 4 + noise) for own in details),
        np.full_like(s, noise / 15),
        _squashed(ours, soft),
        _squashed(np.abs(gap), soft),
        _squashed(np.abs(slope), soft),
        _squashed(gap * slope / (slope * slope + soft * soft), 0.4),
        *(_squashed(s - blurred(s, sigma), sigma**0.5 / 4) for sigma in (1.5, 6, 20)),
        _squashed(polished.start - s, 0.7),
        _squashed(along(s), 0.3),
        np.log(polished.information + np.float32(0.01)) / 3,
        _squashed(logits, 3),
        mutual,
        polished.valid.astype(np.float32),
        np.full_like(s, min(halvings, 2)),
        _squashed(np.abs(polished.offsets[1]), 0.3),
    ]


def mended(
    weights: Weights, polished: Polished, maps: list[np.ndarray], zoom: float
) -> tuple[np.ndarray, np.ndarray]:
    """From the `signs`: a better s, and the logit that it is right within 1 px of image 1, in which
    a pixel is `zoom` px wide. Both are (H, W)."""
    found, at = _run(weights, maps), max(1 + min(-np.log2(zoom), 1), -3)
    # Limits below the smallest are extrapolated.
    shares = [1 - at, at, 0] if at < 1 else [0, 2 - at, at - 1]
    s, logits = _chosen(found, polished.offsets[0], polished.start, np.array(shares, np.float32))
    return s, np.where(polished.valid, logits, np.float32(-30))


def _run(weights: Weights, maps: list[np.ndarray]) -> np.ndarray:
    """The network's outputs for (H, W) `maps`, as (channels, 2, 2, H/2, W/2).

    It works at half resolution, so a pixel is found by its row and column within its cell.
    """
    height, width = maps[0].shape
    below, beside = -height % MULTIPLE, -width % MULTIPLE
    inputs = np.empty((1, len(maps), height + below, width + beside), np.float32)
    for values, padded in zip(maps, inputs[0], strict=True):
        cv2.copyMakeBorder(values, 0, below, 0, beside, cv2.BORDER_REPLICATE, padded)
    (found,) = weights.network(MENDER_FILE).run(None, {"inputs": inputs})
    return found.reshape(-1, 2, 2, *found.shape[2:])


@kernel
def _chosen(found: np.ndarray, s: np.ndarray, swept: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """(2, H, W). `found` scores the CHOICES, then holds a step for s, and the logits."""
    height, width = s.shape
    out = np.empty((2, height, width), np.float32)
    best, which = np.empty(found.shape[4], np.float32), np.empty(found.shape[4], np.int32)
    for y in range(height):
        for odd in range(2):
            best[:] = -np.inf
            which[:] = 0
            for k in range(CHOICES):
                row = found[k, y & 1, odd, y >> 1]
                for x in range(len(row)):
                    which[x] = k if row[x] > best[x] else which[x]
                    best[x] = max(best[x], row[x])
            for x in range(odd, width, 2):
                k, value, logit = which[x >> 1], swept[y, x], np.float32(0)
                if k < len(SOURCES):
                    u = min(max(x + SOURCES[k, 0], 0), width - 1)
                    v = min(max(y + SOURCES[k, 1], 0), height - 1)
                    value = s[v, u] + found[CHOICES, v & 1, u & 1, v >> 1, u >> 1]
                for k in range(len(shares)):
                    logit += shares[k] * found[CHOICES + 1 + k, y & 1, odd, y >> 1, x >> 1]
                out[0, y, x], out[1, y, x] = value, logit
    return out
