"""Dense matching from start to end: guide, sweep, polish, mend."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map, plain_blas, thread_count
from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.judge import chances, judged
from tiepoint.dense.mend import mended, signs
from tiepoint.dense.pair import Pair
from tiepoint.dense.polish import Polished, doubled, filled, polish
from tiepoint.dense.scout import scout
from tiepoint.dense.sweep import Swept, sweep
from tiepoint.geometry.estimate import Geometry, Problem

MAX_PIXELS, MAX_SIDE = 120_000_000, 32_000
MAX_CELLS = 140_000_000  # pixels times labels of a sweep, at 3 bytes each
MAX_SWEPT = 2_000_000  # pixels
TILE, OVERLAP = 512, 32


@dataclass(frozen=True, eq=False)
class Field:
    """flow (H, W, 2) float32: pixel p of image 0 lies at p + flow[p] in image 1.

    certainty (H, W) float32: the chance that it is seen there, within 1 px.
    rigid: whether the flow keeps to the epipolar geometry.
    """

    flow: np.ndarray
    certainty: np.ndarray
    rigid: bool


def check_size(size: tuple[int, int]) -> None:
    """Refuse an image of (width, height) that is too large to match densely."""
    if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE:
        raise InputError(
            f"{size[0]}×{size[1]} px is over the limit of dense matching: "
            f"{MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE:,} px a side"
        )


@plain_blas()
def dense_field(
    pair: Pair,
    matches: Matches,
    inliers: np.ndarray,
    geometry: Geometry,
    problem: Problem,
    progress: Callable[[float], None],
) -> Field:
    """The flow of every pixel of a pair's first image, from its `matches` and their `geometry`.

    `inliers` (N,) fit the geometry. The other matches count too if their patches align, since the
    scene need not be rigid. `progress` is told the share of the work that is done.
    """
    progress(0)
    scouted = scout(pair, matches, inliers, geometry, problem)
    guide, (low, high) = scouted.guide, scouted.parallax

    def affordable(window: Window) -> bool:
        pixels, labels = np.prod(window.shape), (high - low) / 2**window.level + 8
        return bool(pixels <= MAX_SWEPT and pixels * labels <= MAX_CELLS)

    start = pair.finest_level(affordable)
    state = first_state(pair, start, sweep(pair, guide, start, low, high))
    return _descend(pair, guide, start, state, progress)


def first_state(pair: Pair, level: int, swept: Swept) -> np.ndarray:
    """(4, H, W): s, t, whether the sweep was mutual, and the logit that it was right."""
    logits = judged(pair.weights, swept, pair.noise(level))
    return np.concatenate([filled(pair, level, swept), [swept.mutual, logits]], dtype=np.float32)


def _within(state: np.ndarray, window: Window, coarser: bool) -> np.ndarray:
    """The state of the window's level, or of the next `coarser` one, in the window."""
    (x, y), (rows, columns) = window.corner, window.shape
    if not coarser:
        return state[:, y : y + rows, x : x + columns].copy()
    state = np.stack([doubled(values, window, k == 0) for k, values in enumerate(state)])
    state[:2] *= 2
    return state


def polished_in(
    pair: Pair, guide: Guide, window: Window, state: np.ndarray, coarser: bool
) -> tuple[Polished, np.ndarray]:
    """A window polished from the `state` of its level or the next `coarser`; and its new state."""
    state = _within(state, window, coarser)
    polished = polish(pair, guide, window, state[:2].copy(), state[2] > 0.5)
    state[:2] = polished.offsets
    return polished, state


def _tiles(whole: Window) -> list[tuple[Window, tuple[slice, slice], tuple[slice, slice]]]:
    """Overlapping windows; the part of the level that each answers for; and that part within it."""
    cuts = [np.linspace(0, n, -(-n // TILE) + 1).astype(int).tolist() for n in whole.shape]
    tiles = []
    for (top, bottom), (left, right) in product(*map(pairwise, cuts)):
        x, y = max(left - OVERLAP, 0), max(top - OVERLAP, 0)
        shape = min(bottom + OVERLAP, whole.shape[0]) - y, min(right + OVERLAP, whole.shape[1]) - x
        within = np.s_[top - y : bottom - y, left - x : right - x]
        tiles.append((Window(whole.level, shape, (x, y)), np.s_[top:bottom, left:right], within))
    return tiles


def _descend(
    pair: Pair, guide: Guide, start: int, state: np.ndarray, progress: Callable[[float], None]
) -> Field:
    """Polish from the level `start` down to full size, in tiles.

    At the pair's finest level the `state` is mended, and its logit becomes the final one. Finer
    levels are only interpolated.
    """
    size = pair.whole(0).shape
    field = Field(np.empty((*size, 2), np.float32), np.empty(size, np.float32), guide.rigid)
    work = [4.0**-level for level in range(start + 1)]
    work.append(3 * work[start])  # the sweep

    def advance(tile: tuple[Window, tuple[slice, slice], tuple[slice, slice]]) -> None:
        window, part, within = tile
        if window.level < pair.finest:
            own = _within(state, window, coarser=True)
        else:
            polished, own = polished_in(pair, guide, window, state, window.level < start)
        if window.level == pair.finest:
            maps = signs(polished, own[2], own[3], start - window.level, pair.noise(window.level))
            own[0], own[3] = mended(pair.weights, polished, maps, pair.zoom * 2**window.level)
        if window.level:
            following[:, *part] = own[:, *within]
        else:
            field.flow[part] = (guide.places(window, own[:2]) - window.pixels)[within]
            field.certainty[part] = chances(own[3][within])

    for level in range(start, -1, -1):
        following = np.empty((4 if level else 0, *pair.whole(level).shape), np.float32)
        tiles, batch = _tiles(pair.whole(level)), 4 * thread_count()
        for k in range(0, len(tiles), batch):
            progress((sum(work[level + 1 :]) + work[level] * k / len(tiles)) / sum(work))
            parallel_map(advance, tiles[k : k + batch])
        state = following
    if (valid := pair.first.pyramid[0].valid) is not None:
        field.certainty[valid == 0] = 0
    progress(1)
    return field
