"""Datasets whose truth is a pose: TUM RGB-D, 38-field pair lists, COLMAP and pairs.jsonl."""

import json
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
from tiepoint.io.tables import numbers, read_rows
from tiepoint.io.tum import read_sequence

PAIR_FIELDS = 38
MIN_SHARED_POINTS = 30


@contextmanager
def at(where: str) -> Iterator[None]:
    """Say in the block's errors where they are."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{where}: {error.args[0]} is missing") from error
    except (TypeError, ValueError, RecursionError) as error:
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


def pair_list(path: Path, images: Path) -> Iterator[Pair]:
    """Lines of two paths, two counts of quarter turns, K0, K1, and the 4×4 motion."""
    for where, words in read_rows(path):
        if len(words) != PAIR_FIELDS:
            raise InputError(f"{where}: expected {PAIR_FIELDS} fields, but found {len(words)}")
        values, (first, second) = (
            numbers(where, words[2:], PAIR_FIELDS - 2),
            map(plain_name, words[:2]),
        )
        motion, turns = values[20:].reshape(4, 4), values[:2].astype(int)
        with at(where):
            if (turns != values[:2]).any():
                raise InputError("the counts of quarter turns must be whole numbers")
            cameras = [Camera.from_matrix(K) for K in values[2:20].reshape(2, 3, 3)]
            truth = Truth(None, rotation(motion[:3, :3]), motion[:3, 3], cameras[0], cameras[1])
        yield Pair(
            f"{first}-{second}",
            path.stem,
            images / first,
            images / second,
            truth,
            (int(turns[0]), int(turns[1])),
        )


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
