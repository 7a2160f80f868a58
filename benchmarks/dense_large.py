"""Time and memory of a dense match of the example pair, enlarged: `dense_large.py [MEGAPIXELS]`."""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from processes import run_command

ROOT = Path(__file__).parent.parent

stored = cv2.imread(ROOT / "tests" / "data" / "motorcycle_disparity.png", cv2.IMREAD_UNCHANGED)
zoom = np.sqrt(float(sys.argv[1] if sys.argv[1:] else 24) * 1e6 / stored.size)
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    views = [folder / f"motorcycle_{side}.jpg" for side in ("left", "right")]
    for view in views:
        small = cv2.imread(ROOT / "examples" / view.name)
        cv2.imwrite(view, cv2.resize(small, None, None, zoom, zoom, cv2.INTER_CUBIC))
    files = {"--flow": "f.flo", "--depth": "d.tif", "--cloud": "c.ply", "--plot": "p.jpg"}
    outputs = (f"{option}={folder / file}" for option, file in files.items())
    seconds, megabytes, _ = run_command("match", *views, *outputs)
    flow = cv2.readOpticalFlow(str(folder / "f.flo"))
size = flow.shape[1::-1]
flow = cv2.resize(flow, stored.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) / zoom
errors = np.hypot(flow[..., 0] + stored / 32, flow[..., 1])[stored > 0]
print(f"{size[0]}×{size[1]} px: {seconds:.0f} s, {megabytes:.0f} MB")
print(f"within 1 px of the original's size: {np.mean(errors < 1):.1%}, occluded pixels included")
