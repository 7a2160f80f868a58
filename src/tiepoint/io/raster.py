"""An opened image of any kind: what it holds, and its stored values a window at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Protocol

import cv2
import numpy as np
from PIL.Image import Exif

from tiepoint.core.transforms import transform
from tiepoint.io.decoded import Decoded, both_valid, check_number, choose_bands
from tiepoint.io.exif import orientation_of, stored_size, to_stored, upright
from tiepoint.io.grid import Grid, Window, tile_windows

RGB = ("red", "green", "blue")
CV_TYPES = ("uint8", "uint16", "int16", "float32")  # what OpenCV resamples as it is
CHUNK = (8192, 512)  # the (width, height) read at a time, where a window is being reduced


@dataclass(frozen=True)
class Band:
    """What the values of one band mean. `role` is one of GDAL's colour interpretations."""

    role: str = "undefined"
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    name: str = ""
    unit: str = ""
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Content:
    """All that describes an image's values, and that stays true when they move to another grid.

    Every page has these `bands`, of one `dtype`. `alpha` is the index of the band that is
    transparency. `palette` is (N, 4) uint8 RGBA. `tags` are GDAL's, by domain.

    The pages form an array of `shape`, whose `axes` are tifffile's letters: T for time, Z for depth
    and C for channels. `flavour` is ome, imagej or empty, and `metadata` is what tifffile takes to
    write that flavour.
    """

    dtype: np.dtype
    bands: tuple[Band, ...]
    alpha: int | None = None
    palette: np.ndarray | None = None
    min_is_white: bool = False
    tags: dict[str, dict[str, str]] = field(default_factory=dict)
    exif: Exif = field(default_factory=Exif)
    xmp: bytes = b""
    icc: bytes = b""
    axes: str = ""
    shape: tuple[int, ...] = ()
    flavour: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    compressed: bool = True
    lossy: bool = False
    pyramid: bool = False

    @property
    def roles(self) -> tuple[str, ...]:
        """Of each band."""
        return tuple(band.role for band in self.bands)

    @property
    def pages(self) -> int:
        """How many there are."""
        return prod(self.shape)

    @property
    def planes(self) -> np.ndarray:
        """(planes, channels): the index of the page that holds each channel of each plane."""
        pages = np.arange(self.pages).reshape(self.shape)
        if "C" not in self.axes:
            return pages.reshape(-1, 1)
        pages = np.moveaxis(pages, self.axes.index("C"), -1)
        return pages.reshape(-1, pages.shape[-1])

    def depths(self, pages: Sequence[int]) -> list[int]:
        """The indices of the planes among these `pages` that differ from the first only in depth.

        An axis without a name is taken for depth.
        """
        planes = self.planes[:, 0]
        own = np.flatnonzero(np.isin(planes, pages))
        if (axis := next((a for a in "ZIQ" if a in self.axes), None)) is None:
            return own[:1].tolist()
        places = np.delete(np.unravel_index(planes[own], self.shape), self.axes.index(axis), 0)
        return own[(places == places[:, :1]).all(0)].tolist()

    @property
    def fill(self) -> np.ndarray:
        """(C,): the value of each band where there is no data."""
        empty = np.nan if self.dtype.kind == "f" else 0
        return np.array([empty if b.nodata is None else b.nodata for b in self.bands], self.dtype)


def plain_bands(count: int, alpha: bool = False) -> tuple[Band, ...]:
    """Grey or RGB bands as an array implies them, of which the last is transparency if `alpha`."""
    roles = [*(RGB if count in (3, 4) else ["gray"]), *["alpha"] * alpha]
    return tuple(map(Band, roles + ["undefined"] * (count - len(roles))))


