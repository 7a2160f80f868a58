"""How far to believe a geometry.

Two logistic models, fitted by `tiepoint.training.calibrate`, turn the evidence into probabilities:
that the images show one scene at all, and that the geometry is then right.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from math import lgamma
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales, transform
from tiepoint.core.weights import VERDICT_FILE, Weights, stamped_digest
from tiepoint.geometry.estimate import Geometry, Problem
from tiepoint.geometry.models import Essential, Planar
from tiepoint.geometry.polish import INLIER_SIGMAS, Fit

CELLS_PER_DIAGONAL = 40  # matches within one cell share their pixels, and count once
MIN_CELL_PX = 11  # the width of a patch
MAX_SCORE = 0.2  # higher scores say more about the matcher than about the pair
KINDS = 3  # inputs that only tell the kinds of model apart
# An error beyond these makes a geometry wrong: of a pose, and per 1,000 px of diagonal.
WRONG_DEGREES = 20.0
WRONG_PX = 10.0


@dataclass(frozen=True)
class Evidence:
    """What the matches that were found without the geometry's help say about it.

    occupied_cells, aligned_cells: cells that hold an inlier, and an inlier whose patches align.
    surprise: -ln of the number of times that chance would give so many cells.
    share: of all aligned matches, the inliers. correlation, score: their means.
    coverage: the share of the overlap's detail that they reach.
    spread: their hull's share of an image.
    standard_error: the model's, as a share of the error that would make it wrong.
    lead: the support that it has over a rival pose, as a share of its own.
    planar, posed: whether the model is a map of the plane, or a pose. F is neither.
    gap: the ratio of the images' scales, 1 or more, with both at one size.
    """

    occupied_cells: int = 0
    aligned_cells: int = 0
    surprise: float = 0.0
    share: float = 0.0
    correlation: float = 0.0
    score: float = 0.0
    coverage: float = 0.0
    spread: float = 0.0
    standard_error: float = 1.0
    lead: float = 0.0
    planar: bool = False
    posed: bool = False
    gap: float = 1.0

    def vector(self) -> np.ndarray:
        """The inputs of the logistic models. More is better in all but the last KINDS."""
        counts = np.log1p([self.occupied_cells, self.aligned_cells, max(self.surprise, 0)])
        extents = np.log([self.coverage + 0.02, self.spread + 0.01])
        likeness = self.share, self.correlation, min(self.score, MAX_SCORE)
        firmness = -np.log(np.clip(self.standard_error, 0.01, 3)), min(self.lead, 0.2)
        return np.array([*counts, *extents, *likeness, *firmness, self.planar, self.posed, 1])


@dataclass(frozen=True)
class Verdict:
    """`related`: the probability of one scene. `confidence`: of that and the right geometry."""

    evidence: Evidence = Evidence()
    related: float = 0.0
    confidence: float = 0.0


@lru_cache(maxsize=4)
def _calibration(path: Path, _digest: str) -> np.ndarray:
    stored = json.loads(path.read_text())
    return np.array([stored["related"], stored["right"]])


def judge(evidence: Evidence, weights: Weights) -> Verdict:
    """Turn evidence into probabilities."""
    # The smaller one image is within the other, the more places chance has to find it in.
    path = weights.path(VERDICT_FILE)
    odds = _calibration(path, stamped_digest(path)) @ evidence.vector()
    odds -= [2 * np.log(max(evidence.gap / 1.5, 1)), 0]
    related, right = 0.5 + 0.5 * np.tanh(odds / 2)
    return Verdict(evidence, float(related), float(related * right))


def weigh(
    geometry: Geometry, pool: Matches, inliers: np.ndarray, problem: Problem, coverage: float
) -> Evidence:
    """The evidence in `pool`, of which the (N,) `inliers`, not all false, fit `geometry`."""
    model, aligned = geometry.fit.model, pool.correlations > 0
    zoom = float(np.median(scales(pool.affines[inliers])))
    diagonal = min(np.hypot(*problem.size1), np.hypot(*problem.size0) * zoom)
    side = max(diagonal / CELLS_PER_DIAGONAL, MIN_CELL_PX * max(1, zoom))
    grid_cells = np.floor(pool.points1 / side) @ [1, 1j]
    occupied_cells = len(np.unique(grid_cells[inliers]))

    # Filtered matches move with their neighbours, so chance has only a cell to miss by.
    band = 2 * INLIER_SIGMAS * np.median(problem.weighed(pool[inliers], model).sigmas) / (2 * side)
    planar = isinstance(model, Planar)
    chance = min(band, 0.9) ** (2 if planar else 1)
    free = len(model.tangents) / (2 if planar else 1)
    tried = len(np.unique(grid_cells))
    surprise = -(occupied_cells - free) * np.log(chance) - _log_choose(tried, occupied_cells)

    hulls = [
        cv2.contourArea(cv2.convexHull(points[inliers].astype(np.float32))) / np.prod(size)
        for points, size in ((pool.points0, problem.size0), (pool.points1, problem.size1))
    ]
    return Evidence(
        occupied_cells=occupied_cells,
        aligned_cells=len(np.unique(grid_cells[inliers & aligned])),
        surprise=float(surprise),
        share=float((inliers & aligned).sum() / (aligned.sum() + 2)),
        correlation=float(pool.correlations[inliers].mean()),
        score=float(pool.scores[inliers].mean()),
        coverage=coverage,
        spread=float(max(hulls)),
        standard_error=_standard_error(geometry.fit, problem, occupied_cells),
        lead=min(geometry.lead / geometry.fit.support, 1),
        planar=planar,
        gap=float(max(np.hypot(*problem.size1), np.hypot(*problem.size0) * zoom) / diagonal),
        posed=isinstance(model, Essential),
    )


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _standard_error(fit: Fit, problem: Problem, occupied_cells: int) -> float:
    variances, axes = np.linalg.eigh(fit.covariance)
    deviation = np.sqrt(max(variances[-1], 0))
    if isinstance(fit.model, Essential):
        return float(np.degrees(deviation) / WRONG_DEGREES)
    if not isinstance(fit.model, Planar):
        return 1 / occupied_cells  # F has no one measure of error: this is about what poses show
    grid = np.mgrid[0:1:12j, 0:1:12j].reshape(2, -1).T * problem.size0
    there = transform(fit.model.matrix, grid)
    seen = ((there > 0) & (there < problem.size1)).all(1)
    if not seen.any():
        return 1 / occupied_cells
    shaken = transform(fit.model.moved(axes[:, -1] * min(deviation, 1)).matrix, grid[seen])
    error = np.linalg.norm(shaken - there[seen], axis=1).mean()
    return float(
        np.nan_to_num(error, nan=1e3) / (WRONG_PX * max(1, np.hypot(*problem.size1) / 1000))
    )
