"""Camera poses, and the text files of the Aachen and InLoc benchmarks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.io.colmap import load_pycolmap
from tiepoint.io.lines import plain_name, read_lines

THRESHOLDS = ((0.25, 2), (0.5, 5), (1, 10))  # metres, degrees
_GAP = r"[\s,;]+"


@dataclass(frozen=True, eq=False)
class Pose:
    """X_camera = R X_world + t, for the pixels as stored; or the `reason` that there is no pose.

    `focal` is the focal length in pixels that was given or found. True when `ok`.
    """

    name: str
    reason: str
    R: np.ndarray | None = None
    t: np.ndarray | None = None
    inliers: int = 0
    focal: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the photo was placed."""
        return self.R is not None

    def __bool__(self) -> bool:
        return self.ok

    def line(self) -> str:
        """name qw qx qy qz tx ty tz"""
        pycolmap = load_pycolmap()
        assert self.t is not None
        q = np.roll(pycolmap.Rotation3d(self.R).quat, 1)
        return " ".join([self.name, *map(repr, [*q.tolist(), *self.t.tolist()])])

    def error(self, truth: Pose) -> tuple[float, float]:
        """The distance and the degrees between the cameras; infinite without a pose."""
        if self.R is None or truth.R is None:
            return np.inf, np.inf
        distance = np.linalg.norm(self.R.T @ self.t - truth.R.T @ truth.t)
        cosine = np.clip((np.trace(self.R.T @ truth.R) - 1) / 2, -1, 1)
        return float(distance), float(np.degrees(np.arccos(cosine)))


def shares_within(poses: Sequence[Pose], truth: dict[str, Pose]) -> list[float]:
    """The share of `poses` within each of THRESHOLDS. One that was not placed counts as a miss."""
    errors = np.array([pose.error(truth[plain_name(pose.name)]) for pose in poses])
    return [float((errors <= limits).all(1).mean()) for limits in THRESHOLDS]


def _entries(
    path: str | os.PathLike[str], pattern: str, form: str, names: Sequence[str]
) -> dict[str, tuple[str, list[str]]]:
    """For each file name of `names`: where its line stands, and the fields that follow the name."""
    found: dict[str, tuple[str, list[str]]] = {}
    for place, line in read_lines(path):
        if line.startswith("#"):
            continue
        if len(line) > 2000 or not (parts := re.fullmatch(f"(.+?){_GAP}({pattern})", line)):
            raise InputError(f"{place}: expected {form}")
        if re.search(r"\d,\d", parts[2]) and re.search(r"\d[\s;]+[-+.\d]", parts[2]):
            raise InputError(f"{place} seems to have decimal commas; write 0.5, not 0,5")
        name = plain_name(parts[1].strip('"')).rpartition("/")[2]
        fields = re.split(_GAP, parts[2])
        if found.setdefault(name, (place, fields))[1] != fields:
            raise InputError(f"{place}: {name!r} is listed twice")
    if missing := [name for name in names if plain_name(name) not in found]:
        raise InputError(f"{path} has no line for {missing[0]!r}")
    return found


def _numbers(place: str, fields: Sequence[str]) -> np.ndarray:
    try:
        return np.asarray_chkfinite(fields, float)
    except ValueError as error:
        raise InputError(f"{place}: expected numbers, not {' '.join(fields)!r}") from error


def read_poses(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Pose]:
    """Poses by file name, from lines as `Pose.line` writes them. All `names` must be there."""
    pycolmap = load_pycolmap()
    poses = {}
    pattern = rf"(?:[^\s,;]+{_GAP}){{6}}[^\s,;]+"
    for name, (place, fields) in _entries(
        path, pattern, "name qw qx qy qz tx ty tz", names
    ).items():
        q, t = np.split(_numbers(place, fields), [4])
        if abs(np.linalg.norm(q) - 1) > 0.01:
            raise InputError(f"{place}: qw qx qy qz is not a rotation")
        R = pycolmap.Rotation3d(np.roll(q, -1) / np.linalg.norm(q)).matrix()
        poses[name] = Pose(name, "given", R, t)
    return poses


def read_intrinsics(path: str | os.PathLike[str], names: Sequence[str]) -> dict[str, Any]:
    """COLMAP cameras by file name. All `names` must be there."""
    pycolmap = load_pycolmap()
    cameras = {}
    models = "|".join(name for name in pycolmap.CameraModelId.__members__ if name != "INVALID")
    form = "name MODEL width height parameters, with one of COLMAP's camera models"
    for name, (place, (model, *fields)) in _entries(
        path, f"(?:{models}){_GAP}.+", form, names
    ).items():
        numbers = _numbers(place, fields)
        if len(numbers) < 3 or numbers[:3].min() <= 0 or numbers[:2].max() > 2**31:
            raise InputError(f"{place}: the width, height and focal length must be positive")
        camera = pycolmap.Camera(
            model=model, width=int(numbers[0]), height=int(numbers[1]), params=numbers[2:]
        )
        if not camera.verify_params():
            raise InputError(f"{place}: {model} takes {camera.params_info}")
        cameras[name] = camera
    return cameras
