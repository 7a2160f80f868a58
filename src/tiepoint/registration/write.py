"""Writing tiles to a file or an array, with the source's description of its values."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.io.rasters import open_dataset
from tiepoint.registration.grid import Grid
from tiepoint.registration.raster import Raster, copy_metadata
from tiepoint.registration.resample import TILE, Tile

SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")
# Formats without georeferencing: their driver, sample types and band counts.
_PICTURES = {
    ".png": ("PNG", ("uint8", "uint16"), (1, 2, 3, 4)),
    ".jpg": ("JPEG", ("uint8",), (1, 3)),
    ".jpeg": ("JPEG", ("uint8",), (1, 3)),
}


def check_format(path: str | os.PathLike[str], raster: Raster, grid: Grid) -> None:
    """Refuse a format that would lose part of the raster, or of the grid's georeferencing."""
    if picture := _PICTURES.get(Path(path).suffix.lower()):
        driver, dtypes, counts = picture
        dataset = raster.dataset
        lost = None
        if grid != Grid(grid.size):
            lost = "georeferencing"
        elif dataset.dtypes[0] not in dtypes or dataset.count not in counts:
            lost = f"{dataset.count} bands of {dataset.dtypes[0]}"
        elif driver == "JPEG" and dataset.colorinterp[0] == ColorInterp.palette:
            lost = "a palette"
        if lost:
            raise InputError(f"cannot write {path}: {driver} cannot hold {lost}; name it .tif")


def write_tiles(
    path: str | os.PathLike[str],
    tiles: Iterable[Tile],
    raster: Raster,
    grid: Grid,
    progress: Callable[[float], None],
) -> None:
    """Write atomically, telling `progress` the share that is done."""
    source, picture = raster.dataset, _PICTURES.get(Path(path).suffix.lower())
    options = grid.profile | {"count": source.count, "dtype": source.dtypes[0]}
    options |= {"driver": "MEM"} if picture else _tiff_options(source)
    # Without nodata or alpha, only a mask can tell the empty margins from true zeros.
    flags = source.mask_flag_enums[0]
    masked = not picture and MaskFlags.nodata not in flags and MaskFlags.alpha not in flags
    done = 0
    # Side files would be left behind under the temporary name.
    with (
        atomic_path(path) as partial,
        rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_TIFF_INTERNAL_MASK=True),
    ):
        try:
            with open_dataset("" if picture else partial, "w+", **options) as target:
                copy_metadata(source, target)
                for tile in tiles:
                    target.write(tile.values, window=tile.window)
                    if masked:
                        target.write_mask(tile.valid, window=tile.window)
                    done += tile.valid.size
                    progress(done / (grid.size[0] * grid.size[1]))
                if picture:
                    quality = {"quality": 95} if picture[0] == "JPEG" else {"zlevel": 3}
                    rasterio.shutil.copy(target, partial, driver=picture[0], **quality)
            if not picture:
                _check_complete(partial)
        except (RasterioError, CPLE_BaseError) as error:
            raise OSError(str(error.__cause__ or error)) from error
    # What GDAL and QGIS noted about an earlier file of this name would override the new one's.
    for suffix in (".aux.xml", ".ovr", ".msk"):
        Path(f"{os.fspath(path)}{suffix}").unlink(missing_ok=True)


def _check_complete(path: Path) -> None:
    """GDAL writes the last blocks on closing, and does not raise if the disk is full by then."""
    with open_dataset(path, driver="GTiff") as written:
        for band in written.indexes:
            for (row, column), _ in written.block_windows(band):
                start, size = (
                    int(written.get_tag_item(f"BLOCK_{item}_{column}_{row}", "TIFF", band) or 0)
                    for item in ("OFFSET", "SIZE")
                )
                if not size or start + size > path.stat().st_size:
                    raise OSError("the file came out incomplete: is the disk full?")


def _tiff_options(source: Any) -> dict[str, Any]:
    options = {"driver": "GTiff", "interleave": "band", "bigtiff": "if_safer", "tiled": True}
    options |= {"blockxsize": TILE // 2, "blockysize": TILE // 2}
    if source.compression or source.driver != "GTiff":
        options |= {"compress": "deflate", "zlevel": 1, "num_threads": "all_cpus"}
        options["predictor"] = 2 if source.dtypes[0] in ("uint8", "uint16", "int16") else 1
    roles = source.colorinterp
    rgb = roles[:3] == (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
    if roles[0] != ColorInterp.palette:
        options["photometric"] = "rgb" if rgb else "minisblack"
    if roles[-1] == ColorInterp.alpha and len(roles) == (4 if rgb else 2):
        options["alpha"] = "yes"
    return options


def assemble(tiles: Iterable[Tile], size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The values (H, W, C) and validity (H, W) of a whole image of (width, height)."""
    values, valid = np.zeros(0), np.zeros(size[::-1], bool)
    for tile in tiles:
        if not values.size:
            values = np.empty((*valid.shape, len(tile.values)), tile.values.dtype)
        values[tile.window.toslices()] = tile.values.transpose(1, 2, 0)
        valid[tile.window.toslices()] = tile.valid
    return values, valid
