"""Time and memory of `tiepoint align` on generated tiles: `align_mosaic.py [TILES_A_SIDE...]`."""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import tifffile
from processes import run_command

SIDE, STEP = 2048, 1843
rng = np.random.default_rng(0)


def texture(period, cell):
    """A pattern that repeats, with room to cut a tile from any place in it."""
    noise = rng.standard_normal((period // cell,) * 2, np.float32)
    values = 1000 + 150 * cv2.resize(noise, (period, period), interpolation=cv2.INTER_CUBIC)
    return period, np.pad(values.astype("u2"), (0, SIDE), "wrap")


layers = texture(2503, 4), texture(3001, 23)
grain = rng.integers(40, size=(2 * SIDE, 2 * SIDE), dtype="u2")
for count in map(int, sys.argv[1:] or (5, 10, 20)):
    stage = STEP * np.array(list(product(range(count), repeat=2)))[:, ::-1]
    true = stage + rng.integers(-20, 21, stage.shape)
    with tempfile.TemporaryDirectory() as folder:
        (tiles := Path(folder, "tiles")).mkdir()
        for k, (x, y) in enumerate(true):
            parts = [values[y % period :, x % period :] for period, values in layers]
            parts.append(grain[rng.integers(SIDE) :, rng.integers(SIDE) :])
            tifffile.imwrite(tiles / f"{k}.tif", sum(part[:SIDE, :SIDE] for part in parts))
        out = Path(folder, "out.ome.tif")
        seconds, peak, _ = run_command("align", tiles, "--grid", f"{count}x{count}", "-o", out)
        images = json.loads(Path(f"{out}.json").read_text())["images"]
        offsets = np.array([image["transform"] for image in images])[:, :2, 2] - true
        worst = np.hypot(*(offsets - np.median(offsets, 0)).T).max()
        print(f"{count**2} tiles: {seconds:.1f} s, {peak:.0f} MB, worst error {worst:.3f} px")
