"""Presets: which attempts to make, cheapest first, and when to stop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tiepoint.geometry.verdict import Verdict
from tiepoint.matchers.base import Matcher
from tiepoint.pipeline.attempts import (
    Attempt,
    closer,
    diagonal,
    far_zooms,
    finer,
    glance,
    glimpse,
    negative,
    rematch,
    second_opinion,
    through_noise,
    tilts,
    uncleaned,
    upright,
    zooms,
)
from tiepoint.pipeline.search import Search


@dataclass(frozen=True)
class Preset:
    """`steps` pairs each attempt with its method. The search ends once the inliers fill `places`
    cells and the model's standard error is under `slack`, as `Evidence` measures them, and the
    verdict has more than `confidence`. `if_slow` are the places and slack that will do after an
    attempt by a matcher that needs a view_selector."""

    steps: tuple[tuple[Attempt, str], ...]
    places: int
    slack: float
    confidence: float = 0.9
    if_slow: tuple[int, float] | None = None

    def satisfied(self, verdict: Verdict, slow: bool) -> bool:
        """Whether more attempts would be a waste."""
        evidence = verdict.evidence
        places, slack = self.if_slow if slow and self.if_slow else (self.places, self.slack)
        precise = evidence.aligned_places >= places and evidence.slack < slack
        return (
            precise
            and evidence.share > 0.5
            and evidence.lead > 0.1
            and verdict.confidence > self.confidence
        )

    def run(self, search: Search, matcher_for: Callable[[str], Matcher]) -> Iterator[Attempt]:
        """Make attempts until satisfied, yielding after each. `matcher_for` takes a method."""
        done = set()
        for attempt, method in self.steps:
            matcher = matcher_for(method)
            if attempt in (rematch, closer) or (attempt, matcher) not in done:
                done.add((attempt, matcher))
                attempt(search, matcher)
            yield attempt
            if self.satisfied(search.verdict, matcher.view_selector is not None):
                return


def _net(*attempts: Attempt) -> tuple[tuple[Attempt, str], ...]:
    return tuple((attempt, "net") for attempt in attempts)


_SEARCH = (
    *_net(upright, rematch, diagonal, uncleaned, zooms, negative, far_zooms, finer, closer),
    (second_opinion, "rootsift"),
    (through_noise, "spot"),
    *_net(rematch),
)

# For collections, in which most pairs are easy or hopeless.
GLANCE = Preset(_net(glance), places=30, slack=0.15)

PRESETS = {
    "fast": Preset(
        _net(glimpse, upright, rematch, diagonal, zooms), places=18, slack=0.3, confidence=0.7
    ),
    "default": Preset(_SEARCH, places=100, slack=0.012, if_slow=(60, 0.035)),
    "best": Preset((*_SEARCH, *_net(tilts, rematch, closer)), places=200, slack=0.005),
}
