"""Bundle adjustment of a mapped model, and what it tells about the cameras."""

from collections.abc import Callable
from copy import copy

import numpy as np
import pycolmap

from tiepoint.core.camera import CENTRED
from tiepoint.core.threads import thread_count

SHARED_BY = 8  # images a camera, from which its principal point is estimated too
MAX_ZOOM = 1.5  # a focal length that changes by more in one adjustment is running away
CLEARLY_BETTER = 0.8  # the share of the error that freer cameras must stay under to be believed


def adjustment(fixed: bool) -> pycolmap.BundleAdjustmentOptions:
    """With a loss that gives little weight to a track that has slipped; lenses may be `fixed`."""
    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=not fixed, refine_extra_params=not fixed, print_summary=False
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = 0.5
    solver = options.ceres.solver_options
    solver.max_num_iterations, solver.function_tolerance = 30, 1e-4
    solver.num_threads = thread_count()
    return options


def _solved(
    model: pycolmap.Reconstruction, options: pycolmap.BundleAdjustmentOptions
) -> pycolmap.Reconstruction:
    model, config = pycolmap.Reconstruction(model), pycolmap.BundleAdjustmentConfig()
    for number in model.reg_image_ids():
        config.add_image(number)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    return model


def _error(model: pycolmap.Reconstruction) -> float:
    model.update_point_3d_errors()
    return float(np.median([point.error for point in model.points3D.values()] or [np.inf]))


def adjusted(model: pycolmap.Reconstruction, fixed: bool) -> pycolmap.Reconstruction:
    """A copy, with its lenses refined as far as the photos determine them, unless `fixed`."""
    options = adjustment(fixed)
    better = _solved(model, options)
    zooms = np.array(
        [
            c.mean_focal_length() / model.cameras[i].mean_focal_length()
            for i, c in better.cameras.items()
        ]
    )
    if not ((zooms > 1 / MAX_ZOOM) & (zooms < MAX_ZOOM)).all():
        return _solved(model, adjustment(True))
    if fixed or model.num_reg_images() < SHARED_BY * model.num_cameras():
        return better
    options.refine_principal_point = True
    freed = _solved(better, options)
    shifts = [
        np.abs(c.params[c.principal_point_idxs()] / [c.width, c.height] - 0.5).max()
        for c in freed.cameras.values()
    ]
    return freed if max(shifts) < CENTRED and _error(freed) < 0.99 * _error(better) else better


def contradiction(model: pycolmap.Reconstruction) -> str | None:
    """What is wrong with a given camera, if the model fits clearly better with another."""
    options = adjustment(True)
    options.refine_focal_length = options.refine_principal_point = True
    freed = _solved(model, options)
    given, better = (m.cameras[min(m.cameras)].calibration_matrix() for m in (model, freed))
    near = np.abs(better - given).max() < 0.1 * given[0, 0]
    if near or _error(freed) > CLEARLY_BETTER * _error(model):
        return None
    return (
        f"the photos contradict the camera: they suggest fx {better[0, 0]:.0f} and the centre"
        f" ({better[0, 2]:.0f}, {better[1, 2]:.0f}). Is it for another image size? Try without it"
    )


def with_own_cameras(
    model: pycolmap.Reconstruction, keypoints_of: Callable[[int], np.ndarray]
) -> pycolmap.Reconstruction:
    """A copy in which each image has a camera of its own, under its own id. `keypoints_of` gives
    that id's (N, 2) keypoints, which the model is slow to."""
    split = pycolmap.Reconstruction()
    for number in model.reg_image_ids():
        image = model.images[number]
        camera = copy(model.cameras[image.camera_id])
        camera.camera_id = number
        split.add_camera_with_trivial_rig(camera)
        own = pycolmap.Image(image.name, keypoints_of(number), number, number)
        split.add_image_with_trivial_frame(own, image.cam_from_world())
    for point in model.points3D.values():
        split.add_point3D(point.xyz, point.track)
    return split


def has_one_lens(model: pycolmap.Reconstruction, keypoints_of: Callable[[int], np.ndarray]) -> bool:
    """Whether a model with one camera fits about as well as with a camera for each image."""
    apart = _solved(with_own_cameras(model, keypoints_of), adjustment(False))
    return _error(apart) > CLEARLY_BETTER * _error(model)
