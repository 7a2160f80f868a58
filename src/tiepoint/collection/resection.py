"""A photo's pose from where it shows known 3D points."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import pycolmap

from tiepoint.collection.poses import Pose

MIN_INLIERS = 15
MIN_INLIER_SHARE = 0.25
ERROR_PER_DIAGONAL = 1 / 500
# A camera of the model is not the photo's if its own focal length cuts the error to this share,
# and differs by this much.
BETTER, OTHER_FOCAL = 0.7, 0.02


@dataclass(frozen=True, eq=False)
class _Fit:
    pose: pycolmap.Rigid3d
    camera: pycolmap.Camera
    errors: np.ndarray


def resect(
    name: str,
    points: np.ndarray,
    places: np.ndarray,
    camera: pycolmap.Camera,
    known: bool,
    others: Sequence[pycolmap.Camera],
    seed: int,
) -> Pose:
    """From (N, 2) `points` in COLMAP's coordinates, and their (N, 3) `places` in the world.

    A `camera` that is not `known` is a guess. The photo may then be from one of the model's
    cameras, `others`, which a whole model has calibrated far better than one photo can.
    """
    if len(points) < MIN_INLIERS:
        return Pose(name, "it matches too little of the model")
    tolerance = max(2, ERROR_PER_DIAGONAL * np.hypot(camera.width, camera.height))

    def fit(start: pycolmap.Camera, free: bool) -> _Fit | None:
        return _fit(points, places, copy(start), free, tolerance, seed)

    def error(found: _Fit | None) -> float:
        return float(np.minimum(found.errors, tolerance).mean()) if found else np.inf

    best = fit(camera, not known)
    if not known and (own := min((fit(other, False) for other in others), key=error, default=None)):
        focals = [found.camera.mean_focal_length() for found in (own, best or own)]
        if error(best) > BETTER * error(own) or (
            abs(focals[1] / focals[0] - 1) < OTHER_FOCAL and error(best) > error(own) / 2
        ):
            best = own
    inliers = int((best.errors < tolerance).sum()) if best else 0
    if not best or inliers < max(MIN_INLIERS, MIN_INLIER_SHARE * len(points)):
        return Pose(name, "its matches agree on no pose")
    if known and error(fit(camera, True)) < error(best) / 3 and error(best) > tolerance / 3:
        return Pose(
            name, "its matches contradict the camera that was given: check its focal length"
        )
    R, t = best.pose.rotation.matrix(), np.array(best.pose.translation)
    return Pose(name, "placed", R, t, inliers, best.camera.mean_focal_length())


def _fit(
    points: np.ndarray,
    places: np.ndarray,
    camera: pycolmap.Camera,
    free: bool,
    tolerance: float,
    seed: int,
) -> _Fit | None:
    """RANSAC, then refinement; of the `camera` too, if it is `free`."""
    options = pycolmap.AbsolutePoseEstimationOptions(estimate_focal_length=free)
    options.ransac.max_error, options.ransac.random_seed = tolerance * (1 + free), seed % 2**31
    options.ransac.max_num_trials = 3000
    if not (found := pycolmap.estimate_absolute_pose(points, places, camera, options)):
        return None
    inliers = found["inlier_mask"]
    refinement = pycolmap.AbsolutePoseRefinementOptions(
        refine_focal_length=free, refine_extra_params=free and len(points) > 100
    )
    for _ in range(2):
        pose = found["cam_from_world"]
        if inliers.sum() < MIN_INLIERS or not (
            found := pycolmap.refine_absolute_pose(
                pose, points, places, inliers, camera, refinement
            )
        ):
            return None
        misses = camera.img_from_cam(found["cam_from_world"] * places) - points
        errors = np.nan_to_num(np.hypot(*misses.T), nan=np.inf)
        inliers = errors < tolerance
    return _Fit(found["cam_from_world"], camera, errors)
