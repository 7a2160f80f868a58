"""Point clouds."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.depth import Depth
from tiepoint.core.errors import InputError
from tiepoint.core.image import Image
from tiepoint.core.pixels import LensTable, strips
from tiepoint.core.result import Result
from tiepoint.core.transforms import homogeneous

SUFFIXES = (".ply",)
_PROPERTIES = ("float x", "float y", "float z", "uchar red", "uchar green", "uchar blue")


def write_cloud(path: str | os.PathLike[str], result: Result, image0: Image) -> None:
    """Write binary PLY, in the colours of the first image.

    The points are the pixels of the depth map, each with its certainty. Without one they are the
    triangulated tie points, each with its error and parallax.
    """
    check_target(path, SUFFIXES)
    if (depth := result.depth) is None:
        raise InputError(f"cannot write {path}: the pair gives no depth ({result.reason})")
    if image0.size != result.size0:
        raise InputError(f"cannot colour {path}: the image is not the size of the pair's first")
    colours = np.atleast_3d(image0.pixels)
    parts: Iterable[np.ndarray]
    if result.depth_map is None:
        kept = np.isfinite(depth.errors)
        x, y = np.rint(result.points0[kept]).clip(0, np.subtract(image0.size, 1)).astype(int).T
        count, qualities = kept.sum(), ["error", "parallax"]
        quality = np.column_stack([depth.errors, depth.parallax])[kept]
        parts = [_vertices(depth.points[kept], colours[y, x], quality)]
    else:
        count, qualities = np.isfinite(result.depth_map).sum(), ["certainty"]
        parts = _pixel_vertices(result, depth, colours)
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment focal lengths: {depth.focal0}, {depth.focal1}",
        f"element vertex {count}",
        *(f"property {name}" for name in _PROPERTIES),
        *(f"property float {name}" for name in qualities),
        "end_header\n",
    ]
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write("\n".join(header).encode())
        file.writelines(part.tobytes() for part in parts)


def _pixel_vertices(result: Result, depth: Depth, colours: np.ndarray) -> Iterator[np.ndarray]:
    assert result.depth_map is not None
    assert result.certainty is not None
    lens = LensTable(result.lens0, result.size0)
    for rows, pixels in strips(result.size0):
        kept = np.isfinite(result.depth_map[rows])
        rays = homogeneous(lens.undistort(pixels)[kept]) @ np.linalg.inv(depth.K0).T
        points = rays * result.depth_map[rows][kept, None]
        yield _vertices(points, colours[rows][kept], result.certainty[rows][kept, None])


def _vertices(points: np.ndarray, colours: np.ndarray, quality: np.ndarray) -> np.ndarray:
    layout = [("place", "<f4", 3), ("colour", "u1", 3), ("quality", "<f4", quality.shape[1:])]
    vertices = np.empty(len(points), layout)
    vertices["place"], vertices["colour"], vertices["quality"] = points, colours, quality
    return vertices
