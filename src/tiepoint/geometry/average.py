"""Averages of several estimates of one geometry."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.geometry.depth import nearest_pose
from tiepoint.geometry.models import Essential, Model, Planar
from tiepoint.geometry.polish import Fit


def average_matrices(matrices: np.ndarray, weights: np.ndarray, rank: int) -> np.ndarray:
    """The weighted mean of (N, 3, 3) matrices that are known up to scale and sign, at unit norm.

    They must be in normalised coordinates, where all entries count alike.
    """
    units = matrices.reshape(-1, 9) / np.linalg.norm(matrices, axis=(1, 2))[:, None]
    common = np.linalg.svd(units, full_matrices=False)[2][0]
    signs = np.sign(units @ common * common[np.abs(common).argmax()])
    u, s, vt = np.linalg.svd(((weights * signs) @ units).reshape(3, 3))
    s[rank:] = 0
    return u * (s / np.linalg.norm(s)) @ vt


def _normalised(matrices: np.ndarray, frame: Model) -> np.ndarray:
    return np.linalg.inv(frame.left) @ matrices @ np.linalg.inv(frame.right)


def variance(fit: Fit, frame: Model) -> float:
    """The summed variance of a fit's matrix, at unit norm in the coordinates of `frame`."""
    core = _normalised(fit.model.matrix, frame).ravel()
    slopes = _normalised(fit.model.tangents.reshape(-1, 3, 3), frame).reshape(
        -1, 9
    ) / np.linalg.norm(core)
    slopes -= np.outer(slopes @ core, core) / (core @ core)
    return float(np.trace(slopes.T @ fit.covariance @ slopes))


def average_models(
    models: Sequence[Model], weights: np.ndarray, frame: Model, matches: Matches
) -> Model:
    """A model of the kind of `frame`, and in its coordinates. `matches` pick a pose's signs."""
    planar = isinstance(frame, Planar)
    cores = _normalised(np.array([model.matrix for model in models]), frame)
    core = average_matrices(cores, weights, 3 if planar else 2)
    if isinstance(frame, Essential):
        return nearest_pose(
            frame.left @ core @ frame.right,
            np.linalg.inv(frame.right),
            np.linalg.inv(frame.left.T),
            matches,
        )
    if frame.name == "rotation":
        u, _, vt = np.linalg.svd(core)
        return replace(frame, core=u @ vt * np.linalg.det(u @ vt))
    return replace(frame, core=core / core[2, 2] if planar else core)
