"""An image made ready for matching: grey, cleaned, in a pyramid, with its features kept."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from tiepoint.core.image import Image, Noise
from tiepoint.core.view import View, build_pyramid
from tiepoint.geometry.refine import Levels
from tiepoint.pipeline.noise import measure_noise, remove_impulses, remove_stripes

MASK_CLEARANCE_PX = 4
_AROUND = MASK_CLEARANCE_PX * np.mgrid[-1:2, -1:2].reshape(2, -1).T
MAX_KEPT_VIEWS = 32  # the default preset describes about 12 of an image
FULL_CONTRAST = 128  # pictures that span fewer grey levels are stretched


@dataclass(frozen=True, eq=False)
class Prepared:
    """An image with its features kept. `tiepoint.match` takes it in place of an image.

    `noise_sigma` is the 0-1 deviation of the noise that is left in `pyramid[0]`.
    """

    image: Image
    pyramid: tuple[View, ...] = field(repr=False)
    noise: Noise
    noise_sigma: float
    _kept: dict = field(default_factory=dict, repr=False)
    _views: dict = field(default_factory=dict, repr=False)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.image.size

    def keep[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, remembered under `key`."""
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    def keep_view[T](self, key: Hashable, describe: Callable[[], T]) -> T:
        """As `keep`, for the description of a view. Only those that were used last are kept."""
        found = self._views.pop(key, None)
        self._views[key] = found = describe() if found is None else found
        for stale in list(self._views)[:-MAX_KEPT_VIEWS]:
            self._views.pop(stale, None)
        return found

    def shows(self, points: np.ndarray) -> np.ndarray:
        """(N,): whether each of (N, 2) points is in the image, and clear of what is ignored."""
        inside = np.min((points >= 0) & (points <= np.subtract(self.size, 1)), axis=1)
        if self.image.valid is not None:
            around = np.rint(points[inside, None] + _AROUND).clip(0, np.subtract(self.size, 1))
            x, y = around.astype(int).T
            inside[inside] = self.image.valid[y, x].all(0)
        return inside

    def negative(self) -> Prepared:
        """With black and white swapped."""

        def compute() -> Prepared:
            pyramid = tuple(replace(level, pixels=~level.pixels) for level in self.pyramid)
            return replace(self, pyramid=pyramid, _kept={}, _views={})

        return self.keep("negative", compute)

    def mirrored(self) -> Prepared:
        """Flipped left to right."""

        def compute() -> Prepared:
            grey, valid = cv2.flip(self.pyramid[0].pixels, 1), self.image.valid
            image = Image(self.image.pixels[:, ::-1], None if valid is None else cv2.flip(valid, 1))
            return Prepared(image, build_pyramid(grey, image.valid), self.noise, self.noise_sigma)

        return self.keep("mirrored", compute)

    def uncleaned(self) -> Prepared:
        """With any impulses and stripes left in."""
        if self.noise.kind not in ("saltpepper", "stripes"):
            return self
        return self.keep(
            "uncleaned", lambda: replace(prepare(self.image, clean=False), noise=self.noise)
        )

    @property
    def levels(self) -> Levels:
        """The pyramid as patch alignment reads it."""
        return Levels(self._smoothed, len(self.pyramid))

    def _smoothed(self, level: int) -> np.ndarray:
        """A pyramid level, blurred enough to interpolate and to take gradients through noise."""
        sigma = min(0.5 + 8 * self.noise_sigma / 2**level, 1.5)
        pixels = self.pyramid[level].pixels
        return self.keep(("smoothed", level), lambda: cv2.GaussianBlur(pixels, (0, 0), sigma))


def prepare(image: Image, clean: bool = True) -> Prepared:
    """Measure the noise, remove what can be removed if `clean`, and build the pyramid."""
    valid = image.valid
    pixels, impulses = remove_impulses(image.pixels, valid) if clean else (image.pixels, 0.0)
    noise = measure_noise(pixels, valid)
    if pixels.ndim == 2:
        grey = pixels
    elif noise.kind == "none":
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    else:  # more even weights average more of the noise away
        grey = cv2.transform(pixels, np.array([[0.32, 0.38, 0.3]]))
    if valid is not None:
        grey = _fill(grey, valid)
    grey, stripes = remove_stripes(grey) if clean else (grey, 0.0)
    grey = _stretch(grey)
    left = noise if noise.kind == "none" else measure_noise(grey, valid)
    noise_sigma = left.level * (float(grey[::4, ::4].mean()) / 255 if left.kind == "speckle" else 1)
    if impulses:
        noise = Noise("saltpepper", impulses)
    elif stripes > noise_sigma:
        noise = Noise("stripes", stripes)
    return Prepared(image, build_pyramid(grey, valid), noise, noise_sigma)


def _fill(grey: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Paint over what is ignored with its surroundings: neither it nor its outline may match."""
    if valid.all() or min(grey.shape) < 2:
        return grey & valid
    half = (np.array(grey.shape[::-1]) + 1) // 2
    share, total = (
        cv2.resize(a, half, interpolation=cv2.INTER_AREA) for a in (valid, grey & valid)
    )
    coarse = _fill(cv2.divide(total, share, scale=255), (share > 32) * np.uint8(255))
    return cv2.copyTo(grey, valid, cv2.resize(coarse, grey.shape[::-1]))


def _stretch(grey: np.ndarray) -> np.ndarray:
    stride = max(1, int(np.sqrt(grey.size / 10_000)))
    sample = np.sort(grey[::stride, ::stride], axis=None, kind="stable")
    low, high = int(sample[len(sample) // 500]), int(sample[-1 - len(sample) // 500])
    if not 0 < high - low < FULL_CONTRAST:
        return grey
    gain = min(FULL_CONTRAST / (high - low), 8)
    table = np.clip(128 + (np.arange(256) - (low + high) / 2) * gain, 0, 255)
    return cv2.LUT(grey, np.rint(table).astype(np.uint8))
