"""Point clouds."""

import os

import numpy as np

from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.errors import InputError
from tiepoint.core.image import Image
from tiepoint.core.result import Result

SUFFIXES = (".ply",)
_VERTEX = np.dtype([("place", "<f4", 3), ("colour", "u1", 3), ("quality", "<f4", 2)])
_PROPERTIES = (
    "float x",
    "float y",
    "float z",
    "uchar red",
    "uchar green",
    "uchar blue",
    "float error",
    "float parallax",
)


def write_cloud(path: str | os.PathLike[str], result: Result, image0: Image) -> None:
    """Write the triangulated tie points as binary PLY, in the colours of the first image."""
    check_target(path, SUFFIXES)
    if (depth := result.depth) is None:
        raise InputError(f"cannot write {path}: the pair gives no depth ({result.reason})")
    if image0.size != result.size0:
        raise InputError(f"cannot colour {path}: the image is not the size of the pair's first")
    kept = np.isfinite(depth.errors)
    x, y = np.rint(result.points0[kept]).clip(0, np.subtract(image0.size, 1)).astype(int).T
    vertices = np.empty(kept.sum(), _VERTEX)
    vertices["place"], vertices["colour"] = depth.points[kept], np.atleast_3d(image0.pixels)[y, x]
    vertices["quality"] = np.column_stack([depth.errors, depth.parallax])[kept]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment focal lengths: {depth.focal0}, {depth.focal1}",
        f"element vertex {len(vertices)}",
        *(f"property {name}" for name in _PROPERTIES),
        "end_header\n",
    ]
    with atomic_path(path) as partial:
        partial.write_bytes("\n".join(header).encode() + vertices.tobytes())
