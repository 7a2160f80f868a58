"""The geometries that can relate two images, each with its errors and its free parameters."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, cross_matrix
from tiepoint.geometry import residuals

_ENTRIES = np.eye(9).reshape(9, 3, 3)
_TURNS = np.array([cross_matrix(axis) for axis in np.eye(3)])
_PLANAR_GENERATORS = {
    "translation": _ENTRIES[[2, 5]],
    "similarity": np.array([_ENTRIES[2], _ENTRIES[5], _ENTRIES[0] + _ENTRIES[4], _TURNS[2]]),
    "affine": _ENTRIES[:6],
    "homography": _ENTRIES[:8],
}


def _rotation(vector: np.ndarray) -> np.ndarray:
    return cv2.Rodrigues(vector)[0]


def _conditioner(points: np.ndarray) -> np.ndarray:
    """The 3×3 map from (N, 2) `points` to coordinates of about unit size."""
    scale = 1 / (points.std(0).max() + 1)
    return affine(np.eye(2) * scale, -scale * points.mean(0))


def _arrays(matches: Matches) -> tuple[np.ndarray, ...]:
    return tuple(map(np.ascontiguousarray, (matches.points0, matches.points1, matches.covariances)))


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """The matrix in pixels is `left` · `core` · `right`; the outer two hold the cameras'
    intrinsics, or else only keep the numbers in `core` of one size."""

    name: str
    core: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @property
    def matrix(self) -> np.ndarray:
        """H or F."""
        return self.left @ self.core @ self.right

    @property
    def tangents(self) -> np.ndarray:
        """(P, 9): the derivative of `matrix` by each of the P parameters."""
        return (self.left @ self._core_tangents() @ self.right).reshape(-1, 9)

    def errors(self, matches: Matches) -> np.ndarray:
        """(N,) errors in standard deviations; infinite where no real scene gives such a match."""
        return residuals.lengths(self.terms(matches), self._possible(matches))

    @abstractmethod
    def moved(self, step: np.ndarray) -> Self:
        """The model at a small (P,) `step` of its parameters."""

    @abstractmethod
    def terms(self, matches: Matches) -> np.ndarray:
        """Signed errors and their derivatives, as `residuals` gives them."""

    @abstractmethod
    def _core_tangents(self) -> np.ndarray: ...

    @abstractmethod
    def _possible(self, matches: Matches) -> np.ndarray: ...


class Planar(Model):
    """x1 ~ H x0: a shift, a similarity, an affine map, a homography, or a camera's rotation."""

    @classmethod
    def of(cls, name: str, H: np.ndarray, matches: Matches) -> Self:
        """From a matrix in pixels, conditioned on `matches`."""
        from0, from1 = _conditioner(matches.points0), _conditioner(matches.points1)
        core = from1 @ H @ np.linalg.inv(from0)
        return cls(name, core / core[2, 2], np.linalg.inv(from1), from0)

    def moved(self, step: np.ndarray) -> Self:
        if self.name == "rotation":
            return replace(self, core=_rotation(step) @ self.core)
        return replace(self, core=self.core + (self._core_tangents().T @ step).T)

    def terms(self, matches: Matches) -> np.ndarray:
        return residuals.transfer(self.matrix, *_arrays(matches))

    def _core_tangents(self) -> np.ndarray:
        return _TURNS @ self.core if self.name == "rotation" else _PLANAR_GENERATORS[self.name]

    def _possible(self, matches: Matches) -> np.ndarray:
        H = self.matrix
        return (matches.points0 @ H[2, :2] + H[2, 2]) * cv2.determinant(self.core) > 0


class Fundamental(Model):
    """x1ᵀ F x0 = 0, of rank 2."""

    @classmethod
    def of(cls, F: np.ndarray, matches: Matches) -> Self:
        """From a matrix in pixels, conditioned on `matches`."""
        from0, from1 = _conditioner(matches.points0), _conditioner(matches.points1)
        core = np.linalg.solve(from1.T, F @ np.linalg.inv(from0))
        return cls("fundamental", core / np.linalg.norm(core), from1.T, from0)

    def moved(self, step: np.ndarray) -> Self:
        u, s, vt = np.linalg.svd(self.core)
        middle = _rotation(step[:3]) * [s[0], s[1] + step[6], 0] @ _rotation(step[3:6])
        return replace(self, core=u @ middle @ vt)

    def terms(self, matches: Matches) -> np.ndarray:
        return residuals.off_line(self.matrix, *_arrays(matches))

    def _core_tangents(self) -> np.ndarray:
        u, s, vt = np.linalg.svd(self.core)
        return u @ np.concatenate([_TURNS * s, s[:, None] * _TURNS, _ENTRIES[4:5]]) @ vt

    def _possible(self, matches: Matches) -> np.ndarray:
        return np.ones(len(matches), bool)


@dataclass(frozen=True, eq=False)
class Essential(Fundamental):
    """X1 = R X0 + t with |t| = 1; `core` is [t]× R."""

    R: np.ndarray
    t: np.ndarray

    @classmethod
    def from_pose(cls, R: np.ndarray, t: np.ndarray, K0: np.ndarray, K1: np.ndarray) -> Self:
        """`t` may have any length but zero."""
        t = t / np.linalg.norm(t)
        return cls("essential", cross_matrix(t) @ R, np.linalg.inv(K1).T, np.linalg.inv(K0), R, t)

    @cached_property
    def _across(self) -> np.ndarray:
        return cv2.SVDecomp(self.t[None], flags=cv2.SVD_FULL_UV)[2][1:]

    def moved(self, step: np.ndarray) -> Self:
        """Three radians of rotation, then two of the direction of `t`."""
        R, t = _rotation(step[:3]) @ self.R, self.t + step[3:] @ self._across
        t /= np.sqrt(t @ t)
        return replace(self, core=cross_matrix(t) @ R, R=R, t=t)

    def _core_tangents(self) -> np.ndarray:
        shifts = [cross_matrix(direction) for direction in self._across]
        return np.concatenate([cross_matrix(self.t) @ _TURNS, shifts]) @ self.R

    def _possible(self, matches: Matches) -> np.ndarray:
        return residuals.in_front(
            self.R @ self.right, self.left.T.copy(), self.t, *_arrays(matches)
        )
