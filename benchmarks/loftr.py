"""`spot` against kornia's LoFTR, with random weights, on one pair of 640×480 views."""

from pathlib import Path
from timeit import repeat

import cv2
import kornia.feature
import numpy as np
import torch

import tiepoint
from tiepoint.core.view import View
from tiepoint.matchers.base import Request
from tiepoint.matchers.registry import resolve

paths = sorted((Path(__file__).parent.parent / "examples").glob("motorcycle_*.jpg"))
greys = [cv2.resize(cv2.imread(path, cv2.IMREAD_GRAYSCALE), (640, 480)) for path in paths]
spot, loftr = resolve("spot")[0].matcher, kornia.feature.LoFTR(None).eval()
tensors = {f"image{k}": torch.tensor(grey)[None, None] / 255 for k, grey in enumerate(greys)}
calls = {
    "spot, the model": lambda: spot.propose(
        *(spot.describe(View(grey, None, np.eye(3))) for grey in greys), Request()
    ),
    "spot, all of match": lambda: tiepoint.match(*greys, method="spot"),
    "LoFTR, the model": torch.inference_mode()(lambda: loftr(tensors)),
}
for name, call in calls.items():
    print(f"{name}: {1000 * min(repeat(call, number=1, repeat=4)):.0f} ms")
