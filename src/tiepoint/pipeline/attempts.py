"""The ways of looking for matches. Each does nothing where it cannot help."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from tiepoint.core.transforms import scales
from tiepoint.matchers.base import Matcher
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.search import Search, ViewPair, strength
from tiepoint.pipeline.views import ViewSpec, overall_map, overlap_views, standard_view

Attempt = Callable[[Search, Matcher], None]

KEYPOINTS = 1536
PROBE_KEYPOINTS = 768
GLIMPSE_ZOOM, GLIMPSE_KEYPOINTS, GLIMPSE_MATCHES = 0.62, 640, 240
INVARIANT_ZOOM = 1.5  # SIFT and ORB find their own scales, and need the finest
CLEAR_STRENGTH = 100
MIN_STRENGTH = 3.5
GLANCE_TRACE, GLANCE_CLEAR = 5, 15  # strengths
MIN_GUIDES = 6
TILTS = ((2.2, 4), (4, 8), (7, 12), (13, 20))  # each with its number of directions
NOISY_SIGMA = 0.05
SAME_MAP = 0.12
TRACE = 0.05  # the probability of one scene below which costly attempts are not worth making


def _best_of(
    search: Search, matcher: Matcher, views: Iterable[tuple[ViewSpec, ViewSpec]], limit: int
) -> None:
    """Try each pair of views under all quarter turns with `limit` keypoints; follow up the best."""
    usable = [pair for pair in views if all(spec.renderable for spec in pair)]
    probes = [ViewPair(*pair, turns) for pair, turns in product(usable, range(4))]
    strengths = search.survey(matcher, probes, limit)
    if max(strengths, default=0) >= MIN_STRENGTH:
        search.add(search.find(matcher, probes[np.argmax(strengths)], 2 * KEYPOINTS))
        rematch(search, matcher)


def _lost(search: Search, matcher: Matcher) -> bool:
    """Whether the turn and zoom between the images are still unknown, and matter."""
    evidence = search.verdict.evidence
    found = evidence.aligned_places >= 30 and evidence.share > 0.4 and search.verdict.related >= 0.5
    return not (matcher.invariant or found)


def _noisy(search: Search) -> bool:
    return max(image.noise_sigma for image in search.images) >= NOISY_SIGMA


def first_view(image: Prepared, matcher: Matcher) -> ViewSpec:
    """The view that every search begins with."""
    usual = standard_view(image)
    if not matcher.invariant:
        return usual
    # Small images are enlarged already, and more would cost much and add nothing.
    return standard_view(image, max(1, INVARIANT_ZOOM / max(1, float(scales(usual.linear)))))


def glimpse(search: Search, matcher: Matcher) -> None:
    """Small views and few points, which is enough for most upright pairs."""
    views = standard_view(search.first, GLIMPSE_ZOOM), standard_view(search.second, GLIMPSE_ZOOM)
    if not (matcher.invariant or matcher.view_selector) and all(spec.renderable for spec in views):
        found = search.find(matcher, ViewPair(*views), GLIMPSE_KEYPOINTS)
        if len(found.matches) >= GLIMPSE_MATCHES // 4:
            search.add(
                replace(found, proposals=replace(found.proposals, features=None)), GLIMPSE_MATCHES
            )


def best_turns(
    search: Search, matcher: Matcher, views: tuple[ViewSpec, ViewSpec], margin: float = 0
) -> int:
    """The quarter turns of the second view that match best, if by `margin` better than none."""
    strengths = search.survey(
        matcher, [ViewPair(*views, turns) for turns in range(4)], PROBE_KEYPOINTS
    )
    return int(np.argmax(strengths)) if max(strengths) > strengths[0] + margin else 0


def upright(search: Search, matcher: Matcher) -> None:
    """The two images as they are, or under the quarter turn that matches best."""
    views = first_view(search.first, matcher), first_view(search.second, matcher)
    if not all(spec.renderable for spec in views):
        return
    if matcher.view_selector:
        turns = best_turns(search, matcher, views, MIN_STRENGTH)
        search.add(search.find(matcher, ViewPair(*views, turns), KEYPOINTS))
        return
    best = search.find(matcher, ViewPair(*views), KEYPOINTS)
    doubtful = strength(best.matches) < CLEAR_STRENGTH and not matcher.invariant
    if doubtful and (turns := best_turns(search, matcher, views)):
        turned = search.find(matcher, ViewPair(*views, turns), KEYPOINTS)
        best = max(best, turned, key=lambda finding: strength(finding.matches))
    search.add(best)


def glance(search: Search, matcher: Matcher) -> None:
    """`upright` and `diagonal` at once, giving up before any costly step if there is no trace."""
    first = standard_view(search.first)
    seconds = [standard_view(search.second, 1, degrees) for degrees in (0, 45)]
    if matcher.invariant or not all(spec.renderable for spec in (first, *seconds)):
        return upright(search, matcher)
    probes = [ViewPair(first, second, turns) for second, turns in product(seconds, range(4))]
    strengths = search.survey(matcher, probes[:1], PROBE_KEYPOINTS)
    if strengths[0] < GLANCE_CLEAR:
        strengths += search.survey(matcher, probes[1:], PROBE_KEYPOINTS)
    if max(strengths) >= GLANCE_TRACE:
        search.add(search.find(matcher, probes[np.argmax(strengths)], KEYPOINTS))


def diagonal(search: Search, matcher: Matcher) -> None:
    """Half-way between the quarter turns."""
    if _lost(search, matcher):
        views = standard_view(search.first), standard_view(search.second, 1, 45)
        _best_of(search, matcher, [views], PROBE_KEYPOINTS)


def _gaps(
    search: Search, larger: float, smaller: Iterable[float]
) -> list[tuple[ViewSpec, ViewSpec]]:
    """One image at the zoom `larger`, the other at each of `smaller`, in either order."""
    whole0, whole1 = standard_view(search.first, larger), standard_view(search.second, larger)
    views = []
    for zoom, degrees in product(smaller, (0, 45)):
        views.append((standard_view(search.first, zoom, degrees), whole1))
        views.append((whole0, standard_view(search.second, zoom, degrees)))
    return views


def zooms(search: Search, matcher: Matcher) -> None:
    """Scale gaps of about 2 and 4, at any turn."""
    if _lost(search, matcher):
        _best_of(search, matcher, _gaps(search, 1, (1 / 2, 1 / 4)), KEYPOINTS)


def far_zooms(search: Search, matcher: Matcher) -> None:
    """Scale gaps of about 4 and 8, with the wider picture seen in more detail."""
    if _lost(search, matcher) and search.verdict.related < 0.9:
        _best_of(search, matcher, _gaps(search, 1.8, (0.45, 0.25)), 4096)


def finer(search: Search, matcher: Matcher) -> None:
    """Both images in more detail, where there is a trace of an overlap."""
    if _lost(search, matcher) and search.verdict.related > TRACE:
        first = standard_view(search.first, 1.7)
        views = [(first, standard_view(search.second, 1.7, degrees)) for degrees in (0, 45)]
        _best_of(search, matcher, views, 3000)


def _rival(search: Search, matcher: Matcher, first: Prepared, second: Prepared) -> None:
    """Begin again on other versions of the images. If that goes far better, go on with those."""
    if (aligned := search.verdict.evidence.aligned_places) < 30:
        rival = Search(
            first,
            second,
            search.problem,
            search.filter,
            search.maps,
            overlay=search.overlay,
            seconds=search.seconds,
        )
        if matcher.invariant:
            upright(rival, matcher)
        else:
            spec = standard_view(first)
            views = [(spec, standard_view(second, 1, degrees)) for degrees in (0, 45)]
            _best_of(rival, matcher, views, PROBE_KEYPOINTS)
        if rival.verdict.related > 0.9 and rival.verdict.evidence.aligned_places > 2 * aligned + 8:
            vars(search).update(vars(rival))


def negative(search: Search, matcher: Matcher) -> None:
    """Reversed contrast, as between some bands: the network may match it, but no patch aligns."""
    _rival(search, matcher, search.first.negative(), search.second)


def uncleaned(search: Search, matcher: Matcher) -> None:
    """With what was removed as noise put back: fine dots and lines may have been the scene."""
    first, second = (image.uncleaned() for image in search.images)
    if (first, second) != search.images:
        _rival(search, matcher, first, second)


def second_opinion(search: Search, matcher: Matcher) -> None:
    """SIFT's first attempt, where matches are few and noise has not drowned its fine detail."""
    few = search.verdict.evidence.aligned_places < 60 or search.verdict.confidence < 0.9
    if few and not _noisy(search) and search.verdict.related > TRACE:
        upright(search, matcher)


