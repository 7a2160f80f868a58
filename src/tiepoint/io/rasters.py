"""TIFF, JPEG 2000 and deep colour, through GDAL: any number of bands, any sample type."""

import warnings
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import Decoded, both_valid, check_number, check_size, choose_bands
from tiepoint.io.tones import is_alpha

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def read_raster(path: Path, driver: str, band: int | None, page: int | None) -> Decoded:
    """The stored pixels. Naming the `driver` keeps GDAL from following links to other files."""
    name = str(path.absolute())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            with rasterio.open(name, driver=driver) as dataset:
                if page is None or not check_number("page", page, len(dataset.subdatasets) or 1):
                    return _read(dataset, band)
                name = dataset.subdatasets[page - 1]
            with rasterio.open(name, driver=driver) as dataset:
                return _read(dataset, band)
    except RasterioError as error:
        raise InputError(f"it is truncated or damaged ({error.__cause__ or error})") from error


def _read(dataset: rasterio.DatasetReader, band: int | None) -> Decoded:
    check_size(dataset.width, dataset.height)
    roles = list(dataset.colorinterp)
    if all(colour in roles for colour in _RGB):
        usual = [roles.index(colour) for colour in _RGB]
    else:
        usual = [i for i, role in enumerate(roles) if role != ColorInterp.alpha] or [0]
    indexes = [i + 1 for i in choose_bands(band, dataset.count, usual)]
    bands = np.moveaxis(dataset.read(indexes), 0, -1)

    valid = None
    flags = dataset.mask_flag_enums[indexes[0] - 1]
    if MaskFlags.all_valid not in flags and MaskFlags.alpha not in flags:
        masks = dataset.read_masks(indexes) > 0
        # One band of a real 8-bit colour often equals the nodata value; a deeper one never does.
        valid = (
            masks.any(0)
            if bands.dtype == np.uint8
            else masks[masks.any((1, 2))].all(0) & masks.any()
        )
    if ColorInterp.alpha in roles:
        alpha = dataset.read(roles.index(ColorInterp.alpha) + 1)
        valid = both_valid(valid, alpha > 0 if is_alpha(alpha) else None)
    if roles == [ColorInterp.palette] and bands.dtype == np.uint8:
        colours = dataset.colormap(1)
        bands = np.array([colours.get(i, (0, 0, 0))[:3] for i in range(256)], np.uint8)[
            bands[..., 0]
        ]
    elif dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES":
        bands = bands.max() - bands
    return Decoded(bands, valid)
