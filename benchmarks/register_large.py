"""Time and memory of `tiepoint register` on a generated scene: `register_large.py [SIDE]`."""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import rasterio
from processes import run_command

from tiepoint import Registration
from tiepoint.core.transforms import affine, transform, turn
from tiepoint.io.grid import tile_windows
from tiepoint.registration.grid import lattice

side = int(sys.argv[1]) if sys.argv[1:] else 10_980
H = affine(turn(np.radians(3)), np.array([side / 30 + 0.37, -side / 40]))
rng = np.random.default_rng(0)
octaves = {cell: rng.standard_normal((701, 701), np.float32) for cell in (3, 11, 37, 131)}


def write(path, to_scene):
    """Four uint16 bands of noise at several scales."""
    grid = rasterio.Affine(10, 0, 600_000, 0, -10, 5_000_000)
    with rasterio.open(
        path, "w", "GTiff", side, side, 4, "EPSG:32631", grid, "uint16", 0, tiled=True
    ) as file:
        for window in tile_windows((side, side)):
            ground = 3000
            for cell, noise in octaves.items():
                M = (to_scene @ affine(np.eye(2), np.array([window.x, window.y])))[:2] / cell
                M[:, 2] = M[:, 2] % 701
                flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
                ground += (
                    40
                    * cell**0.4
                    * cv2.warpAffine(
                        noise,
                        M,
                        (window.width, window.height),
                        flags=flags,
                        borderMode=cv2.BORDER_WRAP,
                    )
                )
            file.write(
                np.array([ground * gain for gain in (1, 1.2, 0.8, 2)], "u2"),
                window=rasterio.windows.Window(*window),
            )


with tempfile.TemporaryDirectory() as folder:
    fixed, moving, out, saved = (
        Path(folder, name) for name in ("a.tif", "b.tif", "c.tif", "t.npz")
    )
    write(fixed, np.eye(3))
    write(moving, np.linalg.inv(H))
    seconds, peak, _ = run_command("register", fixed, moving, "-o", out, "--transform", saved)
    found, points = Registration.load(saved), lattice((side, side), 10)
    error = np.linalg.norm(found.warp(points) - transform(H, points), axis=1).mean()
    print(f"{side}×{side}: {seconds:.1f} s, {peak:.0f} MB, {found.model}, error {error:.3f} px")
