"""Whatever a user passes as an image or a mask, to an `Image`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from tiepoint.core.errors import InputError
from tiepoint.core.image import Image
from tiepoint.io.decoded import Decoded, both_valid, check_number, check_size, choose_bands
from tiepoint.io.pictures import read_file, read_picture
from tiepoint.io.tones import is_alpha, to_8bit


def read_image(
    source: Any, mask: Any = None, band: int | None = None, page: int | None = None
) -> Image:
    """Read a path, a PIL image or an (H, W[, C]) array. `band` and `page` count from 1.

    Transparent, nodata and non-finite pixels are masked, as are those where `mask` is zero.
    """
    return to_image(decode(source, "image", band, page), mask)


def to_image(decoded: Decoded, mask: Any = None) -> Image:
    """Stretch samples to 8 bits."""
    bands = np.abs(decoded.bands) if decoded.bands.dtype.kind == "c" else decoded.bands
    valid = decoded.valid
    if bands.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what only a long double can hold counts as infinite
            bands = bands.astype(float) if bands.itemsize > 8 else bands
        finite = np.isfinite(bands)
        if (filled := finite.any((0, 1))).any() and not filled.all():
            bands, finite = bands[..., filled], finite[..., filled]
        valid = both_valid(valid, finite.all(2))
    if mask is not None:
        valid = both_valid(valid, read_mask(mask, bands.shape[1], len(bands)))
    pixels = to_8bit(bands, valid)
    if pixels.flags.writeable and np.may_share_memory(pixels, decoded.bands):
        pixels = pixels.copy()  # the caller may go on to reuse its buffer
    return Image(pixels, _as_bytes(valid), decoded.camera)


def with_mask(image: Image, mask: Any) -> Image:
    """The image, ignoring also where `mask` is zero."""
    before = None if image.valid is None else image.valid > 0
    return replace(image, valid=_as_bytes(both_valid(before, read_mask(mask, *image.size))))


def _as_bytes(valid: np.ndarray | None) -> np.ndarray | None:
    return None if valid is None or valid.all() else np.ascontiguousarray(valid) * np.uint8(255)


def read_mask(source: Any, width: int, height: int) -> np.ndarray:
    """(H, W) bool: what to keep."""
    mask = decode(source, "mask", None, None)
    if mask.bands.shape[:2] != (height, width):
        rows, columns = mask.bands.shape[:2]
        raise InputError(f"the mask is {columns}×{rows} pixels, but its image is {width}×{height}")
    # Lossy compression leaves small values around the edges of what was zero.
    zero = mask.bands.max() / 2 if mask.lossy else 0
    keep = np.max(np.abs(mask.bands.astype(np.float32)) > zero, axis=2)
    return keep if mask.valid is None else keep & mask.valid


@contextmanager
def source_named(source: Any, role: str) -> Iterator[None]:
    """Say in the block's errors which input they are about."""
    name = f" {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else ""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read the {role}{name}: {' '.join(str(error).split())}") from error


def decode(source: Any, role: str, band: int | None, page: int | None) -> Decoded:
    """The samples of a path, a PIL image or an array."""
    with source_named(source, role):
        if isinstance(source, str | os.PathLike):
            return read_file(Path(source), band, page)
        if isinstance(source, PIL.Image.Image):
            return read_picture(source, band, page)
        if page is not None:
            check_number("page", page, 1)
        return _from_array(source, band)


def _from_array(source: Any, band: int | None) -> Decoded:
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"it is not an array of numbers ({error})") from error
    if array.dtype.kind not in "buifc" or array.ndim not in (2, 3):
        given = f"{array.dtype} of shape {array.shape}" if array.ndim else type(source).__name__
        raise InputError(
            f"expected a path, a PIL image, or numbers shaped H×W or H×W×C; got {given}"
        )
    array = np.atleast_3d(array)
    height, width, count = array.shape
    check_size(width, height if count else 0)
    if height <= 4 and count > 16:
        raise InputError(f"shape {array.shape} has its channels first; expected H×W×C")
    valid, usual = None, range(3 if count == 4 else count)
    if count in (2, 4) and array.dtype.kind != "c" and is_alpha(array[..., -1]):
        valid, usual = array[..., -1] > 0, range(count - 1)
    chosen = choose_bands(band, count, usual)
    if np.ma.isMaskedArray(source):
        valid = both_valid(
            valid, ~np.max(np.atleast_3d(np.ma.getmaskarray(source))[..., chosen], 2)
        )
    return Decoded(array if len(chosen) == count else array[..., chosen], valid)
