"""Tie points in 3D."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Depth:
    """A row for each tie point of a result.

    points (N, 3): in camera 0's axes, in units of the distance between the cameras; NaN where the
        rays do not meet in front of both.
    errors (N,): reprojection errors in px, the mean of both images. parallax (N,): the angle
        between the two rays in degrees; depth is unsure where it is small.
    K0, K1, R, t: the intrinsics and the pose that were used.
    focal0, focal1: where each focal length comes from: camera, exif, F, or assumed. With an assumed
        one, a normal lens, the shape is right only up to a stretch.
    """

    points: np.ndarray
    errors: np.ndarray
    parallax: np.ndarray
    K0: np.ndarray
    K1: np.ndarray
    R: np.ndarray
    t: np.ndarray
    focal0: str
    focal1: str
