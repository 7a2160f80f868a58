"""Tiepoint beside OpenCV's SIFT, in one run, on pairs made from the pictures in this repository.

It needs only the core install. `--dataset` takes any folder that `tiepoint eval` reads instead.
The peer is RootSIFT with the ratio test and MAGSAC++, and accepts at 15 inliers.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import tiepoint
from tiepoint.evaluation import metrics
from tiepoint.evaluation.conditions import read_conditions
from tiepoint.evaluation.datasets import read_dataset, thinned
from tiepoint.evaluation.pairs import Pair, Truth

ROOT = Path(__file__).parent.parent
LEFT, RIGHT = (ROOT / "examples" / f"motorcycle_{side}.jpg" for side in ("left", "right"))
PICTURES = [LEFT, *sorted((ROOT / "tests" / "data").glob("*.jpg"))]
MIN_INLIERS = 15


def packaged(draws):
    """Random homographies of each picture, and the stereo pair under as many draws of chance."""
    cameras = (tiepoint.Camera(994.978, 994.978, cx, 254.877) for cx in (311.193, 342.279))
    pose = Truth(None, np.eye(3), np.array([-1.0, 0, 0]), *cameras)
    for k in range(draws):
        yield Pair(f"stereo/{k}", "stereo", LEFT, RIGHT, pose)
        for path in PICTURES:
            yield Pair(f"{path.stem}/{k}", "warps", path, None, Truth(np.eye(3)))


def ours(preset, images, truth):
    cameras = {"camera0": truth.camera0, "camera1": truth.camera1}
    found = tiepoint.match(*images, model=truth.model, preset=preset, **cameras)
    if truth.H is not None:
        return found.H
    return None if found.t is None else (found.R, found.t)


def sift(images, truth):
    features = []
    for image in images:
        keypoints, descriptors = cv2.SIFT_create(4096).detectAndCompute(image, None)
        if len(keypoints) < MIN_INLIERS:
            return None
        roots = np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-9))
        features.append((cv2.KeyPoint_convert(keypoints), roots))
    (points0, roots0), (points1, roots1) = features
    neighbours = cv2.BFMatcher().knnMatch(roots0, roots1, 2)
    kept = [(a.queryIdx, a.trainIdx) for a, b in neighbours if a.distance < 0.8 * b.distance]
    if len(kept) < MIN_INLIERS:
        return None
    x0, x1 = (
        points[rows] for points, rows in zip((points0, points1), np.transpose(kept), strict=True)
    )
    if truth.H is not None:
        H, inliers = cv2.findHomography(x0, x1, cv2.USAC_MAGSAC, 3.0)
        return H if H is not None and inliers.sum() >= MIN_INLIERS else None
    x0, x1 = (
        np.nan_to_num(camera.undistort(x) - [camera.cx, camera.cy]) / [camera.fx, camera.fy]
        for camera, x in ((truth.camera0, x0), (truth.camera1, x1))
    )
    limit = 1.5 / truth.camera0.fx
    E, inliers = cv2.findEssentialMat(x0, x1, np.eye(3), cv2.USAC_MAGSAC, 0.999, limit)
    if E is None or inliers.sum() < MIN_INLIERS:
        return None
    _, R, t, *_ = cv2.recoverPose(E[:3], x0, x1, np.eye(3), distanceThresh=1e9, mask=inliers)
    return R, t.ravel()


def error(answer, case):
    if answer is None:
        return np.inf
    truth, (first, second) = case.truth, case.images
    if truth.H is not None:
        return metrics.transfer_error(answer, truth.H, first.size, second.size)
    return max(
        metrics.rotation_error(answer[0], truth.R), metrics.direction_error(answer[1], truth.t)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path)
    parser.add_argument("--draws", type=int, default=4, help="pairs of each picture or scene")
    parser.add_argument("--presets", nargs="+", default=["fast", "default"])
    parser.add_argument(
        "--conditions", nargs="+", default=["clean", "gaussian:0.2", "rotate", "scale:4"]
    )
    arguments = parser.parse_args()
    dataset, draws = arguments.dataset, arguments.draws
    pairs = thinned(read_dataset(dataset), draws) if dataset else list(packaged(draws))
    methods = {name: partial(ours, name) for name in arguments.presets} | {"sift": sift}

    print(
        f"| Truth | Condition | Pairs | {' | '.join(methods)} |\n{'| --- ' * (len(methods) + 3)}|"
    )
    for model in sorted({pair.truth.model for pair in pairs} - {"flow"}):
        own = [pair for pair in pairs if pair.truth.model == model]
        for condition in read_conditions(arguments.conditions):
            errors, seconds = np.zeros((2, len(methods), len(own)))
            for k, pair in enumerate(own):
                case = condition.apply(pair.load(), pair.generator(str(condition)), lambda: None)
                images = [image.pixels for image in case.images]
                for m, method in enumerate(methods.values()):
                    for _ in range(1 if k else 2):  # the first call loads and compiles
                        start = time.perf_counter()
                        answer = method(images, case.truth)
                    seconds[m, k], errors[m, k] = time.perf_counter() - start, error(answer, case)
            wrong = np.isfinite(errors) & (errors > metrics.THRESHOLDS[model][-1])
            cells = (
                f"{metrics.score(e, model):.1f}, {w.sum()} wrong, {1000 * s.mean():.0f} ms"
                for e, w, s in zip(errors, wrong, seconds, strict=True)
            )
            print(f"| {model} | {condition} | {len(own)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