def tilts(search: Search, matcher: Matcher) -> None:
    """One image squeezed along each of several directions, as a slanted camera would (ASIFT)."""
    for (tilt, directions), zoom in product(TILTS, (1, 0.5, 0.25)):
        if not _lost(search, matcher):
            return
        views = []
        for axis in np.arange(directions) * 180 / directions:
            # Turned with the squeeze, so that the view has little empty canvas.
            slanted = [
                standard_view(image, zoom * tilt**0.25, -axis, tilt, axis)
                for image in search.images
            ]
            for degrees in (0, 45):
                views.append((slanted[0], standard_view(search.second, 1, degrees)))
                views.append((standard_view(search.first, 1, degrees), slanted[1]))
        _best_of(search, matcher, views, KEYPOINTS)


def rematch(search: Search, matcher: Matcher, zoom: float = 1) -> None:
    """The overlap alone, brought to one scale, angle and tilt."""
    aligned = search.pool[search.pool.correlations > 0]
    inliers = aligned[search.inliers(aligned)]
    guide = next((m for m in (inliers, aligned, search.pool) if len(m) >= MIN_GUIDES), None)
    if guide is None or matcher.invariant:
        return
    to_second = overall_map(guide)
    if np.linalg.det(to_second) <= 0:
        return
    for *how, earlier in search.rematched:
        change = np.linalg.solve(earlier[:2, :2], to_second[:2, :2]) - np.eye(2)
        if how == [matcher, zoom] and np.abs(change).max() < SAME_MAP:
            return
    search.rematched.append((matcher, zoom, to_second))
    views = overlap_views(search.first, search.second, to_second, zoom)
    if all(spec.renderable for spec in views):
        search.add(search.find(matcher, ViewPair(*views), round(2048 * zoom)))


def through_noise(search: Search, matcher: Matcher) -> None:
    """A detector-free matcher, where noise hides keypoints but there is a trace of an overlap.

    On clean pairs that are still unsolved, its smooth guesses turn more refusals into wrong answers
    than into right ones.
    """
    if _noisy(search) and search.verdict.related > TRACE:
        if search.verdict.related < 0.5:
            upright(search, matcher)
        rematch(search, matcher)


def closer(search: Search, matcher: Matcher) -> None:
    """The overlap again, in more detail."""
    if search.verdict.related > TRACE:
        rematch(search, matcher, 1.5)
