"""Sequences in the layout of the TUM RGB-D benchmark."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError
from tiepoint.core.transforms import cross_matrix
from tiepoint.io.cameras import read_camera
from tiepoint.io.images import read_image
from tiepoint.io.lines import plain_name, read_lines
from tiepoint.io.tables import numbers, read_rows

TOLERANCE_S = 0.02  # the streams are not synchronised
DEPTH_PER_METRE = 5000
CAMERA_FILES = ("camera.txt", "camera.json", "camera.yml", "camera.yaml", "camera.xml")
FREIBURG = {
    "1": Camera(
        517.306408,
        516.469215,
        318.643040,
        255.313989,
        (0.262383, -0.953104, -0.005358, 0.002628, 1.163314),
        size=(640, 480),
    ),
    "2": Camera(
        520.908620,
        521.007327,
        325.141442,
        249.701764,
        (0.231222, -0.784899, -0.003257, -0.000105, 0.917205),
        size=(640, 480),
    ),
    "3": Camera(535.4, 539.2, 320.1, 247.6, size=(640, 480)),
}


@dataclass(frozen=True, eq=False)
class Frame:
    """`pose` is the 4×4 map from the world to the camera, in metres. It and `depth` are None where
    their streams have nothing within 0.02 s."""

    image: Path
    depth: Path | None
    pose: np.ndarray | None


def read_sequence(folder: Path, camera: Any = None) -> tuple[list[Frame], Camera]:
    """The frames in order of time, and their camera: as given, from a file, or Freiburg's."""
    times, images = _stream(folder / "rgb.txt")
    if not images:
        raise InputError(f"{folder / 'rgb.txt'} lists no images")
    depth_times, depths = (
        _stream(folder / "depth.txt") if (folder / "depth.txt").exists() else (np.zeros(0), [])
    )
    rows = []
    for where, words in read_rows(folder / "groundtruth.txt"):
        rows.append(numbers(where, words, 8))
        if abs(np.linalg.norm(rows[-1][4:]) - 1) > 0.01:
            raise InputError(f"{where}: the last four numbers must be a unit quaternion")
    track = np.reshape(sorted(rows, key=lambda row: row[0]), (-1, 8))
    frames = [
        Frame(image, None if d < 0 else depths[d], None if k < 0 else _pose(track[k]))
        for image, d, k in zip(
            images, _nearest(depth_times, times), _nearest(track[:, 0], times), strict=True
        )
    ]
    return frames, read_camera(_camera(folder) if camera is None else camera, read_image(images[0]))


def _stream(path: Path) -> tuple[np.ndarray, list[Path]]:
    found = []
    for where, words in read_rows(path):
        if len(words) < 2:
            raise InputError(f"{where}: expected a timestamp and a file name")
        found.append(
            (numbers(where, words[:1], 1)[0], path.parent / plain_name(" ".join(words[1:])))
        )
    found.sort()
    return np.array([time for time, _ in found]), [name for _, name in found]


def _nearest(known: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The index in sorted `known` of each of `times`, or -1."""
    if not len(known):
        return np.full(len(times), -1)
    index = np.searchsorted((known[1:] + known[:-1]) / 2, times)
    return np.where(np.abs(known[index] - times) <= TOLERANCE_S, index, -1)


def _pose(row: np.ndarray) -> np.ndarray:
    """From `timestamp tx ty tz qx qy qz qw`, which is camera to world."""
    *axis, w = row[4:] / np.linalg.norm(row[4:])
    cross, pose = cross_matrix(np.array(axis)), np.eye(4)
    pose[:3, :3] += 2 * (w * cross + cross @ cross)
    pose[:3, 3] = row[1:4]
    return np.linalg.inv(pose)


def _camera(folder: Path) -> Any:
    if own := next((folder / name for name in CAMERA_FILES if (folder / name).exists()), None):
        return own
    comments = [line for _, line in read_lines(folder / "rgb.txt") if line.startswith("#")]
    if named := re.search(
        r"(?:freiburg|(?<![a-z])fr)([123])", " ".join([*comments, folder.resolve().name])
    ):
        return FREIBURG[named[1]]
    raise InputError(
        f"the camera of {folder} is unknown: put fx,fy,cx,cy[,distortion] in camera.txt there"
    )
