"""From a flow and a pose to the depth of every pixel."""

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.depth import Depth
from tiepoint.core.pixels import LensTable, strips
from tiepoint.dense.field import Field
from tiepoint.geometry.estimate import Problem

MIN_CERTAINTY = 0.5
MIN_PARALLAX_PX = 2.0  # nearer to the epipole or to infinity, a flow says little about depth
MAX_OFF_LINE = 2.0  # px per 1,000 px of diagonal, beyond what the tie points are off


def depth_map(field: Field, pose: Depth, problem: Problem) -> np.ndarray:
    """(H, W) float32 along camera 0's axis, in baselines; NaN where it is unsure."""
    lens0 = LensTable(problem.camera0, problem.size0)
    lens1 = LensTable(problem.camera1, problem.size1)
    at_infinity, epipole = pose.K1 @ pose.R @ np.linalg.inv(pose.K0), pose.K1 @ pose.t
    errors = pose.errors[np.isfinite(pose.errors)]
    slack = MAX_OFF_LINE * max(1, np.hypot(*problem.size1) / 1000)
    slack += 6 * np.median(errors) if len(errors) else 0
    depths = np.empty(field.certainty.shape, np.float32)
    for rows, pixels in strips(problem.size0):
        ends = lens0.undistort(pixels), lens1.undistort(pixels + field.flow[rows])
        found = _depths(*ends, at_infinity, epipole, slack)
        depths[rows] = np.where(field.certainty[rows] > MIN_CERTAINTY, found, np.nan)
    return depths


@kernel
def _depths(
    points0: np.ndarray, points1: np.ndarray, H: np.ndarray, e: np.ndarray, slack: float
) -> np.ndarray:
    """The z at which z·H·x0 + e is nearest to x1, if within `slack` px and before both cameras."""
    depths = np.full(points0.shape[:2], np.nan, np.float32)
    for y in range(len(depths)):
        for x in range(depths.shape[1]):
            u, v = points0[y, x, 0], points0[y, x, 1]
            w = H[2, 0] * u + H[2, 1] * v + H[2, 2]
            ax = H[0, 0] * u + H[0, 1] * v + H[0, 2] - w * points1[y, x, 0]
            ay = H[1, 0] * u + H[1, 1] * v + H[1, 2] - w * points1[y, x, 1]
            bx, by = e[0] - e[2] * points1[y, x, 0], e[1] - e[2] * points1[y, x, 1]
            inverse = -(ax * bx + ay * by) / (bx * bx + by * by)
            ahead = w + inverse * e[2]
            near = (ax + inverse * bx) ** 2 + (ay + inverse * by) ** 2 < (slack * ahead) ** 2
            moved = ax * ax + ay * ay > (MIN_PARALLAX_PX * w) ** 2
            if inverse > 0 and ahead > 0 and near and moved:
                depths[y, x] = 1 / inverse
    return depths
