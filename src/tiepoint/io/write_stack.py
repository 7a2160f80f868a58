"""Writing stacks, OME-TIFF and ImageJ files through tifffile, a page or a tile at a time."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from tiepoint.core.errors import InputError
from tiepoint.core.threads import thread_count
from tiepoint.io.grid import TILE, pixel_size, tile_windows
from tiepoint.io.raster import RGB, reduced
from tiepoint.io.write import Output
from tiepoint.io.write_tiff import geo_tags

MAX_STRIPPED_PIXELS = 2**26  # a page in strips is put together in memory
CLASSIC_BYTES = 3.8e9  # the most that is safe to put in a TIFF with 32-bit offsets


def write(path: Path, output: Output, flavour: str, count: Callable[[int], None]) -> None:
    """Write every page as ome, imagej or a plain stack, telling `count` the pixels of each part."""
    content, (width, height) = output.content, output.grid.size
    # ImageJ opens neither tiles nor BigTIFF, and opens a large stack only if it is uncompressed.
    imagej = flavour == "imagej"
    tiled = not imagej and (content.pyramid or width * height > MAX_STRIPPED_PIXELS)
    levels = max(1, int(np.ceil(np.log2(max(width, height) / TILE)))) * (tiled and content.pyramid)
    samples = (len(content.bands),) if len(content.bands) > 1 else ()
    options = _storage(output, imagej)
    options["tile"] = (TILE, TILE) if tiled else None
    metadata, resolution, unit = _description(output, flavour)
    metadata["axes"] = metadata["axes"] + "YX" + "S" * len(samples)
    nbytes = content.pages * width * height * len(content.bands) * content.dtype.itemsize
    big = not imagej and nbytes * (1.5 if tiled else 1) > CLASSIC_BYTES

    def pages() -> Iterator[np.ndarray]:
        for page in range(content.pages):
            yield output.assembled(page)[0]
            count(width * height)

    def tiles(spool: _Spool) -> Iterator[np.ndarray]:
        for page in range(content.pages):
            for window, tile in output.tiles(page, tile_windows(output.grid.size)):
                if levels:
                    spool.put((1, page, window.x, window.y), tile.values, tile.valid)
                count(tile.valid.size)
                yield np.ascontiguousarray(tile.values.transpose(1, 2, 0))

    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # of ImageJ's 4 GB
        tempfile.TemporaryFile(dir=path.parent) as scratch,
        tifffile.TiffWriter(path, bigtiff=big, imagej=imagej, ome=flavour == "ome") as file,
    ):
        spool = _Spool(scratch, not output.labels)
        try:
            file.write(
                tiles(spool) if tiled else pages(),
                shape=(*content.shape, height, width, *samples),
                metadata=metadata,
                subifds=levels or None,
                resolution=resolution,
                resolutionunit=unit,
                extratags=geo_tags(output),
                **options,
            )
        except tifffile.OmeXmlError as error:
            raise InputError(f"OME-TIFF cannot hold this image ({error}): name it .tif") from error
        for level in range(1, levels + 1):
            width, height = -(-width // 2), -(-height // 2)
            file.write(
                spool.level(level, content.pages, (width, height), last=level == levels),
                shape=(*content.shape, height, width, *samples),
                metadata=None,
                subfiletype=1,
                resolution=resolution and (resolution[0] / 2**level, resolution[1] / 2**level),
                resolutionunit=unit,
                **options,
            )


def _storage(output: Output, imagej: bool) -> dict[str, Any]:
    content, roles = output.content, output.content.roles
    options: dict[str, Any] = {"dtype": content.dtype, "maxworkers": thread_count()}
    options |= {"buffersize": 2**25, "planarconfig": "contig" if len(roles) > 1 else None}
    if content.palette is not None:
        table = np.zeros((3, 256**content.dtype.itemsize), np.uint16)
        table[:, : len(content.palette)] = content.palette[:, :3].T * np.uint16(257)
        options |= {"photometric": "palette", "colormap": table}
    else:
        grey = "miniswhite" if content.min_is_white else "minisblack"
        options["photometric"] = "rgb" if roles[:3] == RGB else grey
        extra = roles[3 if roles[:3] == RGB else 1 :]
        options["extrasamples"] = [2 * (role == "alpha") for role in extra] or None
    if content.compressed and not imagej:
        options |= {"compression": "zlib", "compressionargs": {"level": 1}}
        options["predictor"] = content.dtype.name in ("uint8", "uint16", "int16")
    return options


def _description(
    output: Output, flavour: str
) -> tuple[dict, tuple[float, float] | None, str | None]:
    """tifffile's `metadata`, with the pages' axes; and the pixels to a unit, with that unit."""
    content, grid = output.content, output.grid
    said = dict(content.metadata) if flavour == content.flavour else {}
    said["axes"] = content.axes
    unit = "in" if grid.pixel_size and grid.pixel_size[2] == "in" else "cm"
    if flavour == "imagej" and grid.pixel_size:
        # In the unit that the spacing of the planes has.
        unit = (pixel_size(1, 1, said.get("unit")) or grid.pixel_size)[2]
        if not pixel_size(1, 1, said.get("unit")):
            said["unit"] = {"µm": "micron", "in": "inch", "Å": "angstrom"}.get(unit, unit)
    elif flavour == "imagej":
        said.pop("unit", None)
    elif flavour == "ome":
        # Axes that the source left unnamed take the names that are free.
        free = (axis for axis in "ZTC" if axis not in content.axes)
        said["axes"] = "".join(next(free, a) if a in "IQ" else a for a in content.axes)
        if grid.pixel_size:
            x, y, name = grid.pixel_size
            said |= {"PhysicalSizeX": x, "PhysicalSizeXUnit": name}
            said |= {"PhysicalSizeY": y, "PhysicalSizeYUnit": name}
        if content.flavour == "imagej":
            theirs = content.metadata
            if depth := pixel_size(theirs.get("spacing"), 1, theirs.get("unit")):
                said |= {"PhysicalSizeZ": depth[0], "PhysicalSizeZUnit": depth[2]}
            if "finterval" in theirs:
                time = theirs.get("tunit", "sec")
                time = {"sec": "s", "msec": "ms", "hour": "h"}.get(time, time)
                said |= {"TimeIncrement": theirs["finterval"], "TimeIncrementUnit": time}
    if (spacing := grid.pixel_size_in(unit)) is None:
        return said, None, None
    named = None if flavour == "imagej" else "inch" if unit == "in" else "centimeter"
    return said, tuple((1 / spacing).tolist()), named


class _Spool:
    """Halved tiles, which wait in a scratch file until their level of the pyramid is written.

    Each is kept under its level, its page, and the corner of the tile that it was made from.
    """

    def __init__(self, file: IO[bytes], average: bool) -> None:
        self.file, self.average = file, average
        self.places: dict[tuple[int, ...], int] = {}

    def put(self, key: tuple[int, ...], values: np.ndarray, valid: np.ndarray) -> None:
        known = None if valid.all() else valid
        halves = [reduced(band, known, 2, self.average) for band in values]
        self.places[key] = self.file.seek(0, 2)
        np.save(self.file, np.array([half[0] for half in halves], values.dtype))
        np.save(self.file, np.packbits(np.broadcast_to(halves[0][1], halves[0][0].shape), axis=1))

    def _get(self, key: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        self.file.seek(self.places.pop(key))
        values = np.load(self.file)
        return values, np.unpackbits(np.load(self.file), axis=1, count=values.shape[2]).view(bool)

    def level(self, level: int, pages: int, size: tuple[int, int], last: bool) -> Iterator[Any]:
        """The (H, W, C) tiles of a level of this `size`, page by page and row by row."""
        for page in range(pages):
            for x, y, width, height in tile_windows(size):
                xs, ys = (range(2 * a, 2 * (a + n), TILE) for a, n in ((x, width), (y, height)))
                rows = [[self._get((level, page, i, j)) for i in xs] for j in ys]
                values, valid = (np.block([[p[k] for p in row] for row in rows]) for k in (0, 1))
                if not last:
                    self.put((level + 1, page, x, y), values, valid)
                yield np.ascontiguousarray(values.transpose(1, 2, 0))
