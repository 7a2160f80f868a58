"""Errors of one answer, and scores of many. A failure's error is infinite."""

from collections.abc import Callable

import cv2
import numpy as np

from tiepoint.core.transforms import homogeneous, transform
from tiepoint.evaluation.pairs import Truth

# In degrees for poses, and otherwise in px.
THRESHOLDS = {"essential": (5, 10, 20), "homography": (3, 5, 10), "flow": (0.5, 1, 3)}
IMC_DEGREES, IMC_METRES = np.linspace(1, 10, 10), np.geomspace(0.2, 5, 10)
RIGHT_PX = 3.0
GRID = 48
RESAMPLES = 1000


def _degrees(cosine: float) -> float:
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def rotation_error(R: np.ndarray, true: np.ndarray) -> float:
    """The angle between two rotations, in degrees."""
    return _degrees((np.trace(R.T @ true) - 1) / 2)


def direction_error(t: np.ndarray, true: np.ndarray, folded: bool = False) -> float:
    """The angle between two translations, in degrees; if `folded`, whatever their signs."""
    angle = _degrees(t @ true / (np.linalg.norm(t) * np.linalg.norm(true) + 1e-300))
    return min(angle, 180 - angle) if folded else angle


def _apart(H: np.ndarray, true: np.ndarray, points: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        distances = np.linalg.norm(transform(H, points) - transform(true, points), axis=1)
    return float(distances.mean()) if len(points) and np.isfinite(distances).all() else np.inf


def within(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(N,): which points are in an image of this (width, height)."""
    return np.min((points >= 0) & (points <= np.subtract(size, 1)), axis=1)


def transfer_error(
    H: np.ndarray, true: np.ndarray, size0: tuple[int, int], size1: tuple[int, int]
) -> float:
    """The mean distance between two homographies over the true overlap, in px of image 1."""
    grid = np.mgrid[0 : 1 : GRID * 1j, 0 : 1 : GRID * 1j].reshape(2, -1).T * np.subtract(size0, 1)
    return _apart(H, true, grid[within(transform(true, grid), size1)])


def corner_error(H: np.ndarray, true: np.ndarray, size0: tuple[int, int]) -> float:
    """The mean distance between two homographies at image 0's corner pixels."""
    return _apart(H, true, np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.subtract(size0, 1))


def match_errors(points0: np.ndarray, points1: np.ndarray, truth: Truth) -> np.ndarray:
    """(N,) px from the truth: in image 1, or for a pose the mean distance to epipolar lines."""
    if truth.targets is not None:
        nearest = np.rint(points0).clip(0, np.subtract(truth.targets.shape[1::-1], 1))
        x, y = nearest.astype(int).T
        return np.nan_to_num(np.linalg.norm(truth.targets[y, x] - points1, axis=1), nan=np.inf)
    if truth.H is not None:
        return np.nan_to_num(
            np.linalg.norm(transform(truth.H, points0) - points1, axis=1), nan=np.inf, posinf=np.inf
        )
    camera0, camera1, *_ = truth.pose
    x0, x1 = (
        homogeneous(camera0.undistort(points0)),
        homogeneous(camera1.undistort(points1)),
    )
    lines0, lines1 = x1 @ truth.F, x0 @ truth.F.T
    with np.errstate(all="ignore"):
        errors = (
            np.abs((lines1 * x1).sum(1))
            * (1 / np.hypot(*lines0.T[:2]) + 1 / np.hypot(*lines1.T[:2]))
            / 2
        )
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def imc_accuracy(F: np.ndarray, truth: Truth) -> float:
    """The share of the challenge's ten pairs of thresholds that an F passes. `t` is in metres."""
    camera0, camera1, true_R, true_t = truth.pose
    first, second, t = cv2.decomposeEssentialMat(camera1.K.T @ F @ camera0.K)
    degrees = min(rotation_error(R, true_R) for R in (first, second))
    metres = min(
        float(np.linalg.norm(sign * np.linalg.norm(true_t) * t.ravel() - true_t))
        for sign in (1, -1)
    )
    return float(np.mean((degrees < IMC_DEGREES) & (metres < IMC_METRES)))


def auc(errors: np.ndarray, threshold: float, trapezoids: bool = False) -> float:
    """The area under recall against error, up to `threshold`, in percent.

    It is exact, or else by `trapezoids` through the sorted errors as published tables have it,
    which gives more, by up to 50 / N points.
    """
    exact = np.clip(1 - errors / threshold, 0, None).sum()
    # Each trapezoid adds half a step of recall over its width; the widths add up to the last error.
    extra = errors[errors < threshold].max(initial=0) / threshold / 2 if trapezoids else 0
    return float(100 * (exact + extra) / len(errors))


def score(errors: np.ndarray, model: str, trapezoids: bool = False) -> float:
    """The mean of the three AUCs."""
    return float(np.mean([auc(errors, threshold, trapezoids) for threshold in THRESHOLDS[model]]))


def interval(values: np.ndarray, figure: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """The 95% interval of a `figure` of the pairs' `values`, by resampling the pairs."""
    rng = np.random.default_rng(0)
    scores = [figure(rng.choice(values, len(values))) for _ in range(RESAMPLES)]
    low, high = np.percentile(scores, [2.5, 97.5])
    return float(low), float(high)


def confusion(right: np.ndarray, kept: np.ndarray) -> list[list[int]]:
    """Counts of [[right and kept, right but dropped], [wrong but kept, wrong and dropped]]."""
    return [[int(((right == a) & (kept == b)).sum()) for b in (True, False)] for a in (True, False)]


def disagreement(
    first: np.ndarray, second: np.ndarray, size0: tuple[int, int], size1: tuple[int, int]
) -> float:
    """The operator norm of the difference of two F's, each of norm 1, whatever their signs.

    Pixels are first centred and divided by half the diagonal: otherwise one entry outweighs all.
    """
    K0, K1 = (
        np.array([[np.hypot(*size), 0, size[0] - 1], [0, np.hypot(*size), size[1] - 1], [0, 0, 2]])
        for size in (size0, size1)
    )
    a, b = (M / np.linalg.norm(M, 2) for M in (K1.T @ first @ K0, K1.T @ second @ K0))
    return float(min(np.linalg.norm(a - b, 2), np.linalg.norm(a + b, 2)))
