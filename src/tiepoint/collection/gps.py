"""GPS fixes: as priors in the database, and to put a model in metres."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pycolmap

from tiepoint.collection.summary import Georeference
from tiepoint.io.exif import to_stored

# Of a fix without a receiver's own estimate, in metres east, north and up.
DEVIATIONS = np.array([1.0, 1.0, 2.0])
NO_ALTITUDE = 100.0  # m: the deviation of a height that is not known
OUTLIER = 5.0  # times the median residual
MIN_SPREAD = 2.5  # times the median residual: fixes that lie closer give no direction or scale


def pose_prior(image: pycolmap.Image, facts: dict[str, Any]) -> pycolmap.PosePrior | None:
    """A photo's fix, if it has a whole one, as COLMAP's own front end would store it."""
    if facts["position"] is None or facts["altitude"] is None:
        return None
    return pycolmap.PosePrior(
        corr_data_id=image.data_id,
        position=[*facts["position"], facts["altitude"]],
        coordinate_system=pycolmap.PosePriorCoordinateSystem.WGS84,
    )


def georeference(
    model: pycolmap.Reconstruction,
    facts: Sequence[dict],
    options: pycolmap.BundleAdjustmentOptions,
    seed: int,
) -> Georeference | str | None:
    """Move and adjust the model to its photos' fixes; `facts[i]` are those of the image i + 1.

    Returns its place; or why the fixes give none; or None if there are none.
    """
    images = [model.images[i] for i in sorted(model.reg_image_ids()) if facts[i - 1]["position"]]
    if len(images) < 3:
        return "fewer than three of its photos have a GPS fix" if images else None
    known = [facts[image.image_id - 1] for image in images]
    fixes = np.array([[*photo["position"], photo["altitude"]] for photo in known], float)
    flat = np.isnan(fixes[:, 2])
    fixes[flat, 2] = 0 if flat.all() else np.median(fixes[~flat, 2])
    # The fix nearest to the middle, which neither a bad one nor the date line can mislead.
    earth = pycolmap.GPSTransform()
    places = np.array(earth.ellipsoid_to_ecef(fixes))
    origin = fixes[np.linalg.norm(places - np.median(places, axis=0), axis=1).argmin()].round(7)
    places = np.array(earth.ellipsoid_to_enu(fixes, *origin))

    def centres() -> np.ndarray:
        return np.array([image.projection_center() for image in images])

    fit, good = _fit(centres(), places, seed)
    if fit is None:
        return "its photos' GPS fixes are too close together, or disagree with it"
    noise = np.median(np.linalg.norm(fit * centres() - places, axis=1))
    model.transform(fit)
    middle = centres()[good].mean(0)
    _, spreads, axes = np.linalg.svd(centres()[good] - middle, full_matrices=False)
    if levelled := bool(spreads[1] / np.sqrt(good.sum()) < max(2 * noise, spreads[0] / 1000)):
        _level(model, images, known, middle, axes[0])
    else:
        priors = [
            pycolmap.PosePrior(
                corr_data_id=images[i].data_id,
                position=places[i],
                position_covariance=np.diag(
                    np.maximum(DEVIATIONS * max(noise, 1), [0, 0, NO_ALTITUDE * flat[i]]) ** 2
                ),
                coordinate_system=pycolmap.PosePriorCoordinateSystem.CARTESIAN,
            )
            for i in np.flatnonzero(good).tolist()
        ]
        config, robust = (
            pycolmap.BundleAdjustmentConfig(),
            pycolmap.PosePriorBundleAdjustmentOptions(),
        )
        for number in model.reg_image_ids():
            config.add_image(number)
        robust.ceres.prior_position_loss_function_type = pycolmap.LossFunctionType.CAUCHY
        robust.alignment_ransac.random_seed = seed
        pycolmap.create_pose_prior_bundle_adjuster(options, robust, config, priors, model).solve()
    residuals = (centres() - places).round(3).tolist()
    return Georeference(
        origin.tolist(),
        "+proj=ortho +lat_0={} +lon_0={} +datum=WGS84 +units=m".format(*origin),
        {image.name: residual for image, residual in zip(images, residuals, strict=True)},
        [images[i].name for i in np.flatnonzero(~good).tolist()],
        levelled,
    )


def _fit(
    centres: np.ndarray, places: np.ndarray, seed: int
) -> tuple[pycolmap.Sim3d | None, np.ndarray]:
    """The similarity from (N, 3) `centres` to `places`, if they determine it, and (N,) inliers."""
    spread = np.median(np.linalg.norm(places - np.median(places, axis=0), axis=1))
    good = np.zeros(len(places), bool)
    if spread < 0.01:
        return None, good
    # COLMAP takes points in a plane through the origin for degenerate, and level fixes are such.
    lift = spread * np.array([1.3, 1.7, 2.9])
    places = places + lift
    ransac = pycolmap.RANSACOptions(max_error=spread / 2, random_seed=seed, min_num_trials=100)
    found: Any = pycolmap.estimate_sim3d_robust(centres, places, ransac)
    fit = found and found["tgt_from_src"]
    for _ in range(3):
        if fit is None:
            return None, good
        misses = np.linalg.norm(fit * centres - places, axis=1)
        good = misses < OUTLIER * max(np.median(misses), 0.2)
        fit = pycolmap.estimate_sim3d(centres[good], places[good]) if good.sum() >= 3 else None
    if fit is None or spread < MIN_SPREAD * np.median(misses):
        return None, good
    return pycolmap.Sim3d(fit.scale, fit.rotation, fit.translation - lift), good


def _level(
    model: pycolmap.Reconstruction,
    images: Sequence[pycolmap.Image],
    facts: Sequence[dict],
    middle: np.ndarray,
    line: np.ndarray,
) -> None:
    """Roll the model about a `line` through `middle`, until its pictures' rows are level."""
    turns = []
    for image, photo in zip(images, facts, strict=True):
        R = image.cam_from_world().rotation.matrix()
        turns.append([*to_stored(photo["size"], photo["orientation"])[:2, :2].T @ R[:2], R[2]])
    right, down, ahead = np.mean(turns, axis=0)
    up = np.cross(line, right)
    if np.linalg.norm(up) < 0.5:  # the rows run along the line, and say nothing
        up = -down
    elif up @ (down + ahead) > 0:  # cameras look ahead or down
        up = -up
    ours, theirs = (v - line * (v @ line) for v in (up, np.array([0, 0, 1.0])))
    roll = pycolmap.Rotation3d(line * np.arctan2(np.cross(ours, theirs) @ line, ours @ theirs))
    model.transform(pycolmap.Sim3d(1, roll, middle - roll * middle))
