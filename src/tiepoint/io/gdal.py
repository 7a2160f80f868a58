"""Values and georeferencing through GDAL: any codec, any number of bands, any sample type.

Only full-size bands are read. GDAL's overviews and masks may come from any file or address that a
tag names, so they are never asked for, and each file is opened with the one driver that fits it.
"""

import os
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.rpc import RPC

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import MAX_STORED_PIXELS, check_size
from tiepoint.io.grid import Grid, Window
from tiepoint.io.raster import Band, Content, Raster
from tiepoint.io.tones import is_alpha

ERRORS = (RasterioError, CPLE_BaseError)
CACHE_BYTES = 256 * 2**20
_warnings_lock = threading.Lock()  # the filters are global
# Tags and their domains that describe the grid or the file, and not the values.
_STALE_TAGS = ("STATISTICS_", "AREA_OR_POINT", "TIFFTAG_XRES", "TIFFTAG_YRES", "TIFFTAG_RESOL")
_STALE_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_", "SUBDATASETS", "OVERVIEWS", "RPC", "GEOLOCATION")
_OWN_DOMAINS = ("xml:", "json:", "EXIF", "COLOR_PROFILE", "JPEG2000", "_DEBUG_", "TIFF")


def bounded_cache() -> Any:
    """A context in which GDAL keeps at most CACHE_BYTES of blocks, rather than 5% of all memory."""
    return rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES)


@contextmanager
def open_dataset(
    path: Path, driver: str, mode: str = "r", offset: int | None = None, **options: Any
) -> Iterator[Any]:
    """A rasterio dataset of the file, or of the TIFF directory at the byte `offset` in it."""
    with ExitStack() as stack:
        name = str(path.absolute())
        if not _is_utf8(name):
            # rasterio takes only UTF-8, so it is given links: to the folder, or else to each file.
            links = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if _is_utf8(path.name):
                (links / "folder").symlink_to(path.absolute().parent)
                name = str(links / "folder" / path.name)
            else:
                stem = path.stem if _is_utf8(path.suffix) else path.name
                for other in os.listdir(path.parent):
                    if other.startswith(stem):
                        link = links / f"image{other.removeprefix(stem)}"
                        link.symlink_to(path.absolute().with_name(other))
                name = str(links / f"image{path.name.removeprefix(stem)}")
        name = name if offset is None else f"GTIFF_DIR:off:{offset}:{name}"
        with _warnings_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            dataset = rasterio.open(name, mode, driver=driver, **options)
        # Not `with dataset`, which ties it to the thread that opened it.
        stack.callback(dataset.close)
        yield dataset


def _is_utf8(name: str) -> bool:
    return name == name.encode(errors="replace").decode()


@contextmanager
def damage_named(subject: str = "it") -> Iterator[None]:
    """Turn GDAL's errors in the block into ours."""
    try:
        yield
    except ERRORS as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"{subject} is truncated or damaged ({cause})") from error


class GdalPixels:
    """The pages of a file: TIFF directories at these `offsets`, or its one image.

    `masks` has the file and the directory that hold a page's mask, by the page's index.
    """

    def __init__(
        self,
        path: Path,
        driver: str,
        offsets: Sequence[int | None] = (None,),
        masks: dict[int, tuple[Path, int | None]] | None = None,
    ) -> None:
        self.path, self.driver, self.offsets, self.masks = path, driver, offsets, masks or {}
        self._lock = threading.Lock()
        self._open: dict[int, tuple[ExitStack, Any, Any]] = {}

    def read(
        self, page: int, bands: Sequence[int], window: Window
    ) -> tuple[np.ndarray, np.ndarray | None]:
        part = rasterio.windows.Window(*window)
        with self._lock, damage_named(repr(str(self.path))):
            if page not in self._open:
                if len(self._open) > 16:
                    self._open.pop(next(iter(self._open)))[0].close()
                stack, mask = ExitStack(), None
                values = open_dataset(self.path, self.driver, offset=self.offsets[page])
                if found := self.masks.get(page):
                    mask = stack.enter_context(open_dataset(found[0], "GTiff", offset=found[1]))
                self._open[page] = stack, stack.enter_context(values), mask
            _, dataset, mask = self._open[page]
            values = dataset.read([k + 1 for k in bands], window=part)
            return values, None if mask is None else mask.read(1, window=part) > 0

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][0].close()


