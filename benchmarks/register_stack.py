"""Time and memory of `tiepoint register` on planes of 2,048²: `register_stack.py [PLANES]`."""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tifffile
from processes import run_command

SIDE, planes = 2048, int(sys.argv[1]) if sys.argv[1:] else 200
noise = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
scene = np.uint16(3000 + sum(300 * s * cv2.GaussianBlur(noise, (0, 0), s) for s in (2, 9)))
turned = cv2.warpAffine(scene, cv2.getRotationMatrix2D((1000, 1000), 3, 1), (SIDE, SIDE))

with tempfile.TemporaryDirectory() as folder:
    fixed, moving, out = (Path(folder, f"{name}.ome.tif") for name in "abc")
    tifffile.imwrite(fixed, scene)
    stack = (turned + np.uint16(k) for k in range(planes))
    tifffile.imwrite(
        moving, stack, shape=(planes, SIDE, SIDE), dtype="u2", metadata={"axes": "ZYX"}
    )
    seconds, peak, _ = run_command("register", fixed, moving, "-o", out)
    last = tifffile.imread(out, key=planes - 1).astype(int) - (planes - 1)
    miss = np.median(np.abs(last - scene))
    print(f"{planes} planes: {seconds:.1f} s, {peak:.0f} MB, last plane off by {miss} grey levels")
