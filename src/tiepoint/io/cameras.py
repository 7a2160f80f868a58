"""Whatever a user passes as a camera, to a `Camera`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.camera import Camera, check_camera
from tiepoint.core.errors import InputError
from tiepoint.core.image import CameraLike, Image
from tiepoint.io.calibrations import colmap_camera, from_mapping

MAX_FILE_BYTES = 10_000_000


def read_camera(source: CameraLike, image: Image) -> Camera:
    """The camera of `image`: a Camera, 3×3 matrix, mapping, "fx,fy,cx,cy", "exif" or path."""
    if isinstance(source, Camera):
        camera = source
    elif isinstance(source, Mapping):
        camera = from_mapping(source, strict=True)
    elif isinstance(source, str) and source.lower() == "exif":
        if image.camera is None:
            raise InputError(
                "the image has no focal length in its EXIF tags, or one that no longer fits "
                "since it was resized: give its camera"
            )
        camera = image.camera
    elif isinstance(source, str) and re.fullmatch(r"[-+\d\s.,;eE\[\]()]+", source):
        camera = _from_table(source)
    elif isinstance(source, str | os.PathLike):
        camera = _from_file(Path(source))
    else:
        camera = Camera.from_matrix(source)
    return check_camera(camera, image.size)


def _from_file(path: Path) -> Camera:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig").strip()
        if text.startswith("{") or (path.suffix.lower() == ".json" and not text.startswith("[")):
            given = json.loads(text, object_pairs_hook=_unique)
            return from_mapping(given if isinstance(given, dict) else {}, strict=False)
        if path.suffix.lower() in (".yml", ".yaml", ".xml"):
            return from_mapping(_opencv_storage(text), strict=False)
        return _from_table(text)
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read the camera {str(path)!r}: it is not UTF-8 text") from error
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the camera {str(path)!r}: {cause}") from error


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(items)
    if repeated := [key for key, value in items if value is not found[key] and value != found[key]]:
        raise InputError(f"{repeated[0]} is given twice")
    return found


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


def _from_table(text: str) -> Camera:
    """A 3×3 matrix; a row of fx fy cx cy [distortion], with any header; or COLMAP's line."""
    rows = []
    for line in text.splitlines():
        if doubtful := re.search(r"^\s*[,;]\s*[-\d]|\(\s*[\d.]+\s*\)", line.partition("#")[0]):
            raise InputError(f"{doubtful[0]!r} has an empty cell, or a lone number in brackets")
        line = re.sub(r"[\[\]()\"]", " ", line.partition("#")[0]).strip(" \t,;")
        if re.search(r"\d,\d", line) and re.search(r"\d(;|\s+[-+.\d])", line):
            raise InputError(f"{line!r} seems to have decimal commas; write 0.5, not 0,5")
        if line:
            rows.append(re.split(r"\s*[,;]\s*|\s+", line))
    if rows and len(rows[0]) > 4 and re.fullmatch(r"\d+ [A-Za-z_]+", " ".join(rows[0][:2])):
        if len({tuple(row[1:]) for row in rows}) > 1:
            raise InputError(f"it lists {len(rows)} cameras; keep the one line that is meant")
        return colmap_camera(rows[0][1].upper(), _floats(rows[0][2:]))
    if len(rows) == 2 and len(rows[0]) == len(rows[1]) == len(set(rows[0])) and "fx" in rows[0]:
        return from_mapping(dict(zip(rows[0], _floats(rows[1]), strict=True)), strict=True)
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
