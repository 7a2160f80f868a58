"""A raster's own values on another grid, a tile at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window

from tiepoint.core.threads import parallel_map, thread_count
from tiepoint.io.tones import is_alpha
from tiepoint.registration.raster import Raster
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import window_around

# OpenCV's flag for each method, and the pixels that its kernel reaches from the nearest one.
METHODS = {
    "nearest": (cv2.INTER_NEAREST, 0),
    "linear": (cv2.INTER_LINEAR, 1),
    "cubic": (cv2.INTER_CUBIC, 2),
    "lanczos": (cv2.INTER_LANCZOS4, 4),
}
TILE = 512
MAX_WINDOW = 6 * TILE  # samples a side, should a tile reach towards a homography's horizon
_NATIVE = ("uint8", "uint16", "int16", "float32")


@dataclass(frozen=True, eq=False)
class Tile:
    """(C, H, W) `values` for a `window` of the output, and (H, W) whether each is `valid`."""

    window: Window
    values: np.ndarray
    valid: np.ndarray


def tile_windows(size: tuple[int, int]) -> list[Window]:
    """The windows that cover an image of (width, height), row by row."""
    starts = product(range(0, size[1], TILE), range(0, size[0], TILE))
    return [Window(x, y, min(TILE, size[0] - x), min(TILE, size[1] - y)) for y, x in starts]


def copied_tiles(raster: Raster) -> Iterator[Tile]:
    """The pixels as they are."""
    for window in tile_windows(raster.grid.size):
        with raster.reading() as dataset:
            tile = Tile(
                window, dataset.read(window=window), dataset.read_masks(1, window=window) > 0
            )
        yield tile


def resampled_tiles(raster: Raster, warp: Warp, method: str) -> Iterator[Tile]:
    """The raster on the fixed grid, in the order that reads it from top to bottom."""
    windows = tile_windows(warp.size)
    centres = np.array([(w.col_off + w.width / 2, w.row_off + w.height / 2) for w in windows])
    windows = [windows[i] for i in np.argsort(warp(centres)[:, 1], kind="stable")]
    batch = 4 * thread_count()
    for start in range(0, len(windows), batch):
        yield from parallel_map(
            lambda w: _resample(raster, warp, method, w), windows[start : start + batch]
        )


def _resample(raster: Raster, warp: Warp, method: str, window: Window) -> Tile:
    places = warp.on_grid(*(np.arange(*ends, dtype=float) for ends in window.toranges()[::-1]))
    width, height = raster.grid.size
    inside = (places[0] >= -0.5) & (places[0] < width - 0.5)
    inside &= (places[1] >= -0.5) & (places[1] < height - 0.5)
    with raster.reading() as dataset:
        dtype, nodata = dataset.read(1, window=Window(0, 0, 0, 0)).dtype, dataset.nodata
        fill = nodata if nodata is not None else np.nan if dtype.kind == "f" else 0
        values = np.full((dataset.count, *inside.shape), fill, dtype)
    if not inside.any():
        return Tile(window, values, inside)
    seen = places.reshape(2, -1) if inside.all() else places[:, inside]
    box = np.array([seen.min(1), seen.max(1)])
    y, x = np.unravel_index(inside.argmax(), inside.shape)
    slope = warp.slopes(np.array([[window.col_off + x, window.row_off + y]], float))[0]
    # Where the output is coarser, pixels are averaged first, or detail would alias.
    step = max(np.linalg.svd(slope)[1].min() + 0.05, np.ptp(box, axis=0).max() / MAX_WINDOW + 1)
    flag, reach = METHODS[method]
    found = window_around(box, raster.grid.size, step, reach + 1)
    assert found is not None
    bands, good = _read(raster, *found[:2], Resampling.average if reach else Resampling.nearest)
    to_raster = found[2]
    xs, ys = (
        np.where(inside, (places[k] - to_raster[k, 2]) / to_raster[k, k], 0).astype(np.float32)
        for k in (0, 1)
    )

    def nearest(array: np.ndarray) -> np.ndarray:
        if array.dtype.name not in _NATIVE:
            index = np.arange(array.size, dtype=np.float32).reshape(array.shape)
            return array.ravel()[nearest(index).astype(int)]
        return cv2.remap(array, xs, ys, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)

    valid = np.zeros_like(inside)
    for band, usable, out in zip(bands, good, values, strict=True):
        result, there = _interpolate(band, xs, ys, flag) if reach else nearest(band), inside
        # Next to a hole, or where it would pass for one, a pixel takes the nearest true value.
        doubtful = result == nodata if nodata is not None else np.zeros_like(inside)
        if not usable.all():
            there = inside & (nearest(usable.view(np.uint8)) > 0)
            kernel = np.ones((2 * reach + 1,) * 2, np.uint8)
            doubtful |= nearest(cv2.erode(usable.view(np.uint8), kernel)) == 0
        if reach and doubtful.any():
            np.copyto(result, nearest(band), where=doubtful)
        np.copyto(out, result, where=inside)
        valid |= there
    return Tile(window, values, valid)


def _read(
    raster: Raster, window: Window, shape: tuple[int, int], mixing: Resampling
) -> tuple[np.ndarray, np.ndarray]:
    """(C, H, W) values, and whether each is data."""
    with raster.reading() as dataset:
        bands = dataset.read(window=window, out_shape=shape, resampling=mixing)
        flags, roles = dataset.mask_flag_enums[0], dataset.colorinterp
        good = np.isfinite(bands)
        if MaskFlags.all_valid not in flags and MaskFlags.alpha not in flags:
            good &= dataset.read_masks(window=window, out_shape=shape) > 0
    if ColorInterp.alpha in roles and is_alpha(alpha := bands[roles.index(ColorInterp.alpha)]):
        good &= alpha > 0
    return bands, good


def _interpolate(band: np.ndarray, xs: np.ndarray, ys: np.ndarray, flag: int) -> np.ndarray:
    if band.dtype.name in _NATIVE:
        return cv2.remap(band, xs, ys, flag, borderMode=cv2.BORDER_REPLICATE)
    if band.dtype.kind == "c":
        real, imaginary = (
            _interpolate(part.copy(), xs, ys, flag) for part in (band.real, band.imag)
        )
        return (real + 1j * imaginary).astype(band.dtype)
    # OpenCV's weights sum to 1 only in float32, so what is interpolated is the step from a base.
    exact = band.astype(float)
    base = np.nan_to_num(np.median(exact[::8, ::8]), posinf=0, neginf=0)
    result = base + cv2.remap(exact - base, xs, ys, flag, borderMode=cv2.BORDER_REPLICATE)
    if band.dtype.kind == "f":
        return result
    limits = np.iinfo(band.dtype)
    return np.rint(result).clip(limits.min, np.nextafter(limits.max + 1.0, 0)).astype(band.dtype)
