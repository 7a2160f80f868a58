"""Ensembles: each member searches alone, and a rule makes one answer of theirs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.geometry.average import average_models, variance
from tiepoint.matchers.guided import extended
from tiepoint.pipeline.alignment import Alignment, estimated, judged
from tiepoint.pipeline.pooling import MERGE_PX, merge

RULES = ("pool", "agree", "average", "weighted", "variance")
AGREE_REACH = 0.006  # of image 0's diagonal: members seldom choose the very same keypoint
AGREE_PX = 3.0


def _near(matches: Matches, others: Matches, reach: float) -> np.ndarray:
    """(N,): whether one of `others` lies within `reach` px in image 0, and moves the same way."""
    if not (len(matches) and len(others)):
        return np.zeros(len(matches), bool)
    expected, distances = extended(others, matches.points0)
    zoom = scales(matches.affines)
    close = distances <= reach * np.maximum(1, 1 / zoom)
    return close & (
        np.hypot(*(expected.points1 - matches.points1).T) < AGREE_PX * np.maximum(1, zoom)
    )


def found_by(matches: Matches, members: Sequence[Alignment]) -> np.ndarray:
    """(N, members) bool: who found each of the matches."""
    own = [member.matches for member in members]
    return np.column_stack([matches.among(m) | _near(matches, m, 1.5 * MERGE_PX) for m in own])


def pooled(parts: Sequence[Matches]) -> Matches:
    """All matches with their duplicates merged, the same in whatever order the `parts` come."""
    both = Matches.join([Matches.empty(), *parts])
    return merge(both[np.lexsort((both.scores, *both.points1.T, *both.points0.T))], Matches.empty())


def combine(members: Sequence[Alignment], rule: str) -> Alignment:
    """The members' alignments as one. Where some have found the scene, the rest take no part."""
    useful = (
        [m for m in members if m.verdict.related >= 0.5]
        or [m for m in members if len(m.pool)]
        or members[:1]
    )
    useful = sorted(
        useful, key=lambda m: (-m.verdict.confidence, -len(m.pool), m.pool.points1.sum())
    )
    useful = [m for m in useful if m.context.flipped == useful[0].context.flipped]
    if len(useful) == 1:
        return useful[0]
    pools, guided = [m.pool for m in useful], [m.guided for m in useful]
    if rule == "agree":
        reach = AGREE_REACH * np.hypot(*useful[0].context.problem.size0)
        others = [Matches.join([o.matches for o in useful if o is not m]) for m in useful]
        pools, guided = (
            [own[_near(own, rest, reach)] for own, rest in zip(parts, others, strict=True)]
            for parts in (pools, guided)
        )
    both = replace(useful[0], pool=pooled(pools), guided=pooled(guided))
    both = estimated(replace(both, geometry=None) if rule == "agree" else both)
    return both if rule in ("pool", "agree") else _averaged(both, useful, rule)


def _averaged(both: Alignment, members: Sequence[Alignment], rule: str) -> Alignment:
    """`both` with the average of the members' models, of the kind that its own is."""
    if both.geometry is None:
        return both
    frame = both.geometry.fit.model
    fits = [
        m.geometry.fit
        for m in members
        if m.geometry and m.accepted and type(m.geometry.fit.model) is type(frame)
    ]
    if not fits:
        return both
    weigh = {
        "average": lambda _: 1,
        "weighted": lambda fit: fit.inliers.sum(),
        "variance": lambda fit: 1 / (variance(fit, frame) + 1e-18),
    }[rule]
    matches = both.context.problem.weighed(both.matches, frame)
    weights = np.array([weigh(fit) for fit in fits])
    model = average_models([fit.model for fit in fits], weights, frame, matches[both.inliers])
    fit = replace(both.geometry.fit, model=model, errors=model.errors(matches))
    return judged(replace(both, geometry=replace(both.geometry, fit=fit)))
