"""What people take away from a model: its points, its path, and its cameras for radiance fields."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pycolmap

from tiepoint.collection.pairs import natural
from tiepoint.core.transforms import transform

_NERFSTUDIO_HAS = (
    "SIMPLE_PINHOLE",
    "PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
    "OPENCV",
    "OPENCV_FISHEYE",
)


def write_model(folder: Path, model: pycolmap.Reconstruction) -> None:
    """In COLMAP's binary files, which are read back: COLMAP does not notice a full disk."""
    folder.mkdir(parents=True)
    model.write(folder)
    # A cut file can still be read without complaint, so each is measured too.
    images = [model.images[i] for i in model.reg_image_ids()]
    sizes = {
        "cameras": sum(24 + 8 * len(camera.params) for camera in model.cameras.values()),
        "rigs": 16 * model.num_rigs(),
        "frames": 84 * len(images),
        "images": sum(73 + len(i.name.encode()) + 24 * i.num_points2D() for i in images),
        "points3D": 51 * model.num_points3D() + 8 * model.compute_num_observations(),
    }
    whole = all((folder / f"{name}.bin").stat().st_size >= 8 + n for name, n in sizes.items())
    try:
        whole = whole and pycolmap.Reconstruction(folder).num_reg_images() == len(images)
    except ValueError, RuntimeError, IndexError:
        whole = False
    if not whole:
        raise OSError("the model was cut short: is the disk full?")


def write_points(path: Path, model: pycolmap.Reconstruction) -> None:
    """As binary PLY, with colours."""
    model.export_PLY(path)
    if path.stat().st_size < 15 * model.num_points3D() or not path.stat().st_size:
        raise OSError("the points were cut short: is the disk full?")


def _in_order(model: pycolmap.Reconstruction) -> list[pycolmap.Image]:
    return sorted((model.images[i] for i in model.reg_image_ids()), key=lambda i: natural(i.name))


def timestamps(names: list[str]) -> dict[str, float]:
    """For photos: their names if those are numbers, as TUM's are; or else 0, 1, 2… by name."""
    stems = [
        re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(\.[a-zA-Z]\w*)+", PurePosixPath(n).name) for n in names
    ]
    numbers = [float(stem[1]) for stem in stems if stem]
    if len(set(numbers)) == len(names):
        return dict(zip(names, numbers, strict=True))
    return {name: float(n) for n, name in enumerate(sorted(names, key=natural))}


def write_trajectory(
    path: Path, model: pycolmap.Reconstruction, times: Mapping[str, float]
) -> None:
    """In TUM's format: camera to world, a line an image."""
    lines = ["# timestamp tx ty tz qx qy qz qw"]
    for image in sorted(_in_order(model), key=lambda image: times[image.name]):
        pose = image.cam_from_world().inverse()
        numbers = " ".join(f"{number:.9g}" for number in (*pose.translation, *pose.rotation.quat))
        lines.append(f"{times[image.name]:.6f} {numbers}")
    path.write_text("\n".join(lines) + "\n")


def write_transforms(path: Path, model: pycolmap.Reconstruction, images: str) -> None:
    """For nerfstudio and Gaussian splatting: camera to world in OpenGL's camera axes, in the frame
    of points.ply. `images` leads from this file to the photos."""
    frames = []
    for image in _in_order(model):
        pose = np.vstack([image.cam_from_world().inverse().matrix() * [1, -1, -1, 1], [0, 0, 0, 1]])
        frames.append(
            {
                "file_path": f"{images}/{image.name}",
                "transform_matrix": pose.tolist(),
                "colmap_im_id": image.image_id,
            }
        )
    lenses = [_lens(model.cameras[image.camera_id]) for image in _in_order(model)]
    shared = lenses[0] if all(lens == lenses[0] for lens in lenses) else {}
    frames = frames if shared else [a | b for a, b in zip(frames, lenses, strict=True)]
    whole = {"camera_model": lenses[0]["camera_model"], **shared, "ply_file_path": "points.ply"}
    path.write_text(json.dumps(whole | {"frames": frames}, indent=1) + "\n")


def _lens(camera: pycolmap.Camera) -> dict[str, Any]:
    """In nerfstudio's terms."""
    terms = dict(zip(camera.params_info.split(", "), camera.params.tolist(), strict=True))
    fisheye = camera.is_perspective_fisheye() or camera.model_name == "EUCM"
    names = ("k1", "k2", "k3", "k4") if fisheye else ("k1", "k2", "p1", "p2")
    lens = {name: terms.get(name, terms.get("k", 0.0) * (name == "k1")) for name in names}
    if camera.model_name not in _NERFSTUDIO_HAS:
        # Its polynomial is fitted to our lens's radial part.
        shares = np.mgrid[0.02:1:0.08, 0.02:1:0.08].reshape(2, -1).T
        pixels = shares * [camera.width, camera.height]
        ideal = np.hypot(*camera.cam_from_img(pixels).T)
        seen = np.hypot(*transform(np.linalg.inv(camera.calibration_matrix()), pixels).T)
        ideal, seen = (np.arctan(ideal) if fisheye else ideal)[ideal > 0], seen[ideal > 0]
        powers = ideal[:, None] ** [3, 5, 7, 9][: 3 + fisheye]
        fitted = np.linalg.lstsq(powers, seen - ideal)[0].tolist()
        lens |= {f"k{n}": value for n, value in enumerate(fitted, 1)}
    return {
        "camera_model": "OPENCV_FISHEYE" if fisheye else "OPENCV",
        "w": camera.width,
        "h": camera.height,
        "fl_x": camera.focal_length_x,
        "fl_y": camera.focal_length_y,
        "cx": camera.principal_point_x,
        "cy": camera.principal_point_y,
        "camera_angle_x": 2 * float(np.arctan2(camera.width / 2, camera.focal_length_x)),
    } | lens
