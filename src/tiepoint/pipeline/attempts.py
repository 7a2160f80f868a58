"""The ways of looking for matches. Each takes an alignment and a matcher to a new alignment.

An attempt says which views to match. `policy` says when it is worth making.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress, product

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import angles, inverses, transform
from tiepoint.geometry.rivals import cell_side, qualities, typical_zoom
from tiepoint.matchers.base import Matcher
from tiepoint.pipeline.alignment import SCENE_AGREEMENT, Alignment, estimated, extended, uncovered
from tiepoint.pipeline.context import Context, strength
from tiepoint.pipeline.evidence import most_reliable
from tiepoint.pipeline.growth import grow
from tiepoint.pipeline.pooling import merge
from tiepoint.pipeline.views import (
    ViewPair,
    ViewSpec,
    first_view,
    overall_map,
    overlap_views,
    predicted_map,
    standard_view,
)

Attempt = Callable[[Alignment, Matcher], Alignment]

KEYPOINTS = 1536
SURVEY_KEYPOINTS = 768
OVERLAP_KEYPOINTS = 2048
LOW_ZOOM, LOW_KEYPOINTS, LOW_MATCHES = 0.62, 640, 240
# Strengths of a pair of views: above chance; and so high that no other turn could be the right one.
MIN_STRENGTH, CLEAR_STRENGTH = 3.5, 100
STRENGTH_PER_CELL = 0.3  # a survey that is weaker than this leads to no better alignment
MIRROR_BENEFIT = 2  # small views favour the nearer viewpoint, which a false twin may have
QUICK_MIN_STRENGTH, QUICK_CLEAR_STRENGTH = 5, 15
# Zoom, tilt and axis. Walls and floors in upright pictures are foreshortened along x or y.
SLANTS = ((1, 1, 0), (1.2, 3.5, 0), (1.2, 3.5, 90), (0.6, 5, 0), (0.6, 5, 90))
# With such a chance of one scene, and so many cells that align, only the views within so many
# degrees of the nearest to their turn are worth a survey.
TURN_PROBABILITY, TURN_CELLS, TURN_SLACK_DEG = 0.9, 20, 20
MIRROR_ZOOM, MIRROR_KEYPOINTS = 0.4, 256  # for a first glance
MIN_GUIDES, MAX_GUIDES = 6, 200
GROWN_RELIABILITY, GROWN_RINGS = 0.45, 6
PLANES, FLAT_AGREEMENT, FLAT_SLACK = 4, 0.8, 0.08
NEW_MAP = 0.3  # a relative change of the local map at which the network begins to lose matches
MIN_SURFACE_VOTES = 2.0  # summed reliabilities
SAME_MAP = 0.12  # the network tolerates far more, so matching again would find the same points


def _strengths(
    alignment: Alignment, matcher: Matcher, pairs: Sequence[ViewPair], limit: int
) -> tuple[Alignment, list[float]]:
    """Each pair's strength; and the alignment, noting any overlay that they showed."""
    strengths = []
    for found in alignment.context.survey(matcher, pairs, limit):
        alignment, matches = uncovered(alignment, found)
        strengths.append(strength(matches))
    return alignment, strengths


def _matched(alignment: Alignment, matcher: Matcher, pair: ViewPair, limit: int) -> Alignment:
    return extended(alignment, alignment.context.find(matcher, pair, limit))


def _quarter_turned(views: Iterable[tuple[ViewSpec, ViewSpec]]) -> list[ViewPair]:
    pairs = (ViewPair(*pair, turns) for pair, turns in product(views, range(4)))
    return [pair for pair in pairs if pair.renderable]


def known_turn(alignment: Alignment) -> float | None:
    """The radians by which image 1 is turned, once the matches are surely of one scene."""
    verdict = alignment.verdict
    if verdict.related < TURN_PROBABILITY or verdict.evidence.aligned_cells < TURN_CELLS:
        return None
    return float(angles(overall_map(most_reliable(alignment.matches[alignment.inliers]))[:2, :2]))


