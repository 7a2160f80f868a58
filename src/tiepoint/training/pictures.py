"""The pictures to train on."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.io.images import read_image
from tiepoint.io.pictures import SUFFIXES
from tiepoint.training.multiview import PosedScene, RenderedScenes, Views

LONG_SIDE = 1024
MIN_SIDE = 64
HELD_OUT = 10  # one picture or scene in so many


@dataclass(frozen=True)
class Pictures:
    """uint8 RGB `photos`; `aligned` pairs of pictures of one place on one pixel grid; real `scenes`
    and `rendered` ones, from several viewpoints. `shares` says how many pairs each of the four
    gives. Scenes whose names fit a pattern in `aside` are the ones to validate on."""

    photos: Sequence[np.ndarray]
    aligned: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    scenes: Sequence[Views] = ()
    rendered: RenderedScenes = RenderedScenes()  # noqa: RUF009
    shares: tuple[float, float, float, float] = (1, 1, 1, 1)
    aside: tuple[str, ...] = ()

    @property
    def mix(self) -> list[float]:
        """`shares`, with 0 for a source that is missing."""
        sources = self.photos, self.aligned, self.scenes, self.rendered
        return [share * bool(source) for share, source in zip(self.shares, sources, strict=True)]

    @cached_property
    def checksum(self) -> str:
        """Of the pixels, their truth, and how they are used."""
        content = zlib.crc32(repr((self.mix, self.aside, len(self.rendered))).encode())
        groups = [self.photos, *self.aligned]
        for scene in (*self.scenes, *(self.rendered[k] for k in range(bool(self.rendered)))):
            if isinstance(scene, PosedScene):
                groups.append([*scene.pixels, *scene.depths, scene.K, scene.poses])
            else:
                groups.append([*scene.pixels, *scene.ties.values()])
        for group in groups:
            for values in group:
                content = zlib.crc32(np.ascontiguousarray(values), content)
        return f"{content:08x}"

    def split(self) -> tuple[Pictures, Pictures]:
        """To train on, and to validate on. A kind with too few to spare any serves for both."""

        def parts(items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
            held = items[HELD_OUT - 1 :: HELD_OUT]
            return [item for k, item in enumerate(items, 1) if k % HELD_OUT], held or items

        scenes = parts(self.scenes)
        if held := [s for s in self.scenes if any(fnmatch(s.name, p) for p in self.aside)]:
            scenes = [scene for scene in self.scenes if scene not in held], held
        kinds = parts(self.photos), parts(self.aligned), scenes, parts(self.rendered.paths)
        training, validation = (
            replace(self, photos=p, aligned=a, scenes=s, rendered=RenderedScenes(r))
            for p, a, s, r in zip(*kinds, strict=True)
        )
        return training, validation


def read_folder(
    folder: Path, report: Callable[[str], None], long_side: int = LONG_SIDE
) -> dict[Path, np.ndarray]:
    """The pictures in a folder and its subfolders. Those that cannot be used go to `report`."""
    found = {}
    for path in sorted(folder.rglob("*")):
        try:
            if path.suffix.lower() in SUFFIXES:
                found[path] = read_picture(path, long_side)
        except InputError as error:
            report(f"skipped: {error}")
    if not found:
        raise InputError(f"found no usable pictures in {folder}")
    return found


def load_pictures(
    images: Path | None,
    aligned: Path | None,
    report: Callable[[str], None],
    scenes: Sequence[Views] = (),
) -> Pictures:
    """Read the training pictures into memory. Those that cannot be used go to `report`."""
    if not (images or aligned or scenes):
        raise InputError("there is nothing to train on: give images, aligned, scenes or rgbd")
    pairs = []
    read = read_folder(aligned, report) if aligned else {}
    ends = {path.with_suffix(""): pixels for path, pixels in read.items()}
    for path, first in ends.items():
        if path.name.endswith("_a"):
            second = ends.get(path.with_name(f"{path.name[:-1]}b"))
            if second is None or second.shape != first.shape:
                raise InputError(f"{path} has no partner ending in _b of the same size")
            pairs.append((first, second))
    if aligned and not pairs:
        raise InputError(f"found no pairs named NAME_a and NAME_b in {aligned}")
    if images:
        return Pictures(list(read_folder(images, report).values()), pairs, scenes)
    # In step with the lists that they come from, so that a picture is held out of all or none.
    spare = [first for first, _ in pairs]
    spare = spare or [cv2.cvtColor(scene.pixels[0], cv2.COLOR_GRAY2RGB) for scene in scenes]
    return Pictures(spare, pairs, scenes, shares=(1 if pairs else 0.2, 1, 1, 1))


def read_picture(path: Path, long_side: int = LONG_SIDE) -> np.ndarray:
    """As uint8 RGB, reduced to `long_side`."""
    pixels = read_image(path).pixels
    if (scale := long_side / max(pixels.shape)) < 1 and min(pixels.shape[:2]) * scale >= 1:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if min(pixels.shape[:2]) < MIN_SIDE:
        raise InputError(f"{path} is under {MIN_SIDE} px a side")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
