"""How many pairs of different scenes are accepted. Each argument is a scene's folder of pictures,
or after --singles a folder in which every picture is a scene."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np

import tiepoint

MODELS = ("auto", "homography", "essential")
extract = cache(tiepoint.extract)


def pictures(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))


def confidence(job):
    *paths, model = job
    cv2.setNumThreads(1)
    keys = [extract(path) for path in paths]
    cameras = [tiepoint.Camera(max(k.size), max(k.size), *np.divide(k.size, 2)) for k in keys]
    given = {"camera0": cameras[0], "camera1": cameras[1]} if model == "essential" else {}
    return tiepoint.match(*keys, model=model, **given).confidence


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--singles", type=Path)
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments, scenes = parser.parse_args(), {}
    for folder in arguments.scenes:  # folders of one name are one scene
        scenes.setdefault(folder.name, []).extend(pictures(folder))
    scenes |= {path: [path] for path in (pictures(arguments.singles) if arguments.singles else [])}
    groups, rng = (
        [group for group in scenes.values() if group],
        np.random.default_rng(arguments.seed),
    )
    jobs = [
        (*(rng.choice(groups[i]) for i in rng.choice(len(groups), 2, replace=False)), MODELS[n % 3])
        for n in range(arguments.pairs)
    ]
    with ProcessPoolExecutor(arguments.workers) as pool:
        found = np.array(list(pool.map(confidence, jobs, chunksize=20)))
    for i in np.argsort(-found)[:8]:
        print(f"{found[i]:.2f}", *jobs[i])
    print(f"{(found >= 0.5).sum()} of {len(jobs)} pairs from {len(groups)} scenes accepted")
