"""The images to align, from a list, a folder or a stack; few of them are in memory at a time."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.alignment.camera import Pattern, radii
from tiepoint.collection.pairs import natural
from tiepoint.collection.photos import picture_names
from tiepoint.core.errors import InputError
from tiepoint.core.image import ImageLike
from tiepoint.core.transforms import corners
from tiepoint.io.decoded import choose_bands
from tiepoint.io.grid import Window
from tiepoint.io.images import open_rasters, source_named
from tiepoint.io.pictures import open_array
from tiepoint.io.raster import Content, Raster
from tiepoint.registration.correlate import Detail
from tiepoint.registration.direct import smoothed
from tiepoint.registration.shifts import WHOLE_AREA, Part, Reader, read_grey
from tiepoint.registration.windows import Source, window_around

MAX_IMAGES = 100_000
KEPT_BYTES = 600 * 2**20
MOST_KEPT = 80  # images: each may hold a file open
PATTERN_SAMPLE = 24  # images from which the camera's own pattern is estimated


class Pool:
    """Keeps the images that were used last, and has the others let go of their memory."""

    def __init__(self) -> None:
        self._recent: OrderedDict[Member, int] = OrderedDict()
        self._lock = threading.Lock()

    def touch(self, member: Member) -> None:
        with self._lock:
            if member in self._recent:
                return self._recent.move_to_end(member)
            self._recent[member] = member.cost
            while len(self._recent) > 4 and (
                len(self._recent) > MOST_KEPT or sum(self._recent.values()) > KEPT_BYTES
            ):
                self._recent.popitem(last=False)[0].forget()


class Member(Reader):
    """One of the images: these `pages` of a raster, which all move together and hold `content`.

    What is computed from it is kept for as long as the `pool` allows. `pattern` gives the camera's
    at a factor, if that is to be removed, and `falloff` is the camera's vignetting.
    """

    def __init__(
        self, name: str, source: Source, pages: Sequence[int], content: Content, pool: Pool
    ) -> None:
        super().__init__(source)
        self.name, self.pages, self.content, self.pool = name, pages, content, pool
        self.raster = source.raster
        self.pattern: Callable[[int], Pattern] | None = None
        self.sampled, self.falloff = False, 0.0
        pixels = self.size[0] * self.size[1]
        stored = pixels * len(content.bands) * content.dtype.itemsize
        self.cost = stored + 12 * min(pixels, WHOLE_AREA)
        self._kept: dict[Hashable, Any] = {}
        pool.touch(self)

    def keep[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, remembered under `key`."""
        self.pool.touch(self)
        kept = self._kept
        if key not in kept:
            kept[key] = compute()
        return kept[key]

    def forget(self) -> None:
        """Let go of what was computed, and of the file."""
        self._kept = {}
        self.raster.pixels.close()

    def _small(self, factor: int) -> bool:
        return self.size[0] * self.size[1] <= WHOLE_AREA * factor**2

    def _whole(self, factor: int) -> Part:
        whole = Window(0, 0, *self.size)
        return self.keep(("grey", factor), lambda: read_grey(self.source, whole, factor))

    def smooth(self, points: np.ndarray, factor: int, sigma: float) -> Part | None:
        self.pool.touch(self)
        if self._small(factor):
            whole, sigma = self._whole(factor), round(sigma, 1)
            values = self.keep(("smooth", factor, sigma), lambda: smoothed(whole.values, sigma))
            part: Part | None = replace(whole, values=values)
        else:
            part = super().smooth(points, factor, sigma)
        if part is None or not self.falloff:
            return part
        return replace(part, values=part.values * np.exp(self.falloff * radii(part, self.size)))

    def plain_detail(self, factor: int) -> Detail:
        """Of the whole image."""
        return self.keep(("detail", factor), lambda: Detail.of(self._whole(factor).values))

    def whole_detail(self, factor: int) -> Detail:
        """The same, less the camera's own pattern if that is known."""
        plain, pattern = self.plain_detail(factor), self.pattern
        if pattern is None:
            return plain
        return self.keep(("own", factor), lambda: pattern(factor).removed(plain, self.sampled))

    def detail(self, points: np.ndarray, factor: int) -> tuple[Detail, np.ndarray] | None:
        self.pool.touch(self)
        if not self._small(2 * factor):
            return super().detail(points, factor)
        if (found := window_around(points, self.size, factor)) is None:
            return None
        whole, cells = self.whole_detail(factor), Window(*(-(-n // factor) for n in found[0]))
        return replace(whole, values=whole.values[cells.slices]), found[2]

    def outline(self, count: int = 2) -> np.ndarray:
        """Points around its edge, `count` to a side with the corners."""
        steps = np.linspace(0, 1, count - 1, endpoint=False)[:, None, None]
        ends = corners(self.size)
        return (ends + steps * (np.roll(ends, -1, 0) - ends)).swapaxes(0, 1).reshape(-1, 2)


def of_usual_size(members: Sequence[Member]) -> list[Member]:
    """Those that are taken to come from one camera."""
    sizes = [member.size for member in members]
    usual = max(set(sizes), key=lambda size: (sizes.count(size), size))
    return [member for member in members if member.size == usual]


def remove_shared_pattern(members: Sequence[Member]) -> None:
    """From now on, have the images of the usual size give their detail without the camera's."""
    alike = of_usual_size(members)
    sample = alike[:: -(-len(alike) // PATTERN_SAMPLE)]
    pattern = cache(lambda factor: Pattern([member.plain_detail(factor) for member in sample]))
    for member in alike if len(alike) > 1 else ():
        member.pattern, member.sampled = pattern, member in sample


def list_sources(images: Any, leave_out: Sequence[Any] = ()) -> list[Any]:
    """The files or arrays that `images` stands for: one of them may be a stack."""
    if isinstance(images, list | tuple) and len(images) == 1:
        images = images[0]
    if isinstance(images, str | os.PathLike):
        if not os.path.isdir(images):
            return [images]
        skipped = {Path(path).resolve() for path in leave_out if path is not None}
        paths = (
            Path(images, name) for name in sorted(picture_names(Path(images), []), key=natural)
        )
        return [path for path in paths if path.resolve() not in skipped]
    if hasattr(images, "shape"):
        return [images]
    try:
        return list(images)
    except TypeError:
        kind = type(images).__name__
        raise InputError(f"expected a list of images, a folder or a stack; got {kind}") from None


def open_members(
    sources: Sequence[Any], band: int | None, mask: ImageLike | None
) -> tuple[list[Member], Raster | None]:
    """The images; and the stack, if they are the planes of one."""
    if len(sources) > MAX_IMAGES:
        raise InputError(f"{len(sources):,} images are over the limit of {MAX_IMAGES:,}")
    pool, members = Pool(), []
    masks: dict[tuple[int, int], Source] = {}

    def add(name: str, raster: Raster, pages: Sequence[int], content: Content) -> None:
        if len(pages) < raster.content.planes.shape[1]:  # one channel
            source = Source(replace(raster, page=pages[0]), band, None)
        else:  # any one plane of a focus series may be blurred or empty
            source = Source(raster, band, None, choose_bands(raster.content.depths(pages)))
        if mask is not None:
            masks[raster.size] = masks.get(raster.size) or Source(raster, band, mask)
            source.keep = masks[raster.size].keep
        members.append(Member(name, source, pages, content, pool))

    rasters: list[Raster] = []
    for k, source in enumerate(sources, 1):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        if len(sources) == 1 and not name and np.ndim(source) > 2 + (np.shape(source)[-1] < 5):
            with source_named(source, "stack"):
                rasters = [replace(open_array(source, stack=True), name="the stack")]
        else:
            rasters = open_rasters(source, "image" if name else f"image {k}")
        if len(sources) > 1:
            add(name or str(k), rasters[0], range(rasters[0].content.pages), rasters[0].content)
            continue
        for raster in rasters:
            positions = len(rasters) > 1 and raster.content.flavour == "ome"
            whole = [(range(raster.content.pages), raster.content)]
            for pages, content in whole if positions else _split(raster.content):
                add(
                    f"{name} #{len(members) + 1}" if name else str(len(members) + 1),
                    raster,
                    pages,
                    content,
                )
    if len(members) < 2:
        raise InputError(f"there must be at least two images to align, not {len(members)}")
    return members, rasters[0] if len(sources) == len(rasters) == 1 else None


def _split(content: Content) -> list[tuple[Sequence[int], Content]]:
    """A stack's pages and content at each time, or else at each step of its first axis."""
    if content.pages == 1:
        return [([0], content)]
    axis = content.axes.index(
        "T" if "T" in content.axes else (content.axes.replace("C", "") or "C")[0]
    )
    pages = np.moveaxis(np.arange(content.pages).reshape(content.shape), axis, 0)
    axes = content.axes[:axis] + content.axes[axis + 1 :]
    return [
        (part.ravel().tolist(), replace(content, axes=axes, shape=part.shape)) for part in pages
    ]
