"""Semi-global matching along the guide's curves (Hirschmüller, 2008).

Each path listens to two neighbours, as in More Global Matching (Facciolo et al., 2015), which
leaves no streaks.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.threads import parallel_map
from tiepoint.dense.census import describe
from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.lanes import LABEL_LANES, LANES, capped_distance, path_step
from tiepoint.dense.pair import Pair, calmed, steps

CAP = 24  # the most that one entry of a descriptor counts, so that a cost is at most 96
UNSEEN = 46  # the cost of a label that leads out of the other image
STEP, JUMP, JUMP_AT_EDGE = 12, 128, 20  # penalties for the next label, and for any other
EDGE = 8.0  # grey levels between two pixels that halve the penalty for a jump
WALL = 20_000  # a path's cost beyond the first and the last label
MIN_PATCH_PX = 30  # smaller islands of agreement are chance


@dataclass(frozen=True, eq=False)
class Swept:
    """For each pixel of a level, (H, W). parallax: s, in its pixels. mutual: whether the search
    from image 1 leads back to it. lead: over the best other label. cost: of the match, 0 to 96.
    dip: how much more the labels two steps away cost."""

    parallax: np.ndarray
    mutual: np.ndarray
    lead: np.ndarray
    cost: np.ndarray
    dip: np.ndarray


def sweep(pair: Pair, guide: Guide, level: int, low: float, high: float) -> Swept:
    """Search each pixel of a level from `low` to `high` full-size px along its curve, both ways."""
    low, high, noise = low / 2**level, high / 2**level, pair.noise(level)
    count = int(np.ceil((high - low + 1) / LABEL_LANES)) * LABEL_LANES
    first = int(np.floor((low + high - count + 1) / 2))
    own, firmness = pair.whole(level), 1 + 0.1 * noise
    curves = guide.curves(own)

    # Image 1 is drawn in the frame of image 0, as far as the curves reach and it has pixels.
    ends = (
        curves[::8, ::8, None, :2] * np.array([[first], [first + count]])
        + own.pixels[::8, ::8, None] / 2**level
    )
    corner = np.minimum(ends.min((0, 1, 2)), 0).astype(int) - 2
    size = np.maximum(ends.max((0, 1, 2)) + 8, own.shape[::-1]).astype(int) + 2 - corner
    drawn = Window(level, tuple(size[::-1]), tuple(corner))
    tones, valid = pair.read(guide.places(drawn), level, chroma=True)
    x, y, width, height = cv2.boundingRect(valid.view(np.uint8))
    part = np.s_[y : y + max(height, 2), x : x + max(width, 2)]
    tones, valid, corner = np.ascontiguousarray(tones[part]), valid[part], np.add(corner, (x, y))
    other = Window(level, valid.shape, tuple(corner))

    mask = pair.first.pyramid[level].valid
    images = pair.first.tones(level), tones
    valids = np.ones(own.shape, bool) if mask is None else mask > 0, valid
    # Tones help against noise, as far as the tie points show that they can be relied on.
    gains = noise / np.array([7.5, 5, 5]) * np.minimum(1, 0.4 * noise / (pair.tone_errors + 1))
    described = parallel_map(lambda image: describe(image, noise, gains), images)

    def search(side: int) -> np.ndarray:
        # A border that is not valid catches the labels that lead outside.
        theirs = np.pad(described[1 - side], ((1, 1), (1, 1), (0, 0)), "edge")
        costs = _costs(
            described[side],
            theirs,
            np.pad(valids[1 - side], 1),
            (corner if side else -corner) + 1,
            guide.curves(other) if side else curves,
            start := 1 - first - count if side else first,
            count,
            int(UNSEEN + 0.8 * noise),
        )
        edges = steps(calmed(images[side], noise))
        jumps = firmness * (JUMP_AT_EDGE + (JUMP - JUMP_AT_EDGE) / (1 + (edges / EDGE) ** 2))
        found = _choose(aggregate(costs, jumps.astype(np.uint16), int(STEP + 1.9 * noise)), costs)
        found[0] += start
        return found

    (s, lead, cost, dip), (back, *_) = parallel_map(search, [0, 1])
    there = s[..., None] * (curves[..., :2] + s[..., None] * curves[..., 2:])
    there += Window(0, own.shape, tuple(-corner)).pixels
    back = np.where(valid, back, np.float32(1e6))
    back = cv2.remap(back, there, None, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, 1e6)
    labels = np.where((np.abs(s + back) < 1) & valids[0], (s - first + 1) * 4, 0).astype(np.int16)
    cv2.filterSpeckles(labels, 0, MIN_PATCH_PX, 4)
    return Swept(s, labels > 0, lead / firmness, cost, dip)


@kernel
def _costs(
    ours: np.ndarray,
    theirs: np.ndarray,
    valid: np.ndarray,
    shift: np.ndarray,
    curves: np.ndarray,
    first: int,
    count: int,
    unseen: int,
) -> np.ndarray:
    """(H, W, count) uint8: how unlike each pixel is those at `first`, `first` + 1, ... along its
    curve. Our pixel p is their p + `shift`."""
    height, width, _ = ours.shape
    rows, columns, _ = theirs.shape
    costs = np.empty((height, width, count), np.uint8)
    a, b, known = np.empty(count, np.int32), np.empty(count, np.int32), valid.ravel()
    labels = (np.arange(count) + first).astype(np.float32)
    right, bottom, zero = np.float32(columns - 1), np.float32(rows - 1), np.float32(0)
    less, more = np.float32(0.25), np.float32(0.75)
    for y in range(height):
        for x in range(width):
            ux, uy, cx, cy = curves[y, x, 0], curves[y, x, 1], curves[y, x, 2], curves[y, x, 3]
            x0, y0 = np.float32(x + shift[0]), np.float32(y + shift[1])
            for k in range(count):
                s = labels[k]
                qx = min(max(x0 + s * (ux + s * cx), zero), right)
                qy = min(max(y0 + s * (uy + s * cy), zero), bottom)
                # The mean of two pixels reads the descriptors to half a pixel.
                a[k] = np.int32(qy + less) * columns + np.int32(qx + less)
                b[k] = np.int32(qy + more) * columns + np.int32(qx + more)
            at = (y * width + x) * LANES
            for k in range(count):
                gap = capped_distance(ours, at, theirs, a[k] * LANES, b[k] * LANES, CAP)
                costs[y, x, k] = gap >> 3 if known[np.uint32(a[k])] else unseen
    return costs


@kernel
def aggregate(costs: np.ndarray, jumps: np.ndarray, step: int) -> np.ndarray:
    """(H, W, count) uint16: each label's cost, and what four paths from the corners say of it.

    `jumps` (2, H + 1, W + 1) are the penalties between a pixel and those to its left and above.
    """
    height, width, count = costs.shape
    totals = costs.astype(np.uint16)
    pitch, slots = count + 16, width + height + 1
    paths = np.empty((2, slots, pitch), np.uint16)
    for down in (1, 0):
        paths[:] = WALL
        paths[:, :, 8 : 8 + count] = 0
        for i in range(height):
            y = i if down else height - 1 - i
            for j in range(width):
                # The two paths do not wait for each other, so the processor overlaps them.
                for side in range(2):
                    x = width - 1 - j if side else j
                    # Each row is stored one slot before the last, over what has been used.
                    own = (side * slots + height - i + j) * pitch + 8
                    path_step(
                        paths, own - pitch, own + pitch, own, costs, totals,
                        (y * width + x) * count, count,
                        step, jumps[0, y, x + side], jumps[1, y + 1 - down, x],
                    )  # fmt: skip
    return totals


@kernel
def _choose(totals: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """(4, H, W): the best label, to a fraction, and its lead, cost and dip as in `Swept`."""
    height, width, count = totals.shape
    found = np.empty((4, height, width), np.float32)
    for y in range(height):
        for x in range(width):
            row = totals[y, x]
            key = np.uint32(0xFFFFFFFF)
            for k in range(count):
                key = min(key, np.uint32(np.uint32(row[k]) << 16 | k))
            best = int(key & 0xFFFF)
            rival = np.uint16(0xFFFF)
            for k in range(count):
                rival = min(rival, np.uint16(0xFFFF) if np.uint32(k - best + 1) < 3 else row[k])
            at = np.float32(row[best])
            below, above = row[max(best - 1, 0)] - at, row[min(best + 1, count - 1)] - at
            found[0, y, x] = best + (below - above) / (2 * max(below, above) + 1e-3)
            found[1, y, x], found[2, y, x] = rival - at, costs[y, x, best]
            beside = min(costs[y, x, max(best - 2, 0)], costs[y, x, min(best + 2, count - 1)])
            found[3, y, x] = np.float32(beside) - found[2, y, x]
    return found
