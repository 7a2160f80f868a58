"""Checking cameras against the tie points.

A wrong focal length still gives a pose that fits most points to a pixel, and is tens of degrees
off. It shows only in that F, which assumes no camera, fits clearly better.
"""

from dataclasses import dataclass, replace

import numpy as np

from tiepoint.core.camera import stale_scale
from tiepoint.core.features import Matches
from tiepoint.geometry.depth import inequality, nearest_pose
from tiepoint.geometry.estimate import Problem
from tiepoint.geometry.models import Essential, Fundamental
from tiepoint.geometry.polish import Fit, polish
from tiepoint.geometry.rivals import cells_of, contest, place_weights, pose_gap

MIN_SUPPORT = 25.0  # with less, F's two more parameters buy support by chance
NEAR_SIGMAS = 10.0
# F's support over the pose's: noticeably more, and so much more that no rescaling need explain it.
SUSPECT_GAIN, SURE_GAIN = 1.02, 1.6
# The margin and the shift of the pose that count. A rolling shutter gives smaller ones with a true
# camera, so those count only against a camera that is in doubt already.
LIMITS, LIMITS_IN_DOUBT = (4.0, 18.0), (3.0, 4.0)
AS_GOOD = 0.95  # of the support
FACTORS = np.geomspace(1 / 8, 8, 85)


@dataclass(frozen=True)
class Misfit:
    """`gain`: F's support over the pose's. `margin`: the difference, in standard deviations.
    `degrees`: how far F leads from the pose to one that fits as well, if need be with rescaled
    cameras."""

    gain: float = 1.0
    margin: float = 0.0
    degrees: float = 0.0


def misfit(pose: Essential, matches: Matches, problem: Problem) -> Misfit:
    """How much better than `pose` a free F explains the `matches` that it was fitted to."""
    cells = cells_of(matches, problem.size0, problem.size1)
    weights = place_weights(matches, cells)
    matches = replace(problem.undistorted(matches), reliabilities=weights)
    # As an F, so that neither is asked to put the points in front of the cameras.
    given = polish(Fundamental.of(pose.matrix, matches), matches, 0)
    # A wrong camera bends the fit of matches that it nearly explains. Those far off are others'.
    near = given.errors < NEAR_SIGMAS
    matches, cells = matches[near], cells[:, near]
    given, free = polish(given.model, matches, 0), polish(given.model, matches, 12)
    if free.support < max(MIN_SUPPORT, SUSPECT_GAIN * given.support):
        return Misfit()
    # The focal length alone is off, or the whole matrix is for another size of image.
    scalings = np.column_stack([FACTORS, FACTORS, np.ones(len(FACTORS))])
    cameras = np.linalg.inv(pose.right), np.linalg.inv(pose.left.T)
    K0, K1 = (np.vstack([K * scalings[:, None, :], K * scalings[:, :, None]]) for K in cameras)
    best = inequality(K1.swapaxes(1, 2) @ free.model.matrix @ K0).argmin()
    again, rescaled = (
        polish(nearest_pose(free.model.matrix, left, right, matches[free.inliers]), matches, 12)
        for left, right in (cameras, (K0[best], K1[best]))
    )
    as_good = [fit for fit in (again, rescaled) if fit.support > AS_GOOD * given.support]
    posed: Fit = again if again.support > given.support else given
    return Misfit(
        free.support / (posed.support + 1e-9),
        contest(free, posed, cells[0]).margin,
        max((pose_gap(pose, fit.model) for fit in as_good), default=0),
    )


def contradicts(found: Misfit, problem: Problem) -> bool:
    """Whether the problem's cameras, or the pose from them, cannot be trusted."""
    cameras = (problem.camera0, problem.size0), (problem.camera1, problem.size1)
    in_doubt = any(c and (c.guessed or stale_scale(c, size) != 1) for c, size in cameras)
    margin, degrees = LIMITS_IN_DOUBT if in_doubt else LIMITS
    return found.margin > margin and (found.degrees > degrees or found.gain > SURE_GAIN)
