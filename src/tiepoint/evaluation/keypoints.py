"""What happens before estimation: the matcher's ranking, the filter's decisions, the detector."""

from typing import Any

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Features
from tiepoint.core.transforms import determinants, inverses, jacobians, scales, transform
from tiepoint.evaluation.metrics import RIGHT_PX, confusion, match_errors, within
from tiepoint.evaluation.pairs import Case
from tiepoint.matchers.guided import nearest_points
from tiepoint.matchers.registry import resolve
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.attempts import best_turn
from tiepoint.pipeline.plan import Plan
from tiepoint.pipeline.prepare import prepare
from tiepoint.pipeline.views import ViewPair, first_view

REGION_PX = 30.0  # regions are compared as if the first had this radius (Mikolajczyk et al., 2005)
MAX_OVERLAP_ERROR = 0.5
STEPS = 30
ALL_KEYPOINTS = 4096
_DISC = np.mgrid[-1:1:21j, -1:1:21j].reshape(2, -1).T
_DISC = np.ascontiguousarray(_DISC[np.square(_DISC).sum(1) <= 1])


def regions(points: np.ndarray, frames: np.ndarray, H: np.ndarray) -> np.ndarray:
    """(N, 2, 3): the maps from the unit disc to keypoints' regions, carried over by `H`."""
    return np.dstack([jacobians(H, points) @ frames, transform(H, points)])


def overlap_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(N,): one less the intersection over the union, of `regions` row by row in one image."""
    gains = (REGION_PX / scales(first[:, :, :2]))[:, None, None]
    to_second = inverses(second[:, :, :2] * gains)
    shifts = np.einsum("nij,nj->ni", to_second, first[:, :, 2] - second[:, :, 2])
    shared = _inside(to_second @ (first[:, :, :2] * gains), shifts, _DISC)
    ratios = np.abs(determinants(second[:, :, :2]) / determinants(first[:, :, :2]))
    shared = np.minimum(shared, ratios)
    return 1 - shared / (1 + ratios - shared)


@kernel
def _inside(linear: np.ndarray, shifts: np.ndarray, disc: np.ndarray) -> np.ndarray:
    """The share of the unit disc that each affine map leaves within it."""
    shares = np.zeros(len(linear))
    for i in range(len(linear)):
        for x, y in disc:
            u, v = (
                linear[i, 0, 0] * x + linear[i, 0, 1] * y + shifts[i, 0],
                linear[i, 1, 0] * x + linear[i, 1, 1] * y + shifts[i, 1],
            )
            shares[i] += u * u + v * v <= 1 + 1e-9
    return shares / len(disc)


def matchable(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(N,): which of the regions `first` overlap one of `second` well enough to be its partner."""
    found = np.zeros(len(first), bool)
    sizes0, sizes1 = np.log(scales(first[:, :, :2])), np.log(scales(second[:, :, :2]))
    for start in range(0, len(first), 512):
        rows = np.s_[start : start + 512, None]
        near = (np.abs(first[:, 0, 2][rows] - second[:, 0, 2]) < REGION_PX) & (
            np.abs(first[:, 1, 2][rows] - second[:, 1, 2]) < REGION_PX
        )
        i, j = np.nonzero(near)
        i, j = (k[np.abs(sizes0[start + i] - sizes1[j]) < 0.4] for k in (i, j))
        found[start + i[overlap_errors(first[start + i], second[j]) < MAX_OVERLAP_ERROR]] = True
    return found


def precision_recall(
    scores: np.ndarray, right: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """At 30 equal steps from the highest score down. Recall is of `total` true partners."""
    accepted = scores >= np.linspace(scores.max(), scores.min(), STEPS)[:, None]
    hits = (accepted & right).sum(1)
    return hits / accepted.sum(1), hits / max(total, 1)


def average_precision(precision: np.ndarray, recall: np.ndarray) -> float:
    """The area under the curve by trapezoids, from zero recall, in percent."""
    return float(100 * np.trapezoid(np.append(precision[0], precision), np.append(0, recall)))


def detector_criteria(
    first: Features, second: Features, H: np.ndarray, size1: tuple[int, int], errors: np.ndarray
) -> dict[str, float | None]:
    """Those of Hammoud et al. `errors` are the px by which each tracked keypoint misses."""
    there = transform(H, first.points)
    seen = there[within(there, size1)]
    return {
        "tracked": 100 * float((errors < RIGHT_PX).sum()) / max(len(seen), 1),
        "tracking_error": float(errors.mean())
        if len(errors) and np.isfinite(errors).all()
        else None,
        "count_deviation": 100 * abs(len(first) - len(second)) / len(first),
        "detection_error": float(nearest_points(seen, second.points)[1].mean())
        if len(seen)
        else None,
    }


def inspect(case: Case, plan: Plan, *problem: Any) -> dict[str, Any]:
    """Measures of one matcher on the first pair of views, with no further search or refinement."""
    matcher = (plan.members or resolve("net", plan.weights))[0].matcher
    context = plan.context(prepare(case.images[0]), prepare(case.images[1]), *problem)
    views = first_view(context.first, matcher), first_view(context.second, matcher)
    H = case.truth.H
    found: dict[str, Any] = {}
    if not all(spec.renderable for spec in views):
        return found
    with context.timed("detect"):
        for spec in views:
            spec.describe(matcher)
    pair = ViewPair(*views)
    pair = pair if matcher.invariant else best_turn(Alignment(context), matcher, pair)[1]
    detecting, context.seconds["match"], context.seconds["filter"] = context.seconds["detect"], 0, 0
    finding = context.find(matcher, pair, ALL_KEYPOINTS)
    proposals, kept = finding.proposals.matches, finding.matches
    right = match_errors(proposals.points0, proposals.points1, case.truth) < RIGHT_PX
    chosen = proposals.among(kept)
    found |= {
        "confusion": confusion(right, chosen),
        "frame_ms": 500 * detecting,
        "match_ms": 1000 * context.seconds["match"],
        "filter_ms": 1000 * context.seconds["filter"],
    }
    if finding.proposals.features is None:
        return found
    first, second = finding.proposals.features()
    found |= {
        "keypoints": (len(first) + len(second)) / 2,
        "keypoint_us": 1e6 * detecting / (len(first) + len(second)),
    }
    if H is not None and len(proposals):
        found |= detector_criteria(
            first,
            second,
            H,
            context.second.size,
            match_errors(kept.points0, kept.points1, case.truth),
        )
        asked = (
            first[nearest_points(proposals.points0, first.points)[0]]
            if len(proposals) != len(first)
            else first
        )
        ours = regions(asked.points, asked.frames, H)
        partners = np.dstack([proposals.affines @ asked.frames, proposals.points1])
        seen = within(ours[:, :, 2], context.second.size)
        everyone = regions(first.points, first.frames, H)
        total = matchable(
            everyone[within(everyone[:, :, 2], context.second.size)],
            np.dstack([second.frames, second.points]),
        ).sum()
        if seen.any():
            hits = overlap_errors(ours[seen], partners[seen]) < MAX_OVERLAP_ERROR
            precision, recall = precision_recall(
                proposals.scores[seen], hits, int(max(total, hits.sum()))
            )
            found |= {
                "ap": average_precision(precision, recall),
                "precisions": precision.tolist(),
                "recalls": recall.tolist(),
            }
    return found
