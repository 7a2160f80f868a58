"""Keypoints of one image, and correspondences between two. All in full-size image pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from tiepoint.core.transforms import inverses, scales, transform


@dataclass(frozen=True, eq=False)
class _Rows:
    """Arrays with a row per item, which are selected and joined together."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        arrays = vars(self).values()
        if not isinstance(rows, np.ndarray):
            return type(self)(*(array[rows] for array in arrays))
        # `take` is several times quicker than indexing, for arrays of more than one dimension.
        rows = np.arange(len(self))[rows] if rows.dtype == bool else rows
        return type(self)(*(array.take(rows, axis=0) for array in arrays))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of all `parts`, in order."""
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True, eq=False)
class Features(_Rows):
    """Keypoints, strongest first.

    points (N, 2). frames (N, 2, 2): from the keypoint's own axes to the image's, so its scale and
    orientation; a unit is about a pixel of the resolution that it was found at. descriptors (N, D):
    float32 whole numbers, so that their products are exact on any number of threads.
    """

    points: np.ndarray
    frames: np.ndarray
    descriptors: np.ndarray


@dataclass(frozen=True, eq=False)
class Matches(_Rows):
    """Correspondences.

    points0, points1 (N, 2). scores (N,): 0-1, higher is better. affines (N, 2, 2): the local map
    from image 0 to image 1. covariances (N, 2, 2): of points1 given points0, in px².
    correlations (N,): of the aligned patches, 0 for a match that has not been aligned.
    reliabilities (N,): the probability that a match is right, by its own cues; 1 if not assessed.
    """

    points0: np.ndarray
    points1: np.ndarray
    scores: np.ndarray
    affines: np.ndarray
    covariances: np.ndarray
    correlations: np.ndarray
    reliabilities: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if self.reliabilities.shape != self.scores.shape:
            object.__setattr__(self, "reliabilities", np.ones(self.scores.shape))

    @classmethod
    def between(cls, first: Features, second: Features, scores: np.ndarray) -> Self:
        """Row i of `first` with row i of `second`, each good to about one unit of its frame."""
        return cls(
            first.points,
            second.points,
            scores,
            second.frames @ inverses(first.frames),
            scales(second.frames)[:, None, None] ** 2 * np.eye(2),
            np.zeros(len(scores)),
        )

    @classmethod
    def empty(cls) -> Self:
        """No matches, in the right shapes."""
        points, maps = np.zeros((0, 2)), np.zeros((0, 2, 2))
        return cls(points, points, np.zeros(0), maps, maps, np.zeros(0))

    def transformed(self, first: np.ndarray, second: np.ndarray) -> Self:
        """In other coordinates, to which these affine 3×3 maps lead from each image."""
        linear = second[:2, :2]
        return replace(
            self,
            points0=transform(first, self.points0),
            points1=transform(second, self.points1),
            affines=linear @ self.affines @ np.linalg.inv(first[:2, :2]),
            covariances=linear @ self.covariances @ linear.T,
        )

    def among(self, others: Self) -> np.ndarray:
        """(N,): which of these have exactly the two ends of one of `others`."""
        ours, theirs = (
            np.hstack([m.points0, m.points1]).astype(float, order="C").view("V32")[:, 0]
            for m in (self, others)
        )
        return np.isin(ours, theirs)

    @property
    def sigmas(self) -> np.ndarray:
        """(N,) standard deviation of points1 per axis, in px."""
        return np.sqrt((self.covariances[:, 0, 0] + self.covariances[:, 1, 1]) / 2)
