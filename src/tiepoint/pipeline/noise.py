"""Measuring an image's noise, and removing the kinds that can be removed outright.

Everything is judged on a grid of small blocks, so the cost does not grow with the image.
"""

import cv2
import numpy as np

from tiepoint.core.image import Noise

BLOCK = 20
GRID = 8
QUIET = 0.02  # deviations below this count as no noise
IMPULSE_JUMP = 48
STRIPE_BANDS, STRIPE_LINES = 4, 8
_CURVATURE = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6  # unit gain on white noise


def _blocks(pixels: np.ndarray, valid: np.ndarray | None, side: int = BLOCK) -> np.ndarray:
    """(N, side, side[, C]) valid blocks spread over the image; none if it is too small."""
    if min(pixels.shape[:2]) < side:
        return np.zeros((0, side, side, *pixels.shape[2:]), pixels.dtype)
    rows, columns = (np.linspace(0, n - side, GRID).astype(int) for n in pixels.shape[:2])
    windows = [np.s_[y : y + side, x : x + side] for y in rows for x in columns]
    blocks = np.array([pixels[window] for window in windows])
    return blocks if valid is None else blocks[[valid[window].all() for window in windows]]


def _middle_channel(blocks: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(blocks[..., 1]) if blocks.ndim == 4 else blocks


def _extreme(pixels: np.ndarray) -> np.ndarray:
    return (pixels == 0) | (pixels == 255)


def _clustered(hit: np.ndarray) -> bool:
    """Whether in most blocks (N, H, W) marks touch more often than by chance, as print does."""
    rates = hit.mean((1, 2))
    down, across = (
        (hit[:, 1:] & hit[:, :-1]).mean((1, 2)),
        (hit[..., 1:] & hit[..., :-1]).mean((1, 2)),
    )
    return bool((np.maximum(down, across) > 2 * rates**2 + 0.05 * rates).mean() > 0.5)


def remove_impulses(pixels: np.ndarray, valid: np.ndarray | None) -> tuple[np.ndarray, float]:
    """uint8 `pixels` without their salt and pepper, and the share of pixels that it had hit."""
    blocks = _middle_channel(_blocks(pixels, valid))
    if not len(blocks):
        return pixels, 0.0
    side_by_side = cv2.medianBlur(np.hstack(list(blocks)), 5)  # long rows are many times quicker
    median = side_by_side.reshape(BLOCK, -1, BLOCK).swapaxes(0, 1)[:, 2:-2, 2:-2]
    centre = blocks[:, 2:-2, 2:-2]
    jump = np.abs(centre.astype(np.int16) - median)
    ordinary = ~_extreme(centre)
    usual = (jump * ordinary).sum((1, 2)) / (ordinary.sum((1, 2)) + 1)
    hit = jump > np.maximum(IMPULSE_JUMP, 5 * usual)[:, None, None]
    # Lines, text and stars also stand out, but not alone in nearly every block.
    alone = np.abs(np.diff(blocks.astype(np.int16), axis=1)) > IMPULSE_JUMP
    alone = alone[:, 1:-2, 2:-2] & alone[:, 2:-1, 2:-2]
    alone &= np.abs(centre.astype(np.int16) - blocks[:, 2:-2, 1:-3]) > IMPULSE_JUMP
    if (hit & alone).any((1, 2)).mean() < 0.6:
        return pixels, 0.0
    saturated = (hit & ~ordinary).sum() > 0.8 * hit.sum()
    if _clustered(hit & ~ordinary if saturated else hit):
        return pixels, 0.0
    midtones = (median > IMPULSE_JUMP) & (median < 255 - IMPULSE_JUMP)
    share = float((~ordinary[midtones]).mean() if saturated and midtones.any() else hit.mean())
    repaired = pixels
    for size in (3,) if share < 0.05 else (3, 3) if share < 0.2 else (3, 5, 5):
        median = cv2.medianBlur(repaired, size)
        wrong = _extreme(repaired) if saturated else cv2.absdiff(repaired, median) > IMPULSE_JUMP
        repaired = cv2.copyTo(median, wrong.view(np.uint8), repaired.copy())
    return repaired, share


def remove_stripes(grey: np.ndarray) -> tuple[np.ndarray, float]:
    """uint8 `grey` without offsets that run down whole columns or rows, and their 0-1 deviation."""
    level = 0.0
    for lines in (np.asarray, np.transpose):
        if (offsets := _column_offsets(lines(grey))) is not None:
            level = max(level, float(offsets.std()) / 255)
            even = np.clip(lines(grey) - np.rint(offsets).astype(np.int16), 0, 255)
            grey = np.ascontiguousarray(lines(even), np.uint8)
    return grey, level


def _column_offsets(grey: np.ndarray) -> np.ndarray | None:
    def steps(count: int) -> np.ndarray:
        rows = np.linspace(0, len(grey) - 1, count).astype(int)
        return np.diff(grey[rows].astype(np.float32), axis=1)

    if min(grey.shape) < 64:
        return None
    # A sensor's stripes are the same in every band of rows, and in most columns; a scene's are not.
    bands = steps(STRIPE_BANDS * STRIPE_LINES).reshape(STRIPE_BANDS, STRIPE_LINES, -1).mean(1)
    common = np.maximum(bands.min(0), 0) + np.minimum(bands.max(0), 0)
    if np.abs(common).mean() < max(1.0, 0.4 * np.abs(bands).mean()):
        return None
    sample = steps(min(len(grey), 512))
    centre = np.median(sample, axis=0)
    # Whole-number medians would add up to a drift; the mean of the steps near them does not.
    spread = 1 + 2 * np.median(np.abs(sample - centre))
    profile = np.cumsum(np.append(0, np.clip(sample, centre - spread, centre + spread).mean(0)))
    # An offset leaves a line's own contrast alone. Lines of print and the gaps between them differ.
    both = np.array([profile, grey[:: 1 + len(grey) // 512].std(0)])
    offsets, contrasts = both - cv2.GaussianBlur(both, (0, 1), 20)
    return None if abs(contrasts @ offsets) > 0.35 * offsets @ offsets else offsets


def _deviations(blocks: np.ndarray) -> np.ndarray:
    """Per block, the 0-1 deviation that white noise would need to explain its curvature."""
    stacked = blocks.reshape(-1, blocks.shape[2]).astype(np.float32)
    curvature = cv2.filter2D(stacked, -1, _CURVATURE).reshape(blocks.shape)[:, 1:-1, 1:-1]
    return np.sqrt(np.square(curvature).mean((1, 2))) / 255


def _floor(deviations: np.ndarray) -> float:
    """Texture only ever adds to a block's deviation, so the noise shows in the calmer blocks."""
    return float(np.sort(deviations)[len(deviations) // 3])


def measure_noise(pixels: np.ndarray, valid: np.ndarray | None) -> Noise:
    """The kind and level of the random noise in uint8 `pixels`, grey or RGB."""
    blocks = _middle_channel(_blocks(pixels, valid))
    means = blocks.mean((1, 2)) / 255
    exposed = (means > 0.03) & (means < 0.97)
    if exposed.sum() < 4:
        return Noise("none", 0.0)
    blocks, means = blocks[exposed], means[exposed]
    deviations = _deviations(blocks)
    level = _floor(deviations)
    halved = cv2.resize(blocks.reshape(-1, BLOCK), None, None, 0.5, 0.5, cv2.INTER_AREA)
    coarse = _deviations(halved.reshape(-1, BLOCK // 2, BLOCK // 2))
    # Grain is equally strong everywhere, which tells it from texture of the same size.
    even = np.sort(coarse)[len(coarse) // 10] > 0.6 * np.median(coarse)
    if even and _floor(coarse) > max(0.8 * level, QUIET * 0.6):
        return Noise("correlated", 2 * _floor(coarse))
    if np.median(deviations) < QUIET or level < QUIET / 2:
        return Noise("none", level)
    # Print and foliage can fill most blocks, but noise leaves no well-lit one calm.
    lit = np.sort(deviations[(means > 0.4) & (means < 0.93)])
    if len(lit) > 8 and lit[2] < min(QUIET * 0.6, level / 2):
        return Noise("none", float(lit[2]))
    unclipped = (means > 1.3 * deviations) & (means < 1 - 1.3 * deviations) & (deviations > 0)
    if unclipped.sum() >= 8 and np.log(means[unclipped]).std() > 0.2:
        growth = np.polyfit(np.log(means[unclipped]), np.log(deviations[unclipped]), 1)[0]
        if growth > 0.72:
            return Noise("speckle", float(np.median((deviations / means)[unclipped])))
        if growth > 0.3:
            return Noise("photon", float(np.median(deviations)))
    return Noise("gaussian", float(np.median(deviations)))
