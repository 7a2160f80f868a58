"""Lens models: from (N, 2) rays (X / Z, Y / Z) to where they are seen, in focal lengths, and back.

`radial`, `opencv` and `fisheye` are OpenCV's formulas, and the rest are COLMAP's.
"""

from typing import Any

import cv2
import numpy as np

# The numbers of coefficients that each model takes.
MODELS = {
    "pinhole": (0,),
    "radial": (1, 2),
    "opencv": (4, 5, 8, 12, 14),
    "fisheye": (4,),
    "fov": (1,),
    "division": (1,),
    "eucm": (2,),
    "thin_prism_fisheye": (8,),
    "rad_tan_thin_prism_fisheye": (12,),
}
_CONVERGED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-13)
_NEWTON_STEPS = 30
_iterate: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 4, or 5


def distort(model: str, k: tuple[float, ...], rays: np.ndarray) -> np.ndarray:
    """Where a lens with the coefficients `k` shows the rays."""
    if model == "pinhole":
        return rays
    if model == "fisheye":
        return cv2.fisheye.distortPoints(rays[:, None], np.eye(3), np.array(k))[:, 0]
    if model in ("radial", "opencv"):
        in_space, still = np.column_stack([rays, np.ones(len(rays))]), np.zeros(3)
        return cv2.projectPoints(in_space, still, still, np.eye(3), _padded(k))[0].reshape(-1, 2)
    r = np.maximum(np.hypot(*rays.T), 1e-12)[:, None]
    if model == "fov":
        return rays * (np.arctan(2 * r * np.tan(k[0] / 2)) / (k[0] * r) if k[0] else 1)
    if model == "division":
        return rays * 2 / (1 + np.sqrt(1 - 4 * k[0] * r**2))
    if model == "eucm":
        return rays / (k[0] * np.sqrt(k[1] * r**2 + 1) + 1 - k[0])
    angle = np.arctan(r)
    seen = rays * angle / r
    if model == "thin_prism_fisheye":
        k1, k2, p1, p2, k3, k4, sx, sy = k
        radial = seen * np.polyval([k4, k3, k2, k1, 1], angle**2)
        return radial + _decentred(seen, [p2, p1]) + angle**2 * [sx, sy]
    seen = seen * np.polyval([*k[5::-1], 1], angle**2)
    square = np.square(seen).sum(1, keepdims=True)
    return seen + _decentred(seen, list(k[6:8])) + square * k[8::2] + square**2 * k[9::2]


def undistort(model: str, k: tuple[float, ...], seen: np.ndarray) -> np.ndarray:
    """The inverse of `distort`; meaningless where there is none."""
    if model == "fisheye":
        return cv2.fisheye.undistortPoints(seen[:, None], np.eye(3), np.array(k)).reshape(-1, 2)
    if model in ("radial", "opencv"):
        rays = _iterate(seen[:, None], np.eye(3), _padded(k), R=None, P=None, criteria=_CONVERGED)
        return rays.reshape(-1, 2)
    # Newton's method, from near the axis, where every lens is regular.
    rays = seen / 2
    for _ in range(_NEWTON_STEPS):
        at = distort(model, k, rays)
        (a, c), (b, d) = ((distort(model, k, rays + h) - at).T / 1e-7 for h in 1e-7 * np.eye(2))
        x, y = (seen - at).T
        rays = rays + np.column_stack([d * x - b * y, a * y - c * x]) / (a * d - b * c)[:, None]
        if not (np.abs(seen - at) > 1e-9).any():
            break
    return rays


def _padded(k: tuple[float, ...]) -> np.ndarray:
    return np.array([*k, 0, 0, 0, 0][: max(len(k), 4)], float)


def _decentred(points: np.ndarray, p: list[float]) -> np.ndarray:
    """Brown's tangential shift."""
    return 2 * (points @ p)[:, None] * points + np.square(points).sum(1, keepdims=True) * p
