"""An image as it was read, and what is known about its noise."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from tiepoint.core.camera import Camera
from tiepoint.core.options import Array, FilePath, Matrix

type ImageLike = FilePath | Array | PIL.Image.Image
type CameraLike = Camera | FilePath | Matrix


@dataclass(frozen=True, eq=False)
class Image:
    """`pixels` is upright uint8, (H, W) or RGB (H, W, 3). `valid` is (H, W) uint8, 255 to use and 0
    to ignore, or None to use all. `camera` is what EXIF implies, if anything."""

    pixels: np.ndarray
    valid: np.ndarray | None = None
    camera: Camera | None = None

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.pixels.shape[1], self.pixels.shape[0]


@dataclass(frozen=True)
class Noise:
    """The dominant noise of an image.

    `kind` is none, gaussian, photon, speckle, correlated, stripes or saltpepper. `level` is the
    share of pixels hit for saltpepper, the deviation relative to the signal for speckle, and
    otherwise the deviation on a 0-1 intensity scale.
    """

    kind: str
    level: float
