"""TIFF, JPEG 2000 and deep colour, through GDAL: any number of bands, any sample type."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import Decoded, both_valid, check_number, check_size, choose_bands
from tiepoint.io.tones import is_alpha

_warnings_lock = threading.Lock()  # the filters are global
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def open_dataset(name: str | Path, mode: str = "r", **options: Any) -> Any:
    """`rasterio.open`, without its warning about pictures that are not maps."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(name, mode, **options)


def open_page(path: Path, driver: str, page: int | None) -> Any:
    """Naming the `driver` keeps GDAL from following links to other files."""
    dataset = open_dataset(str(path.absolute()), driver=driver)
    if page is None or not check_number("page", page, len(dataset.subdatasets) or 1):
        return dataset
    with dataset:
        return open_dataset(dataset.subdatasets[page - 1], driver=driver)


@contextmanager
def damage_named(subject: str = "it") -> Iterator[None]:
    """Turn GDAL's errors in the block into ours."""
    try:
        yield
    except RasterioError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"{subject} is truncated or damaged ({cause})") from error


def read_raster(path: Path, driver: str, band: int | None, page: int | None) -> Decoded:
    """The stored pixels."""
    with damage_named(), open_page(path, driver, page) as dataset:
        check_size(dataset.width, dataset.height)
        return read_bands(dataset, band)


def read_bands(
    dataset: Any, band: int | None, window: Any = None, shape: tuple[int, int] | None = None
) -> Decoded:
    """The bands to match on, in a rasterio `window`, averaged down to `shape` (rows, columns)."""
    roles = list(dataset.colorinterp)
    if all(colour in roles for colour in _RGB):
        usual = [roles.index(colour) for colour in _RGB]
    else:
        usual = [i for i, role in enumerate(roles) if role != ColorInterp.alpha] or [0]
    indexes = [i + 1 for i in choose_bands(band, dataset.count, usual)]
    part = {"window": window, "out_shape": shape}
    mixing = Resampling.nearest if ColorInterp.palette in roles else Resampling.average
    bands = np.moveaxis(dataset.read(indexes, resampling=mixing, **part), 0, -1)

    valid = None
    flags = dataset.mask_flag_enums[indexes[0] - 1]
    if MaskFlags.all_valid not in flags and MaskFlags.alpha not in flags:
        masks = dataset.read_masks(indexes, **part) > 0
        # One band of a real 8-bit colour often equals the nodata value; a deeper one never does.
        valid = (
            masks.any(0)
            if bands.dtype == np.uint8
            else masks[masks.any((1, 2))].all(0) & masks.any()
        )
    if ColorInterp.alpha in roles:
        alpha = dataset.read(roles.index(ColorInterp.alpha) + 1, **part)
        valid = both_valid(valid, alpha > 0 if is_alpha(alpha) else None)
    if roles == [ColorInterp.palette] and bands.dtype == np.uint8:
        colours = dataset.colormap(1)
        bands = np.array([colours.get(i, (0, 0, 0))[:3] for i in range(256)], np.uint8)[
            bands[..., 0]
        ]
    elif dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES":
        bands = bands.max() - bands
    return Decoded(bands, valid)