class Pixels(Protocol):
    """Where the stored values are. It is safe on several threads, and opens again after `close`."""

    def read(
        self, page: int, bands: Sequence[int], window: Window
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """(C, H, W) values, not to be written to, and the (H, W) bool mask if there is one."""

    def close(self) -> None:
        """Let go of files and memory."""


@dataclass(frozen=True, eq=False)
class Raster:
    """An image or a stack, upright as EXIF says, under a `name` for messages.

    `page` is the index of the page that the user asked for, if any. `position` is where a
    microscope's stage put it, as (x, y) in pixels.
    """

    name: str
    grid: Grid
    content: Content
    pixels: Pixels
    page: int | None = None
    position: tuple[float, float] | None = None
    orientation: int = 1

    def __enter__(self) -> Raster:
        return self

    def __exit__(self, *_: object) -> None:
        self.pixels.close()

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return self.grid.size

    def turned_upright(self) -> Raster:
        """With the orientation in its EXIF tags applied."""
        if (orientation := orientation_of(self.content.exif)) == 1:
            return self
        size = stored_size(self.size, orientation)
        grid = self.grid.regridded(size, to_stored(size, orientation))
        return replace(self, grid=grid, orientation=orientation)

    def read(
        self,
        window: Window | None = None,
        page: int = 0,
        bands: Sequence[int] | None = None,
        factor: int = 1,
        average: bool = True,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The (C, H, W) values in a window, and (C, H, W) whether each is data, or None if all are.

        With a `factor`, each sample stands for that many pixels a side: it is the mean of those
        that are data or, without `average`, the middle one. A file's own overviews are never used,
        since they may be stale or made by another rule.
        """
        window = window or Window(0, 0, *self.size)
        bands = range(len(self.content.bands)) if bands is None else bands
        if factor == 1:
            return self._read(window, page, bands)
        shape = len(bands), -(-window.height // factor), -(-window.width // factor)
        values, good = np.empty(shape, self.content.dtype), np.ones(shape, bool)
        average &= self.content.palette is None
        for part in tile_windows(window[2:], *(max(1, side // factor) * factor for side in CHUNK)):
            stored, known = self._read(
                part._replace(x=window.x + part.x, y=window.y + part.y), page, bands
            )
            cells = Window(*(-(-n // factor) for n in part)).slices
            for k, band in enumerate(stored):
                usable = None if known is None or known[k].all() else known[k]
                values[k][cells], good[k][cells] = reduced(band, usable, factor, average)
        return values, None if good.all() else good

    def _read(
        self, window: Window, page: int, bands: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        alpha, wanted = self.content.alpha, list(bands)
        if alpha is not None and alpha not in wanted:
            wanted.append(alpha)
        if self.orientation > 1:
            ends = np.array([window[:2], np.add(window[:2], window[2:]) - 1])
            ends = np.rint(transform(to_stored(self.size, self.orientation), ends)).astype(int)
            window = Window(*ends.min(0).tolist(), *(np.ptp(ends, axis=0) + 1).tolist())
        values, mask = self.pixels.read(page, wanted, window)
        if self.orientation > 1:
            values = upright(values.transpose(1, 2, 0), self.orientation).transpose(2, 0, 1)
            mask = None if mask is None else upright(mask, self.orientation)
        if alpha is not None:
            mask = both_valid(mask, values[wanted.index(alpha)] > 0)
        values = values[: len(bands)]
        good = np.isfinite(values) if values.dtype.kind in "fc" else None
        nodata = [self.content.bands[k].nodata for k in bands]
        if any(value is not None for value in nodata):
            filled = [band != value for band, value in zip(values, _numbers(nodata), strict=True)]
            good = both_valid(good, np.array(filled))
        good = both_valid(good, None if mask is None else np.broadcast_to(mask, values.shape))
        return values, None if good is None or good.all() else good

    def selection(self, band: int | None, plane: int | None = None) -> list[tuple[int, list[int]]]:
        """The pages and their bands to match on: the one `band`, counted from 1, or the usual ones.

        They are of the `plane` with this index, or else of the page asked for, or else of the first
        plane. A stack's channels count as bands.
        """
        content, roles = self.content, self.content.roles
        planes, count = content.planes, len(roles)
        asked = self.page if plane is None else None
        pages = planes[(planes == asked).any(1).argmax() if plane is None else plane].tolist()
        if band is not None:
            if content.palette is not None and len(pages) == 1:
                return [(pages[0], [0])]
            channel, index = divmod(check_number("band", band, len(pages) * count), count)
            return [(pages[channel], [index])]
        if set(RGB) <= set(roles):
            usual = [roles.index(colour) for colour in RGB]
        else:
            usual = [k for k, role in enumerate(roles) if role != "alpha"] or [0]
        pages = choose_bands(pages) if asked is None else [asked]
        return [(page, choose_bands(usual)) for page in pages]

    def samples(
        self,
        band: int | None,
        window: Window | None = None,
        factor: int = 1,
        plane: int | None = None,
    ) -> Decoded:
        """The values of the `selection` in a window, as `read` gives them, under one mask."""
        content, chosen = self.content, self.selection(band, plane)
        parts = [self.read(window, page, bands, factor) for page, bands in chosen]
        values = parts[0][0] if len(parts) == 1 else np.concatenate([part[0] for part in parts])
        valid = None
        if any(good is not None for _, good in parts):
            good = np.concatenate([np.ones(v.shape, bool) if g is None else g for v, g in parts])
            filled = good.any((1, 2))
            if filled.any() and not filled.all():
                values, good = values[filled], good[filled]
            # One band of a real 8-bit colour often equals nodata; a deeper one never does.
            valid = good.any(0) if values.dtype == np.uint8 else good.all(0)
        bands = np.moveaxis(values, 0, -1)
        colour = len(values) == 3 and tuple(content.roles[k] for k in chosen[0][1]) == RGB
        if content.palette is not None and len(values) == 1 and values.dtype == np.uint8:
            colours = content.palette.take(values[0], axis=0, mode="clip")
            if not content.palette[:, 3].all():
                valid = both_valid(valid, colours[..., 3] > 0)
            colour = band is None
            bands = colours[..., :3] if colour else colours[..., [check_number("band", band, 3)]]
        elif content.min_is_white:
            bands = bands.max() - bands
        return Decoded(bands, valid, lossy=content.lossy, colour=colour)


def _numbers(nodata: Sequence[float | None]) -> list[float]:
    """Whole numbers as int, so that comparing them to integer samples is exact and quick."""
    return [np.nan if n is None else int(n) if abs(n) < 2**63 and n % 1 == 0 else n for n in nodata]


def reduced(
    band: np.ndarray, good: np.ndarray | None, factor: int, average: bool
) -> tuple[np.ndarray, np.ndarray | bool]:
    """An (H, W) band and its mask, `factor` times smaller. The edge is repeated to fill a cell."""
    padding = [(0, -side % factor) for side in band.shape]
    if padding != [(0, 0), (0, 0)]:
        band = np.pad(band, padding, "edge")
        good = None if good is None else np.pad(good, padding, "edge")
    middle = np.s_[factor // 2 :: factor, factor // 2 :: factor]
    if not average:
        return band[middle], good is None or good[middle]
    rows, columns = band[middle].shape

    def mean(values: np.ndarray) -> np.ndarray:
        if values.dtype.name in CV_TYPES:
            return cv2.resize(values, (columns, rows), interpolation=cv2.INTER_AREA)
        exact = np.result_type(values, float)
        return values.reshape(rows, factor, columns, factor).mean((1, 3), exact)

    if good is None:
        means, known = mean(band), np.ones((rows, columns), bool)
    else:
        share = mean(good.astype(np.float32))
        known = share > 0
        data = np.where(good, band, band.dtype.type(0)).astype(np.result_type(band, np.float32))
        means = np.where(known, mean(data) / np.where(known, share, 1), band[middle])
    return (np.rint(means) if band.dtype.kind in "iu" and means.dtype.kind == "f" else means), known
