"""One explanation of a pair, and the steps that lead from one such to a better one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.geometry.estimate import MIN_MATCHES, Geometry, estimate
from tiepoint.geometry.polish import INLIER_SIGMAS
from tiepoint.geometry.verdict import Verdict, judge, weigh
from tiepoint.matchers.base import Matcher, Proposals
from tiepoint.matchers.guided import guided_matches
from tiepoint.pipeline import overlays
from tiepoint.pipeline.context import Context, Filtered
from tiepoint.pipeline.pooling import merge, spread

MAX_REFINED = 700  # per attempt
MAX_GUIDED = 500
ENOUGH_INLIERS = 400
GUIDED_ROUNDS = 2
GUIDED_CORRELATION = 0.8


@dataclass(frozen=True, eq=False)
class Alignment:
    """Matches between a context's images, the `geometry` that they support, and the `verdict`.

    pool: the matches that were found without a geometry's help, which are the evidence.
    guided: those that were found with its help, and so cannot vouch for it.
    rematched: the matcher, zoom and 3×3 map of each overlap that has been matched again.
    members: by name, the alignments of an ensemble that this one combines.
    """

    context: Context
    pool: Matches = field(default_factory=Matches.empty)
    guided: Matches = field(default_factory=Matches.empty)
    geometry: Geometry | None = None
    verdict: Verdict = field(default_factory=Verdict)
    overlay: overlays.Overlay | None = None
    rematched: tuple[tuple[Matcher, float, np.ndarray], ...] = ()
    members: Mapping[str, "Alignment"] = field(default_factory=dict)

    @cached_property
    def matches(self) -> Matches:
        """The pool, and then the guided matches."""
        return Matches.join([self.pool, self.guided])

    @cached_property
    def inliers(self) -> np.ndarray:
        """(N,): which of `matches` fit the geometry."""
        return self.fits(self.matches)

    @property
    def tie_points(self) -> Matches:
        """The inliers whose patches align."""
        return self.matches[self.inliers & (self.matches.correlations > 0)]

    @property
    def accepted(self) -> bool:
        """Whether to report a match."""
        return self.geometry is not None and self.verdict.confidence >= self.context.min_confidence

    def fits(self, matches: Matches) -> np.ndarray:
        """(N,): which of any `matches` are within INLIER_SIGMAS of the geometry."""
        if self.geometry is None:
            return np.zeros(len(matches), bool)
        model = self.geometry.fit.model
        return model.errors(self.context.problem.weighed(matches, model)) < INLIER_SIGMAS


def extended(alignment: Alignment, found: Filtered, limit: int = MAX_REFINED) -> Alignment:
    """With `limit` of the matches `found` refined into the pool, and a new geometry."""
    alignment, matches = uncovered(alignment, found.matches)
    if not len(matches):
        return alignment
    pool = merge(alignment.pool, alignment.context.refine(spread(matches, limit)))
    alignment = estimated(replace(alignment, pool=pool), pool)
    if alignment.verdict.evidence.aligned_cells >= MIN_MATCHES:
        alignment = _guided(alignment, found.proposals)
    if alignment.geometry is not None and len(alignment.guided):
        alignment = estimated(alignment, alignment.matches)
    return alignment


def estimated(alignment: Alignment, matches: Matches) -> Alignment:
    """With the geometry that `matches` support, judged. The old geometry competes."""
    with alignment.context.timed("estimate"):
        geometry = estimate(matches, alignment.context.problem, alignment.geometry)
    return judged(replace(alignment, geometry=geometry))


def judged(alignment: Alignment) -> Alignment:
    """With the verdict on its geometry, from the pool alone."""
    context, pool = alignment.context, alignment.pool
    inliers = alignment.fits(pool)
    if alignment.geometry is None or inliers.sum() < MIN_MATCHES:
        return replace(alignment, verdict=Verdict())
    covered = overlays.coverage(pool[inliers], *context.images)
    evidence = weigh(alignment.geometry, pool, inliers, context.problem, covered)
    if not overlays.is_graphic(pool[inliers], evidence):
        return replace(alignment, verdict=judge(evidence, context.weights))
    earlier = [alignment.overlay.matches] if alignment.overlay else []
    overlay = overlays.Overlay(Matches.join([pool[inliers], *earlier]))
    pool = pool[~overlay.covers(pool, *context.images)]
    return estimated(Alignment(context, pool, overlay=overlay, rematched=alignment.rematched), pool)


def uncovered(alignment: Alignment, matches: Matches) -> tuple[Alignment, Matches]:
    """`matches` without those on logos, timestamps and frames; and the alignment, noting any."""
    context, overlay = alignment.context, alignment.overlay
    if overlay is None and len(suspects := overlays.suspects(matches, *context.images)):
        overlay = overlays.find_overlay(context.refine(suspects), *context.images)
    if overlay is None:
        return alignment, matches
    return replace(alignment, overlay=overlay), matches[~overlay.covers(matches, *context.images)]


def _guided(alignment: Alignment, proposals: Proposals) -> Alignment:
    """With matches for the keypoints around the inliers, for as long as that adds many."""
    for _ in range(GUIDED_ROUNDS):
        known = alignment.matches
        # Well-aligned outliers guide too: the geometry may be the one at fault.
        anchors = known[known.correlations > np.where(alignment.inliers, 0, GUIDED_CORRELATION)]
        if len(anchors) > ENOUGH_INLIERS or not proposals.features:
            break
        taken = known.points0[known.correlations > 0]
        alignment, tries = uncovered(
            alignment, guided_matches(*proposals.features(), anchors, taken)
        )
        found = alignment.context.refine(spread(tries, MAX_GUIDED))
        found = found[found.correlations > GUIDED_CORRELATION]
        alignment = replace(alignment, guided=merge(alignment.guided, found))
        if len(found) <= 0.3 * len(anchors):
            break
    return alignment
