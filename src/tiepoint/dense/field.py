"""Dense matching from start to end: guide, sweep, polish, certainty."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map, plain_blas, thread_count
from tiepoint.core.transforms import scales
from tiepoint.dense import certainty
from tiepoint.dense.fit import fit_guide
from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.pair import Pair, Picture
from tiepoint.dense.polish import doubled, filled, polish
from tiepoint.dense.sweep import sweep
from tiepoint.geometry.estimate import Geometry, Problem
from tiepoint.geometry.models import Planar
from tiepoint.geometry.refine import refine

MAX_PIXELS, MAX_SIDE = 120_000_000, 32_000
MAX_CELLS = 140_000_000  # pixels times labels of a sweep, at 3 bytes each
MAX_SWEPT = 2_000_000  # pixels
SCOUT_PIXELS = 40_000
SCOUT_REACH = 0.12  # of the longer side, beyond the tie points' parallax
MAX_TIES = 3000
GROWN_TIES = 1200
TILE, OVERLAP = 768, 24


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


def dense_field(
    first: Picture,
    second: Picture,
    matches: Matches,
    inliers: np.ndarray,
    geometry: Geometry,
    problem: Problem,
    progress: Callable[[float], None] = lambda _: None,
) -> Field:
    """The flow of every pixel of `first`, from a pair's `matches` and their `geometry`.

    `inliers` (N,) fit the geometry. The other matches count too if their patches align, since the
    scene need not be rigid. `progress` is told the share of the work that is done.
    """
    check_size(problem.size0)
    check_size(problem.size1)
    progress(0)
    pair = Pair.of(first, second, matches[inliers])
    with plain_blas():
        guide = _guide(pair, matches, inliers, geometry, problem)
    low, high = _parallax(pair, guide)

    def too_large(level: int) -> bool:
        pixels = first.pyramid[level].pixels.size
        return pixels > MAX_SWEPT or pixels * ((high - low) / 2**level + 8) > MAX_CELLS

    start = _first_level(pair, too_large)
    swept = sweep(pair, guide, start, low, high)
    evidence = certainty.logits(certainty.sweep_signs(swept), certainty.SWEEP_WEIGHTS)
    state = np.concatenate([filled(pair, start, swept), [swept.mutual, evidence]], dtype=np.float32)
    return _descend(pair, guide, start, state, progress)


def _first_level(pair: Pair, too_large: Callable[[int], bool]) -> int:
    last = len(pair.first.pyramid) - 1
    return next((k for k in range(pair.finest, last) if not too_large(k)), last)


def _guide(
    pair: Pair, matches: Matches, inliers: np.ndarray, geometry: Geometry, problem: Problem
) -> Guide:
    model, cameras = geometry.fit.model, (problem.camera0, problem.camera1)
    plane = model if isinstance(model, Planar) else geometry.plane
    F, H = None if model is plane else model.matrix, None if plane is None else plane.matrix
    rows = np.flatnonzero(inliers | (matches.correlations > 0))
    rows = rows[:: 1 + len(rows) // MAX_TIES]
    ties, trusted = matches[rows], inliers[rows]
    guide = fit_guide(ties, trusted, problem.size0, F, H, cameras)
    # Only tie points hold bent curves in place, so they are wanted everywhere.
    for _ in range(0 if guide.rigid else 2):
        grown = _grown(pair, guide)
        trusting = np.pad(trusted, (0, len(grown)), constant_values=True)
        guide = fit_guide(Matches.join([ties, grown]), trusting, problem.size0, None, H, cameras)
    return guide


def _scout(pair: Pair, guide: Guide) -> tuple[Window, np.ndarray, np.ndarray]:
    """A quick, wide sweep: its window, the offsets, and which pixels are well inside a surface."""
    level = _first_level(pair, lambda k: pair.first.pyramid[k].pixels.size > SCOUT_PIXELS)
    reach = SCOUT_REACH * max(pair.first.pyramid[0].size)
    swept = sweep(pair, guide, level, guide.parallax[0] - reach, guide.parallax[1] + reach)
    sure = certainty.logits(certainty.sweep_signs(swept), certainty.SWEEP_WEIGHTS) > 1
    return pair.whole(level), filled(pair, level, swept), sure


def _parallax(pair: Pair, guide: Guide) -> tuple[float, float]:
    """The range of s, in px. Tie points alone would miss whatever has no corners."""
    window, offsets, sure = _scout(pair, guide)
    found = np.percentile(offsets[0][sure], [0.05, 99.95]) * 2**window.level if sure.any() else []
    low, high = min(*guide.parallax, *found), max(*guide.parallax, *found)
    margin = 0.06 * (high - low) + 2**window.level
    return low - margin, high + margin


def _grown(pair: Pair, guide: Guide) -> Matches:
    """Tie points on a grid, by aligning patches from where a quick sweep puts them."""
    window, offsets, _ = _scout(pair, guide)
    every = max(1, round(np.sqrt(offsets[0].size / GROWN_TIES)))
    points0, points1 = (
        points[every // 2 :: every, every // 2 :: every].reshape(-1, 2).astype(float)
        for points in (window.pixels, guide.places(window, offsets))
    )
    affines = guide.affines(points0)
    zooms, nothing = scales(affines), np.zeros(len(points0))
    covariances = (0.5 * 2**window.level * zooms)[:, None, None] ** 2 * np.eye(2)
    guesses = Matches(points0, points1, nothing, affines, covariances, nothing)
    inside = pair.read(points1[None].astype(np.float32), window.level, chroma=False)[1][0]
    guesses = guesses[inside & (np.abs(np.log(zooms / pair.zoom + 1e-9)) < 2)]
    noise_sigma = max(pair.first.noise_sigma, pair.second.noise_sigma)
    found = refine(guesses, pair.first.levels, pair.second.levels, noise_sigma)
    return found[found.correlations > 0.75]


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

    `state` (4, H, W) holds s, t, whether the sweep was mutual, and the logit that it was right.
    From the pair's finest level on, that logit is the final one, and nothing is polished.
    """
    size = pair.whole(0).shape
    field = Field(np.empty((*size, 2), np.float32), np.empty(size, np.float32), guide.rigid)
    work = [4.0**-level for level in range(start + 1)]
    work.append(3 * work[start])  # the sweep

    def advance(tile: tuple[Window, tuple[slice, slice], tuple[slice, slice]]) -> None:
        window, part, within = tile
        (x, y), (rows, columns), level = window.corner, window.shape, window.level
        if level == start:
            s, t, mutual, logits = np.ascontiguousarray(state[:, y : y + rows, x : x + columns])
        else:
            s, t, mutual, logits = (doubled(v, window, k == 0) for k, v in enumerate(state))
            s, t = 2 * s, 2 * t
        offsets = np.stack([s, t])
        if level >= pair.finest:
            polished = polish(pair, guide, window, offsets, mutual > 0.5)
            offsets = polished.offsets
        if level == pair.finest:
            zoom = pair.zoom * 2**level
            signs = certainty.final_signs(logits, polished, start - level, zoom, guide.rigid)
            logits = np.where(polished.valid, certainty.logits(signs, certainty.FINAL_WEIGHTS), -30)
        if level:
            following[:, *part] = np.concatenate([offsets, [mutual, logits]])[:, *within]
        else:
            places = polished.places if level == pair.finest else guide.places(window, offsets)
            field.flow[part] = (places - window.pixels)[within]
            field.certainty[part] = 0.5 + 0.5 * np.tanh(logits[within] / 2)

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