def _best_of(
    alignment: Alignment,
    matcher: Matcher,
    views: Iterable[tuple[ViewSpec, ViewSpec]],
    limit: int,
    least: float = MIN_STRENGTH,
) -> Alignment:
    """Survey pairs of views with `limit` keypoints, under each quarter turn that is still possible,
    and follow up the best if its strength is at `least` this."""
    pairs = _quarter_turned(views)
    if pairs and (known := known_turn(alignment)) is not None:
        turns = angles(np.array([pair.linear for pair in pairs]))
        off = np.degrees(np.arccos(np.cos(turns - known)))
        pairs = list(compress(pairs, off < off.min() + TURN_SLACK_DEG))
    alignment, strengths = _strengths(alignment, matcher, pairs, limit)
    if max(strengths, default=0) < least:
        return alignment
    best = pairs[np.argmax(strengths)]
    return rematch(_matched(alignment, matcher, best, 2 * KEYPOINTS), matcher)


def best_turn(
    alignment: Alignment, matcher: Matcher, pair: ViewPair, margin: float = 0
) -> tuple[Alignment, ViewPair]:
    """`pair` under the quarter turn that matches best, if that is by `margin` better than none."""
    pairs = [replace(pair, turns=turns) for turns in range(4)]
    alignment, strengths = _strengths(alignment, matcher, pairs, SURVEY_KEYPOINTS)
    return alignment, pairs[np.argmax(strengths)] if max(strengths) > strengths[
        0
    ] + margin else pair


def predicted_overlap(alignment: Alignment, matcher: Matcher) -> Alignment:
    """The overlap that the prior predicts, brought to one scale, angle and tilt."""
    context = alignment.context
    assert context.problem.prior is not None
    to_second = predicted_map(context.problem.prior.H, *context.images)
    return _overlap(alignment, matcher, to_second, 1)


def low_resolution(alignment: Alignment, matcher: Matcher) -> Alignment:
    """Small views and few points, which is enough for most upright pairs."""
    first, second = alignment.context.images
    pair = ViewPair(standard_view(first, LOW_ZOOM), standard_view(second, LOW_ZOOM))
    if not pair.renderable:
        return alignment
    found = alignment.context.find(matcher, pair, LOW_KEYPOINTS)
    if len(found.matches) < LOW_MATCHES // 4:
        return alignment
    unguided = replace(found, proposals=replace(found.proposals, features=None))
    return extended(alignment, unguided, LOW_MATCHES)


def quarter_turns(alignment: Alignment, matcher: Matcher) -> Alignment:
    """The two images as they are, or under the quarter turn that matches best."""
    context = alignment.context
    pair = ViewPair(first_view(context.first, matcher), first_view(context.second, matcher))
    if not pair.renderable:
        return alignment
    if matcher.view_selector:
        alignment, pair = best_turn(alignment, matcher, pair, MIN_STRENGTH)
        return _matched(alignment, matcher, pair, KEYPOINTS)
    best = context.find(matcher, pair, KEYPOINTS)
    alignment, matches = uncovered(alignment, best.matches)
    if strength(matches) < CLEAR_STRENGTH and not matcher.invariant:
        alignment, pair = best_turn(alignment, matcher, pair)
    if pair.turns:
        turned = context.find(matcher, pair, KEYPOINTS)
        if strength(uncovered(alignment, turned.matches)[1]) > strength(matches):
            best = turned
    return extended(alignment, best)


