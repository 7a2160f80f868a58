"""Panoramas against OpenCV's Stitcher, from files to a JPEG: `align_panorama.py FOLDER...`.

The error at the seams is how far apart each puts the two ends of SIFT matches between neighbouring
photos, in the photos' pixels. Neither is given those matches.
"""

import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

import tiepoint
from tiepoint.core.transforms import transform


def ours(paths, out):
    return tiepoint.align(paths, "rotation", out=out, force=True).transforms


def stitcher(paths, out):
    made, maps = cv2.Stitcher.create(), np.full((len(paths), 3, 3), np.nan)
    try:
        status, panorama = made.stitch([cv2.imread(path) for path in paths])
    except cv2.error:  # a focal length gone astray asks for a vast canvas
        return maps
    if status == cv2.Stitcher_OK:
        cv2.imwrite(out, panorama)
        scale = made.workScale()
        to_work = np.array([[scale, 0, scale / 2 - 0.5], [0, scale, scale / 2 - 0.5], [0, 0, 1]])
        for k, camera in zip(made.component(), made.cameras(), strict=True):
            maps[k] = camera.R @ np.linalg.inv(camera.K()) @ to_work
    return maps


def reference_matches(paths):
    sift = cv2.SIFT.create(3000, enable_precise_upscale=True)
    found = [sift.detectAndCompute(cv2.imread(path, 0), None) for path in paths]
    for a, b in combinations(range(len(paths)), 2):
        nearest = cv2.BFMatcher().knnMatch(found[a][1], found[b][1], 2)
        good = [m for m, n in nearest if m.distance < 0.7 * n.distance]
        ends = np.array([(found[a][0][m.queryIdx].pt, found[b][0][m.trainIdx].pt) for m in good])
        if len(good) > 50:
            kept = cv2.findHomography(ends[:, 0], ends[:, 1], cv2.RANSAC, 5)[1].ravel() > 0
            yield a, b, ends[kept, 0], ends[kept, 1]


with tempfile.TemporaryDirectory() as scratch:
    out, totals = Path(scratch, "out.jpg"), {ours: [], stitcher: []}
    for folder in map(Path, sys.argv[1:]):
        paths, line = sorted(folder.glob("*.jpg")), f"{folder.name:22}"
        matches = list(reference_matches(paths))
        for method, rows in totals.items():
            seconds = []
            for _ in range(2):
                start = time.perf_counter()
                maps = method(paths, out)
                seconds.append(time.perf_counter() - start)
            misses = [transform(np.linalg.inv(maps[b]) @ maps[a], p) - q for a, b, p, q in matches]
            rows.append((min(seconds), np.hypot(*np.vstack(misses).T).mean()))
            line += "  {}: {:.2f} s, {:.2f} px".format(method.__name__, *rows[-1])
        print(line)
    solved = np.isfinite(list(totals.values())).all((0, 2))
    for method, rows in totals.items():
        means = np.mean(np.array(rows)[solved], 0)
        print("{}, where both succeed: mean {:.2f} s, {:.2f} px".format(method.__name__, *means))
