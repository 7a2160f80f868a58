"""From whole labels to fractions of a pixel, and from one level to the next."""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.pair import Pair, blurred, calmed, steps
from tiepoint.dense.planes import fit_planes, weighted_median
from tiepoint.dense.sweep import Swept

ROUNDS = 2
MAX_OFFSET = 1e4  # px; float32 resolves a thousandth of a pixel there


@dataclass(frozen=True, eq=False)
class Polished:
    """For each pixel of a window. offsets (2, H, W): s and t. places (H, W, 2): in image 1.

    The rest are (H, W). valid: whether that place is. information: how firmly the images hold s.
    ours, theirs: the detail of both images, which agrees where the flow is right. start: s
    before it was polished. tones (H, W, 3): of image 0. directions: x and y of the curves.
    """

    offsets: np.ndarray
    places: np.ndarray
    valid: np.ndarray
    information: np.ndarray
    ours: np.ndarray
    theirs: np.ndarray
    start: np.ndarray
    tones: np.ndarray
    directions: tuple[np.ndarray, np.ndarray]


def filled(pair: Pair, level: int, swept: Swept) -> np.ndarray:
    """Offsets (2, H, W) in which pixels that are not mutual continue a surface of their colour."""
    edges = steps(calmed(pair.first.tones(level), pair.noise(level)))
    links = (0.97 / (1 + (edges / 6) ** 2)).clip(0.05)
    s = swept.parallax
    planes = fit_planes(s, swept.mutual + np.float32(1e-6), links, np.float32(20))[0]
    s = np.where(swept.mutual, s, np.nan_to_num(planes).clip(s.min(), s.max()))
    return np.stack([s, np.zeros_like(s)])


def spread_of(values: np.ndarray, side: int) -> np.ndarray:
    """The range of (H, W) `values` in the square of `side` around each."""
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))


def polish(
    pair: Pair,
    guide: Guide,
    window: Window,
    offsets: np.ndarray,
    mutual: np.ndarray,
) -> Polished:
    """Snap the jumps of s to the image's edges, then align the images by Gauss-Newton steps.

    Each pixel's step is pooled with those of its surface: s over a plane, and t over a wide area.
    """
    level, noise, (x, y) = window.level, pair.noise(window.level), window.corner
    tones = pair.first.tones(level, np.s_[y : y + window.shape[0], x : x + window.shape[1]])
    calm, trust = calmed(tones, noise), np.where(mutual, np.float32(1), np.float32(0.05))
    start, t = s, _ = offsets
    unsure = (spread_of(s, 5) > 2) | ~mutual
    s = cv2.medianBlur(weighted_median(s, trust, calm, unsure, 3 if noise > 8 else 2), 3)
    reach = min(0.76 + 0.01 * noise, 0.93) / (1 + (steps(calm) / 40) ** 2)
    ux, uy = cv2.split(guide.curves(window))[:2]
    blur, wide, floor = 0.35 + 0.03 * noise, 2 + 0.25 * noise, (1.5 + 0.35 * noise) ** 2

    def detail(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What is left without noise and shading, and its local strength."""
        fine = blurred(grey, blur)
        fine -= blurred(fine, wide)
        return fine, np.sqrt(blurred(fine * fine, 8) + floor)

    ours, strength = detail(np.ascontiguousarray(tones[..., 0]))
    for done in range(ROUNDS + 1):
        offsets = np.stack([s, t]).clip(-MAX_OFFSET, MAX_OFFSET)
        places = guide.places(window, offsets)
        grey, valid = pair.read(places, level, chroma=False)
        theirs, their_strength = detail(grey)
        theirs *= strength / their_strength
        if done == ROUNDS:
            break
        gap, both = ours - theirs, ours + theirs
        gx, gy = (cv2.Sobel(both, -1, k, 1 - k, ksize=1, scale=0.25) for k in (1, 0))
        along, across = gx * ux + gy * uy, gy * ux - gx * uy
        seen = trust * valid + np.float32(1e-4)
        weights = seen / (floor + gap * gap / 3 + 0.3 * (gx * gx + gy * gy))
        if not guide.rigid:
            step = _across(t, along, across, gap, weights) - t
            t, gap = t + step, gap - across * step
        pull = weights * along
        weights = pull * along + (0.03 if noise else 0.1) * seen
        links = reach / (1 + np.square(np.square(steps(s) / (0.5 + 0.012 * noise))))
        wanted = s + (pull * gap / weights).clip(-1.5, 1.5)
        planes, information = fit_planes(wanted, weights, links, np.float32(1))
        s = s + (planes - s).clip(-1, 1)
    return Polished(offsets, places, valid, information, ours, theirs, start, tones, (ux, uy))


def _across(
    t: np.ndarray, along: np.ndarray, across: np.ndarray, gap: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """A better t, from the gradients. What a change of s would explain as well is left out."""
    ws, wt = weights * along, weights * across
    ss, st, tt, sg, tg = (
        cv2.blur(a * b, (7, 7))
        for a, b in ((ws, along), (ws, across), (wt, across), (ws, gap), (wt, gap))
    )
    shared = st / (ss + 0.02)
    information = (tt - shared * st).clip(0) + 1e-3
    return blurred(information * t + tg - shared * sg, 12) / (blurred(information, 12) + 1e-3)


def doubled(values: np.ndarray, window: Window, jumps: bool = False) -> np.ndarray:
    """A whole level's (H, W) float32 `values`, in a window of the next finer one.

    With `jumps`, values are not mixed across steps of more than 1.
    """
    (x, y), size = window.corner, window.shape[::-1]
    top, left = max(y // 2 - 2, 0), max(x // 2 - 2, 0)
    part = values[top : (y + size[1]) // 2 + 3, left : (x + size[0]) // 2 + 3]
    back = np.array([[0.5, 0, x / 2 - 0.25 - left], [0, 0.5, y / 2 - 0.25 - top]])
    smooth, *nearest = (
        cv2.warpAffine(part, back, size, None, how | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE)
        for how in (cv2.INTER_LINEAR, cv2.INTER_NEAREST)[: 1 + jumps]
    )
    return np.where(np.abs(smooth - nearest[0]) > 0.35, nearest[0], smooth) if jumps else smooth
