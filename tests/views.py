"""Folders of overlapping photos with known geometry."""

from functools import cache

import cv2
import numpy as np
import PIL.Image
from scenes import picture

from tiepoint import Camera
from tiepoint.training.scenes import Scene, Viewpoint, cast_rays, smooth_noise

SIDE = 480
CAMERA = Camera(600, 600, 239.5, 239.5)


@cache
def _relief(symmetric=False):
    albedo = cv2.resize(picture("left"), (800, 800), interpolation=cv2.INTER_CUBIC)
    heights = 35 * smooth_noise(np.random.default_rng(1), 800, 6)
    if symmetric:  # in bands, as a façade is between its shadows and signs
        rows = np.arange(800) % 120 < 40
        albedo[rows, 400:] = albedo[rows, 399::-1]
        heights[:, 400:] = heights[:, 399::-1]
    return Scene(albedo, heights)


def view(R, eye, symmetric=False):
    """The relief, which spans 800 units of x and y about z = 0, as CAMERA sees it from `eye`; and
    the (x, y, height) that each pixel shows."""
    H, scene = CAMERA.K @ np.column_stack([R[:, :2], -R @ eye]), _relief(symmetric)
    surface = cast_rays(scene, Viewpoint(H, eye[:2] / -eye[2], 1 / -eye[2]), SIDE)
    return cv2.remap(scene.albedo, surface[..., :2].copy(), None, cv2.INTER_CUBIC), surface


def photograph(folder, names, depths=None, symmetric=False):
    """Write views of one relief, from along an arc. Returns each one's (R, t), world to camera."""
    poses = {}
    for name, angle in zip(names, np.linspace(-0.3, 0.3, len(names)), strict=True):
        R = cv2.Rodrigues(np.array([0.12 * np.cos(20 * angle), angle, angle / 3]))[0]
        eye = np.array([400 + 150 * angle, 400 + 40 * np.sin(30 * angle), 0]) - 560 * R[2]
        pixels, surface = view(R, eye, symmetric)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(folder / name, quality=95)
        if depths is not None:
            depths[name] = (surface * [1, 1, -1] - eye) @ R[2]
        poses[name] = R, -R @ eye
    return poses


def quaternion(R):
    """Scalar first."""
    vector = cv2.Rodrigues(R)[0].ravel()
    angle = np.linalg.norm(vector)
    return [np.cos(angle / 2), *(vector / angle * np.sin(angle / 2))]


def write_tum(folder, count):
    """Write frames with depth and pose in TUM's layout, at a scene unit of 1 cm."""
    names, depths = [f"rgb/{k}.png" for k in range(count)], {}
    poses = photograph(folder, names, depths)
    (folder / "depth").mkdir()
    track = []
    for k, (name, (R, t)) in enumerate(poses.items()):
        PIL.Image.fromarray(np.rint(depths[name] * 50).astype(np.uint16)).save(
            folder / f"depth/{k}.png"
        )
        track.append([k + 0.01, *(-R.T @ t / 100), *np.roll(quaternion(R.T), -1)])
    np.savetxt(folder / "groundtruth.txt", track, header="timestamp tx ty tz qx qy qz qw")
    for stream in ("rgb", "depth"):
        (folder / f"{stream}.txt").write_text(
            "".join(f"{k}.0 {stream}/{k}.png\n" for k in range(count))
        )
    (folder / "camera.txt").write_text("600,600,239.5,239.5")
