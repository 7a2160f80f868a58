"""Camera intrinsics and lens distortion, with COLMAP's model names and OpenCV's formulas."""

from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np

from tiepoint.core.errors import InputError

# The numbers of distortion coefficients that each model takes.
MODELS = {"pinhole": (0,), "radial": (1, 2), "opencv": (4, 5, 8), "fisheye": (4,)}
_CONVERGED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-10)


@dataclass(frozen=True)
class Camera:
    """Focal lengths and principal point in pixels of the upright, full-size image.

    `distortion` is (k1[, k2]) for `radial`, (k1, k2, p1, p2[, k3[, k4, k5, k6]]) for `opencv` and
    (k1, k2, k3, k4) for `fisheye`. Without a `model`, the number of coefficients names one of the
    first three. `size` is the (width, height) that the camera was calibrated at, if known.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    model: str = ""
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        intrinsics = _numbers([self.fx, self.fy, self.cx, self.cy], "fx, fy, cx and cy")
        distortion = tuple(_numbers(self.distortion, "distortion").ravel().tolist())
        count = len(distortion)
        model = str(self.model).lower() or next((m for m in MODELS if count in MODELS[m]), "opencv")
        if model not in MODELS:
            raise InputError(
                f"unknown camera model {self.model!r}; choose from {', '.join(MODELS)}"
            )
        if count not in MODELS[model]:
            counts = " or ".join(map(str, MODELS[model]))
            raise InputError(f"camera model {model} takes {counts} coefficients, not {count}")
        if intrinsics.shape != (4,) or intrinsics[:2].min() <= 0:
            raise InputError("a camera's focal lengths must be positive numbers")
        clean = dict(zip(("fx", "fy", "cx", "cy"), intrinsics.tolist(), strict=True))
        clean |= {"distortion": distortion, "model": model}
        if self.size is not None:
            size = _numbers(self.size, "size")
            if size.shape != (2,):
                raise InputError("a camera's size is (width, height)")
            clean["size"] = tuple(size.astype(int).tolist())
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_matrix(cls, K: Any, distortion: Any = (), model: str = "", size: Any = None) -> Self:
        """From [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]."""
        K = _numbers(K, "matrix")
        if K.shape != (3, 3):
            raise InputError(f"a camera matrix must be 3×3, not of shape {K.shape}")
        skewed = abs(K[0, 1]) > 1e-3 * abs(K[0, 0])
        if skewed or not np.allclose([K[1, 0], *K[2]], [0, 0, 0, 1], atol=1e-6):
            raise InputError("a camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        return cls(K[0, 0], K[1, 1], K[0, 2], K[1, 2], distortion, model, size)

    @property
    def K(self) -> np.ndarray:
        """The 3×3 intrinsic matrix."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """Where (N, 2) pixels would be in the pinhole camera `K`; NaN where that is nowhere."""
        if not len(points) or (self.model != "fisheye" and not any(self.distortion)):
            return points
        column = np.ascontiguousarray(points, float)[:, None]
        if self.model == "fisheye":
            ideal = cv2.fisheye.undistortPoints(column, self.K, np.array(self.distortion), P=self.K)
        else:
            ideal = cv2.undistortPoints(column, self.K, self._padded, P=self.K, criteria=_CONVERGED)
        ideal = ideal.reshape(-1, 2)
        ideal[~(np.abs(self.distort(ideal) - points).max(1) < 0.01)] = np.nan
        return ideal

    def distort(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `undistort`."""
        rays = (points - [self.cx, self.cy]) / [self.fx, self.fy]
        if not len(points):
            return rays
        if self.model == "fisheye":
            seen = cv2.fisheye.distortPoints(rays[:, None], self.K, np.array(self.distortion))
        else:
            in_space, still = np.column_stack([rays, np.ones(len(rays))]), np.zeros(3)
            seen = cv2.projectPoints(in_space, still, still, self.K, self._padded)[0]
        return seen.reshape(-1, 2)

    @property
    def _padded(self) -> np.ndarray:
        return np.pad(self.distortion, (0, 8 - len(self.distortion)))


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        numbers = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a camera's {name} must be numbers") from error
    if not np.isfinite(numbers).all():
        raise InputError(f"a camera's {name} must be finite")
    return numbers
