"""Parts of a raster, at any scale, as images to match."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from rasterio.windows import Window

from tiepoint.core.image import Image
from tiepoint.core.transforms import affine, corners
from tiepoint.core.view import build_pyramid, render
from tiepoint.io.decoded import both_valid, check_number
from tiepoint.io.images import read_mask, to_image
from tiepoint.io.rasters import read_bands
from tiepoint.registration.raster import Raster


def window_around(
    points: np.ndarray, size: tuple[int, int], step: float, margin: float = 0
) -> tuple[Window, tuple[int, int], np.ndarray] | None:
    """The window that holds (N, 2) `points`, to be read at about one sample per `step` pixels.

    Returns it, the (rows, columns) to read, and the 3×3 map from those to the raster's pixels; or
    None if it is off the raster. A sample is a whole number of pixels wherever the raster allows.
    """
    factor = max(1, int(step))
    low = np.floor((points.min(0) + 0.5) / factor - margin) * factor
    high = np.ceil((points.max(0) + 0.5) / factor + margin) * factor
    low, high = (np.clip(end, 0, size).astype(int) for end in (low, high))
    if (high <= low).any():
        return None
    columns, rows = counts = -(-(high - low) // factor)
    steps = (high - low) / counts
    to_raster = affine(np.diag(steps), low + (steps - 1) / 2)
    return Window(*low.tolist(), *(high - low).tolist()), (int(rows), int(columns)), to_raster


@dataclass(frozen=True, eq=False)
class Cutout:
    """An `image`, and the affine 3×3 map from its pixels to those of its raster."""

    image: Image
    to_raster: np.ndarray

    def straightened(self, linear: np.ndarray) -> "Cutout":
        """Resampled, in grey, under the 2×2 map `linear` from the raster's pixels."""
        pixels = self.image.pixels
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.ndim == 3 else pixels
        view = render(
            build_pyramid(grey, self.image.valid),
            linear @ self.to_raster[:2, :2],
            corners(self.image.size),
        )
        return Cutout(Image(view.pixels, view.valid), self.to_raster @ view.to_image)


class Source:
    """A raster with the band to match on, and the user's mask."""

    def __init__(self, raster: Raster, band: int | None, mask: Any) -> None:
        if band is not None:
            check_number("band", band, raster.dataset.count)
        self.raster, self.band, self.size = raster, band, raster.grid.size
        self.keep = None if mask is None else read_mask(mask, *self.size)

    def cut(self, points: np.ndarray, step: float, margin: float = 0) -> Cutout | None:
        """The `window_around` (N, 2) `points`, stretched to 8 bits."""
        if (found := window_around(points, self.size, step, margin)) is None:
            return None
        window, shape, to_raster = found
        with self.raster.reading() as dataset:
            decoded = read_bands(dataset, self.band, window, shape)
        if self.keep is not None:
            kept = cv2.resize(
                self.keep[window.toslices()] * np.uint8(255),
                shape[::-1],
                interpolation=cv2.INTER_AREA,
            )
            decoded = replace(decoded, valid=both_valid(decoded.valid, kept == 255))
        return Cutout(to_image(decoded), to_raster)

    def overview(self, area: float, region: np.ndarray | None = None) -> Cutout | None:
        """The box around the points `region`, or everything, in at most `area` pixels."""
        whole = corners(self.size)
        region = whole if region is None else region.clip(whole[0], whole[2])
        return self.cut(region, np.ceil(np.sqrt(np.ptp(region, axis=0).prod() / area)))
