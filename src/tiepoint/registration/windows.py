"""Parts of a raster, at any scale, as images to match."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.image import Image, ImageLike
from tiepoint.core.transforms import affine, corners
from tiepoint.core.view import build_pyramid, render
from tiepoint.io.decoded import Decoded, both_valid
from tiepoint.io.grid import Window
from tiepoint.io.images import read_mask, to_image
from tiepoint.io.raster import Raster, reduced


def window_around(
    points: np.ndarray, size: tuple[int, int], step: float, margin: float = 0
) -> tuple[Window, int, np.ndarray] | None:
    """The window that holds (N, 2) `points`, to be read at about one sample per `step` pixels.

    Returns it, the whole number of pixels a side of a sample, and the 3×3 map from samples to the
    raster's pixels; or None if it is off the raster. `margin` is in samples.
    """
    factor = max(1, int(step))
    low = np.floor((points.min(0) + 0.5) / factor - margin) * factor
    high = np.ceil((points.max(0) + 0.5) / factor + margin) * factor
    low, high = (np.clip(end, 0, size).astype(int) for end in (low, high))
    if (high <= low).any():
        return None
    to_raster = affine(factor * np.eye(2), low + (factor - 1) / 2)
    return Window(*low.tolist(), *(high - low).tolist()), factor, to_raster


@dataclass(frozen=True, eq=False)
class Cutout:
    """An `image`, and the affine 3×3 map from its pixels to those of its raster."""

    image: Image
    to_raster: np.ndarray

    def mirrored(self) -> Cutout:
        """Flipped left to right."""
        pixels, valid = self.image.pixels, self.image.valid
        image = Image(cv2.flip(pixels, 1), None if valid is None else cv2.flip(valid, 1))
        flip = affine(np.diag([-1.0, 1]), np.array([self.image.size[0] - 1, 0]))
        return Cutout(image, self.to_raster @ flip)

    def straightened(self, linear: np.ndarray) -> Cutout:
        """Resampled, in grey, under the 2×2 map `linear` from the raster's pixels."""
        pixels = self.image.pixels
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
        view = render(
            build_pyramid(grey, self.image.valid),
            linear @ self.to_raster[:2, :2],
            corners(self.image.size),
        )
        return Cutout(Image(view.pixels, view.valid), self.to_raster @ view.to_image)


def _mean(planes: Iterator[Decoded]) -> Decoded:
    """Of those that have the first one's bands."""
    first = next(planes)
    total, valid, count = first.bands, first.valid, 1
    for plane in planes:
        if plane.bands.shape == total.shape:
            total = np.add(total, plane.bands, dtype=np.result_type(total, np.float32))
            valid, count = both_valid(valid, plane.valid), count + 1
    return first if count == 1 else replace(first, bands=total / count, valid=valid)


class Source:
    """A raster with the band to match on, and the user's mask.

    Of a stack, the mean of the `planes` with these indices is matched; None is the page asked for.
    """

    def __init__(
        self,
        raster: Raster,
        band: int | None,
        mask: ImageLike | None,
        planes: Sequence[int | None] = (None,),
    ) -> None:
        raster.selection(band)  # checks the band
        self.raster, self.band, self.planes, self.size = raster, band, planes, raster.size
        self.keep = None if mask is None else read_mask(mask, *self.size)

    def samples(self, window: Window, factor: int) -> Decoded:
        """The values to match on in a window, reduced by `factor`."""
        decoded = _mean(self.raster.samples(self.band, window, factor, k) for k in self.planes)
        if self.keep is None:
            return decoded
        kept = reduced(self.keep[window.slices] * np.uint8(255), None, factor, True)[0]
        return replace(decoded, valid=both_valid(decoded.valid, kept == 255))

    def cut(self, points: np.ndarray, step: float, margin: float = 0) -> Cutout | None:
        """The `window_around` (N, 2) `points`, stretched to 8 bits."""
        found = window_around(points, self.size, step, margin)
        return found and Cutout(to_image(self.samples(*found[:2])), found[2])

    def overview(self, area: float, region: np.ndarray | None = None) -> Cutout | None:
        """The box around the points `region`, or everything, in at most `area` pixels."""
        whole = corners(self.size)
        region = whole if region is None else region.clip(whole[0], whole[2])
        return self.cut(region, np.ceil(np.sqrt(np.ptp(region, axis=0).prod() / area)))
