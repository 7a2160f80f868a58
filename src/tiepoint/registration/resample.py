"""A raster's own values on another grid, a tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from tiepoint.core.errors import InputError, check_choice
from tiepoint.io.grid import TILE, Grid, Window
from tiepoint.io.raster import CV_TYPES, Content, Raster
from tiepoint.io.write import Output, Tile
from tiepoint.registration.windows import window_around

# OpenCV's flag for each method, and the pixels that its kernel reaches from the nearest one.
METHODS = {
    "nearest": (cv2.INTER_NEAREST, 0),
    "linear": (cv2.INTER_LINEAR, 1),
    "cubic": (cv2.INTER_CUBIC, 2),
    "lanczos": (cv2.INTER_LANCZOS4, 4),
}
MAX_WINDOW = 6 * TILE  # samples a side, should a tile reach towards a homography's horizon
MAX_KEPT_PIXELS = 2**24  # up to this size, a stack's pages share one table of where to sample

# From an output's columns (W,) and rows (H,) to the (2, H, W) pixels of a raster that lie there.
Places = Callable[[np.ndarray, np.ndarray], np.ndarray]


def check_resampling(resampling: str) -> str:
    """`resampling`, if there is such a method."""
    return check_choice("resampling", resampling, ("auto", *METHODS))


def choose_method(resampling: str, raster: Raster, usual: str = "linear") -> str:
    """One of METHODS: that asked for; or for auto, nearest under a palette and else the `usual`."""
    labels = raster.content.palette is not None
    if check_resampling(resampling) == "auto":
        return "nearest" if labels else usual
    if labels and resampling != "nearest":
        raise InputError(
            f"{raster.name} has a palette, so only nearest resampling keeps its colours"
        )
    return resampling


@dataclass(frozen=True, eq=False)
class Sampling:
    """Where a tile's pixels come from: the raster's `window`, reduced by `factor`, at the (H, W)
    float32 columns `xs` and rows `ys`, wherever they are `inside` the raster."""

    window: Window
    factor: int
    xs: np.ndarray
    ys: np.ndarray
    inside: np.ndarray


def plan_sampling(
    places: Places, window: Window, size: tuple[int, int], method: str
) -> Sampling | None:
    """For a window of the output, from a raster of `size`; None if that does not reach there."""
    columns, rows = (
        window.x + np.arange(window.width * 1.0),
        window.y + np.arange(window.height * 1.0),
    )
    there = places(columns, rows)
    inside = (there[0] >= -0.5) & (there[0] < size[0] - 0.5)
    inside &= (there[1] >= -0.5) & (there[1] < size[1] - 0.5)
    if not inside.any():
        return None
    box = np.transpose([cv2.minMaxLoc(axis, inside.view(np.uint8))[:2] for axis in there])
    y, x = np.unravel_index(inside.argmax(), inside.shape)
    around = places(columns[x] + np.array([0, 8.0]), rows[y] + np.array([0, 8.0]))
    slope = np.nan_to_num(np.array([around[:, 0, 1], around[:, 1, 0]]) - around[:, 0, 0]) / 8
    # Where the output is coarser, pixels are averaged first, or detail would alias.
    step = max(np.linalg.svd(slope)[1].min() + 0.05, np.ptp(box, axis=0).max() / MAX_WINDOW + 1)
    found = window_around(box, size, step, METHODS[method][1] + 1)
    assert found is not None
    source, factor, to_raster = found
    xs, ys = local = np.zeros(there.shape, np.float32)
    np.subtract(there, to_raster[:2, 2, None, None], out=local, where=inside.all() or inside)
    local /= factor
    return Sampling(source, factor, xs, ys, inside)


def empty_tile(content: Content, window: Window) -> Tile:
    """A tile without data."""
    values = np.empty((len(content.bands), window.height, window.width), content.dtype)
    values[:] = content.fill[:, None, None]
    return Tile(values, np.zeros(values.shape[1:], bool))


def sample(raster: Raster, page: int, sampling: Sampling, method: str) -> Tile:
    """The values of a page, interpolated by one of METHODS."""
    flag, reach = METHODS[method]
    xs, ys, inside = sampling.xs, sampling.ys, sampling.inside
    bands, good = raster.read(sampling.window, page, None, sampling.factor, average=reach > 0)

    def nearest(array: np.ndarray) -> np.ndarray:
        if array.dtype.name not in CV_TYPES:
            index = np.arange(array.size, dtype=np.float32).reshape(array.shape)
            return array.ravel()[nearest(index).astype(int)]
        return cv2.remap(array, xs, ys, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)

    tile = empty_tile(raster.content, Window(0, 0, *inside.shape[::-1]))
    for k, (band, described) in enumerate(zip(bands, raster.content.bands, strict=True)):
        result, there = _interpolate(band, xs, ys, flag) if reach else nearest(band), inside
        # Next to a hole, or where it would pass for one, a pixel takes the nearest true value.
        doubtful = np.zeros_like(inside) if described.nodata is None else result == described.nodata
        if good is not None and not good[k].all():
            usable = good[k].view(np.uint8)
            there = inside & (nearest(usable) > 0)
            doubtful |= nearest(cv2.erode(usable, np.ones((2 * reach + 1,) * 2, np.uint8))) == 0
        if reach and doubtful.any():
            np.copyto(result, nearest(band), where=doubtful)
        np.copyto(tile.values[k], result, where=inside)
        tile.valid[:] |= there
    return tile


def one_page(raster: Raster) -> Content:
    """The content of a single page of a raster."""
    content = raster.content
    return content if content.pages == 1 else replace(content, axes="", shape=(), metadata={})


def resampled(raster: Raster, grid: Grid, places: Places, method: str) -> Output:
    """A raster on another grid: the page that was asked for, or else all."""
    content = raster.content if raster.page is None else one_page(raster)

    def plan(window: Window) -> Sampling | None:
        return plan_sampling(places, window, raster.size, method)

    shared = content.pages > 1 and grid.size[0] * grid.size[1] <= MAX_KEPT_PIXELS
    planned = cache(plan) if shared else plan

    def render(page: int, window: Window) -> Tile:
        if sampling := planned(window):
            return sample(raster, raster.page or page, sampling, method)
        return empty_tile(content, window)

    def order(windows: list[Window]) -> list[Window]:
        centres = (np.array([[w.x + w.width / 2], [w.y + w.height / 2]]) for w in windows)
        rows = [places(*centre)[1, 0, 0] for centre in centres]
        return [windows[i] for i in np.argsort(rows, kind="stable")]

    return Output(grid, content, render, order, labels=method == "nearest")


def relabelled(raster: Raster, grid: Grid, labels: bool) -> Output:
    """A raster's pixels as they are, under other georeferencing."""

    def render(page: int, window: Window) -> Tile:
        values, good = raster.read(window, raster.page or page)
        return Tile(values, np.ones(values.shape[1:], bool) if good is None else good.any(0))

    content = raster.content if raster.page is None else one_page(raster)
    return Output(grid, content, render, labels=labels, resampled=False)


def _interpolate(band: np.ndarray, xs: np.ndarray, ys: np.ndarray, flag: int) -> np.ndarray:
    if band.dtype.name in CV_TYPES:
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
