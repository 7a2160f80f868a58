"""Folders of photos to a database and to a model, by `tiepoint.batch` and by pycolmap's defaults.

Poses are scored where a folder has pairs.jsonl, and GPS residuals where its photos have fixes.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from tiepoint import batch
from tiepoint.evaluation.metrics import direction_error, rotation_error

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sets", nargs="+", type=Path)
parser.add_argument("--methods", nargs="+", default=["tiepoint", "pycolmap"])
parser.add_argument("--noise", type=float, default=0, help="Gaussian deviation, on a 0-1 scale")
parser.add_argument("--cpu", action="store_true", help="one worker or thread, and CPU time")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--keep", type=Path, help="keep the work here, to map it with another seed")
arguments = parser.parse_args()
clock, threads = (time.process_time, 1) if arguments.cpu else (time.perf_counter, None)
pycolmap.logging.minloglevel = 3


def photos(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".jpg")


def with_noise(folder, copy):
    rng = np.random.default_rng(0)
    for path in photos(folder):
        image, target = cv2.imread(path), copy / path.relative_to(folder)
        image = (image + rng.normal(0, 255 * arguments.noise, image.shape)).clip(0, 255)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(cv2.imencode(".bmp", image.astype(np.uint8))[1])  # no loss, same name
    return copy


def by_tiepoint(images, out):
    """When the database was done, and the largest model."""
    times = {}

    def progress(stage, done, total):
        times.setdefault(stage, clock())

    found = batch(
        images, out, reconstruct=True, workers=threads, seed=arguments.seed, progress=progress
    )
    return times.get("reconstructing", clock()), found.models and out / "sparse" / "0"


def by_pycolmap(images, out):
    names = [path.relative_to(images).as_posix() for path in photos(images)]
    database, options = out / "database.db", {"num_threads": threads or -1}
    pycolmap.extract_features(database, images, names, extraction_options=options)
    pycolmap.match_exhaustive(database, matching_options=options)
    done = clock()
    options |= {"random_seed": arguments.seed, "use_prior_position": bool(fixes(database))}
    models = pycolmap.incremental_mapping(database, images, out, options)
    return done, models and out / str(max(models, key=lambda n: models[n].num_reg_images()))


def fixes(path):
    with pycolmap.Database.open(path) as database:
        priors = [prior for prior in database.read_all_pose_priors() if prior.has_position()]
    return {prior.corr_data_id.id: prior.position for prior in priors}


def gps_residual(model, known):
    """The mean across the ground, after a shift: the two front ends choose different origins."""
    ids = [i for i in model.reg_image_ids() if i in known]
    places = pycolmap.GPSTransform().ellipsoid_to_enu([known[i] for i in ids], *known[ids[0]])
    misses = np.array([model.images[i].projection_center() for i in ids]) - places
    return np.hypot(*(misses - misses.mean(0))[:, :2].T).mean()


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
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as scratch:
            images = with_noise(folder, Path(scratch, "noisy")) if arguments.noise else folder
            out = Path(arguments.keep or scratch, folder.name, method)
            out.mkdir(parents=True, exist_ok=True)
            start = clock()
            matched, path = {"tiepoint": by_tiepoint, "pycolmap": by_pycolmap}[method](images, out)
            line = f"{folder.name}, {method}: database {matched - start:.1f} s"
            if path:
                line += f", model {clock() - start:.1f} s"
                model = pycolmap.Reconstruction(path)
                line += f", {model.num_reg_images()} images, {model.num_points3D()} points"
                line += f", track length {model.compute_mean_track_length():.1f}"
                line += f", {model.compute_mean_reprojection_error():.3f} px"
                if (truth := folder / "pairs.jsonl").exists():
                    errors = list(
                        pose_errors(model, map(json.loads, truth.read_text().splitlines()))
                    )
                    line += f", pose error: median {np.median(errors):.2f}°"
                    line += f", mean {np.mean(errors):.2f}°"
                if known := fixes(out / "database.db"):
                    line += f", GPS residual {gps_residual(model, known):.2f} m"
            print(line, flush=True)
