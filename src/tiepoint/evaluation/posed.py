"""Datasets whose truth is a pose: TUM RGB-D, MegaDepth, ScanNet, COLMAP and pairs.jsonl."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError
from tiepoint.evaluation.pairs import Pair, Truth, between
from tiepoint.io.calibrations import colmap_camera
from tiepoint.io.colmap import read_model
from tiepoint.io.lines import plain_name, read_lines
from tiepoint.io.pickles import read_pickled
from tiepoint.io.tables import numbers, read_rows
from tiepoint.io.tum import read_sequence

PAIR_FIELDS = (32, 36, 38)
MIN_SHARED_POINTS = 30


@contextmanager
def at(where: str) -> Iterator[None]:
    """Say in the block's errors where they are."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{where}: {error.args[0]} is missing") from error
    except (IndexError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from error


def rotation(values: Any) -> np.ndarray:
    """Nine numbers as a 3×3 matrix, which must be a rotation."""
    R = np.array(values, float).reshape(3, 3)
    if not (np.abs(R @ R.T - np.eye(3)).max() < 0.01 and np.linalg.det(R) > 0):
        raise InputError("the rotation matrix is not a rotation")
    return R


def tum(folder: Path, step: int, camera: Any) -> Iterator[Pair]:
    """Every `step`th frame against the next such, where both have a true pose."""
    frames, camera = read_sequence(folder, camera)
    for a, b in zip(frames[::step], frames[step::step], strict=False):
        if a.pose is not None and b.pose is not None:
            yield Pair(
                f"{folder.name}/{a.image.stem}-{b.image.stem}",
                folder.name,
                a.image,
                b.image,
                between(a.pose, b.pose, camera, camera, 1),
            )


def pair_list(path: Path, images: Path | None) -> Iterator[Pair]:
    """Lines of two paths, K0, K1 and the motion: as R and t (glue-factory), or as a 4×4 matrix,
    which in SuperGlue's lists comes with two counts of quarter turns after the paths."""
    for where, words in read_rows(path):
        if len(words) not in PAIR_FIELDS:
            raise InputError(f"{where}: expected 32, 36 or 38 fields, but found {len(words)}")
        values, (first, second) = numbers(where, words[2:], len(words) - 2), words[:2]
        first, second = plain_name(first), plain_name(second)
        turns, values = (values[:2], values[2:]) if len(words) == 38 else (np.zeros(2), values)
        motion = _motion(values[18:]) if len(words) == 32 else values[18:30].reshape(3, 4)
        with at(where):
            if (turns % 1).any():
                raise InputError("the counts of quarter turns must be whole numbers")
            cameras = [Camera.from_matrix(K) for K in values[:18].reshape(2, 3, 3)]
            truth = Truth(None, rotation(motion[:, :3]), motion[:, 3], cameras[0], cameras[1])
        images = images or _folder_of(first, path)
        ends = images / first, images / second
        yield Pair(f"{first}-{second}", path.stem, *ends, truth, (int(turns[0]), int(turns[1])))


def posed_views(folder: Path, images: Path | None) -> Iterator[Pair]:
    """glue-factory's pairs.txt, and its views.txt: a path, R, t and a camera as in COLMAP."""
    views = {}
    for where, (name, *words) in read_rows(folder / "views.txt"):
        pose = _motion(numbers(where, words[:12], 12))
        params = numbers(where, words[13:], len(words[13:])).tolist()
        with at(where):
            rotation(pose[:, :3])
            views[plain_name(name)] = pose, colmap_camera("".join(words[12:13]), params)
    for where, words in read_rows(folder / "pairs.txt"):
        with at(where):
            first, second = map(plain_name, words)
            (pose0, camera0), (pose1, camera1) = views[first], views[second]
        images = images or _folder_of(first, folder / "views.txt")
        truth = between(pose0, pose1, camera0, camera1, None)
        yield Pair(f"{first}-{second}", folder.name, images / first, images / second, truth)


def loftr_scene(path: Path, images: Path | None) -> Iterator[Pair]:
    """One of LoFTR's files for a scene of MegaDepth."""
    names, Ks, poses, pairs = read_pickled(
        path, ("image_paths", "intrinsics", "poses", "pair_infos")
    )
    with at(str(path)):
        # A pair is ((i, j), overlap, matches), unless NumPy has made one table of them all.
        tabled = len(pairs) and np.isscalar(pairs[0][0])
        for i, j in pairs[::3] if tabled else (pair[0] for pair in pairs):
            first, second = plain_name(names[i]), plain_name(names[j])
            images = images or _folder_of(first, path)
            cameras = Camera.from_matrix(Ks[i]), Camera.from_matrix(Ks[j])
            truth = between(np.array(poses[i], float), np.array(poses[j], float), *cameras, None)
            yield Pair(f"{first}-{second}", path.stem, images / first, images / second, truth)


def _motion(values: np.ndarray) -> np.ndarray:
    """[R | t], from R's rows and then t."""
    return np.column_stack([values[:9].reshape(3, 3), values[9:]])


def _folder_of(name: str, listing: Path) -> Path:
    """Where the paths in a `listing` start, found by the `name` of one of its images."""
    here = listing.parent
    loftr = here.parent.parent / "data" / "megadepth" / "test"  # as in its repository
    beside = [*sorted(here.glob("*/")), here.parent, *sorted(here.parent.glob("megadepth*/"))]
    places = (here, here / "images", *beside, loftr)
    return next((place for place in places if os.path.exists(place / name)), here)


def colmap(folder: Path, images: Path) -> Iterator[Pair]:
    """Every two images of a model that share 30 of its points."""
    model = read_model(folder)
    shared: Counter = Counter()
    for point in model.points3D.values():
        shared.update(
            combinations(sorted({element.image_id for element in point.track.elements}), 2)
        )
    for ids in sorted(key for key, count in shared.items() if count >= MIN_SHARED_POINTS):
        a, b = (model.images[i] for i in ids)
        cameras = [
            colmap_camera(c.model.name, [c.width, c.height, *c.params])
            for c in (a.camera, b.camera)
        ]
        truth = between(
            a.cam_from_world().matrix(), b.cam_from_world().matrix(), cameras[0], cameras[1], None
        )
        yield Pair(f"{a.name}-{b.name}", folder.name, images / a.name, images / b.name, truth)


def manifest(path: Path) -> Iterator[Pair]:
    """A JSON object a line: image0 and image1, with H, or with K0, K1, R and t."""
    for where, line in read_lines(path):
        with at(where):
            row = json.loads(line)
            if "R" in row:
                cameras = [Camera.from_matrix(row[key]) for key in ("K0", "K1")]
                truth = Truth(
                    None,
                    rotation(row["R"]),
                    np.array(row["t"], float).reshape(3),
                    cameras[0],
                    cameras[1],
                    row.get("metric") is True,
                )
            else:
                truth = Truth(np.array(row["H"], float).reshape(3, 3))
            if not all(
                np.isfinite(part).all() for part in (truth.H, truth.t) if part is not None
            ) or (truth.H is not None and not np.linalg.det(truth.H)):
                raise InputError("the truth must be finite, and H invertible")
            first, second = (plain_name(row[key]) for key in ("image0", "image1"))
            name = str(row.get("id", f"{path.parent.name}/{first}-{second}"))
        yield Pair(
            name,
            str(row.get("set", path.parent.name)),
            path.parent / first,
            path.parent / second,
            truth,
        )
