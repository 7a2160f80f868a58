"""Whole synthetic photographs from true perspective cameras, for the stages after the network."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.image import Image
from tiepoint.training.multiview import PosedScene
from tiepoint.training.pairs import Rendering, lit_scene, photograph, sensed, transfer
from tiepoint.training.pictures import Pictures
from tiepoint.training.scenes import Viewpoint

SIDE = 480


@dataclass(frozen=True, eq=False)
class PosedPair:
    """Two views through one `camera`, with X1 = R X0 + t. `flat` scenes have no relief."""

    views: list[Rendering]
    camera: Camera
    R: np.ndarray
    t: np.ndarray
    flat: bool

    @property
    def images(self) -> list[Image]:
        """As if read from files."""
        return [Image(np.rint(view.pixels * 255).astype(np.uint8)) for view in self.views]

    def errors(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """(N,) px by which `points1` miss the truth; infinite for what view 1 cannot see."""
        if not len(points0):
            return np.zeros(0)
        where = points0[None].astype(np.float32)
        surface = cv2.remap(self.views[0].surface, where[..., 0], where[..., 1], cv2.INTER_LINEAR)
        there, _, visible = transfer(surface, self.views[1], tolerance=5)
        return np.where(visible[0], np.linalg.norm(there[0] - points1, axis=1), np.inf)


@dataclass(frozen=True, eq=False)
class ScenePair:
    """The `views` of a scene as `images` from one `camera`, with X1 = R X0 + t."""

    scene: PosedScene
    views: tuple[int, int]
    images: list[Image]
    camera: Camera
    R: np.ndarray
    t: np.ndarray

    def errors(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """(N,) px by which `points1` miss the truth; infinite for what view 1 cannot see."""
        there, visible = self.scene.transfer(*self.views, points0)
        return np.where(visible, np.linalg.norm(there - points1, axis=1), np.inf)


def scene_pair(scene: PosedScene, rng: np.random.Generator) -> ScenePair:
    """Any two whole views of a rendered scene, through a random sensor. They may barely overlap."""
    i, j = map(int, rng.choice(len(scene.pixels), 2, replace=False))
    recorded = sensed([np.asarray(scene.pixels[k]) * np.float32(1 / 255) for k in (i, j)], rng)
    images = [Image(np.rint(pixels * 255).astype(np.uint8)) for pixels in recorded]
    (fx, _, cx), (_, fy, cy), _ = scene.K[i]
    motion = scene.poses[j] @ np.linalg.inv(scene.poses[i])
    return ScenePair(scene, (i, j), images, Camera(fx, fy, cx, cy), motion[:3, :3], motion[:3, 3])


def posed_pair(
    pictures: Pictures, rng: np.random.Generator, degrees: float, flat: bool = False
) -> PosedPair:
    """A scene from two cameras whose directions differ by up to `degrees`."""
    scene, textures = lit_scene(pictures, rng, SIDE)
    scene = replace(scene, height=scene.height * float(0 if flat else rng.uniform(1, 3.5)))
    focal = SIDE * np.exp(rng.uniform(0, 1.1))
    camera = Camera(focal, focal, (SIDE - 1) / 2, (SIDE - 1) / 2)
    heading = rng.uniform(0, 2 * np.pi)
    apart = np.radians(rng.uniform(3, degrees)) * np.array([np.cos(heading), np.sin(heading), 0])
    common = np.append(rng.uniform(-0.25, 0.25, 2), 0)
    extent = len(scene.height)
    viewpoints, poses = [], []
    for half in (-0.5, 0.5):
        roll = cv2.Rodrigues(np.array([0, 0, rng.normal(0, 0.15)]))[0]
        R = roll @ cv2.Rodrigues(common + half * apart)[0]
        target = np.append(extent * rng.uniform(0.33, 0.67, 2), 0)
        # The scene's z axis points into the ground, so heights count against it.
        eye = target - R[2] * focal * extent / SIDE * 0.55 * np.exp(rng.normal(0, 0.17))
        t = -R @ eye
        H = camera.K @ np.column_stack([R[:, :2], t])
        viewpoints.append(Viewpoint(H, eye[:2] / -eye[2], 1 / -eye[2]))
        poses.append((R, t))
    (R0, t0), (R1, t1) = poses
    R = R1 @ R0.T
    return PosedPair(
        photograph(scene, textures, viewpoints, rng, SIDE),
        camera,
        R,
        t1 - R @ t0,
        not scene.height.any(),
    )
