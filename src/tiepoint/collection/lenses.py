"""Photos' cameras as COLMAP has them: for the pixels as stored, counted from the first's corner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pycolmap

from tiepoint.collection.photos import Photo
from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError
from tiepoint.core.image import CameraLike
from tiepoint.core.transforms import TO_CORNER, transform
from tiepoint.io import calibrations
from tiepoint.io.cameras import read_camera
from tiepoint.io.exif import stored_size, to_stored
from tiepoint.io.images import read_image

USUAL_FOCAL = 1.2  # of the longer side, as COLMAP assumes


def to_colmap(facts: dict[str, Any]) -> np.ndarray:
    """The 3×3 map from a photo's upright pixels to COLMAP's coordinates."""
    return TO_CORNER @ to_stored(facts["size"], facts["orientation"])


def file_size(facts: dict[str, Any]) -> tuple[int, int]:
    """A photo's (width, height) as stored."""
    return stored_size(facts["size"], facts["orientation"])


def calibrated(
    photos: Sequence[Photo], facts: Sequence[dict], source: CameraLike | None
) -> list[Photo]:
    """The photos with the camera `source`, in any form that `match` takes.

    It is for the upright pixels of the commonest orientation that it fits. Photos that were held
    another way get it turned.
    """
    if source is None or not photos:
        return list(photos)
    if isinstance(source, str) and source.lower() == "exif":  # a guess, which the mapper refines
        for photo, known in zip(photos, facts, strict=True):
            if not known["focal"]:
                raise InputError(f"camera: {photo.name!r} has no focal length in its EXIF tags")
        return list(photos)
    kinds, faults = [(tuple(known["size"]), known["orientation"]) for known in facts], []
    for kind, _ in Counter(kinds).most_common(4):
        try:
            camera = read_camera(source, read_image(photos[kinds.index(kind)].path))
            calibrations.to_colmap(camera)
            break
        except InputError as error:
            faults.append(error)
    else:
        raise InputError(f"camera: {faults[0]}") from faults[0]
    size, stored, given = stored_size(*kind), _turned(camera, to_stored(*kind)), []
    for photo, own in zip(photos, kinds, strict=True):
        if stored_size(*own) != size:
            sizes = ["{}×{}".format(*s) for s in (size, stored_size(*own))]
            raise InputError(
                f"camera: it is for {sizes[0]} pixels, but {photo.path.name!r} is {sizes[1]}"
            )
        given.append(replace(photo, camera=_turned(stored, np.linalg.inv(to_stored(*own)))))
    return given


def _turned(camera: Camera, change: np.ndarray) -> Camera:
    """After the 3×3 `change` of pixels, which is a quarter turn or a flip."""
    linear, lens = change[:2, :2], list(camera.distortion)
    fx, fy = np.abs(linear) @ [camera.fx, camera.fy]
    [[cx, cy]] = transform(change, np.array([[camera.cx, camera.cy]]))
    if camera.model == "opencv":  # its tangential terms turn as the vector (p2, p1)
        lens[3], lens[2] = linear @ [lens[3], lens[2]]
    if "prism" in camera.model and not np.array_equal(linear, np.eye(2)):
        raise InputError("camera: a thin prism lens needs photos that are stored upright")
    return replace(camera, fx=fx, fy=fy, cx=cx, cy=cy, distortion=tuple(lens), size=None)


def colmap_camera(facts: dict[str, Any], given: Camera | None = None) -> pycolmap.Camera:
    """The `given` camera in the simplest model that holds it; or what EXIF implies; or a guess."""
    width, height = file_size(facts)
    if given is None:
        focal = facts["focal"] or USUAL_FOCAL * max(width, height)
        model, params = "SIMPLE_RADIAL", [focal, width / 2, height / 2, 0]
    else:
        stored = _turned(given, to_stored(facts["size"], facts["orientation"]))
        model, params = calibrations.to_colmap(stored)
    known = bool(given or facts["focal"])
    return pycolmap.Camera(
        model=model, width=width, height=height, params=params, has_prior_focal_length=known
    )
