"""What is done to a pair before it is matched: noise, rotation, or a scale gap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.image import Image
from tiepoint.core.transforms import affine
from tiepoint.evaluation.pairs import Case

NOISES = ("gaussian", "speckle", "saltpepper", "photon", "stripes")
LEVELS = dict.fromkeys(NOISES, (1e-3, 1.0)) | {"rotate": (-360.0, 360.0), "scale": (1.0, 16.0)}
RISING = (0.05, 0.1, 0.2, 0.4)


@dataclass(frozen=True)
class Condition:
    """A `level` is a noise's deviation on a 0-1 scale, the share of pixels hit for saltpepper,
    degrees, or the ratio of the scales. Rotation without one is by a random angle."""

    kind: str
    level: float | None = None

    def __str__(self) -> str:
        return self.kind if self.level is None else f"{self.kind}:{self.level:g}"

    def apply(
        self, case: Case, rng: np.random.Generator, backdrop: Callable[[], Image | None]
    ) -> Case:
        """Noise is added to both images. Only the second is turned, or shrunk into `backdrop()`."""
        if self.kind == "rotate":
            return _pinhole(case).rolled(
                1, rng.uniform(0, 360) if self.level is None else self.level
            )
        if self.level is None:
            return case
        if self.kind == "scale":
            return _shrunk(case, self.level, backdrop(), rng)
        first, second = (
            replace(image, pixels=add_noise(image.pixels, self.kind, self.level, rng))
            for image in case.images
        )
        return replace(case, images=(first, second))


def read_conditions(words: Sequence[str]) -> list[Condition]:
    """A bare number is another level of the kind before it; a bare noise has four rising levels."""
    found: list[Condition] = []
    for word in words:
        kind, _, level = word.strip().lower().partition(":")
        if found and kind[:1] in tuple("0123456789.-"):
            kind, level = found[-1].kind, kind
        if not level and kind in ("clean", "rotate"):
            found.append(Condition(kind))
        elif not level and kind in NOISES:
            found += [Condition(kind, rising) for rising in RISING]
        elif kind not in LEVELS:
            raise InputError(f"unknown condition {word!r}; choose from clean, {', '.join(LEVELS)}")
        else:
            found.append(Condition(kind, _level(word, level, *LEVELS[kind])))
    return list(dict.fromkeys(found))


def _level(word: str, text: str, low: float, high: float) -> float:
    fault = InputError(
        f"the condition {word!r} needs a level from {low:g} to {high:g} after a colon"
    )
    try:
        level = float(text)
    except ValueError as error:
        raise fault from error
    if not low <= level <= high:
        raise fault
    return level


def add_noise(pixels: np.ndarray, kind: str, level: float, rng: np.random.Generator) -> np.ndarray:
    """uint8 `pixels` under one of NOISES. Photon noise has the deviation `level` at mid-grey."""
    tones = pixels / np.float32(255)
    if kind == "saltpepper":
        draw = rng.random(pixels.shape[:2])
        tones[draw < level], tones[draw < level / 2] = 1, 0
    elif kind == "photon":
        tones = rng.poisson(tones * (0.5 / level**2)) * (2 * level**2)
    elif kind == "stripes":
        tones = (tones.swapaxes(1, -1) + level * rng.standard_normal(pixels.shape[1])).swapaxes(
            1, -1
        )
    else:
        tones += (
            level
            * rng.standard_normal(pixels.shape, np.float32)
            * (tones if kind == "speckle" else 1)
        )
    return np.rint(tones.clip(0, 1) * 255).astype(np.uint8, order="C")


def _pinhole(case: Case) -> Case:
    """With the second image undistorted, since a lens's distortion does not turn with a picture."""
    camera, image = case.truth.camera1, case.images[1]
    if camera is None or camera.model == "pinhole":
        return case
    grid = np.mgrid[: image.size[1], : image.size[0]][::-1].transpose(1, 2, 0)
    x, y = (
        camera.distort(grid.reshape(-1, 2))
        .reshape(grid.shape)
        .transpose(2, 0, 1)
        .astype(np.float32, order="C")
    )
    valid = None if image.valid is None else cv2.remap(image.valid, x, y, cv2.INTER_NEAREST)
    truth = replace(case.truth, camera1=replace(camera, distortion=(), model="pinhole"))
    return Case(
        (case.images[0], Image(cv2.remap(image.pixels, x, y, cv2.INTER_CUBIC), valid)), truth
    )


def _shrunk(case: Case, factor: float, backdrop: Image | None, rng: np.random.Generator) -> Case:
    size, case = case.images[1].size, case.resized(1, 1 / factor)
    small = case.images[1]
    x, y = (int(rng.integers(room + 1)) for room in np.subtract(size, small.size))
    behind = np.full((1, 1), 128, np.uint8) if backdrop is None else backdrop.pixels
    canvas = np.atleast_3d(cv2.resize(behind, size, interpolation=cv2.INTER_AREA))
    canvas = np.broadcast_to(canvas, (*canvas.shape[:2], 3)).copy()
    window = np.s_[y : y + small.size[1], x : x + small.size[0]]
    np.copyto(
        canvas[window],
        np.atleast_3d(small.pixels),
        where=True if small.valid is None else small.valid[..., None] > 0,
    )
    return case.mapped(1, affine(np.eye(2), np.array([x, y])), Image(canvas))
