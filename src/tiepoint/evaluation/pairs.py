"""A pair of a dataset with its truth, as listed and as loaded."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError
from tiepoint.core.image import Image
from tiepoint.core.transforms import affine, corners, cross_matrix, turn
from tiepoint.io.cameras import read_camera
from tiepoint.io.exif import orientation_of, upright
from tiepoint.io.images import read_image
from tiepoint.io.pictures import stored_exif
from tiepoint.pipeline.augmentation import onto_canvas, warp

SYNTHETIC_SIDE = 1024
DISPARITY_PER_PX = 64


@dataclass(frozen=True, eq=False)
class Truth:
    """x1 ~ H x0; or else X1 = R X0 + t between two cameras, with `t` in metres if `metric`; or
    else the (H, W, 2) `targets` in image 1 of image 0's pixels, NaN where they are not seen."""

    H: np.ndarray | None = None
    R: np.ndarray | None = None
    t: np.ndarray | None = None
    camera0: Camera | None = None
    camera1: Camera | None = None
    metric: bool = False
    targets: np.ndarray | None = None

    @property
    def model(self) -> str:
        """What is scored: homography, essential or flow."""
        return "essential" if self.R is not None else "flow" if self.H is None else "homography"

    @property
    def pose(self) -> tuple[Camera, Camera, np.ndarray, np.ndarray]:
        """camera0, camera1, R and t, of a truth that has them."""
        if not (self.camera0 and self.camera1) or self.R is None or self.t is None:
            raise TypeError("this truth is not a pose")
        return self.camera0, self.camera1, self.R, self.t

    @property
    def F(self) -> np.ndarray:
        """Of a pose, between undistorted pixels."""
        camera0, camera1, R, t = self.pose
        return np.linalg.inv(camera1.K).T @ cross_matrix(t) @ R @ np.linalg.inv(camera0.K)


def between(
    pose0: np.ndarray, pose1: np.ndarray, camera0: Camera, camera1: Camera, metres: float | None
) -> Truth:
    """From 3×4 or 4×4 maps from the world to each camera, in units of so many `metres`."""
    R = pose1[:3, :3] @ pose0[:3, :3].T
    return Truth(
        None, R, (pose1[:3, 3] - R @ pose0[:3, 3]) * (metres or 1), camera0, camera1, bool(metres)
    )


@dataclass(frozen=True, eq=False)
class Case:
    """Two images in memory, and their truth."""

    images: tuple[Image, Image]
    truth: Truth

    def mapped(
        self, side: int, A: np.ndarray, image: Image, roll: np.ndarray | None = None
    ) -> Case:
        """With one image replaced by `image`, its picture under the affine map `A`.

        For a pose, `A` must be the camera's `roll` (3, 3) about its axis, then a shift and a zoom.
        """
        truth = self.truth
        if truth.H is not None:
            truth = replace(truth, H=A @ truth.H if side else truth.H @ np.linalg.inv(A))
        elif truth.targets is not None:
            assert side, "only image 1 of a stereo pair is ever changed"
            truth = replace(truth, targets=truth.targets @ A[:2, :2].T + A[:2, 2])
        else:
            camera, (R, t) = truth.pose[:2][side], truth.pose[2:]
            roll = np.eye(3) if roll is None else roll
            camera = Camera.from_matrix(A @ camera.K @ roll.T, camera.distortion, camera.model)
            if side:
                truth = replace(truth, camera1=camera, R=roll @ R, t=roll @ t)
            else:
                truth = replace(truth, camera0=camera, R=R @ roll.T)
        return Case((self.images[0], image) if side else (image, self.images[1]), truth)

    def resized(self, side: int, factor: float) -> Case:
        """With one image about `factor` times as large."""
        image = self.images[side]
        size = np.maximum(np.rint(np.multiply(image.size, factor)), 1).astype(int)
        scale = size / image.size
        pixels = cv2.resize(
            image.pixels,
            size.tolist(),
            interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC,
        )
        valid = (
            None
            if image.valid is None
            else cv2.resize(image.valid, size.tolist(), interpolation=cv2.INTER_NEAREST_EXACT)
        )
        return self.mapped(side, affine(np.diag(scale), (scale - 1) / 2), Image(pixels, valid))

    def rolled(self, side: int, degrees: float) -> Case:
        """With one camera turned about its axis, clockwise on screen, on a larger canvas."""
        camera, image = (self.truth.camera0, self.truth.camera1)[side], self.images[side]
        roll, K = affine(turn(np.radians(degrees))), camera.K if camera else np.eye(3)
        A, size = onto_canvas(K @ roll @ np.linalg.inv(K), image.size)
        valid = (
            None
            if image.valid is None
            else cv2.warpAffine(image.valid, A[:2], size, flags=cv2.INTER_NEAREST)
        )
        return self.mapped(side, A, Image(warp(image.pixels, A, size), valid), roll)


