"""Real scenes from the disk: folders of overlapping photos, and frames with depth and pose."""

import json
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import digest, file_digest
from tiepoint.core.errors import InputError
from tiepoint.core.transforms import affine
from tiepoint.io.images import decode, read_image
from tiepoint.io.pictures import SUFFIXES
from tiepoint.io.tum import DEPTH_PER_METRE, read_sequence
from tiepoint.training.labelling import chain_ties, match_views
from tiepoint.training.multiview import PosedScene, TiedScene, Views
from tiepoint.training.pictures import read_picture

MAX_FRAMES = 400
LONG_SIDE = 640
SENSOR_TOLERANCE_PX = 20.0
CAMERAS_FILE, DEPTH_SUFFIX = "cameras.json", ".depth.png"


def _read_depth(path: Path) -> np.ndarray:
    bands = decode(path, "depth map", None, None).bands
    if bands.shape[2] != 1 or bands.dtype.itemsize == 1:
        raise InputError(f"{path} must be one 16-bit band")
    return bands[..., 0]


def _grey(path: Path) -> np.ndarray:
    return cv2.cvtColor(read_picture(path, LONG_SIDE), cv2.COLOR_RGB2GRAY)


def _to_reduced(size: tuple[int, int]) -> np.ndarray:
    """From the pixels of an image of this size to those of `_grey`."""
    scale = min(1, LONG_SIDE / max(size))
    return affine(scale * np.eye(2), (scale - 1) / 2)


def load_frames(folder: Path) -> PosedScene:
    """Up to MAX_FRAMES frames of a sequence in TUM's layout, undistorted and reduced."""
    listed, camera = read_sequence(folder)
    usable = [(f.image, f.depth, f.pose) for f in listed if f.depth and f.pose is not None]
    if len(usable) < 2:
        raise InputError(f"fewer than two frames of {folder} have both a depth and a pose")
    usable = usable[:: 1 + (len(usable) - 1) // MAX_FRAMES]
    size, shape = read_image(usable[0][0]).size, _grey(usable[0][0]).shape
    to_small = _to_reduced(size)
    scale, shift = to_small[0, 0], to_small[0, 2]
    grid = np.indices(shape)[::-1].reshape(2, -1).T
    x, y = camera.distort((grid - shift) / scale).T.reshape(2, *shape).astype(np.float32)
    pixels, depths = [], []
    for image, depth_file, _ in usable:
        grey, depth = _grey(image), _read_depth(depth_file)
        if depth.shape != size[::-1] or grey.shape != shape:
            raise InputError(f"{depth_file} and all the images must be of one size")
        metres = np.nan_to_num(depth.astype(np.float32), posinf=0)
        metres /= 1 if depth.dtype.kind == "f" else DEPTH_PER_METRE
        small = (np.float32(scale) * axis + np.float32(shift) for axis in (x, y))
        pixels.append(cv2.remap(grey, next(small), next(small), cv2.INTER_LINEAR))
        depths.append(cv2.remap(metres, x, y, cv2.INTER_NEAREST))
    K, poses = np.array([to_small @ camera.K] * len(usable)), np.array([f[2] for f in usable])
    return PosedScene(folder.name, pixels, depths, 1.0, K, poses, SENSOR_TOLERANCE_PX)


def _posed(name: str, photos: dict[Path, np.ndarray], cameras: Path) -> PosedScene:
    K, poses = np.zeros((len(photos), 3, 3)), np.tile(np.eye(4), (len(photos), 1, 1))
    try:
        listed = json.loads(cameras.read_bytes())
        for k, path in enumerate(photos):
            entry = listed[path.name]
            K[k], poses[k, :3, :3] = (np.reshape(entry[key], (3, 3)) for key in "KR")
            poses[k, :3, 3] = np.reshape(entry["t"], 3)
        if not (np.abs(np.linalg.det(K) * np.linalg.det(poses)) > 0).all():
            raise ValueError
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{cameras} must give K, R and t for each photo, by its name") from error
    K = np.array([_to_reduced(read_image(path).size) for path in photos]) @ K
    depths = [_read_depth(path.with_suffix(DEPTH_SUFFIX)) for path in photos]
    return PosedScene(name, list(photos.values()), depths, 1e-3, K, poses, SENSOR_TOLERANCE_PX)


def _labelled(name: str, photos: dict[Path, np.ndarray], cache: Path) -> TiedScene:
    pixels, stored = list(photos.values()), cache / f"{digest(*map(file_digest, photos))}.npz"
    if not stored.exists():
        ties = chain_ties(match_views(pixels), len(pixels))
        make_folder(cache)
        with atomic_path(stored) as path:
            np.savez(path, allow_pickle=False, **{f"{i}-{j}": ties[i, j] for i, j in ties})
    with np.load(stored) as arrays:
        pairs = {key: key.partition("-") for key in arrays}
        return TiedScene(
            name, pixels, {(int(i), int(j)): arrays[k] for k, (i, _, j) in pairs.items()}
        )


def load_scenes(
    root: Path,
    cache: Path,
    report: Callable[[str], None],
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> list[Views]:
    """A scene for each folder, in or below `root`, that holds overlapping photos.

    Where every photo has a depth map, that and the cameras give the truth. Other folders are
    model-labelled once, into `cache`. What cannot be used goes to `report`.
    """
    folders: dict[Path, list[Path]] = {}
    for path in sorted(root.rglob("*")):
        if path.suffix.lower() in SUFFIXES and not path.name.endswith(DEPTH_SUFFIX):
            folders.setdefault(path.parent, []).append(path)
    scenes: list[Views] = []
    for done, (folder, paths) in enumerate(folders.items()):
        progress("labelling", done, len(folders))
        name, photos = folder.relative_to(root).as_posix(), {}
        for path in paths:
            try:
                photos[path] = _grey(path)
            except InputError as error:
                report(f"skipped: {error}")
        if len(photos) > 1 and all(path.with_suffix(DEPTH_SUFFIX).exists() for path in photos):
            scenes.append(_posed(name, photos, folder / CAMERAS_FILE))
        elif (scene := _labelled(name, photos, cache)).ties:
            scenes.append(scene)
        else:
            report(f"skipped: no two photos in {folder} match")
    if not scenes:
        raise InputError(f"found no folder of overlapping photos in {root}")
    progress("labelling", len(folders), len(folders))
    return scenes
