"""What a matcher is, and the commonest kind: keypoints with descriptors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from tiepoint.core.features import Features, Matches
from tiepoint.core.prior import Prior
from tiepoint.core.transforms import scales, transform
from tiepoint.core.view import View
from tiepoint.matchers.nearest import Neighbours, nearest_neighbours, neighbours_within

MIN_SEARCH_RADIUS = 40  # px of a view: within less, any keypoint would have few rivals, and pass


@dataclass(frozen=True, eq=False)
class Request:
    """Match with `turns` quarter turns of the second view, and up to `limits` points in each.

    `zooms`, where cameras are known, gives the scale change that depth implies at each of some
    rough matches, or NaN. A matcher may use the `prior` to narrow its search.
    """

    turns: int = 0
    limits: tuple[int, int] = (4096, 4096)
    zooms: Callable[[Matches], np.ndarray] | None = None
    prior: Prior | None = None


@dataclass(frozen=True, eq=False)
class Proposals:
    """Unfiltered `matches`; which are `mutual`, and which are also `distinct` by the ratio test.

    `features()` gives all keypoints of both views, where the matcher has such.
    """

    matches: Matches
    mutual: np.ndarray
    distinct: np.ndarray
    features: Callable[[], tuple[Features, Features]] | None = None

    def __getitem__(self, rows: np.ndarray) -> Proposals:
        return Proposals(self.matches[rows], self.mutual[rows], self.distinct[rows], self.features)

    @classmethod
    def vouched(
        cls, matches: Matches, features: Callable[[], tuple[Features, Features]] | None = None
    ) -> Self:
        """From a matcher that has made its own choice."""
        everything = np.ones(len(matches), bool)
        return cls(matches, everything, everything, features)


class Matcher(Protocol):
    """Two views to correspondences, in two steps so that the work on one view can be kept."""

    @property
    def invariant(self) -> bool:
        """Whether it copes with any turn and zoom by itself, so that searching them is useless."""

    @property
    def view_selector(self) -> Matcher | None:
        """A quicker matcher that picks the views for it, if it is too slow to try them all."""

    @property
    def thread_safe(self) -> bool:
        """Whether `propose` may run on several threads at once."""

    def __hash__(self) -> int: ...

    def describe(self, view: View) -> Any:
        """Whatever can be computed from one view alone."""

    def propose(self, first: Any, second: Any, request: Request) -> Proposals:
        """Match two descriptions."""


@dataclass(frozen=True)
class KeypointMatcher:
    """Neighbours between descriptors, which `search` finds.

    `steer` gives features under quarter turns; without it they are taken to be invariant. `ratio`
    is Lowe's threshold on squared distances.
    """

    extract: Callable[[View, int], Features]
    ratio: float
    steer: Callable[[Features, int], Features] | None = None
    keypoints: int = 4096
    search: Callable[[np.ndarray, np.ndarray], Neighbours] = nearest_neighbours
    view_selector = None
    thread_safe = True

    @property
    def invariant(self) -> bool:
        return self.steer is None

    def describe(self, view: View) -> Features:
        return self.extract(view, self.keypoints)

    def propose(self, first: Features, second: Features, request: Request) -> Proposals:
        def features(
            limit0: int | None = None, limit1: int | None = None
        ) -> tuple[Features, Features]:
            if self.steer is None:
                return first, second
            return first[:limit0], self.steer(second[:limit1], request.turns)

        (ours, theirs), search, prior = features(*request.limits), self.search, request.prior
        if prior and np.isfinite(prior.max_shift) and len(theirs):
            radius = max(prior.max_shift, MIN_SEARCH_RADIUS * scales(theirs.frames).min())
            centres = transform(prior.H, ours.points)
            search = partial(neighbours_within, centres, theirs.points, float(radius))
        return neighbour_proposals(ours, theirs, self.ratio, features, search)


def neighbour_proposals(
    ours: Features,
    theirs: Features,
    ratio: float,
    features: Callable[[], tuple[Features, Features]],
    search: Callable[[np.ndarray, np.ndarray], Neighbours] = nearest_neighbours,
) -> Proposals:
    """Each of `ours` with its neighbour among `theirs`, scored by one less Lowe's ratio."""
    if min(len(ours), len(theirs)) < 2:
        return Proposals.vouched(Matches.empty())
    found = search(ours.descriptors, theirs.descriptors)
    places = replace(theirs, descriptors=theirs.descriptors[:, :0])
    matches = Matches.between(ours, places[found.index], 1 - found.ratio)
    return Proposals(matches, found.mutual, found.mutual & (found.ratio < ratio), features)


def located(
    view: View,
    points: np.ndarray,
    frames: np.ndarray | None = None,
    descriptors: np.ndarray | None = None,
) -> Features:
    """(N, 2) points of a view as features of its image; upright unless they have `frames`."""
    frames = np.broadcast_to(np.eye(2), (len(points), 2, 2)) if frames is None else frames
    descriptors = np.zeros((len(points), 0), np.float32) if descriptors is None else descriptors
    return Features(*view.map_back(points, frames), descriptors)
