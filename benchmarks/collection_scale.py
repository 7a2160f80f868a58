"""Time and memory of `tiepoint batch` on generated views: `collection_scale.py 100 1000`."""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from processes import run_command

from tiepoint.core.transforms import affine, turn

STEP, SIZE = 130, (320, 240)


def fly(count, folder):
    """A survey over a ground of random shapes, at random headings."""
    rng, columns = np.random.default_rng(0), int(np.ceil(np.sqrt(count)))
    side = columns * STEP + 400
    ground = np.zeros((side, side), np.uint8)
    for centre in rng.integers(side, size=(side**2 // 60, 2)):
        cv2.fillPoly(
            ground, [centre + rng.integers(-14, 15, (3, 2))], int(rng.integers(256)), cv2.LINE_AA
        )
    for n, place in enumerate(rng.permutation(count)):
        linear = turn(rng.uniform(0, 2 * np.pi))
        to_view = affine(
            linear, np.divide(SIZE, 2) - linear @ (200 + STEP * np.array(divmod(place, columns)))
        )
        cv2.imwrite(folder / f"{n}.jpg", cv2.warpAffine(ground, to_view[:2], SIZE))


for count in map(int, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as scratch:
        fly(count, Path(scratch))
        out = Path(scratch, "out")
        seconds, peak, _ = run_command("batch", scratch, "-o", out, "--neighbours=6", "--workers=1")
        found = json.loads((out / "summary.json").read_text())
        graph = f"{found['matched']} of {found['pairs']} pairs matched"
        graph += f", largest group {len(found['components'][0])}"
        print(f"{count} views: {seconds:.0f} s, {peak:.0f} MB, {graph}")