def quick_rotations(alignment: Alignment, matcher: Matcher) -> Alignment:
    """Every eighth of a turn, giving up before any costly step if none stands out."""
    first = standard_view(alignment.context.first)
    seconds = [standard_view(alignment.context.second, 1, degrees) for degrees in (0, 45)]
    pairs = [ViewPair(first, second, turns) for second, turns in product(seconds, range(4))]
    if matcher.invariant or not all(pair.renderable for pair in pairs):
        return quarter_turns(alignment, matcher)
    alignment, strengths = _strengths(alignment, matcher, pairs[:1], SURVEY_KEYPOINTS)
    if strengths[0] < QUICK_CLEAR_STRENGTH:
        alignment, others = _strengths(alignment, matcher, pairs[1:], SURVEY_KEYPOINTS)
        strengths += others
    if max(strengths) < QUICK_MIN_STRENGTH:
        return alignment
    return _matched(alignment, matcher, pairs[np.argmax(strengths)], KEYPOINTS)


def rotations(alignment: Alignment, matcher: Matcher, degrees: Sequence[float]) -> Alignment:
    """With the second image turned by each of `degrees`."""
    return _best_of(alignment, matcher, _turned_views(alignment.context, degrees), SURVEY_KEYPOINTS)


def scale_gaps(
    alignment: Alignment, matcher: Matcher, larger: float, smaller: Sequence[float], limit: int
) -> Alignment:
    """One image at the zoom `larger` and the other at each of `smaller`, in either order."""
    first, second = alignment.context.images
    whole0, whole1 = standard_view(first, larger), standard_view(second, larger)
    views = []
    for zoom, degrees in product(smaller, (0, 45)):
        views.append((standard_view(first, zoom, degrees), whole1))
        views.append((whole0, standard_view(second, zoom, degrees)))
    return _best_of(alignment, matcher, views, limit)


def tilted(
    alignment: Alignment, matcher: Matcher, tilt: float, directions: int, zoom: float
) -> Alignment:
    """One image squeezed by `tilt` along so many `directions`, as by a slant (ASIFT)."""
    first, second = images = alignment.context.images
    views = []
    for axis in np.arange(directions) * 180 / directions:
        # Turned with the squeeze, so that the view has little empty canvas.
        slanted = [standard_view(image, zoom * tilt**0.25, -axis, tilt, axis) for image in images]
        for degrees in (0, 45):
            views.append((slanted[0], standard_view(second, 1, degrees)))
            views.append((standard_view(first, 1, degrees), slanted[1]))
    return _best_of(alignment, matcher, views, KEYPOINTS)


def slanted(alignment: Alignment, matcher: Matcher) -> Alignment:
    """Each image as it is and squeezed along several axes, in every pairing: a slant that is too
    steep for one image to undo is shared between the two."""
    firsts, seconds = (
        [standard_view(image, zoom, 0, tilt, axis) for zoom, tilt, axis in SLANTS]
        for image in alignment.context.images
    )
    return _best_of(alignment, matcher, list(product(firsts, seconds))[1:], SURVEY_KEYPOINTS)


def _turned_views(
    context: Context, degrees: Sequence[float], zoom: float = 1
) -> list[tuple[ViewSpec, ViewSpec]]:
    first = standard_view(context.first, zoom)
    return [(first, standard_view(context.second, zoom, angle)) for angle in degrees]


def _afresh(
    alignment: Alignment, matcher: Matcher, context: Context, degrees: Sequence[float] = (0, 45)
) -> Alignment:
    """A new alignment, of other versions of the images, if those could do better."""
    fresh = Alignment(context, overlay=alignment.overlay)
    if matcher.invariant:
        return quarter_turns(fresh, matcher)
    evidence = alignment.verdict.evidence
    support = min(evidence.support, evidence.aligned_cells)
    least = MIN_STRENGTH + max(support, STRENGTH_PER_CELL * evidence.aligned_cells)
    return _best_of(fresh, matcher, _turned_views(context, degrees), SURVEY_KEYPOINTS, least)


def reversed_contrast(alignment: Alignment, matcher: Matcher) -> Alignment:
    """With one image's negative, as between some bands, where no patch would align."""
    context = alignment.context
    negative = replace(context, first=context.first.negative(), inverted=not context.inverted)
    return _afresh(alignment, matcher, negative)


