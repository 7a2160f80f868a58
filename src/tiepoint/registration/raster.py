"""Any input as a rasterio dataset, read a window at a time."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import check_size
from tiepoint.io.exif import orientation_of, upright
from tiepoint.io.images import decode, source_named
from tiepoint.io.pictures import gdal_driver, stored_exif
from tiepoint.io.rasters import damage_named, open_dataset, open_page
from tiepoint.io.tones import is_alpha
from tiepoint.registration.grid import Grid

MAX_PIXELS = 2**36
CACHE_BYTES = 256 * 2**20
_WIDER = {"bool": "uint8", "float16": "float32"}  # what GDAL cannot hold
_RGB = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]


@dataclass(frozen=True, eq=False)
class Raster:
    """An open, upright `dataset`, to be used under `lock`."""

    dataset: Any
    grid: Grid
    name: str
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """The dataset, for one thread at a time, with its errors named."""
        with self.lock, damage_named(self.name):
            yield self.dataset


@contextmanager
def open_raster(source: Any, role: str, page: int | None = None) -> Iterator[Raster]:
    """Open a path, a PIL image or an (H, W[, C]) array. Only TIFF and JPEG 2000 stay on disk."""
    is_path = isinstance(source, str | os.PathLike)
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES), ExitStack() as stack:
        with source_named(source, role), damage_named():
            driver = gdal_driver(Path(source)) if is_path else None
            orientation = orientation_of(stored_exif(Path(source))) if is_path else 1
            if driver:
                dataset = stack.enter_context(open_page(Path(source), driver, page))
                if dataset.width * dataset.height > MAX_PIXELS:
                    raise InputError(f"it is over the limit of {MAX_PIXELS:,} pixels")
                grid = Grid.of(dataset)
                if orientation > 1 or driver in ("PNG", "PNM"):
                    dataset = stack.enter_context(_loaded(dataset, orientation))
        if not driver:
            dataset = stack.enter_context(_decoded(source, role, page))
        if not driver or orientation > 1:
            grid = Grid((dataset.width, dataset.height))
        if is_path and not driver and orientation == 1:
            grid = _world_file(Path(source)) or grid
        yield Raster(dataset, grid, repr(os.fspath(source)) if is_path else f"the {role}")


def _world_file(path: Path) -> Grid | None:
    """The georeferencing that files beside a JPEG give it."""
    try:
        with open_page(path, "JPEG", None) as dataset:
            return Grid.of(dataset)
    except rasterio.RasterioIOError:  # another format
        return None


def in_memory(bands: np.ndarray, valid: np.ndarray | None = None) -> Any:
    """A dataset of (C, H, W) `bands`, masked where (H, W) `valid` is false."""
    count, height, width = bands.shape
    dtype = _WIDER.get(bands.dtype.name, bands.dtype.name)
    dataset = open_dataset(
        "", "w+", driver="MEM", width=width, height=height, count=count, dtype=dtype
    )
    dataset.write(bands.astype(dtype, copy=False))
    if valid is not None and not valid.all():
        dataset.write_mask(valid)
    return dataset


def copy_metadata(source: Any, target: Any) -> None:
    """All that describes the values, and nothing that describes the grid."""
    target.colorinterp = source.colorinterp
    if source.colorinterp[0] == ColorInterp.palette:
        target.write_colormap(1, source.colormap(1))
    if source.nodata is not None:
        target.nodata = source.nodata
    target.scales, target.offsets = source.scales, source.offsets
    of_the_grid = ("STATISTICS_", "AREA_OR_POINT", "TIFFTAG_XRES", "TIFFTAG_YRES", "TIFFTAG_RESOL")
    for band in (0, *source.indexes):
        tags = {k: v for k, v in source.tags(band).items() if not k.startswith(of_the_grid)}
        target.update_tags(band, **{k: v for k, v in tags.items() if k not in ("bidx", "ns")})
    for band, text, unit in zip(source.indexes, source.descriptions, source.units, strict=True):
        target.set_band_description(band, text or "")
        target.set_band_unit(band, unit or "")


def _loaded(dataset: Any, orientation: int) -> Any:
    check_size(dataset.width, dataset.height)
    bands = upright(dataset.read().transpose(1, 2, 0), orientation).transpose(2, 0, 1)
    masked = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
    copy = in_memory(bands, upright(dataset.read_masks(1) > 0, orientation) if masked else None)
    copy_metadata(dataset, copy)
    return copy


def _decoded(source: Any, role: str, page: int | None) -> Any:
    transparent = False
    if isinstance(source, str | os.PathLike | PIL.Image.Image):
        decoded = decode(source, role, None, page)
        bands, valid = decoded.bands, decoded.valid
        if valid is not None and bands.dtype == np.uint8:  # as alpha, which PNG can hold too
            bands, valid, transparent = np.dstack([bands, valid * np.uint8(255)]), None, True
    else:
        decode(source, role, None, page)  # for its checks: it keeps only the bands to match on
        bands = np.atleast_3d(np.asarray(source))
        valid = (
            ~np.atleast_3d(np.ma.getmaskarray(source)).max(2) if np.ma.is_masked(source) else None
        )
    dataset, count = in_memory(bands.transpose(2, 0, 1), valid), bands.shape[2]
    roles = _RGB.copy() if count in (3, 4) else [ColorInterp.gray]
    if transparent or (count in (2, 4) and bands.dtype.kind != "c" and is_alpha(bands[..., -1])):
        roles.append(ColorInterp.alpha)
    dataset.colorinterp = roles + [ColorInterp.undefined] * (count - len(roles))
    return dataset
