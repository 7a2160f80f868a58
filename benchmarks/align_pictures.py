"""The README's pictures of a registration and a mosaic: `align_pictures.py FOLDER`."""

import sys
import tempfile
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from skimage import data

import tiepoint

EXAMPLES = Path(__file__).parent.parent / "examples"
SIDE, STEP, GAP = 180, 150, 8


def save(name, before, after, height):
    """The two pictures side by side, at one height."""
    parts = [
        cv2.resize(
            part, (part.shape[1] * height // len(part), height), interpolation=cv2.INTER_AREA
        )
        for part in (before, after)
    ]
    both = np.hstack([parts[0], np.full((height, 24, 3), 255, np.uint8), parts[1]])
    PIL.Image.fromarray(both).save(Path(sys.argv[1], name), quality=78, optimize=True)


def overlay(fixed, moving):
    """Grey where two images agree, and green or magenta where they do not."""
    return np.dstack([moving, fixed, moving])


paths = [EXAMPLES / f"motorcycle_{side}.jpg" for side in ("left", "right")]
left, right = (np.asarray(PIL.Image.open(path).convert("L")) for path in paths)
aligned = tiepoint.register(*paths).resample(right)
save(
    "register.jpg", overlay(left, right), overlay(left, np.where(aligned.mask, left, aligned)), 330
)

scene, rng = data.immunohistochemistry(), np.random.default_rng(0)
sheet, tiles = np.full((3 * SIDE + 2 * GAP,) * 2 + (3,), 255, np.uint8), []
for row, column in product(range(3), repeat=2):
    y, x = STEP * np.array([row, column]) + 16 + rng.integers(-9, 10, 2)
    tiles.append(scene[y : y + SIDE, x : x + SIDE])
    sheet[row * (SIDE + GAP) :, column * (SIDE + GAP) :][:SIDE, :SIDE] = tiles[-1]
with tempfile.TemporaryDirectory() as folder:
    tiepoint.align(tiles, grid="3x3", overlap=0.15, out=(out := Path(folder, "mosaic.png")))
    mosaic = np.array(PIL.Image.open(out))
mosaic[~mosaic.any(2)] = 255
save("mosaic.jpg", sheet, mosaic, 400)
