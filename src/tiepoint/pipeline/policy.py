"""Presets, as data: which attempts to make, when each is worth making, and when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tiepoint.matchers.base import Matcher
from tiepoint.pipeline import attempts
from tiepoint.pipeline.alignment import Alignment

Condition = Callable[[Alignment, Matcher], bool]

# Probabilities that the images show one scene.
MIN_OVERLAP_PROBABILITY = 0.05  # below this, looking closer at the same overlap finds nothing
PROBABLE, NEARLY_SURE = 0.5, 0.9
# Cells of the image that hold an aligned inlier.
LOCATED_CELLS = 30  # chance never fills so many, so the turn and zoom are known
LOCATED_SHARE = 0.4  # of aligned matches; fewer inliers suggest that the views were the wrong ones
NOISY_SIGMA = 0.05  # from here, noise drowns SIFT's fine detail and begins to hide keypoints
# Other versions of the images must do this much better, or the plain ones are kept.
RIVAL_FACTOR, RIVAL_SUPPORT = 1.4, 4
# Shares of the overlap that align. A symmetric scene seldom gives more against its mirror image
# than the first; and than the second if it is flat, or if its inliers are under MIRROR_SHARE.
MIRROR_AGREEMENT, SUSPECT_AGREEMENT, MIRROR_SHARE = 0.45, 0.85, 0.8
CONTESTED_SHARE = 0.05  # of the support; less comes about by chance
SECOND_OPINION = 0.8  # above this confidence, spot's coarser matches only cost precision
CHANCE_NEARBY = 0.05  # of the places next to an inlier, so many align by chance
REPEATS_SHARE = 0.88  # of aligned matches; repeats always leave an F with fewer inliers
FIRM_SHARE = 0.5  # of aligned matches; with fewer inliers, another geometry may hide in the rest


def has_prior(alignment: Alignment, _: Matcher) -> bool:
    return alignment.context.problem.prior is not None


def quick_matcher(_: Alignment, matcher: Matcher) -> bool:
    """Whether the matcher is one of keypoints that gains from smaller views."""
    return not (matcher.invariant or matcher.view_selector)


def slow_matcher(_: Alignment, matcher: Matcher) -> bool:
    return matcher.view_selector is not None


def rematched(alignment: Alignment, _: Matcher) -> bool:
    return bool(alignment.rematched)


def lost(alignment: Alignment, matcher: Matcher) -> bool:
    """Whether the turn and zoom between the images are still unknown, and matter."""
    verdict, evidence = alignment.verdict, alignment.verdict.evidence
    located = evidence.aligned_cells >= LOCATED_CELLS and evidence.share > LOCATED_SHARE
    return not (matcher.invariant or (located and verdict.related >= PROBABLE))


def turn_unknown(alignment: Alignment, _: Matcher) -> bool:
    return attempts.known_turn(alignment) is None


def few_align(alignment: Alignment, _: Matcher) -> bool:
    evidence = alignment.verdict.evidence
    return evidence.aligned_cells < LOCATED_CELLS or evidence.nearby < CHANCE_NEARBY


def may_be_mirrored(alignment: Alignment, _: Matcher) -> bool:
    """Whether so little of the overlap aligns that a mirror image could do clearly better."""
    context, evidence = alignment.context, alignment.verdict.evidence
    suspect = evidence.planar or evidence.share < MIRROR_SHARE
    enough = SUSPECT_AGREEMENT if suspect else MIRROR_AGREEMENT
    return context.problem.prior is None and (evidence.agreement < enough or not alignment.accepted)


def may_be_flat(alignment: Alignment, _: Matcher) -> bool:
    """Whether an F was chosen freely, and leaves as many matches unexplained as repeats do."""
    geometry, free = alignment.geometry, alignment.context.problem.model == "auto"
    chosen = free and geometry is not None and geometry.fit.model.name == "fundamental"
    return chosen and alignment.verdict.evidence.share < REPEATS_SHARE


def doubtful(alignment: Alignment, _: Matcher) -> bool:
    return alignment.verdict.confidence < NEARLY_SURE


def contested(alignment: Alignment, _: Matcher) -> bool:
    """Whether a rival has partners of its own. Growth cannot tell apart those that share all."""
    return alignment.verdict.evidence.contested > CONTESTED_SHARE


def cleaned(alignment: Alignment, _: Matcher) -> bool:
    """Whether impulses or stripes were removed from either image."""
    return any(image.uncleaned() is not image for image in alignment.context.images)


def may_overlap(alignment: Alignment, _: Matcher) -> bool:
    return alignment.verdict.related > MIN_OVERLAP_PROBABILITY


def overlap_doubtful(alignment: Alignment, _: Matcher) -> bool:
    return alignment.verdict.related < NEARLY_SURE


def overlap_unlikely(alignment: Alignment, _: Matcher) -> bool:
    return alignment.verdict.related < PROBABLE


def noisy(alignment: Alignment, _: Matcher) -> bool:
    return alignment.context.noise_sigma >= NOISY_SIGMA


def sharp(alignment: Alignment, matcher: Matcher) -> bool:
    return not noisy(alignment, matcher)


def needs_second_opinion(alignment: Alignment, matcher: Matcher) -> bool:
    """Whether a matcher that needs no keypoints could confirm the answer, or find a rival."""
    return noisy(alignment, matcher) or alignment.verdict.confidence < SECOND_OPINION


def replaces(rival: Alignment, current: Alignment) -> bool:
    """Whether to go on with an alignment of other versions of the images."""
    theirs, ours = rival.verdict.evidence, current.verdict.evidence
    better = theirs.support > RIVAL_FACTOR * ours.support + RIVAL_SUPPORT
    explained = current.verdict.related > PROBABLE or current.overlay is not None
    if rival.context.mirrored != current.context.mirrored and explained:
        better &= attempts.mirror_aligns_more(rival, current)
    return better and rival.verdict.related > max(
        PROBABLE, min(current.verdict.related, NEARLY_SURE)
    )


@dataclass(frozen=True)
class Step:
    """An `attempt` with the matcher `method`, made only if all conditions in `when` hold."""

    name: str
    attempt: attempts.Attempt
    when: tuple[Condition, ...] = ()
    method: str = "net"


@dataclass(frozen=True)
class Stop:
    """One way to be good enough: aligned inliers fill `cells`, the model's `standard_error` is
    below this share of what would make it wrong, it has this `lead` over any rival, the verdict
    has more than `confidence`, and all conditions in `when` hold."""

    cells: int
    standard_error: float
    lead: float = 0.1
    confidence: float = NEARLY_SURE
    when: tuple[Condition, ...] = ()

    def reached(self, alignment: Alignment, matcher: Matcher) -> bool:
        """Whether the search can end with this alignment, after a step with this matcher."""
        evidence = alignment.verdict.evidence
        return (
            evidence.aligned_cells >= self.cells
            and evidence.standard_error < self.standard_error
            and evidence.share > FIRM_SHARE
            and evidence.lead > self.lead
            and alignment.verdict.confidence > self.confidence
            and alignment.accepted
            and all(holds(alignment, matcher) for holds in self.when)
        )


@dataclass(frozen=True)
class Preset:
    """`steps`, cheapest first, until any of the `stops` is reached; and then the `checks`."""

    steps: tuple[Step, ...]
    stops: tuple[Stop, ...]
    checks: tuple[Step, ...] = ()


_PRIOR = Step("predicted_overlap", attempts.predicted_overlap, (has_prior,))
_QUARTER_TURNS = Step("quarter_turns", attempts.quarter_turns)
_REMATCH = Step("rematch", attempts.rematch)
_ROTATED = Step("rotated_45", partial(attempts.rotations, degrees=(45,)), (lost, turn_unknown))
_SCALE_GAPS = Step(
    "scale_gaps", partial(attempts.scale_gaps, larger=1, smaller=(0.5, 0.25), limit=1536), (lost,)
)
_UPSCALED = Step("overlap_upscaled", partial(attempts.rematch, zoom=1.5), (may_overlap,))
_MIRRORED = Step("mirrored", attempts.mirrored, (may_be_mirrored,))
_FLATTENED = Step("flattened", attempts.flattened, (may_be_flat, may_overlap))
_CHECKS = (_FLATTENED, _MIRRORED)
_DEFAULT = (
    _PRIOR,
    _QUARTER_TURNS,
    _REMATCH,
    _ROTATED,
    Step("uncleaned", attempts.uncleaned, (few_align, cleaned)),
    _SCALE_GAPS,
    Step("other_surface", attempts.other_surface, (may_overlap,)),
    Step("reversed_contrast", attempts.reversed_contrast, (few_align,)),
    Step("slanted", attempts.slanted, (lost, overlap_doubtful)),
    Step(
        "wide_scale_gaps",
        partial(attempts.scale_gaps, larger=1.8, smaller=(0.45, 0.25), limit=4096),
        (lost, overlap_doubtful),
    ),
    Step("other_surface", attempts.other_surface, (may_overlap, overlap_doubtful)),
    replace(_UPSCALED, when=(may_overlap, sharp)),
    Step("spot", attempts.quarter_turns, (noisy, may_overlap, overlap_unlikely), "spot"),
    Step("spot_rematch", attempts.rematch, (may_overlap, needs_second_opinion), "spot"),
    Step("rematch", attempts.rematch, (may_overlap,)),
    Step("grown", attempts.grown, (may_overlap, contested)),
)
_TILTS = tuple(
    Step("tilted", partial(attempts.tilted, tilt=tilt, directions=count, zoom=zoom), (lost,))
    for tilt, count in ((2.2, 4), (4, 8), (7, 12), (13, 20))
    for zoom in (1, 0.5, 0.25)
)
_LOW = Step("low_resolution", attempts.low_resolution, (quick_matcher,))

_PRECISE = Stop(100, 0.02)
# Matches everywhere, as between video frames: what error is left comes from the short baseline.
_COVERED = Stop(250, 0.1, lead=0, confidence=0)
# Views that suit the overlap have been matched and no rival is near, so others would add little.
_UNRIVALLED = Stop(30, 0.2, lead=0.3, when=(rematched,))

PRESETS = {
    "fast": Preset(
        (_PRIOR, _LOW, _QUARTER_TURNS, _REMATCH, _ROTATED, _SCALE_GAPS),
        (Stop(18, 0.3, confidence=0.7),),
        (
            _FLATTENED,
            replace(_MIRRORED, when=(may_be_mirrored, doubtful)),
        ),
    ),
    "default": Preset(
        _DEFAULT,
        (_PRECISE, _COVERED, _UNRIVALLED, Stop(60, 0.035, when=(slow_matcher,))),
        _CHECKS,
    ),
    "best": Preset((*_DEFAULT, *_TILTS, _REMATCH, _UPSCALED), (Stop(200, 0.005),), _CHECKS),
}
# For screening the pairs of a collection, of which most are easy or hopeless.
SCREEN = Preset((Step("quick_rotations", attempts.quick_rotations),), (Stop(30, 0.15),))