def open_with_gdal(pixels: GdalPixels) -> Raster:
    """The raster that GDAL sees in the first of these pages."""
    path = pixels.path
    with damage_named(), open_dataset(path, pixels.driver, offset=pixels.offsets[0]) as dataset:
        check_size(dataset.width, dataset.height, MAX_STORED_PIXELS)
        grid, content = grid_of(dataset), content_of(dataset)
        if "alpha" in content.roles and _is_transparency(dataset, content.roles.index("alpha")):
            content = replace(content, alpha=content.roles.index("alpha"))
    if pixels.offsets[0] is None:
        if (mask := Path(f"{path}.msk")).is_file():
            pixels.masks.setdefault(0, (mask, None))
        content = replace(content, pyramid=Path(f"{path}.ovr").is_file())
    return Raster("", grid, content, pixels)


def _is_transparency(dataset: Any, index: int) -> bool:
    height, width = dataset.shape
    if width * height < 2**22:
        return is_alpha(dataset.read(index + 1))
    cells = [(x * width // 12, y * height // 12) for x in range(1, 12, 2) for y in range(1, 12, 2)]
    parts = [dataset.read(index + 1, window=((y, y + 64), (x, x + 64))) for x, y in cells]
    return is_alpha(np.concatenate([part.reshape(-1, 1) for part in parts]))


def grid_of(dataset: Any) -> Grid:
    """The size and georeferencing of a rasterio dataset."""
    gcps, crs = dataset.gcps
    placed = not dataset.transform.is_identity and not dataset.transform.is_degenerate
    crs = crs if gcps and not placed else dataset.crs
    return Grid(
        (dataset.width, dataset.height),
        crs.to_wkt() if crs else None,
        tuple(dataset.transform)[:6] if placed else None,
        () if placed else tuple((p.row, p.col, p.x, p.y, p.z or 0) for p in gcps),
        dataset.rpcs.to_dict() if dataset.rpcs else None,
    )


def profile_of(grid: Grid) -> dict[str, Any]:
    """The options that give a new rasterio dataset this grid's georeferencing."""
    return {
        "crs": CRS.from_wkt(grid.crs) if grid.crs else CRS() if grid.gcps else None,
        "transform": rasterio.Affine(*grid.geotransform) if grid.geotransform else None,
        "gcps": [GroundControlPoint(*point) for point in grid.gcps] or None,
        "rpcs": RPC(**grid.rpcs) if grid.rpcs else None,
    }


def content_of(dataset: Any) -> Content:
    """What a rasterio dataset says of its values."""

    def tags(band: int, domain: str = "") -> dict[str, str]:
        found = dataset.tags(band, ns=domain or None).items()
        return {key: text for key, text in found if not key.startswith((*_STALE_TAGS, "EXIF_"))}

    columns = dataset.colorinterp, dataset.nodatavals, dataset.scales, dataset.offsets
    described = zip(*columns, dataset.descriptions, dataset.units, strict=True)
    bands = tuple(
        Band(role.name, nodata, scale, offset, name or "", unit or "", tags(k))
        for k, (role, nodata, scale, offset, name, unit) in enumerate(described, 1)
    )
    palette = None
    if bands[0].role == "palette":
        palette = np.array(list(dataset.colormap(1).values()), np.uint8)
    skipped = _STALE_DOMAINS + _OWN_DOMAINS
    domains = {"", *(name for name in dataset.tag_namespaces() if not name.startswith(skipped))}
    return Content(
        np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64")),
        bands,
        palette=palette,
        min_is_white=dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES",
        tags={domain: tags(0, domain) for domain in sorted(domains)},
        compressed=bool(dataset.compression) or dataset.driver != "GTiff",
    )


def with_sidecars(raster: Raster, path: Path, driver: str) -> Raster:
    """A picture with what its world file and .aux.xml say."""
    with damage_named(), open_dataset(path, driver) as dataset:
        grid, said = grid_of(dataset), content_of(dataset)
    content = replace(raster.content, tags=said.tags)
    if len(said.bands) == len(content.bands):
        pairs = zip(said.bands, content.roles, strict=True)
        content = replace(content, bands=tuple(replace(band, role=role) for band, role in pairs))
    return replace(raster, grid=replace(grid, pixel_size=raster.grid.pixel_size), content=content)
