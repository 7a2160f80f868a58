"""Time, memory and accuracy of `tiepoint batch` on video.

`video.py SECONDS...` flies over generated hills at 640×480 and 30 frames a second.
`video.py TUM_FOLDER` writes that sequence's frames as a video.
"""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pycolmap
from processes import run_command

WIDTH, HEIGHT, FOCAL, RATE = 640, 480, 520, 30
ALTITUDE, SPEED = 520, 6  # ground pixels, and those a frame: a new view every 3.5 s


def fly(count):
    """Frames around a circle, each with its camera's position."""
    rng, radius = np.random.default_rng(0), count * SPEED / (2 * np.pi)
    side = int(2 * radius) + 1400
    ground = np.zeros((side, side), np.uint8)
    for centre in rng.integers(side, size=(side**2 // 150, 2)):
        shape = centre + rng.integers(-22, 23, (3, 2))
        cv2.fillPoly(ground, [shape], int(rng.integers(256)), cv2.LINE_AA)
    hills = cv2.resize(
        rng.uniform(-50, 50, (side // 200,) * 2), (side,) * 2, None, 0, 0, cv2.INTER_CUBIC
    )
    hills = hills.astype(np.float32)
    x, y = np.mgrid[:HEIGHT, :WIDTH][::-1] - np.reshape([WIDTH - 1, HEIGHT - 1], (2, 1, 1)) / 2
    rays = np.dstack([x, y, np.full_like(x, FOCAL)]).astype(np.float32)
    for n in range(count):
        angle = 2 * np.pi * n / count
        eye = side / 2 + radius * np.array([np.cos(angle), np.sin(angle)])
        R = cv2.Rodrigues(np.array([0.15 * np.sin(n / 40), 0.15 * np.cos(n / 55), 0]))[0]
        turned = cv2.transform(rays, R)
        slopes, depth = turned[..., :2] / turned[..., 2:], np.float32(ALTITUDE)
        for _ in range(5):
            places = np.float32(eye) + slopes * depth
            depth = ALTITUDE + cv2.remap(hills, places, None, cv2.INTER_LINEAR)[..., None]
        yield (
            cv2.cvtColor(cv2.remap(ground, places, None, cv2.INTER_LINEAR), cv2.COLOR_GRAY2BGR),
            [*eye, 1],
        )


def recorded(folder):
    """A TUM sequence's frames, each with its camera's position in cm."""
    truth = np.loadtxt(folder / "groundtruth.txt")
    for path in sorted((folder / "rgb").iterdir()):
        yield (
            cv2.imread(path),
            [100 * np.interp(float(path.stem), truth[:, 0], truth[:, k]) for k in (1, 2, 3)],
        )


for given in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        video, out, truth = Path(scratch, "video.mp4"), Path(scratch, "out"), []
        writer = cv2.VideoWriter(video, cv2.VideoWriter.fourcc(*"mp4v"), RATE, (WIDTH, HEIGHT))
        for frame, place in fly(int(given) * RATE) if given.isdigit() else recorded(Path(given)):
            writer.write(frame)
            truth.append(place)
        writer.release()
        seconds, peak, _ = run_command("batch", video, "-o", out)
        mapping, _, _ = run_command("batch", video, "-o", out, "--reconstruct")
        found, rows = (
            json.loads((out / "summary.json").read_text()),
            np.loadtxt(out / "trajectory.txt"),
        )
        true = np.array(truth)[np.rint(rows[:, 0] * RATE).astype(int)]
        misses = np.linalg.norm(
            pycolmap.estimate_sim3d(rows[:, 1:4], true) * rows[:, 1:4] - true, axis=1
        )
        print(
            f"{len(truth)} frames: database {seconds:.1f} s, {peak:.0f} MB;"
            f" model {mapping:.1f} s more, {len(rows)} of {found['images']} keyframes,"
            f" off by {np.sqrt(np.mean(misses**2)):.2f} (RMS) and at most {misses.max():.2f}"
        )
