"""One explanation of a pair, and the steps that lead from one such to a better one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import homogeneous, transform
from tiepoint.geometry.estimate import MIN_MATCHES, Geometry, estimate
from tiepoint.geometry.models import Planar
from tiepoint.geometry.ordering import in_order
from tiepoint.geometry.polish import INLIER_SIGMAS
from tiepoint.geometry.verdict import Verdict, judge
from tiepoint.matchers.base import Matcher, Proposals
from tiepoint.matchers.guided import guided_matches
from tiepoint.pipeline import overlays
from tiepoint.pipeline.context import Context, Filtered
from tiepoint.pipeline.evidence import gather, probe
from tiepoint.pipeline.pooling import merge, spread

MAX_REFINED = 700  # per attempt
MAX_GUIDED = 500
MIN_ANCHORS, ENOUGH_ANCHORS = 4, 400
GUIDED_ROUNDS = 2
MIN_REPORTED = 0.2  # the reliability of a tie point that only an epipolar line has checked
OVERLAY_ODDS = 0.2  # of one scene: a shared graphic's repeated parts go on matching each other
PLANAR_PX, PLANAR_MISSES = 2.0, 6.0  # of a tie point from a plane: px, or lower quartiles
TRUSTED_RELIABILITY = 0.6
SCENE_AGREEMENT = 0.65  # of the textured places: more than any frame or watermark holds
MIN_RELIABILITY = 0.4  # of a match that others are sought from


@dataclass(frozen=True, eq=False)
class Alignment:
    """Matches between a context's images, the `geometry` that they support, and the `verdict`.

    pool: the matches that were found on their own merits, which are the evidence.
    guided: those that were sought where others predict, and so cannot vouch for those.
    rematched: the matcher, zoom and 3×3 map of each overlap that has been matched again.
    members: by name, the alignments of an ensemble that this one combines.
    step: the name of the last attempt that was made.
    cameras_contradicted: whether it has no pose because the cameras cannot be the true ones.
    """

    context: Context
    pool: Matches = field(default_factory=Matches.empty)
    guided: Matches = field(default_factory=Matches.empty)
    geometry: Geometry | None = None
    verdict: Verdict = field(default_factory=Verdict)
    overlay: overlays.Overlay | None = None
    rematched: tuple[tuple[Matcher, float, np.ndarray], ...] = ()
    members: Mapping[str, Alignment] = field(default_factory=dict)
    step: str = ""
    cameras_contradicted: bool = False

    @cached_property
    def matches(self) -> Matches:
        """The pool, and then the guided matches."""
        return Matches.join([self.pool, self.guided])

    @cached_property
    def inliers(self) -> np.ndarray:
        """(N,): which of `matches` fit the geometry."""
        return self.residuals < INLIER_SIGMAS

    @cached_property
    def residuals(self) -> np.ndarray:
        """(N,) `errors` of `matches`. Under an F, infinite for those that are out of order."""
        errors = self.errors(self.matches)
        if self.geometry is not None and self.geometry.fit.model.name == "fundamental":
            errors[~_orderly(self.matches, errors < INLIER_SIGMAS)] = np.inf
        return errors

    @cached_property
    def reported(self) -> np.ndarray:
        """(N,): the inliers that are worth reporting as tie points."""
        chosen, matches = self.inliers, self.matches
        if self.deformed:
            return trusted(matches)
        # A false match can slide along its epipolar line; an unaligned one is far less precise.
        flat = self.geometry is not None and isinstance(self.geometry.fit.model, Planar)
        chosen = chosen & (self._near_plane() if flat else _orderly(matches, chosen))
        for better in (flat | (matches.reliabilities > MIN_REPORTED), matches.correlations > 0):
            kept = chosen & better
            enough = kept.sum() >= 3 * MIN_MATCHES and kept @ matches.reliabilities >= 0.5 * (
                chosen @ matches.reliabilities
            )
            chosen = kept if enough else chosen
        return chosen

    def _near_plane(self) -> np.ndarray:
        """(N,): false for a match on an edge that has slid along it, and so fits all the same."""
        assert self.geometry is not None
        plain = self.context.problem.undistorted(self.matches)
        misses = np.hypot(
            *(transform(self.geometry.fit.model.matrix, plain.points0) - plain.points1).T
        )
        usual = np.quantile(misses[self.inliers], 0.25) if self.inliers.any() else 0
        return misses <= max(PLANAR_PX, PLANAR_MISSES * usual)

    @property
    def tie_points(self) -> Matches:
        """The reported matches whose patches align."""
        return self.matches[self.reported & (self.matches.correlations > 0)]

    @property
    def deformed(self) -> bool:
        """Whether the scene has changed its shape, so that tie points hold and no geometry does."""
        return self.geometry is not None and self.geometry.case == "deformed"

    @property
    def accepted(self) -> bool:
        """Whether to report a match."""
        return self.geometry is not None and self.verdict.confidence >= self.context.min_confidence

    def fits(self, matches: Matches) -> np.ndarray:
        """(N,): which of any `matches` are within INLIER_SIGMAS of the geometry."""
        return (self.errors(matches) < INLIER_SIGMAS) | self.deformed

    def errors(self, matches: Matches) -> np.ndarray:
        """(N,) errors of any `matches` in standard deviations; infinite without a geometry."""
        if self.geometry is None:
            return np.full(len(matches), np.inf)
        model = self.geometry.fit.model
        return model.errors(self.context.problem.weighed(matches, model))


def trusted(matches: Matches) -> np.ndarray:
    """(N,): the matches that need no geometry to vouch for them."""
    return (matches.reliabilities > TRUSTED_RELIABILITY) & (matches.correlations > 0)


def _orderly(matches: Matches, inliers: np.ndarray) -> np.ndarray:
    return in_order(matches, inliers * matches.reliabilities) > 0.5


def extended(alignment: Alignment, found: Filtered, limit: int = MAX_REFINED) -> Alignment:
    """With `limit` of the matches `found` refined into the pool, and a new geometry."""
    alignment, matches = uncovered(alignment, found.matches)
    if not len(matches):
        return alignment
    pool = merge(alignment.pool, alignment.context.assess(spread(matches, limit)))
    alignment = _guided(replace(alignment, pool=pool), found.proposals)
    return estimated(alignment)


def estimated(alignment: Alignment) -> Alignment:
    """With the geometry that its matches support, judged. The old one and its rivals compete."""
    with alignment.context.timed("estimate"):
        geometry = estimate(alignment.matches, alignment.context.problem, alignment.geometry)
    return judged(replace(alignment, geometry=geometry))


def judged(alignment: Alignment) -> Alignment:
    """With the verdict on its geometry."""
    context, errors = alignment.context, alignment.residuals[: len(alignment.pool)]
    if alignment.geometry is None or (errors < INLIER_SIGMAS).sum() < MIN_MATCHES:
        return replace(alignment, verdict=Verdict())
    evidence = gather(context, alignment.geometry, alignment.pool, errors)
    odds = OVERLAY_ODDS if alignment.overlay and alignment.overlay.large else 1
    return replace(alignment, verdict=judge(evidence, context.weights, odds))


def uncovered(alignment: Alignment, matches: Matches) -> tuple[Alignment, Matches]:
    """`matches` without those on logos, timestamps and frames; and the alignment, noting any."""
    context, overlay = alignment.context, alignment.overlay
    if overlay is None and len(suspects := overlays.suspects(matches, *context.images)):
        overlay = overlays.find_overlay(context.refine(suspects), *context.images)
        if overlay and _fills_frame(context, overlay.matches):
            overlay = None
    if overlay is None:
        return alignment, matches
    return replace(alignment, overlay=overlay), matches[~overlay.covers(matches, *context.images)]


def _fills_frame(context: Context, still: Matches) -> bool:
    """Whether most of the picture aligns as these matches do, so that they are the scene."""
    rows = np.linalg.lstsq(homogeneous(still.points0), still.points1)[0].T
    model = Planar.of("affine", np.vstack([rows, [0, 0, 1]]), still)
    return probe(context, model, still)[0] > SCENE_AGREEMENT


def _guided(alignment: Alignment, proposals: Proposals) -> Alignment:
    """With matches for the keypoints around the reliable ones, for as long as that adds many."""
    for _ in range(GUIDED_ROUNDS):
        known = alignment.matches
        anchors = known[known.reliabilities > MIN_RELIABILITY]
        if not (MIN_ANCHORS <= len(anchors) <= ENOUGH_ANCHORS and proposals.features):
            break
        taken = known.points0[known.correlations > 0]
        alignment, tries = uncovered(
            alignment, guided_matches(*proposals.features(), anchors, taken)
        )
        found = alignment.context.assess(spread(tries, MAX_GUIDED), guided=True)
        found = found[(found.reliabilities > MIN_RELIABILITY / 2) & (found.correlations > 0)]
        alignment = replace(alignment, guided=merge(alignment.guided, found))
        if len(found) <= 0.3 * len(anchors):
            break
    return alignment
