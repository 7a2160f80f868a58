"""Choosing the guide, and how far to search along it, by quick sweeps at a low resolution."""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.dense.fit import STIFF, fit_guide
from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.judge import chances, judged
from tiepoint.dense.pair import Pair
from tiepoint.dense.polish import filled
from tiepoint.dense.sweep import sweep
from tiepoint.geometry.estimate import Geometry, Problem
from tiepoint.geometry.models import Planar
from tiepoint.geometry.refine import refine

SCOUT_PIXELS = 40_000
REACH = 0.12  # of the longer side, beyond the tie points' parallax
MAX_TIES, GROWN_TIES = 3000, 1200
LOOSENING = (0.3, 0.02, 0.02)  # the stiffness of the guides that are tried after the stiff one
ENOUGH = 0.7  # the share of the image matched, at which the stiff guide will do
GAIN = 1.02  # how many times more a looser guide must match


@dataclass(frozen=True, eq=False)
class Scouted:
    """A wide sweep along a `guide`: `offsets` in a `window`, and their `chances` of being right."""

    guide: Guide
    window: Window
    offsets: np.ndarray
    chances: np.ndarray

    @property
    def share(self) -> float:
        """Of the image that has probably been matched."""
        return float(self.chances.mean())

    @property
    def parallax(self) -> tuple[float, float]:
        """The range of s, in px. Tie points alone would miss whatever has no corners."""
        sure, pitch = self.offsets[0][self.chances > 0.5], 2**self.window.level
        found = np.percentile(sure, [0.05, 99.95]) * pitch if len(sure) else ()
        ends = [*self.guide.parallax, *found]
        margin = 0.06 * np.ptp(ends) + pitch
        return min(ends) - margin, max(ends) + margin


def scout(
    pair: Pair, matches: Matches, inliers: np.ndarray, geometry: Geometry, problem: Problem
) -> Scouted:
    """The guide under which most of the image matches.

    A stiff guide leaves every surface its shape, which suits views from nearby. Between distant
    views, floors and walls look alike only under a guide that follows them.
    """
    model, cameras = geometry.fit.model, (problem.camera0, problem.camera1)
    plane = model if isinstance(model, Planar) else geometry.plane
    F, H = None if model is plane else model.matrix, None if plane is None else plane.matrix
    rows = np.flatnonzero(inliers | (matches.correlations > 0))
    rows = rows[:: 1 + len(rows) // MAX_TIES]

    def under(grown: Matches, F: np.ndarray | None, stiffness: float) -> Scouted:
        ties = Matches.join([matches[rows], grown])
        trusted = np.pad(inliers[rows], (0, len(grown)), constant_values=True)
        return _swept(pair, fit_guide(ties, trusted, problem.size0, F, H, cameras, stiffness))

    best = under(Matches.empty(), F, STIFF)
    # Only tie points hold bent curves in place, so they are wanted everywhere.
    for _ in range(0 if best.guide.rigid else 2):
        best = under(_grown(pair, best), None, STIFF)
    latest = best
    for k, stiffness in enumerate(LOOSENING if best.share < ENOUGH else ()):
        latest = under(_grown(pair, latest), F if best.guide.rigid else None, stiffness)
        if latest.share > GAIN * best.share:
            best = latest
        elif k:
            break
    return best


def _swept(pair: Pair, guide: Guide) -> Scouted:
    level = pair.finest_level(lambda window: np.prod(window.shape) <= SCOUT_PIXELS)
    reach = REACH * max(pair.whole(0).shape)
    swept = sweep(pair, guide, level, guide.parallax[0] - reach, guide.parallax[1] + reach)
    right = chances(judged(pair.weights, swept, pair.noise(level)))
    return Scouted(guide, pair.whole(level), filled(pair, level, swept), right)


def _grown(pair: Pair, scouted: Scouted) -> Matches:
    """Tie points on a grid, by aligning patches from where a quick sweep puts them."""
    guide, window, offsets = scouted.guide, scouted.window, scouted.offsets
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
