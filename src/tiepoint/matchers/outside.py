"""Matchers from outside the package: a user's function, and a file of matches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.core.view import View
from tiepoint.io.matches import checked_matches
from tiepoint.matchers.base import Matcher, Proposals, Request, located

TOP_SCORE = 0.6  # about that of a very distinct keypoint: one less Lowe's ratio


def ranked(scores: np.ndarray) -> np.ndarray:
    """(N,) scores of any scale, as ours: 0 to TOP_SCORE by rank alone. Equal ones stay equal."""
    ordered = np.sort(scores)
    ranks = np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")
    return TOP_SCORE * ranks / (2 * max(len(scores), 1))


@dataclass(frozen=True, eq=False)
class FunctionMatcher:
    """`function(grey0, grey1)` returns `(points0, points1)` or `(points0, points1, scores)`.

    It gets two (H, W) uint8 arrays, and answers in their pixels.
    """

    function: Callable[..., Any]
    view_selector: Matcher | None = None
    invariant = False
    thread_safe = False

    def describe(self, view: View) -> View:
        return view

    def propose(self, first: View, second: View, request: Request) -> Proposals:
        second = second.turned(request.turns)
        answer = self.function(first.pixels.copy(), second.pixels.copy())
        points0, points1, scores = checked_matches(answer, "a method must return")
        return Proposals.vouched(
            Matches.between(located(first, points0), located(second, points1), ranked(scores))
        )


@dataclass(frozen=True, eq=False)
class FileMatcher:
    """The matches that were read from `path`, in the pixels of the full-size images."""

    path: Path
    points0: np.ndarray
    points1: np.ndarray
    scores: np.ndarray
    invariant = True
    thread_safe = True
    view_selector = None

    def describe(self, view: View) -> float:
        return float(scales(view.to_image[:2, :2]))

    def check(self, size0: tuple[int, int], size1: tuple[int, int]) -> None:
        """Refuse matches that cannot be between images of these sizes."""
        for side, (points, size) in enumerate(((self.points0, size0), (self.points1, size1))):
            outside = ((points < -2) | (points > np.add(size, 1))).any(1)
            if outside.sum() > 0.05 * len(points):
                raise InputError(f"{outside.sum()} points in {self.path} lie outside image {side}")
            if len(points) > 1 and points.max() <= 1:
                raise InputError(f"the points in {self.path} must be in pixels, not in fractions")

    def propose(self, first: float, second: float, request: Request) -> Proposals:
        if len(self.scores) < 3:
            return Proposals.vouched(Matches.empty())
        # A file has no frames, so all matches start from their common turn and zoom.
        reach = 0.05 * np.ptp(self.points1, axis=0).max()
        common, _ = cv2.estimateAffinePartial2D(
            self.points0, self.points1, ransacReprojThreshold=reach
        )
        linear = (
            common[:, :2] if common is not None and 0.02 < scales(common[:, :2]) < 50 else np.eye(2)
        )
        plain = View(np.zeros((0, 0), np.uint8), None, np.eye(3))
        matches = Matches.between(
            located(plain, self.points0), located(plain, self.points1), ranked(self.scores)
        )
        sigma = max(first * float(scales(linear)), second, 1)
        return Proposals.vouched(
            replace(
                matches,
                affines=linear @ matches.affines,
                covariances=sigma**2 * matches.covariances,
            )
        )
