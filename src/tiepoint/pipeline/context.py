"""What stays fixed while a pair is searched, and the steps that need nothing else."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from tiepoint.core.classifier import classifier
from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map, plain_blas, thread_count
from tiepoint.core.transforms import affine
from tiepoint.core.weights import Weights
from tiepoint.filters import Filter, locally_affine
from tiepoint.geometry.depth import depth_zooms
from tiepoint.geometry.estimate import Problem
from tiepoint.geometry.refine import refine
from tiepoint.geometry.reliability import match_cues
from tiepoint.matchers.base import Matcher, Proposals, Request
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.views import ViewPair, ViewSpec

MAX_DENSITY_RATIO = 1.5  # keypoints of two views are only comparable at about the same density
MIN_KEYPOINTS = 160
PRIOR_SIGMAS = 3.0  # refinement may yet move a match by this much, into the prior's bound


@dataclass(frozen=True, eq=False)
class Filtered:
    """What a pair of views gave: the matcher's `proposals`, and the `matches` that passed."""

    proposals: Proposals
    matches: Matches


def strength(matches: Matches) -> float:
    """The sum of the roots of filtered matches' scores, by which one matcher's views are ranked."""
    return float(np.sqrt(matches.scores.clip(0)).sum())


@dataclass(frozen=True, eq=False)
class Context:
    """Two images, the `problem` to solve on them, and the `filter` and `weights` to do it with.

    inverted: whether `first` is the negative of the caller's image.
    mirrored: whether one of the caller's images is taken to be a mirror image.
    flipped: whether `second` is flipped left to right, to undo that.
    maps: an augmentation's 2×2 maps, for the views of each image.
    seconds: a stopwatch, with the time spent so far on each stage.
    """

    first: Prepared
    second: Prepared
    problem: Problem
    filter: Filter
    weights: Weights
    min_confidence: float = 0.5
    maps: tuple[np.ndarray, np.ndarray] | None = None
    inverted: bool = False
    mirrored: bool = False
    flipped: bool = False
    seconds: Counter[str] = field(default_factory=Counter)

    @property
    def images(self) -> tuple[Prepared, Prepared]:
        """(first, second)"""
        return self.first, self.second

    @property
    def noise_sigma(self) -> float:
        """The 0-1 deviation of the noise in the noisier image."""
        return max(self.first.noise_sigma, self.second.noise_sigma)

    @property
    def flip(self) -> np.ndarray:
        """The 3×3 map that flips the second image left to right, which is its own inverse."""
        return affine(np.diag([-1, 1]), np.array([self.second.size[0] - 1, 0]))

    def flipping(self) -> Self:
        """With `second` flipped. No pose relates mirror images, so there are no cameras."""
        problem = self.problem
        problem = replace(
            problem,
            model="fundamental" if problem.model == "essential" else problem.model,
            camera0=None,
            camera1=None,
            prior=problem.prior and problem.prior.transformed(np.eye(3), self.flip),
        )
        return replace(
            self,
            second=self.second.mirrored(),
            problem=problem,
            mirrored=True,
            flipped=not self.flipped,
        )

    def unflipped(self, matches: Matches) -> Matches:
        """Matches between these images, in the pixels of the caller's."""
        return matches.transformed(np.eye(3), self.flip) if self.flipped else matches

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to `seconds[stage]`."""
        start = time.perf_counter()
        yield
        self.seconds.update({stage: time.perf_counter() - start})  # type: ignore[dict-item]

    def survey(self, matcher: Matcher, pairs: Sequence[ViewPair], limit: int) -> list[Matches]:
        """Each pair's matches among `limit` keypoints, by the quickest matcher and filter."""
        matcher = matcher.view_selector or matcher
        propose = self._proposer(matcher, pairs, limit)

        def verified(pair: ViewPair) -> Matches:
            return locally_affine(propose(pair), pair.areas_px2)

        with self.timed("match"):
            if not matcher.thread_safe:
                return list(map(verified, pairs))
            with plain_blas():
                return parallel_map(verified, pairs)

    def find(self, matcher: Matcher, pair: ViewPair, limit: int) -> Filtered:
        """Match and filter a pair of views, with `limit` keypoints in the larger of the two."""
        propose = self._proposer(matcher, [pair], limit)
        with self.timed("match"):
            proposals = propose(pair)
        with self.timed("filter"):
            return Filtered(proposals, self.filter(proposals, pair.areas_px2))

    def refine(self, matches: Matches) -> Matches:
        """Align matches at full resolution. Those that end on ignored pixels, or outside the
        prior's bound, are dropped."""
        refined = self.aligned(matches)
        return refined[self.usable(refined)]

    def assess(self, matches: Matches, guided: bool = False) -> Matches:
        """`refine`, which also gives each match its reliability. `guided` is as in `match_cues`."""
        refined = self.aligned(matches)
        with self.timed("refine"):
            levels = self.first.levels, self.second.levels
            cues = match_cues(matches, refined, levels, self.noise_sigma, guided)
            reliabilities = self.rate(refined, cues)
        return replace(refined, reliabilities=reliabilities)[self.usable(refined)]

    def rate(self, matches: Matches, cues: np.ndarray) -> np.ndarray:
        """(N,) probabilities that `matches` are right. Calibration overrides this, to see them."""
        return classifier(self.weights, "match")(cues)

    def aligned(self, matches: Matches) -> Matches:
        """`refine`, with a row for every match."""
        levels, sigma = (self.first.levels, self.second.levels), self.noise_sigma
        count = min(thread_count(), 1 + len(matches) // 200)
        parts = np.array_split(np.arange(len(matches)), count)
        with self.timed("refine"):
            return Matches.join(parallel_map(lambda p: refine(matches[p], *levels, sigma), parts))

    def usable(self, matches: Matches) -> np.ndarray:
        """(N,): whether each match is on valid pixels, within the lenses' reach and the prior."""
        undistorted = self.problem.undistorted(matches)
        usable = np.isfinite(undistorted.points0 + undistorted.points1).all(1)
        if self.problem.prior:
            usable &= self.problem.prior.admits(matches)
        return usable & self.first.shows(matches.points0) & self.second.shows(matches.points1)

    def _proposer(
        self, matcher: Matcher, pairs: Sequence[ViewPair], limit: int
    ) -> Callable[[ViewPair], Proposals]:
        """Describe the views of these pairs, and return a function that matches any one pair."""
        specs = list(dict.fromkeys(spec for pair in pairs for spec in (pair.first, pair.second)))
        specs.sort(key=lambda spec: -spec.view_area)
        with self.timed("describe"):
            descriptions = parallel_map(lambda s: self._augmented(s).describe(matcher), specs)
        described, problem = dict(zip(specs, descriptions, strict=True)), self.problem
        zooms = partial(depth_zooms, problem) if problem.camera0 and problem.camera1 else None

        def propose(pair: ViewPair) -> Proposals:
            ratio = pair.first.view_area / pair.second.view_area
            limit0, limit1 = (
                max(round(limit * min(1, MAX_DENSITY_RATIO * r)), MIN_KEYPOINTS)
                for r in (ratio, 1 / ratio)
            )
            request = Request(pair.turns, (limit0, limit1), zooms, problem.prior)
            found = matcher.propose(described[pair.first], described[pair.second], request)
            if problem.prior is None:
                return found
            return found[problem.prior.admits(found.matches, PRIOR_SIGMAS * found.matches.sigmas)]

        return propose

    def _augmented(self, spec: ViewSpec) -> ViewSpec:
        if self.maps is None:
            return spec
        # Views that were brought to one scale and angle must stay so.
        side = int(spec.standard and spec.image is self.second)
        changed = replace(spec, linear=self.maps[side] @ spec.linear)
        return changed if changed.renderable else spec
