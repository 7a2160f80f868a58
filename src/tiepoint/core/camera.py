"""Camera intrinsics and lens distortion, and whether they can be those of an image."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tiepoint.core import lenses
from tiepoint.core.errors import InputError
from tiepoint.core.lenses import MODELS

MAX_PIXEL_ASPECT = 8
MAX_DIAGONAL_FOCALS = 12  # a view of 161°; the widest rectilinear lenses give 135°
MAX_STALE_SCALE = 2.5  # up to here a crop is likely enough, and the tie points must decide
CENTRED = 0.06  # of the image's size: how far from the centre an uncropped lens's axis may be


@dataclass(frozen=True)
class Camera:
    """Focal lengths and principal point in pixels of the upright, full-size image.

    `distortion` is (k1[, k2]) for `radial`, OpenCV's (k1, k2, p1, p2[, k3, ...]) for `opencv` and
    (k1, k2, k3, k4) for `fisheye`; `fov`, `division`, `eucm`, `thin_prism_fisheye` and
    `rad_tan_thin_prism_fisheye` take COLMAP's. Without a `model`, the number of coefficients names
    `pinhole`, `radial` or `opencv`. `size` is the (width, height) that the camera was calibrated
    at, if known. `guessed` says that the focal length comes from EXIF, and not from a calibration.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    model: str = ""
    size: tuple[int, int] | None = None
    guessed: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        intrinsics = _numbers([self.fx, self.fy, self.cx, self.cy], "fx, fy, cx and cy")
        distortion = tuple(_numbers(self.distortion, "distortion").ravel().tolist())
        count = len(distortion)
        model = str(self.model).lower() or next((m for m in MODELS if count in MODELS[m]), "opencv")
        if model not in MODELS:
            raise InputError(
                f"unknown camera model {self.model!r}; choose from {', '.join(MODELS)}"
            )
        if count not in MODELS[model]:
            counts = " or ".join(map(str, MODELS[model]))
            raise InputError(f"camera model {model} takes {counts} coefficients, not {count}")
        if intrinsics.shape != (4,) or intrinsics[:2].min() <= 0:
            raise InputError("a camera's focal lengths must be positive numbers")
        clean = dict(zip(("fx", "fy", "cx", "cy"), intrinsics.tolist(), strict=True))
        clean |= {"distortion": distortion, "model": model}
        if self.size is not None:
            size = _numbers(self.size, "size")
            if size.shape != (2,):
                raise InputError("a camera's size is (width, height)")
            clean["size"] = tuple(size.astype(int).tolist())
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_matrix(
        cls,
        K: ArrayLike,
        distortion: tuple[float, ...] = (),
        model: str = "",
        size: tuple[int, int] | None = None,
    ) -> Self:
        """From [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]."""
        K = _numbers(K, "matrix")
        if K.shape != (3, 3):
            raise InputError(f"a camera matrix must be 3×3, not of shape {K.shape}")
        skewed = abs(K[0, 1]) > 1e-3 * abs(K[0, 0])
        if skewed or not np.allclose([K[1, 0], *K[2]], [0, 0, 0, 1], atol=1e-6):
            raise InputError("a camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        return cls(K[0, 0], K[1, 1], K[0, 2], K[1, 2], distortion, model, size)

    @property
    def K(self) -> np.ndarray:
        """The 3×3 intrinsic matrix."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """Where (N, 2) pixels would be in the pinhole camera `K`; NaN where that is nowhere."""
        if not len(points) or (not self.model.endswith("fisheye") and not any(self.distortion)):
            return points
        centre, focal = np.array([self.cx, self.cy]), np.array([self.fx, self.fy])
        with np.errstate(all="ignore"):
            rays = lenses.undistort(self.model, self.distortion, (points - centre) / focal)
            ideal = rays * focal + centre
            ideal[~(np.abs(self.distort(ideal) - points).max(1) < 0.01)] = np.nan
        return ideal

    def distort(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `undistort`."""
        centre, focal = np.array([self.cx, self.cy]), np.array([self.fx, self.fy])
        rays = (points - centre) / focal
        if not len(points):
            return rays
        with np.errstate(all="ignore"):
            return lenses.distort(self.model, self.distortion, rays) * focal + centre


def check_camera(camera: Camera, size: tuple[int, int]) -> Camera:
    """`camera`, if it can have taken an image of this (width, height).

    A crop or a shift lens can put the principal point anywhere, so its place alone is no fault.

    Raises:
        InputError: With the likely cause.
    """
    fx, fy, cx, cy = camera.fx, camera.fy, camera.cx, camera.cy
    image = "{}×{}".format(*size)
    if camera.size not in (None, size):
        made_for = "{}×{}".format(*camera.size or ())
        raise InputError(f"the camera is for {made_for} pixels, but its image is {image}")
    if not _centred(cx, cy, size) and abs(fx / fy - 1) > 0.01:
        for order, square, x, y in (
            ("f,cx,cy,k", abs(cy) < 2, fy, cx),
            ("fx,cx,fy,cy", abs(fx - cx) < 0.02 * fx, fy, cy),
            ("cx,cy,fx,fy", abs(cx - cy) < 0.02 * cx, fx, fy),
        ):
            if square and _centred(x, y, size, 2 * CENTRED):
                raise InputError(f"the camera seems to be {order}; give it as fx,fy,cx,cy")
    too_wide = np.hypot(size[0] / fx, size[1] / fy) > MAX_DIAGONAL_FOCALS
    if too_wide or max(fx / fy, fy / fx) > MAX_PIXEL_ASPECT:
        raise InputError(
            f"no camera has focal lengths of {fx:g} and {fy:g} for a {image} image: they must "
            "both be in pixels, which is millimetres × the image's width / the sensor's width"
        )
    if cx == cy == 0 or (camera.size and cx == cy == -0.5):  # the latter is COLMAP's zero
        raise InputError(
            "the camera's cx and cy are 0, but they count from the top-left pixel: the centre of "
            f"a {image} image is {(size[0] - 1) / 2:g}, {(size[1] - 1) / 2:g}"
        )
    turned = _centred(cy, cx, size, CENTRED / 2) and not _centred(cx, cy, size)
    if camera.size is None and (turned or stale_scale(camera, size) > MAX_STALE_SCALE):
        cause = "before it was turned upright" if turned else "before it was resized"
        raise InputError(
            f"the camera seems to be for an image of about {2 * cx:.0f}×{2 * cy:.0f} pixels, but "
            f"its image is {image}: is it from {cause}? For a crop, state the camera's size"
        )
    grid = np.mgrid[:9, :9].reshape(2, -1).T / 8 * size
    if np.isfinite(camera.undistort(grid)).all(1).mean() < 0.15:
        raise InputError(
            f"the camera's distortion cannot be undone in most of the image: are its coefficients "
            f"those of the model {camera.model}, in that order?"
        )
    return camera


def stale_scale(camera: Camera, size: tuple[int, int]) -> float:
    """How many times larger than (width, height) `size` the image of this camera was, if its
    principal point looks like the centre of a resized copy; otherwise 1. Some crops look the same.
    """
    across, down = (2 * camera.cx + 1) / size[0], (2 * camera.cy + 1) / size[1]
    scale = (across + down) / 2
    resized = abs(across - down) < 2 * CENTRED * scale and abs(scale - 1) > 2 * CENTRED
    return scale if resized else 1.0


def _centred(x: float, y: float, size: tuple[int, int], within: float = CENTRED) -> bool:
    return max(abs(x / size[0] - 0.5), abs(y / size[1] - 0.5)) < within


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        numbers = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"a camera's {name} must be numbers") from error
    if not np.isfinite(numbers).all():
        raise InputError(f"a camera's {name} must be finite")
    return numbers