def mirrored(alignment: Alignment, matcher: Matcher) -> Alignment:
    """With the second image's mirror image."""
    context, degrees = alignment.context, [0.0, 45.0]
    flipped, turn = context.flipping(), known_turn(alignment)
    if alignment.verdict.confidence > 0.5 and turn is not None and not matcher.invariant:
        # Only a symmetric scene matches its mirror image, and then at the same slant.
        degrees = [degrees[round(4 * turn / np.pi) % 2]]
        strong, pair = _glance(flipped, matcher, degrees)
        posed = alignment.verdict.evidence.posed
        strong *= 1 if posed else MIRROR_BENEFIT
        if strong < QUICK_CLEAR_STRENGTH or strong < _glance(context, matcher, degrees)[0]:
            return alignment
        if posed:
            rough = _matched(Alignment(flipped), matcher, pair, MIRROR_KEYPOINTS)
            if not mirror_aligns_more(rough, alignment):
                return alignment
    return _afresh(replace(alignment, overlay=None), matcher, flipped, degrees)


def mirror_aligns_more(rival: Alignment, current: Alignment) -> bool:
    """A symmetric building from the left looks like its mirror image from the right, but for its
    details. Calibrated photos are seldom mirrored, so to displace a sure pose a mirror image must
    align half of what that does not."""
    theirs, ours = rival.verdict.evidence, current.verdict.evidence
    if current.overlay is not None:  # a frame is its own mirror image
        return theirs.agreement > SCENE_AGREEMENT
    if not ours.posed:
        return theirs.nearby >= ours.nearby
    gain = current.verdict.confidence * (1 - ours.agreement) / 2
    return theirs.agreement > ours.agreement + gain


def _glance(context: Context, matcher: Matcher, degrees: Sequence[float]) -> tuple[float, ViewPair]:
    """The strength of small views under their best turn, and those views."""
    views = _turned_views(context, degrees, MIRROR_ZOOM)
    pairs = _quarter_turned(views)
    strengths = map(strength, context.survey(matcher, pairs, MIRROR_KEYPOINTS))
    found = zip(strengths, pairs, strict=True)
    return max(found, key=lambda own: own[0], default=(0, ViewPair(*views[0])))


def uncleaned(alignment: Alignment, matcher: Matcher) -> Alignment:
    """Without removing impulses and stripes, since fine dots and lines may have been the scene."""
    first, second = (image.uncleaned() for image in alignment.context.images)
    return _afresh(alignment, matcher, replace(alignment.context, first=first, second=second))


def rematch(alignment: Alignment, matcher: Matcher, zoom: float = 1) -> Alignment:
    """The overlap that the matches so far imply, at `zoom` times the usual resolution."""
    inliers = alignment.matches[alignment.inliers]
    guides = most_reliable(inliers if len(inliers) >= MIN_GUIDES else alignment.pool)
    if len(guides) < MIN_GUIDES or matcher.invariant:
        return alignment
    return _overlap(alignment, matcher, overall_map(guides), zoom)


def grown(alignment: Alignment, _: Matcher) -> Alignment:
    """Matches at every corner that can be reached from those of the geometry, and of its rivals.

    A true match has neighbours that align as well as it does, all the way across its surface.
    """
    context, geometry, matches = alignment.context, alignment.geometry, alignment.matches
    if geometry is None:
        return alignment

    def verified(guesses: Matches) -> Matches:
        found = context.assess(guesses[context.second.shows(guesses.points1)], guided=True)
        return found[(found.reliabilities > GROWN_RELIABILITY) & (found.correlations > 0)]

    side = cell_side(matches, context.first.size, context.second.size) / typical_zoom(matches)
    guided, unclaimed = alignment.guided, qualities(matches) > GROWN_RELIABILITY
    for fit in (geometry.fit, *geometry.rivals):
        seeds = matches[unclaimed & fit.inliers]
        unclaimed = unclaimed & ~fit.inliers
        seeds = seeds[np.argsort(seeds.reliabilities, kind="stable")]  # a cell keeps its last
        guided = merge(guided, grow(context.first, seeds, side, verified, GROWN_RINGS))
    return estimated(replace(alignment, guided=guided))


