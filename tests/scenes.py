"""Pictures and correspondences whose truth is known."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from tiepoint import Camera
from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, transform, turn

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared" / "data"
LEFT, RIGHT = (ROOT / "examples" / f"motorcycle_{side}.jpg" for side in ("left", "right"))
# How an upright picture is stored under each EXIF orientation.
STORED = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_90,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_270,
}
STEREO = {
    "camera0": Camera(994.978, 994.978, 311.193, 254.877),
    "camera1": Camera(994.978, 994.978, 342.279, 254.877),
}


@cache
def picture(name):
    """A read-only array: left, right, astronaut, camera, hubble or page."""
    path = {"left": LEFT, "right": RIGHT}.get(name) or next(DATA.glob(f"{name}.*"))
    return np.asarray(PIL.Image.open(path))


def grey(name):
    return np.asarray(PIL.Image.fromarray(picture(name)).convert("L"))


def size_of(image):
    return image.shape[1], image.shape[0]


def about_centre(image, degrees=0, zoom=1, shift=(0, 0)):
    centre = (np.array(size_of(image)) - 1) / 2
    linear = zoom * turn(np.radians(degrees))
    return affine(linear, centre - linear @ centre + shift)


def warped(image, H, size=None):
    return cv2.warpPerspective(image, H, size or size_of(image), flags=cv2.INTER_CUBIC)


def resized(image, size):
    """The image at `size`, and the map to it."""
    scale = np.divide(size, size_of(image))
    method = cv2.INTER_AREA if scale.max() < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, size, interpolation=method), affine(np.diag(scale), (scale - 1) / 2)


def transfer_error(result, H):
    """Mean px by which the result's H misses the true one, over the overlap."""
    assert result.ok, result.reason
    grid = np.mgrid[0:1:40j, 0:1:40j].reshape(2, -1).T * result.size0
    true = transform(H, grid)
    seen = ((true >= 0) & (true <= result.size1)).all(1)
    return np.linalg.norm(transform(result.H, grid[seen]) - true[seen], axis=1).mean()


def pose_error(found, R, t):
    """The larger of the angles between the rotations and the translations, in degrees."""
    cosines = (np.trace(found.R.T @ R) - 1) / 2, found.t @ t / np.linalg.norm(t)
    return np.degrees(np.arccos(np.clip(min(cosines), -1, 1)))


def stereo_error(result):
    assert result.ok, result.reason
    return pose_error(result, np.eye(3), np.array([-1, 0, 0]))


def matches_of(points0, points1, sigma=0.3, linear=None, correlation=0.9):
    count = len(points0)
    return Matches(
        np.array(points0, float),
        np.array(points1, float),
        np.linspace(1, 0.5, count),
        np.tile(np.eye(2) if linear is None else linear, (count, 1, 1)),
        np.tile(sigma**2 * np.eye(2), (count, 1, 1)),
        np.full(count, correlation),
    )


def noisy(image, kind, level, seed=0):
    rng = np.random.default_rng(seed)
    x, white = image / 255, rng.standard_normal(image.shape)
    if kind == "saltpepper":
        draw = rng.random(image.shape[:2])
        x[draw < level], x[draw < level / 2] = 1, 0
    elif kind == "speckle":
        x = x * rng.gamma(level**-2, level**2, x.shape)
    elif kind == "photon":
        x = rng.poisson(x * 0.5 / level**2) * level**2 / 0.5
    elif kind == "correlated":
        grain = cv2.GaussianBlur(white, (0, 0), 0.9)
        x = x + level * grain / grain.std()
    elif kind == "stripes":
        x = x + level * white[:1]
    else:
        x = x + level * white
    return np.rint(x.clip(0, 1) * 255).astype(np.uint8)


@contextmanager
def disk_limit(size):
    """Writes fail, as on a full disk, once a file has this many bytes."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
