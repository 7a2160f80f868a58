"""Whatever a user passes as a camera, to a `Camera`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.image import Image

MAX_FILE_BYTES = 10_000_000
MAX_PIXEL_ASPECT = 8
# COLMAP's models: whether fx and fy are one number, and our name for the distortion.
COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (True, "pinhole"),
    "PINHOLE": (False, "pinhole"),
    "SIMPLE_RADIAL": (True, "radial"),
    "RADIAL": (True, "radial"),
    "OPENCV": (False, "opencv"),
    "FULL_OPENCV": (False, "opencv"),
    "OPENCV_FISHEYE": (False, "fisheye"),
}
_SYNONYMS = {
    "camera_matrix": "k",
    "cameramatrix": "k",
    "distortion_coefficients": "distortion",
    "dist_coeffs": "distortion",
    "distcoeffs": "distortion",
    "distortion_model": "model",
    "image_width": "width",
    "image_height": "height",
}
_KEYS = {"k", "fx", "fy", "cx", "cy", "distortion", "model", "width", "height", "size"}
_ROS_MODELS = {"plumb_bob": "opencv", "rational_polynomial": "opencv", "equidistant": "fisheye"}


def read_camera(source: Any, image: Image) -> Camera:
    """The camera of `image`: a Camera, 3×3 matrix, mapping, "fx,fy,cx,cy", "exif" or path."""
    if isinstance(source, Camera):
        camera = source
    elif isinstance(source, Mapping):
        camera = _from_mapping(source, strict=True)
    elif isinstance(source, str) and source.lower() == "exif":
        if image.camera is None:
            raise InputError("the image has no focal length in its EXIF tags: give its camera")
        camera = image.camera
    elif isinstance(source, str) and re.fullmatch(r"[-+\d\s.,;eE\[\]()]+", source):
        camera = _from_table(source)
    elif isinstance(source, str | os.PathLike):
        camera = _from_file(Path(source))
    else:
        camera = Camera.from_matrix(source)
    if camera.size not in (None, image.size):
        sizes = ["{}×{}".format(*size) for size in (camera.size or (), image.size)]
        raise InputError(f"the camera is for {sizes[0]} pixels, but its image is {sizes[1]}")
    if max(camera.fx / camera.fy, camera.fy / camera.fx) > MAX_PIXEL_ASPECT or camera.fx < 5:
        raise InputError(f"a camera's fx {camera.fx:g} and fy {camera.fy:g} must both be in pixels")
    return camera


def _from_file(path: Path) -> Camera:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig").strip()
        if text.startswith("{"):
            return _from_mapping(json.loads(text, object_pairs_hook=_unique), strict=False)
        if path.suffix.lower() in (".yml", ".yaml", ".xml"):
            return _from_mapping(_opencv_storage(text), strict=False)
        return _from_table(text)
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read the camera {str(path)!r}: it is not UTF-8 text") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the camera {str(path)!r}: {cause}") from error


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in items]
    if repeated := [key for key in _KEYS | set(_SYNONYMS) | {"K"} if keys.count(key) > 1]:
        raise InputError(f"{repeated[0]} is given twice")
    return dict(items)


def _opencv_storage(text: str) -> dict[str, Any]:
    def value(node: cv2.FileNode) -> Any:
        if node.isMap():
            return {key: value(node.getNode(key)) for key in node.keys()}  # noqa: SIM118
        if node.isSeq():
            return [value(node.at(i)) for i in range(node.size())]
        return node.string() if node.isString() else node.real()

    header = "" if text.startswith(("%YAML", "<")) else "%YAML:1.0\n"  # ROS leaves it out
    try:
        storage = cv2.FileStorage(
            f"{header}{text}\n", cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY
        )
        return dict(value(storage.root()))
    except (cv2.error, SystemError, TypeError) as error:
        raise InputError("it is not a calibration as OpenCV or ROS writes them") from error


def _from_mapping(given: Mapping, strict: bool) -> Camera:
    names = {
        key: _SYNONYMS.get(str(key).strip().lower(), str(key).strip().lower()) for key in given
    }
    values: dict[str, Any] = {
        names[key]: value.get("data") if isinstance(value, Mapping) else value
        for key, value in given.items()
    }
    # Files hold other things too, but lens terms under another name must not be dropped unseen.
    for key, name in names.items():
        if name not in _KEYS and (strict or re.match(r"dist|[kp]\d$|d$|skew", name)):
            raise InputError(f"unknown camera key {key!r}; expected {', '.join(sorted(_KEYS))}")
    size = (
        (values["width"], values["height"])
        if {"width", "height"} <= set(values)
        else values.get("size")
    )
    model = str(values.get("model") or "")
    distortion = values.get("distortion")
    lens: Any = () if distortion is None else distortion, _ROS_MODELS.get(model, model), size
    if "k" in values:
        flat = np.array(values["k"], object)
        return Camera.from_matrix(flat.reshape(3, 3) if flat.size == 9 else flat, *lens)
    if missing := [key for key in ("fx", "fy", "cx", "cy") if key not in values]:
        raise InputError(f"a camera needs K, or fx, fy, cx and cy; {missing[0]} is missing")
    return Camera(values["fx"], values["fy"], values["cx"], values["cy"], *lens)


def _from_table(text: str) -> Camera:
    """A 3×3 matrix; one row of fx fy cx cy [distortion]; or a line of cameras.txt."""
    rows = []
    for line in text.splitlines():
        line = re.sub(r"[\[\]()\"]", " ", line.partition("#")[0]).strip(" \t,;")
        if re.search(r"\d,\d", line) and re.search(r"\d(;|\s+[-+.\d])", line):
            raise InputError(f"{line!r} seems to have decimal commas; write 0.5, not 0,5")
        if line:
            rows.append(re.split(r"\s*[,;]\s*|\s+", line))
    if rows and len(rows[0]) > 4 and rows[0][1].upper() in COLMAP_MODELS:
        return _from_colmap(rows)
    numbers = [_floats(row) for row in rows]
    if [len(row) for row in numbers] == [3, 3, 3]:
        return Camera.from_matrix(numbers)
    if len(numbers) == 1 and len(numbers[0]) == 9 and numbers[0][3] == numbers[0][6] == 0:
        return Camera.from_matrix(np.reshape(numbers, (3, 3)))
    if len(numbers) == 1 and len(numbers[0]) >= 4:
        fx, fy, cx, cy, *distortion = numbers[0]
        return Camera(fx, fy, cx, cy, tuple(distortion))
    found = f"{sum(map(len, numbers))} numbers in {len(numbers)} rows"
    raise InputError(f"a camera is a 3×3 matrix or fx,fy,cx,cy[,distortion], not {found}")


def _floats(words: list[str]) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError as error:
        raise InputError(f"expected only numbers in the row {' '.join(words)[:80]!r}") from error


def _from_colmap(rows: list[list[str]]) -> Camera:
    if len(rows) > 1:
        raise InputError(f"it lists {len(rows)} cameras; keep the one line that is meant")
    return colmap_camera(rows[0][1].upper(), _floats(rows[0][2:]))


def colmap_camera(name: str, values: list[float]) -> Camera:
    """From the name of one of COLMAP's models, and its width, height and parameters."""
    one_focal, model = COLMAP_MODELS[check_choice("COLMAP camera model", name, COLMAP_MODELS)]
    width, height, *numbers = values
    numbers = numbers[:1] * one_focal + numbers
    if len(numbers) < 4:
        raise InputError(f"{name} has too few parameters")
    fx, fy, cx, cy, *distortion = numbers
    # COLMAP puts the first pixel's centre at (0.5, 0.5).
    return Camera(fx, fy, cx - 0.5, cy - 0.5, tuple(distortion), model, (int(width), int(height)))
