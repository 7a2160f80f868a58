"""How far to believe a geometry.

Two classifiers, fitted by `tiepoint.training.calibrate`, turn the evidence into probabilities: that
the images show one scene at all, and that the geometry is then right.
"""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.classifier import classifier
from tiepoint.core.transforms import transform
from tiepoint.core.weights import Weights
from tiepoint.geometry.estimate import Geometry, Problem
from tiepoint.geometry.models import Essential, Planar

KINDS = 6  # inputs that only tell kinds of pair apart, and come last
# An error beyond these makes a geometry wrong: of a pose, and per 1,000 px of diagonal.
WRONG_DEGREES = 20.0
WRONG_PX = 10.0
TIED = 0.45  # under even odds, however strong the evidence is that both rivals share


@dataclass(frozen=True)
class Evidence:
    """What speaks for a geometry and against it. Only matches found without its help count.

    support: the inliers, each counted by its reliability and its fit, and at most one to a place.
    occupied_cells, aligned_cells: the cells of a grid that hold an inlier, and an aligned one.
    cell_share: of the cells that hold any match, those that hold an inlier.
    share: the part of all matches' weight that the inliers have.
    reliability: the mean over the ten most reliable inliers.
    conformity, correlation, score: the inliers' weighted means. A low score means other partners.
    spread: the share of an image that the inliers span.
    standard_error: the model's, as a share of the error that would make it wrong.
    lead: where it and its best rival disagree, the share by which its own support is greater.
    margin: that difference in support, in standard deviations.
    contested: the share of its support that lies at places for which a rival has another partner.
    agreement: of the textured places that it says both images show, the share that align.
    nearby: the same for the places next to an inlier.
    smooth, handed: the shares that `ordering.coherence` gives.
    contrast: the log of how many more places fail under the rival that contests it.
    moving: the share of its support that is not at the same place in both frames.
    planar, posed: whether the model is a map of the plane, or a pose. F is neither.
    gap: the ratio of the images' scales, 1 or more, with both at one size.
    """

    support: float = 0.0
    occupied_cells: int = 0
    aligned_cells: int = 0
    cell_share: float = 0.0
    share: float = 0.0
    reliability: float = 0.0
    conformity: float = 0.0
    correlation: float = 0.0
    score: float = 0.0
    spread: float = 0.0
    standard_error: float = 1.0
    lead: float = 0.0
    margin: float = 0.0
    contested: float = 0.0
    agreement: float = 0.0
    nearby: float = 0.0
    smooth: float = 0.0
    handed: float = 0.5
    contrast: float = 0.0
    moving: float = 1.0
    planar: bool = False
    posed: bool = False
    gap: float = 1.0
    noise_sigma: float = 0.0

    @property
    def tied(self) -> bool:
        """Whether a rival does as well with other partners, or aligns the overlap as fully."""
        level = self.margin < 1 and self.contested > 0.25
        return level or (self.planar and self.agreement > 0.8 and self.contrast < 0.7)

    def vector(self) -> np.ndarray:
        """The classifiers' inputs. More is better in all but the last KINDS."""
        return np.array(
            [
                np.log(min(self.support, 300) + 0.3),
                np.log1p(min(self.aligned_cells, 300)),
                np.log1p(min(self.occupied_cells, 300)),
                self.share,
                self.cell_share,
                self.reliability,
                min(self.score, 0.3),  # higher scores say more about the matcher than the pair
                np.log(self.spread + 0.003),
                -np.log(np.clip(self.standard_error, 0.01, 3)),
                self.lead,
                self.conformity,
                np.log1p(np.clip(self.margin, 0, 8)),
                -self.contested,
                np.log(self.agreement + 0.03),
                self.nearby,
                -np.log(1.03 - self.agreement),
                self.contrast,
                self.smooth,
                -np.log(1.02 - self.handed),
                self.handed,
                -np.log(max(self.gap / 1.5, 1)),  # chance has more places to find a small image in
                max(self.moving, self.agreement),  # all of a fixed camera's scene stays in place
                -np.log(1.01 - self.correlation),
                self.planar,
                self.posed,
                np.sqrt(self.noise_sigma),
                # An exact copy that the rest of the overlap contradicts is a shared graphic.
                max(self.correlation - 0.9, 0) * 10 * (1 - self.agreement) * self.planar,
            ]
        )


@dataclass(frozen=True)
class Verdict:
    """`related`: the probability of one scene. `confidence`: of that and the right geometry."""

    evidence: Evidence = Evidence()
    related: float = 0.0
    confidence: float = 0.0


def judge(evidence: Evidence, weights: Weights, odds: float = 1) -> Verdict:
    """Turn evidence into probabilities, by the classifiers of `weights`. One scene is taken to be
    `odds` times as likely as usual."""
    related, right = (classifier(weights, name)(evidence.vector()) for name in ("related", "right"))
    related = odds * related / (odds * related + 1 - related)
    right = np.minimum(right, TIED) if evidence.tied else right
    return Verdict(evidence, float(related), float(related * right))


def standard_error(geometry: Geometry, problem: Problem) -> float:
    """Along the model's least certain direction, as a share of the error that makes it wrong."""
    fit = geometry.fit
    # Of a pose whose direction is left open, only the rotation is claimed.
    covariance = fit.covariance if geometry.direction_known else fit.covariance[:3, :3]
    variances, axes = np.linalg.eigh(covariance)
    deviation = np.sqrt(max(variances[-1], 0))
    if isinstance(fit.model, Essential):
        return float(np.degrees(deviation) / WRONG_DEGREES)
    unmeasured = 1 / (fit.support + 1e-3)  # F has no one measure of error: poses show about this
    if not isinstance(fit.model, Planar):
        return unmeasured
    grid = np.mgrid[0:1:24j, 0:1:24j].reshape(2, -1).T * problem.size0
    there = transform(fit.model.matrix, grid)
    seen = ((there > 0) & (there < problem.size1)).all(1)
    if not seen.any():
        return unmeasured
    shaken = transform(fit.model.moved(axes[:, -1] * min(deviation, 1)).matrix, grid[seen])
    error = np.nan_to_num(np.linalg.norm(shaken - there[seen], axis=1).mean(), nan=1e3)
    return float(error / (WRONG_PX * max(1, np.hypot(*problem.size1) / 1000)))
