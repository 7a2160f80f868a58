"""The one reader: whatever a user passes as an image or a mask, to a `Raster` or an `Image`."""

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
from tiepoint.io import pictures
from tiepoint.io.decoded import Decoded, both_valid, check_number, check_size
from tiepoint.io.exif import exif_camera
from tiepoint.io.raster import Raster
from tiepoint.io.tones import to_8bit

# Olympus, Panasonic, Fujifilm, Sigma, Minolta and early Canon. Others are found inside their TIFF.
_RAW_MARKS = (b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"FUJIFILM", b"FOVb", b"\0MRM", b"II\x1a\0")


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
    if mask is not None:
        valid = both_valid(valid, read_mask(mask, bands.shape[1], len(bands)))
    pixels = to_8bit(bands, valid, decoded.colour)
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
    """The samples to match on, of a whole image. `role` says what it is in messages."""
    with open_raster(source, role, page) as raster, source_named(source, role):
        check_size(*raster.size)
        return replace(raster.samples(band), camera=exif_camera(raster.content.exif, *raster.size))


def open_raster(source: Any, role: str, page: int | None = None) -> Raster:
    """A path, a PIL image or an (H, W[, C]) array; of a file, the image or stack that has `page`.

    Use it in a `with` block. TIFF and JPEG 2000 files stay on disk.
    """
    rasters = open_rasters(source, role, page)
    if page is None or sum(raster.content.pages for raster in rasters) == 1:
        return rasters[0]
    starts = np.cumsum([0, *(raster.content.pages for raster in rasters)])
    k = int(np.searchsorted(starts, page - 1, "right")) - 1
    return replace(rasters[k], page=int(page - 1 - starts[k]))


def open_rasters(source: Any, role: str, page: int | None = None) -> list[Raster]:
    """Every image of a TIFF file; or the one image of any other source, which is its `page`."""
    is_path = isinstance(source, str | os.PathLike)
    with source_named(source, role):
        if isinstance(source, PIL.Image.Image):
            rasters = [pictures.open_picture(source, page)]
        else:
            rasters = _open_file(Path(source), page) if is_path else [pictures.open_array(source)]
            if page is not None and not is_path:
                check_number("page", page, 1)
    name = repr(os.fspath(source)) if is_path else f"the {role}"
    return [replace(raster, name=name).turned_upright() for raster in rasters]


def _open_file(path: Path, page: int | None) -> list[Raster]:
    """By its content, whatever its name says."""
    head = pictures.file_head(path)
    if head.startswith(_RAW_MARKS) or head[4:12] == b"ftypcrx ":
        raise InputError(pictures.RAW)
    if head.startswith(pictures.TIFF_MARKS):
        from tiepoint.io.tiffs import open_tiff

        rasters = open_tiff(path)
    elif head.startswith(pictures.JPEG_2000_MARKS):
        from tiepoint.io.gdal import GdalPixels, open_with_gdal

        rasters = [open_with_gdal(GdalPixels(path, "JP2OpenJPEG"))]
    else:
        return [pictures.open_picture_file(path, head, page)]
    if page is not None:
        check_number("page", page, sum(raster.content.pages for raster in rasters))
    return rasters
