"""The state of one pair's search: the matches pooled so far, and what they amount to."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map, thread_count
from tiepoint.filters import Filter, locally_affine
from tiepoint.geometry.depth import depth_zooms
from tiepoint.geometry.estimate import MIN_MATCHES, Geometry, Problem, estimate
from tiepoint.geometry.polish import INLIER_SIGMAS
from tiepoint.geometry.refine import refine
from tiepoint.geometry.verdict import Verdict, judge, weigh
from tiepoint.matchers.base import Matcher, Proposals, Request
from tiepoint.matchers.guided import guided_matches
from tiepoint.matchers.outside import FunctionMatcher
from tiepoint.pipeline import overlays
from tiepoint.pipeline.pooling import merge, spread
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.views import ViewSpec

MAX_REFINED = 700  # per attempt
MAX_GUIDED = 500
DENSER, FEWEST = 1.5, 160
ENOUGH_INLIERS = 400
GUIDED_ROUNDS = 2
GUIDED_CORRELATION = 0.8


@dataclass(frozen=True, eq=False)
class ViewPair:
    """Two views to match, with `turns` quarter turns of the second."""

    first: ViewSpec
    second: ViewSpec
    turns: int = 0

    @property
    def areas_px2(self) -> tuple[float, float]:
        """The px² of each image that filters size neighbourhoods by."""
        return self.first.area_px2, self.second.area_px2


@dataclass(frozen=True, eq=False)
class Finding:
    """What a probe gave: the matcher's `proposals`, and the `matches` that passed the filter."""

    proposals: Proposals
    matches: Matches


def strength(matches: Matches) -> float:
    """Of filtered matches; comparable between the probes of one matcher."""
    return float(np.sqrt(matches.scores.clip(0)).sum())


