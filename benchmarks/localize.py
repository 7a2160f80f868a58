"""Localise each image of a folder with pairs.jsonl in a model of the rest: `localize.py DIR`."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pycolmap

import tiepoint

rows = [json.loads(line) for line in Path(sys.argv[1], "pairs.jsonl").read_text().splitlines()]
with tempfile.TemporaryDirectory() as scratch:
    images, out = Path(shutil.copytree(sys.argv[1], Path(scratch, "in"))), Path(scratch, "out")
    for name in sorted({row[f"image{side}"] for row in rows for side in "01"}):
        query = (images / name).rename(Path(scratch, "query.jpg"))
        tiepoint.batch(images, out, reconstruct=True, workers=1)
        start = time.perf_counter()
        [pose] = tiepoint.localize(out / "sparse", images, [query], cache=out / "store", workers=1)
        seconds = time.perf_counter() - start
        query.rename(images / name)
        model, errors = pycolmap.Reconstruction(out / "sparse" / "0"), []
        turns = {
            image.name: image.cam_from_world().rotation.matrix() for image in model.images.values()
        }
        turns[name] = pose.R
        for row in rows:  # the truth is relative, so it is compared with each partner's
            if name in (row["image0"], row["image1"]):
                miss = turns[row["image1"]] @ turns[row["image0"]].T @ np.transpose(row["R"])
                errors.append(np.degrees(np.arccos(min((np.trace(miss) - 1) / 2, 1))))
        print(f"{name}: {np.median(errors):.2f}°, worst {max(errors):.2f}°, {seconds:.1f} s")
