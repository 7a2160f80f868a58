"""The pictures to train on."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.io.images import read_image
from tiepoint.io.pictures import SUFFIXES
from tiepoint.training.rgbd import DepthFrame, load_frames

LONG_SIDE = 1024
MIN_SIDE = 64
HELD_OUT = 10  # one picture in so many


@dataclass(frozen=True)
class Pictures:
    """uint8 RGB photos; pairs of pictures of one place that share a pixel grid; and frames of one
    sequence with depth. If `even`, each of these kinds gives as many pairs as the others."""

    photos: Sequence[np.ndarray]
    aligned: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    frames: Sequence[DepthFrame] = ()
    even: bool = False

    @property
    def checksum(self) -> str:
        """Of the pixels."""
        content = 0
        for pixels in (
            *self.photos,
            *(a for a, _ in self.aligned),
            *(f.pixels for f in self.frames),
        ):
            content = zlib.crc32(pixels.tobytes(), content)
        return f"{content:08x}"

    def split(self) -> tuple["Pictures", "Pictures"]:
        """To train on, and to validate on. A kind with too few to spare any serves for both."""

        def parts(items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
            held = items[HELD_OUT - 1 :: HELD_OUT]
            return [item for k, item in enumerate(items, 1) if k % HELD_OUT], held or items

        training, validation = (
            replace(self, photos=p, aligned=a, frames=f)
            for p, a, f in zip(*map(parts, (self.photos, self.aligned, self.frames)), strict=True)
        )
        return training, validation


def load_pictures(
    images: Path | None,
    aligned: Path | None,
    report: Callable[[str], None],
    rgbd: Path | None = None,
) -> Pictures:
    """Read the training pictures into memory. Those that cannot be used go to `report`."""

    def read(folder: Path) -> dict[Path, np.ndarray]:
        found = {}
        for path in sorted(folder.rglob("*")):
            try:
                if path.suffix.lower() in SUFFIXES:
                    found[path] = _read(path)
            except InputError as error:
                report(f"skipped: {error}")
        if not found:
            raise InputError(f"found no usable pictures in {folder}")
        return found

    if not (images or aligned or rgbd):
        raise InputError("there is nothing to train on: give images, aligned or rgbd")
    pairs = []
    ends = (
        {path.with_suffix(""): pixels for path, pixels in read(aligned).items()} if aligned else {}
    )
    for path, first in ends.items():
        if path.name.endswith("_a"):
            second = ends.get(path.with_name(f"{path.name[:-1]}b"))
            if second is None or second.shape != first.shape:
                raise InputError(f"{path} has no partner ending in _b of the same size")
            pairs.append((first, second))
    if aligned and not pairs:
        raise InputError(f"found no pairs named NAME_a and NAME_b in {aligned}")
    frames = load_frames(rgbd) if rgbd else []
    # In step with the lists that they come from, so that a picture is held out of all or none.
    spare = [first for first, _ in pairs] or [frame.pixels for frame in frames]
    return Pictures(list(read(images).values()) if images else spare, pairs, frames)


def _read(path: Path) -> np.ndarray:
    pixels = read_image(path).pixels
    if (scale := LONG_SIDE / max(pixels.shape)) < 1 and min(pixels.shape[:2]) * scale >= 1:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if min(pixels.shape[:2]) < MIN_SIDE:
        raise InputError(f"{path} is under {MIN_SIDE} px a side")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