@dataclass(frozen=True, eq=False)
class Pair:
    """Without an `image1`, the second image is a random warp of the first, drawn from the `id`.

    `turns` are counter-clockwise quarter turns that each image is given before matching.
    `disparity` has the files of a stereo pair's true disparity, and of any mask of what is seen.
    """

    id: str
    scene: str
    image0: Path
    image1: Path | None
    truth: Truth
    turns: tuple[int, int] = (0, 0)
    disparity: tuple[Path, ...] = ()

    def generator(self, purpose: str) -> np.random.Generator:
        """Random numbers that depend on nothing but the pair and the `purpose`."""
        return np.random.default_rng(
            zlib.crc32(f"{self.id} {purpose}".encode(errors="surrogateescape"))
        )

    def load(self) -> Case:
        """Read the images."""
        if self.image1 is None:
            return _warped(read_image(self.image0), self.generator("warp"))
        case = Case((as_stored(self.image0), as_stored(self.image1)), self.truth)
        if self.disparity:
            return replace(case, truth=Truth(targets=_targets(self.disparity, case.images[0].size)))
        for side, camera in enumerate((self.truth.camera0, self.truth.camera1)):
            if camera:
                read_camera(camera, case.images[side])
            if self.turns[side] % 4:
                case = case.rolled(side, -90 * self.turns[side])
        return case


def as_stored(path: Path) -> Image:
    """An image with its EXIF orientation undone: datasets give their truth in stored pixels."""
    image, orientation = read_image(path), orientation_of(stored_exif(path))
    back = {6: 8, 8: 6}.get(orientation, orientation)
    valid = None if image.valid is None else np.ascontiguousarray(upright(image.valid, back))
    return Image(np.ascontiguousarray(upright(image.pixels, back)), valid)


def _targets(files: tuple[Path, ...], size: tuple[int, int]) -> np.ndarray:
    """From floats in px or whole numbers in 1/64 px, and a mask that is 255 for what is seen."""
    maps = []
    for path in files:
        stored = np.fromfile(path, np.uint8)
        values = cv2.imdecode(stored, cv2.IMREAD_ANYDEPTH) if len(stored) else None
        if values is None or values.shape != size[::-1]:
            raise InputError(f"{path} is damaged, or is not of its image's size")
        maps.append(values)
    disparity = maps[0] / (1 if maps[0].dtype.kind == "f" else DISPARITY_PER_PX)
    targets = np.dstack(np.meshgrid(*map(np.arange, size))).astype(float)
    targets[..., 0] -= disparity
    hidden = maps[1] != 255 if len(maps) > 1 else targets[..., 0] < -0.5
    targets[hidden | ~np.isfinite(disparity) | (disparity == 0)] = np.nan
    return targets


def _warped(image: Image, rng: np.random.Generator) -> Case:
    """Turned by up to 45°, zoomed by up to 1.6 either way, with each corner moved by up to 20%."""
    case = Case((image, image), Truth(np.eye(3)))
    image = case.resized(0, min(1, SYNTHETIC_SIDE / max(image.size))).images[0]
    box = corners(image.size)
    linear = turn(rng.uniform(-1, 1) * np.pi / 4) * 1.6 ** rng.uniform(-1, 1)
    moved = (box - box.mean(0) + rng.uniform(-0.2, 0.2, (4, 2)) * image.size) @ linear.T + box.mean(
        0
    )
    H = cv2.getPerspectiveTransform(box.astype(np.float32), moved.astype(np.float32))
    tones = np.rint(255 * np.linspace(0, 1, 256) ** (1.5 ** rng.uniform(-1, 1))).astype(np.uint8)
    known = np.full(image.size[::-1], 255, np.uint8) if image.valid is None else image.valid
    valid = cv2.erode(
        cv2.warpPerspective(known, H, image.size, flags=cv2.INTER_NEAREST), np.ones((5, 5))
    )
    return Case((image, Image(tones[warp(image.pixels, H, image.size)], valid)), Truth(H))