def flattened(alignment: Alignment, _: Matcher) -> Alignment:
    """A plane in place of an F, if it aligns nearly all of its own overlap, and as much as F does.

    Repeats give an F more matches than the truth has: each fits somewhere along its line.
    """
    context, needed = alignment.context, alignment.verdict.evidence.agreement - FLAT_SLACK
    flat = replace(alignment, context=replace(context, problem=replace(context.problem, flat=True)))
    for _plane in range(PLANES):
        flat = estimated(replace(flat, geometry=None))
        if not flat.verdict.evidence.support:
            break
        if flat.verdict.evidence.agreement > max(FLAT_AGREEMENT, needed):
            return replace(estimated(_within_overlap(flat)), context=context)
        pooled, guided = np.split(~flat.inliers, [len(flat.pool)])
        flat = replace(flat, pool=flat.pool[pooled], guided=flat.guided[guided])
    return alignment


def _within_overlap(flat: Alignment) -> Alignment:
    """Without the matches that lie wholly outside its plane's overlap, which that has refuted."""
    assert flat.geometry is not None
    H, (first, second) = flat.geometry.fit.model.matrix, flat.context.images
    pool, guided = (
        own[
            second.shows(transform(H, own.points0))
            | first.shows(transform(np.linalg.pinv(H), own.points1))
        ]
        for own in (flat.pool, flat.guided)
    )
    return replace(flat, pool=pool, guided=guided)


def other_surface(alignment: Alignment, matcher: Matcher) -> Alignment:
    """The overlap under the local affine map of reliable matches that no view has suited yet.

    Those lie on a surface of another slant or distance, or belong to a rival.
    """
    guides = most_reliable(alignment.matches)
    guides = guides[:: 1 + len(guides) // MAX_GUIDES]
    if len(guides) < MIN_GUIDES or matcher.invariant:
        return alignment

    def differences(linears: np.ndarray) -> np.ndarray:
        """(M, N): between each of (M, 2, 2) maps and each guide's."""
        relative = guides.affines.reshape(-1, 2) @ inverses(linears)
        return np.abs(relative.reshape(len(linears), -1, 4) - [1, 0, 0, 1]).max(2)

    tried = [to_second[:2, :2] for *_, to_second in alignment.rematched]
    fresh = differences(np.array(tried or [np.eye(2)])).min(0) > NEW_MAP
    alike = (differences(guides.affines) < NEW_MAP) * (fresh * qualities(guides))
    votes = alike.sum(1) * fresh
    if votes.max() < MIN_SURFACE_VOTES:
        return alignment
    return _overlap(alignment, matcher, overall_map(guides[alike[votes.argmax()] > 0]), 1)


def _overlap(
    alignment: Alignment, matcher: Matcher, to_second: np.ndarray, zoom: float
) -> Alignment:
    """The overlap under the affine 3×3 map `to_second`, unless it has been matched so already."""
    if not np.linalg.det(to_second) > 0:
        return alignment
    for *how, earlier in alignment.rematched:
        change = np.linalg.solve(earlier[:2, :2], to_second[:2, :2]) - np.eye(2)
        if how == [matcher, zoom] and np.abs(change).max() < SAME_MAP:
            return alignment
    alignment = replace(alignment, rematched=(*alignment.rematched, (matcher, zoom, to_second)))
    pair = ViewPair(*overlap_views(*alignment.context.images, to_second, zoom))
    if not pair.renderable:
        return alignment
    return _matched(alignment, matcher, pair, round(OVERLAP_KEYPOINTS * zoom))