@dataclass(eq=False)
class Search:
    """Attempts add to `pool`; `geometry` and `verdict` always describe it.

    `guided` holds the matches that were found with a geometry's help, and so cannot vouch for it.
    `maps` are an augmentation's, for the views of each image. `members` are the searches of an
    ensemble that this one combines. `seconds` is the time spent on each stage.
    """

    first: Prepared
    second: Prepared
    problem: Problem
    filter: Filter
    maps: tuple[np.ndarray, np.ndarray] | None = None
    pool: Matches = field(default_factory=Matches.empty)
    guided: Matches = field(default_factory=Matches.empty)
    geometry: Geometry | None = None
    verdict: Verdict = field(default_factory=Verdict)
    overlay: overlays.Overlay | None = None
    # The overlaps that have been matched again already: by whom, at what zoom, under what map.
    rematched: list[tuple[Matcher, float, np.ndarray]] = field(default_factory=list)
    members: dict[str, "Search"] = field(default_factory=dict)
    seconds: Counter = field(default_factory=Counter)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Count the block's time under `stage`."""
        start = time.perf_counter()
        yield
        self.seconds.update({stage: time.perf_counter() - start})

    @property
    def images(self) -> tuple[Prepared, Prepared]:
        """Both, in order."""
        return self.first, self.second

    @property
    def matches(self) -> Matches:
        """All that the geometry rests on."""
        return Matches.join([self.pool, self.guided])

    def inliers(self, matches: Matches) -> np.ndarray:
        """(N,): which of `matches` fit the geometry."""
        if self.geometry is None:
            return np.zeros(len(matches), bool)
        model = self.geometry.fit.model
        return model.errors(self.problem.weighed(matches, model)) < INLIER_SIGMAS

    def survey(self, matcher: Matcher, probes: Sequence[ViewPair], limit: int) -> list[float]:
        """The strength of each probe, by the quickest filter that tells true matches from false."""
        propose = self._proposer(matcher.view_selector or matcher, probes, limit)
        with self.timed("match"):
            # A user's function need not be safe on several threads.
            run: Callable = (
                map
                if isinstance(matcher, FunctionMatcher) and not matcher.view_selector
                else parallel_map
            )
            kept = list(run(lambda probe: locally_affine(propose(probe), probe.areas_px2), probes))
        return [strength(self._uncovered(matches)) for matches in kept]

    def find(self, matcher: Matcher, probe: ViewPair, limit: int) -> Finding:
        """Match a probe's views, with `limit` keypoints in the larger of the two."""
        propose = self._proposer(matcher, [probe], limit)
        with self.timed("match"):
            proposals = propose(probe)
        with self.timed("filter"):
            kept = self.filter(proposals, probe.areas_px2)
        return Finding(proposals, self._uncovered(kept))

    def _proposer(
        self, matcher: Matcher, probes: Sequence[ViewPair], limit: int
    ) -> Callable[[ViewPair], Proposals]:
        """Describe the views of these probes, ready to match any of them."""
        specs = list(
            dict.fromkeys(spec for probe in probes for spec in (probe.first, probe.second))
        )
        specs.sort(key=lambda spec: -spec.view_area)
        with self.timed("describe"):
            described = dict(
                zip(
                    specs,
                    parallel_map(lambda s: self._augmented(s).describe(matcher), specs),
                    strict=True,
                )
            )
        zooms = (
            partial(depth_zooms, self.problem)
            if self.problem.camera0 and self.problem.camera1
            else None
        )

        def propose(probe: ViewPair) -> Proposals:
            # Keypoints are only comparable at about the same density.
            ratio = probe.first.view_area / probe.second.view_area
            limits = [max(round(limit * min(1, DENSER * r)), FEWEST) for r in (ratio, 1 / ratio)]
            return matcher.propose(
                described[probe.first],
                described[probe.second],
                Request(probe.turns, (limits[0], limits[1]), zooms),
            )

        return propose

    def _augmented(self, spec: ViewSpec) -> ViewSpec:
        if self.maps is None:
            return spec
        # Views that were brought to one scale and angle must stay so.
        side = int(spec.standard and spec.image is self.second)
        changed = replace(spec, linear=self.maps[side] @ spec.linear)
        return changed if changed.renderable else spec

    def _uncovered(self, matches: Matches) -> Matches:
        """Without the matches on logos, timestamps and frames."""
        images = self.images
        if self.overlay is None and len(suspects := overlays.suspects(matches, *images)):
            self.overlay = overlays.find_overlay(self.refine(suspects), *images)
        return matches if self.overlay is None else matches[~self.overlay.covers(matches, *images)]

    def add(self, finding: Finding, limit: int = MAX_REFINED) -> None:
        """Refine `limit` of a finding into the pool, estimate the geometry anew, and judge it."""
        if not len(finding.matches):
            return
        self.pool = merge(self.pool, self.refine(spread(finding.matches, limit)))
        self._estimate(self.pool)
        if self.verdict.evidence.aligned_places >= MIN_MATCHES and finding.proposals.features:
            for _ in range(GUIDED_ROUNDS):
                if not self._guide(finding.proposals):
                    break
        if self.geometry is not None and len(self.guided):
            self._estimate(self.matches)

    def _estimate(self, matches: Matches) -> None:
        with self.timed("estimate"):
            self.geometry = estimate(matches, self.problem, self.geometry)
        self.judge()

    def _guide(self, proposals: Proposals) -> bool:
        """Add matches around the inliers. Returns whether there were many to add."""
        known = self.matches
        # Well-aligned outliers guide too: the geometry may be the one at fault.
        floor = np.where(self.inliers(known), 0, GUIDED_CORRELATION)
        anchors = known[known.correlations > floor]
        if len(anchors) > ENOUGH_INLIERS or not proposals.features:
            return False
        tries = guided_matches(
            *proposals.features(), anchors, known.points0[known.correlations > 0]
        )
        found = self.refine(spread(self._uncovered(tries), MAX_GUIDED))
        found = found[found.correlations > GUIDED_CORRELATION]
        self.guided = merge(self.guided, found)
        return len(found) > 0.3 * len(anchors)

    def judge(self) -> None:
        """Weigh the geometry against the pool."""
        inliers = self.inliers(self.pool)
        self.verdict = Verdict()
        if self.geometry is not None and inliers.sum() >= MIN_MATCHES:
            covered = overlays.coverage(self.pool[inliers], self.first, self.second)
            evidence = weigh(self.geometry, self.pool, inliers, self.problem, covered)
            if overlays.is_graphic(self.pool[inliers], evidence):
                self._set_aside(self.pool[inliers])
            else:
                self.verdict = judge(evidence)

    def _set_aside(self, graphic: Matches) -> None:
        """Go on without a graphic that both pictures carry."""
        earlier = [self.overlay.matches] if self.overlay else []
        self.overlay = overlays.Overlay(Matches.join([graphic, *earlier]))
        self.pool, self.guided = self._uncovered(self.pool), Matches.empty()
        self.geometry = None
        self._estimate(self.pool)

    def refine(self, matches: Matches) -> Matches:
        """Align matches at full resolution, dropping those that end up on ignored pixels."""
        levels = [image.levels for image in self.images]
        noise_sigma = max(image.noise_sigma for image in self.images)
        parts = np.array_split(
            np.arange(len(matches)), min(thread_count(), 1 + len(matches) // 200)
        )
        with self.timed("refine"):
            refined = Matches.join(
                parallel_map(lambda p: refine(matches[p], levels[0], levels[1], noise_sigma), parts)
            )
        ideal = self.problem.undistorted(refined)
        usable = np.isfinite(ideal.points0 + ideal.points1).all(1)
        return refined[
            usable & self.first.shows(refined.points0) & self.second.shows(refined.points1)
        ]
