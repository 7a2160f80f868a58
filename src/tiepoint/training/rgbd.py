"""Real pairs with true correspondences, from frames with depth and pose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.transforms import affine, turn
from tiepoint.io.images import decode, read_image
from tiepoint.io.tum import DEPTH_PER_METRE, read_sequence
from tiepoint.training.scenes import Viewpoint

MAX_FRAMES = 400
LONG_SIDE = 512
MAX_DEGREES = 35.0
NOWHERE = -1e4  # the scene point of a pixel without depth


@dataclass(frozen=True, eq=False)
class DepthFrame:
    """Pinhole uint8 RGB `pixels` with intrinsics `K`; `depth` (H, W) in metres, 0 where unknown;
    and the 4×4 `pose` from the world to the camera."""

    pixels: np.ndarray
    depth: np.ndarray
    K: np.ndarray
    pose: np.ndarray


def load_frames(folder: Path) -> list[DepthFrame]:
    """Up to MAX_FRAMES frames of a sequence in TUM's layout, undistorted and at most 512 px."""
    listed, camera = read_sequence(folder)
    usable = [(f.image, f.depth, f.pose) for f in listed if f.depth and f.pose is not None]
    if len(usable) < 2:
        raise InputError(f"fewer than two frames of {folder} have both a depth and a pose")
    frames: list[DepthFrame] = []
    full = read_image(usable[0][0]).size
    scale = min(1, LONG_SIDE / max(full))
    to_small = affine(scale * np.eye(2), (scale - 1) / 2)
    grid = np.mgrid[: round(full[1] * scale), : round(full[0] * scale)][::-1].transpose(1, 2, 0)
    places = (
        camera.distort((grid.reshape(-1, 2) + 0.5) / scale - 0.5)
        .reshape(grid.shape)
        .astype(np.float32)
    )
    for image, depth_file, pose in usable[:: 1 + (len(usable) - 1) // MAX_FRAMES]:
        pixels, depth = read_image(image).pixels, decode(depth_file, "depth map", None, None).bands
        if (
            depth.shape != (*full[::-1], 1)
            or pixels.shape[:2] != full[::-1]
            or depth.dtype.itemsize == 1
        ):
            raise InputError(f"{depth_file} must be one 16-bit band, of the size of all the images")
        pixels = pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 / scale)
        metres = np.nan_to_num(depth[..., 0].astype(np.float32), posinf=0) / (
            1 if depth.dtype.kind == "f" else DEPTH_PER_METRE
        )
        x, y = places[..., 0].copy(), places[..., 1].copy()
        frames.append(
            DepthFrame(
                cv2.remap(pixels, x, y, cv2.INTER_LINEAR),
                cv2.remap(metres, x, y, cv2.INTER_NEAREST),
                to_small @ camera.K,
                pose,
            )
        )
    return frames


def _partner(
    frames: Sequence[DepthFrame], first: DepthFrame, target: np.ndarray, rng: np.random.Generator
) -> tuple[DepthFrame, np.ndarray]:
    """A frame that sees the world point `target` from a like direction and distance; and where."""
    poses = np.array([frame.pose for frame in frames])
    points = poses[:, :3] @ target
    rays = np.einsum("nji,nj->ni", poses[:, :3, :3], points)
    own = first.pose[:3, :3].T @ (first.pose[:3] @ target)
    lengths = np.linalg.norm(rays, axis=1) / np.linalg.norm(own)
    pixels = points @ first.K.T
    pixels = pixels[:, :2] / np.maximum(pixels[:, 2:], 1e-9)
    axes = np.einsum("nij,ij->n", poses[:, :3, :3], first.pose[:3, :3])
    fits = ((pixels > -1) & (pixels < first.depth.shape[::-1])).all(1) & (
        np.abs(np.log(lengths + 1e-9)) < 0.45
    )
    fits &= np.minimum(rays @ own / (own @ own) / (lengths + 1e-9), (axes - 1) / 2) > np.cos(
        np.radians(MAX_DEGREES)
    )
    chosen = int(
        np.argmax(
            fits
            * rng.uniform(0.1, 1, len(frames))
            * [1 if f is not first else 0.01 for f in frames]
        )
    )
    return frames[chosen], pixels[chosen]


def real_views(
    frames: Sequence[DepthFrame], rng: np.random.Generator, side: int
) -> list[tuple[Viewpoint, np.ndarray, np.ndarray]] | None:
    """Two (side, side) crops of one spot: each one's viewpoint, scene points and RGB in 0-1.

    Scene points are pixels of a camera half-way between the two, with inverse depth as height.
    """
    first = frames[int(rng.integers(len(frames)))]
    if not len(known := np.argwhere(first.depth[::8, ::8] > 0)):
        return None
    y, x = 8 * known[rng.integers(len(known))]
    target = np.linalg.solve(
        first.pose, [*np.linalg.solve(first.K, [x, y, 1]) * first.depth[y, x], 1]
    )
    second, there = _partner(frames, first, target, rng)
    between = first.pose.copy()
    between[:3, 3] = (
        first.pose[:3, 3] - first.pose[:3, :3] @ np.linalg.inv(second.pose)[:3, 3]
    ) / 2
    common = (
        turn(rng.integers(4) * np.pi / 2)
        * [rng.choice([-1, 1]), 1]
        * max(1, side / min(first.depth.shape))
    )
    views = []
    for frame, middle in ((first, np.array([x, y])), (second, there)):
        linear = common @ turn(rng.normal(0, 0.1)) * np.exp(rng.uniform(0, 0.2))
        middle = np.clip(
            middle + rng.uniform(-0.15, 0.15, 2) * side,
            0.4 * side,
            np.subtract(frame.depth.shape[::-1], 0.4 * side),
        )
        A = affine(linear, side / 2 - linear @ middle)
        K, motion = A @ frame.K, frame.pose @ np.linalg.inv(between)
        H = K @ motion[:3, :3] @ np.linalg.inv(first.K)
        *lean, nearness = -np.linalg.solve(H, K @ motion[:3, 3])
        depth = cv2.warpAffine(frame.depth, A[:2], (side, side), flags=cv2.INTER_NEAREST)[..., None]
        rays = (
            np.dstack([*np.mgrid[:side, :side][::-1], np.ones((side, side))]) @ np.linalg.inv(K).T
        )
        seen = (rays * depth - motion[:3, 3]) @ motion[:3, :3] @ first.K.T
        surface = np.dstack([seen[..., :2], np.ones((side, side))]) / np.maximum(
            seen[..., 2:], 1e-6
        )
        surface[(depth[..., 0] <= 0) | (seen[..., 2] < 1e-3)] = [NOWHERE, NOWHERE, 0]
        pixels = cv2.warpAffine(
            frame.pixels, A[:2], (side, side), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        views.append(
            (
                Viewpoint(H, np.array(lean), nearness),
                surface.astype(np.float32),
                pixels * np.float32(1 / 255),
            )
        )
    return views
