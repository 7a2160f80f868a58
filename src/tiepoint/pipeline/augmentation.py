"""Augmentation: either image under an invertible linear map, and what that does to the geometry."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.image import Image, ImageLike
from tiepoint.core.options import Matrix
from tiepoint.core.transforms import affine, corners, turn
from tiepoint.io.images import read_image

MAX_STRETCH = 8.0
MAX_PIXELS = 2**30
EXPECTED = "flip, turn:DEGREES, scale:FACTOR, shear:SLOPE, or a pair of 2×2 matrices"


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The 2×2 `maps` of image 0 and of image 1."""

    name: str
    maps: tuple[np.ndarray, np.ndarray]


def read_augmentations(given: Any) -> list[Augmentation]:
    """From names joined by commas, or a list of names and of pairs of matrices."""
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple):
        raise InputError(f"augment takes a list of: {EXPECTED}")
    return [read_augmentation(part, f"map{k}") for k, part in enumerate(parts, 1)]


def read_augmentation(given: Any, name: str = "map") -> Augmentation:
    """From a pair of matrices or a name. A name ending in 0 or 1, as turn1:30, is for one image."""
    try:
        if isinstance(given, str):
            name = given.strip().lower()
            [(kind, side, value)] = re.findall(r"^(flip|turn|scale|shear)([01]?)(?::(.+))?$", name)
            linear = (
                np.diag([-1.0, 1]) if kind == "flip" and not value else _linear(kind, float(value))
            )
            given = [linear if side in ("", k) else np.eye(2) for k in "01"]
        maps = np.array(given, float).reshape(2, 2, 2)
        stretches = np.linalg.svd(maps, compute_uv=False)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"unknown augmentation {given!r}; expected {EXPECTED}") from error
    if not 1 / MAX_STRETCH <= stretches.min() <= stretches.max() <= MAX_STRETCH:
        raise InputError(
            f"the augmentation {name} must stretch by 1/{MAX_STRETCH:g} to {MAX_STRETCH:g}"
        )
    return Augmentation(name, (maps[0], maps[1]))


def _linear(kind: str, value: float) -> np.ndarray:
    if not np.isfinite(value):
        raise ValueError(value)
    return {
        "turn": turn(np.radians(value)),
        "scale": value * np.eye(2),
        "shear": np.array([[1, value], [0, 1]]),
    }[kind]


@dataclass(frozen=True, eq=False)
class AugmentedPair:
    """uint8 images on canvases that hold them whole, and masks that are zero on empty canvas.

    `A0` and `A1` are the affine 3×3 maps from the original pixels to these.
    """

    image0: np.ndarray
    image1: np.ndarray
    mask0: np.ndarray
    mask1: np.ndarray
    A0: np.ndarray
    A1: np.ndarray

    def F(self, original: np.ndarray) -> np.ndarray:
        """The fundamental matrix of these images, from that of the originals: A1⁻ᵀ F A0⁻¹."""
        return np.linalg.inv(self.A1).T @ original @ np.linalg.inv(self.A0)

    def H(self, original: np.ndarray) -> np.ndarray:
        """The homography between these images, from that of the originals: A1 H A0⁻¹."""
        return self.A1 @ original @ np.linalg.inv(self.A0)


def augment(
    image0: ImageLike, image1: ImageLike, augmentation: str | Sequence[Matrix]
) -> AugmentedPair:
    """A new pair from two images, whose labels follow from those of the old one.

    `augmentation` is flip, turn:DEGREES, scale:FACTOR or shear:SLOPE for both images; the same with
    0 or 1 before the colon, as turn1:30, for one; or a pair of invertible 2×2 matrices.
    """
    return augment_images(read_image(image0), read_image(image1), read_augmentation(augmentation))


def augment_images(first: Image, second: Image, augmentation: Augmentation) -> AugmentedPair:
    """`augment`, for images that have been read."""
    parts = []
    for image, linear in zip((first, second), augmentation.maps, strict=True):
        A, size = onto_canvas(affine(linear), image.size)
        valid = np.full(image.size[::-1], 255, np.uint8) if image.valid is None else image.valid
        parts.append(
            (
                warp(image.pixels, A, size),
                cv2.warpAffine(valid, A[:2], size, flags=cv2.INTER_NEAREST),
                A,
            )
        )
    return AugmentedPair(*(part for both in zip(*parts, strict=True) for part in both))


def onto_canvas(A: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, tuple[int, int]]:
    """The affine map `A`, shifted so that an image of `size` just fits a canvas; and its size."""
    mapped = corners(size) @ A[:2, :2].T
    width, height = np.ceil(np.ptp(mapped, axis=0) - 1e-6).astype(int).tolist()
    if width * height > MAX_PIXELS:
        raise InputError(f"the augmented image would have over {MAX_PIXELS:,} pixels")
    return affine(A[:2, :2], -0.5 - mapped.min(0)), (width, height)


def warp(pixels: np.ndarray, H: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`pixels` under `H` on a black canvas, blurred first if it shrinks them."""
    if (step := 1 / np.linalg.svd(H[:2, :2] / H[2, 2], compute_uv=False).min()) > 1.25:
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 * np.sqrt(step**2 - 1))
    return cv2.warpPerspective(pixels, H, size, flags=cv2.INTER_CUBIC)
