"""Fine-tune on one set of generated text pages, and score on another: `fine_tuning.py DIR`.

The base training has no text pages. These are small print in one font, so that every place looks
much like every other.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import tiepoint
from tiepoint.viz.table import tabulate

LETTERS, SHARES = list("etaoinshrdlcumwfgypbvk"), 1 / np.arange(3, 25)


def page(rng):
    size = int(rng.integers(15, 22))
    sheet, font = Image.new("L", (1000, 1000), 235), ImageFont.load_default(size)
    for top in range(0, 1000, round(1.3 * size)):
        words = (
            "".join(rng.choice(LETTERS, rng.integers(2, 10), p=SHARES / SHARES.sum()))
            for _ in range(40)
        )
        ImageDraw.Draw(sheet).text((0, top), " ".join(words), 30, font)
    return cv2.resize(np.asarray(sheet), (512, 512), interpolation=cv2.INTER_AREA)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", default="3000")
parser.add_argument("--conditions", default="clean,gaussian:0.2")
arguments = parser.parse_args()
folder = arguments.folder
for seed, (name, count) in enumerate((("train", 60), ("test", 20))):
    (folder / name).mkdir(parents=True, exist_ok=True)
    for k in range(count):
        cv2.imwrite(folder / name / f"{k}.png", page(np.random.default_rng([seed, k])))
methods = ["default"]
if int(arguments.steps):
    start = time.perf_counter()
    options = [
        "--images",
        folder / "train",
        "--out",
        folder / "weights",
        "--steps",
        arguments.steps,
    ]
    subprocess.run([sys.executable, "-m", "tiepoint", "train", *options], check=True)
    print(f"trained for {time.perf_counter() - start:.0f} s")
    methods.append({"name": "fine-tuned", "weights": folder / "weights"})
print(
    tabulate(
        tiepoint.evaluate(folder / "test", methods=methods, conditions=arguments.conditions).rows
    )
)
