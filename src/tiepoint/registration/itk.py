"""A warp in ITK's files. As ITK's own do, they lead from the fixed image to the moving one.

Lengths are in pixels: for images with spacing 1, origin 0 and no turn.
"""

import numpy as np

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath
from tiepoint.registration.warp import Warp

BLOCK_PIXELS = 2**20
OUTSIDE = 1e9  # px: the displacement of a point beyond a homography's horizon


def write_transform(path: FilePath, warp: Warp) -> None:
    """As an affine transform in a .tfm file."""
    if warp.bent or warp.model == "homography":
        raise InputError(f"cannot write {path}: ITK's affine map cannot hold it; name it .mha")
    H = warp.H / warp.H[2, 2]
    lines = [
        "#Insight Transform File V1.0",
        "#Transform 0",
        "Transform: AffineTransform_double_2_2",
        "Parameters: " + " ".join(map(repr, [*H[:2, :2].ravel().tolist(), *H[:2, 2].tolist()])),
        "FixedParameters: 0 0",
    ]
    with atomic_path(path) as partial:
        partial.write_text("\n".join(lines) + "\n", "ascii")


def write_field(path: FilePath, warp: Warp) -> None:
    """As the (x, y) displacement of every fixed pixel, in a MetaImage file."""
    width, height = warp.size
    header = (
        "ObjectType = Image\nNDims = 2\nBinaryData = True\nBinaryDataByteOrderMSB = False\n"
        f"Offset = 0 0\nElementSpacing = 1 1\nDimSize = {width} {height}\n"
        "ElementNumberOfChannels = 2\nElementType = MET_DOUBLE\nElementDataFile = LOCAL\n"
    )
    xs, rows = np.arange(width, dtype=float), max(1, BLOCK_PIXELS // width)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(header.encode())
        for top in range(0, height, rows):
            ys = np.arange(top, min(top + rows, height), dtype=float)
            there = warp.on_grid(xs, ys)
            moves = np.dstack([there[0] - xs, there[1] - ys[:, None]])
            file.write(np.nan_to_num(moves, nan=OUTSIDE).astype("<f8").tobytes())
