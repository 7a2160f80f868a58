"""What a matcher is, and the two kinds: keypoints with descriptors, and a user's function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.features import Features, Matches
from tiepoint.core.transforms import affine, corners, turn
from tiepoint.core.view import View
from tiepoint.matchers.nearest import nearest_neighbours


@dataclass(frozen=True, eq=False)
class Proposals:
    """Unfiltered `matches`; which are `mutual`, and which are also `distinct` by the ratio test.

    `features()` gives all keypoints of both views, where the matcher has such.
    """

    matches: Matches
    mutual: np.ndarray
    distinct: np.ndarray
    features: Callable[[], tuple[Features, Features]] | None = None


class Matcher(Protocol):
    """Two views to correspondences, in two steps so that the work on one view can be kept."""

    @property
    def invariant(self) -> bool:
        """Whether it copes with any turn and zoom by itself, so that searching them is useless."""

    def __hash__(self) -> int: ...

    def describe(self, view: View) -> Any:
        """Whatever can be computed from one view alone."""

    def propose(self, first: Any, second: Any, turns: int, limits: tuple[int, int]) -> Proposals:
        """Match `limits` keypoints of two descriptions, the second under `turns` quarter turns."""


@dataclass(frozen=True)
class KeypointMatcher:
    """Nearest neighbours between descriptors.

    `steer` gives features under quarter turns; without it they are taken to be invariant. `ratio`
    is Lowe's threshold on squared distances.
    """

    extract: Callable[[View, int], Features]
    ratio: float
    steer: Callable[[Features, int], Features] | None = None
    keypoints: int = 4096

    @property
    def invariant(self) -> bool:
        return self.steer is None

    def describe(self, view: View) -> Features:
        return self.extract(view, self.keypoints)

    def propose(
        self, first: Features, second: Features, turns: int, limits: tuple[int, int]
    ) -> Proposals:
        def features(
            limit0: int | None = None, limit1: int | None = None
        ) -> tuple[Features, Features]:
            if self.steer is None:
                return first, second
            return first[:limit0], self.steer(second[:limit1], turns)

        ours, theirs = features(*limits)
        if min(len(ours), len(theirs)) < 2:
            return Proposals(Matches.empty(), np.zeros(0, bool), np.zeros(0, bool))
        found = nearest_neighbours(ours.descriptors, theirs.descriptors)
        places = replace(theirs, descriptors=theirs.descriptors[:, :0])
        matches = Matches.between(ours, places[found.index], 1 - found.ratio)
        return Proposals(matches, found.mutual, found.mutual & (found.ratio < self.ratio), features)


@dataclass(frozen=True, eq=False)
class FunctionMatcher:
    """`function(grey0, grey1)` returns `(points0, points1)` or `(points0, points1, scores)`.

    It gets two (H, W) uint8 arrays, and answers in their pixels.
    """

    function: Callable[..., Any]
    invariant: bool = False

    def describe(self, view: View) -> View:
        return view

    def propose(self, first: View, second: View, turns: int, limits: tuple[int, int]) -> Proposals:
        linear = turn(-turns * np.pi / 2)
        to_turned = affine(linear, -0.5 - (corners(second.size) @ linear.T).min(0))
        pixels = np.rot90(second.pixels, turns).copy()
        second = View(pixels, None, second.to_image @ np.linalg.inv(to_turned))
        points0, points1, scores = _checked(self.function(first.pixels.copy(), second.pixels))
        frames = np.broadcast_to(np.eye(2), (len(scores), 2, 2))
        ends = [
            Features(*view.map_back(points, frames), np.zeros((len(scores), 0), np.float32))
            for view, points in ((first, points0), (second, points1))
        ]
        everything = np.ones(len(scores), bool)
        return Proposals(Matches.between(ends[0], ends[1], scores), everything, everything)


def _checked(answer: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    expected = "a method must return finite (points0, points1[, scores]), shaped (N, 2) and (N,)"
    try:
        points0, points1, *rest = (np.asarray(part, float) for part in answer)
        [scores] = rest or [np.ones(len(points0))]
    except (TypeError, ValueError) as error:
        raise InputError(expected) from error
    if points0.size == points1.size == 0:
        return np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0)
    shaped = scores.ndim == 1 and points0.shape == points1.shape == (len(scores), 2)
    if not (shaped and all(np.isfinite(part).all() for part in (points0, points1, scores))):
        raise InputError(expected)
    return points0, points1, scores
