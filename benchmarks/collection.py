"""A folder with pairs.jsonl, through `tiepoint.batch` or pycolmap, and then through the mapper."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pycolmap

import tiepoint
from tiepoint.collection.reconstruct import reconstruct
from tiepoint.evaluation.metrics import direction_error, rotation_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sets", nargs="+", type=Path)
parser.add_argument("--methods", nargs="+", default=["tiepoint", "pycolmap"])
parser.add_argument("--noise", type=float, default=0, help="Gaussian deviation, on a 0-1 scale")
parser.add_argument("--neighbours", type=int, help="choose pairs by retrieval")
parser.add_argument("--workers", type=int)
arguments = parser.parse_args()
pycolmap.logging.minloglevel = 3


def with_noise(folder, copy):
    rng = np.random.default_rng(0)
    for path in sorted(folder.rglob("*.jpg")):
        image, target = cv2.imread(path), copy / path.relative_to(folder)
        image = (image + rng.normal(0, 255 * arguments.noise, image.shape)).clip(0, 255)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(cv2.imencode(".bmp", image.astype(np.uint8))[1])  # no loss, same name
    return copy


def pose_errors(model, rows):
    poses = {model.images[i].name: model.images[i].cam_from_world() for i in model.reg_image_ids()}
    for row in rows:
        if row["image0"] not in poses or row["image1"] not in poses:
            yield np.inf
            continue
        motion = poses[row["image1"]] * poses[row["image0"]].inverse()
        yield max(
            rotation_error(motion.rotation.matrix(), np.array(row["R"])),
            direction_error(motion.translation, np.array(row["t"])),
        )


for folder in arguments.sets:
    rows = [json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()]
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as scratch:
            images = with_noise(folder, Path(scratch, "noisy")) if arguments.noise else folder
            (out := Path(scratch, "out")).mkdir()
            start = time.perf_counter()
            if method == "tiepoint":
                chosen = (
                    {"pairs": "retrieval", "neighbours": arguments.neighbours}
                    if arguments.neighbours
                    else {}
                )
                tiepoint.batch(images, out, workers=arguments.workers, **chosen)
            else:
                names = sorted(str(path.relative_to(images)) for path in images.rglob("*.jpg"))
                pycolmap.extract_features(out / "database.db", images, names)
                pycolmap.match_exhaustive(out / "database.db")
            seconds = time.perf_counter() - start
            sizes = reconstruct(out, images, 0, lambda: None)
            line = f"{folder.name}, {method}: {seconds:.1f} s, images {sizes}"
            if sizes:
                model = pycolmap.Reconstruction(out / "sparse" / "0")
                line += f", {model.num_points3D()} points"
                line += f", track length {model.compute_mean_track_length():.1f}"
                line += f", {model.compute_mean_reprojection_error():.2f} px"
                line += f", median pose error {np.median(list(pose_errors(model, rows))):.2f}°"
            print(line, flush=True)
