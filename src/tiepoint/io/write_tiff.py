"""Writing one page as a tiled GeoTIFF through GDAL, and what GDAL leaves out of it."""

import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio
import tifffile
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, Resampling

from tiepoint.io.gdal import ERRORS, grid_of, open_dataset, profile_of
from tiepoint.io.grid import TILE, tile_windows
from tiepoint.io.raster import RGB, Content
from tiepoint.io.write import Output

# GeoTIFF's tags, RPCs, and GDAL's metadata and nodata.
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844, 42112, 42113)


@contextmanager
def _writing() -> Iterator[None]:
    # Side files would be left behind under the temporary name.
    with rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_TIFF_INTERNAL_MASK=True):
        try:
            yield
        except ERRORS as error:
            raise OSError(str(error.__cause__ or error)) from error


@contextmanager
def _created(path: Path, output: Output, size: tuple[int, int]) -> Iterator[Any]:
    """A new GeoTIFF of `size`, with the output's georeferencing and bands."""
    content, roles = output.content, output.content.roles
    options: dict[str, Any] = {"width": size[0], "height": size[1], "count": len(roles)}
    options |= {"dtype": content.dtype.name, "interleave": "band", "bigtiff": "if_safer"}
    options |= {"tiled": True, "blockxsize": TILE // 2, "blockysize": TILE // 2}
    if content.compressed:
        options |= {"compress": "deflate", "zlevel": 1, "num_threads": "all_cpus"}
        options["predictor"] = 2 if content.dtype.name in ("uint8", "uint16", "int16") else 1
    if content.palette is None:
        grey = "miniswhite" if content.min_is_white else "minisblack"
        options["photometric"] = "rgb" if roles[:3] == RGB else grey
    if roles[-1] == "alpha" and len(roles) == (4 if roles[:3] == RGB else 2):
        options["alpha"] = "yes"
    with _writing(), open_dataset(path, "GTiff", "w+", **options, **profile_of(output.grid)) as out:
        if not content.min_is_white:
            out.colorinterp = [ColorInterp[role] for role in roles]
        if content.palette is not None:
            out.write_colormap(1, dict(enumerate(map(tuple, content.palette.tolist()))))
        if content.bands[0].nodata is not None and not _nodata_differs(content):
            out.nodata = content.bands[0].nodata
        out.scales = [band.scale for band in content.bands]
        out.offsets = [band.offset for band in content.bands]
        for domain, tags in content.tags.items():
            out.update_tags(ns=domain or None, **_named(tags))
        for k, band in enumerate(content.bands, 1):
            out.update_tags(k, **_named(band.tags))
            out.set_band_description(k, band.name)
            out.set_band_unit(k, band.unit)
        yield out


def _named(tags: dict[str, str]) -> dict[str, str]:
    """Without the names that rasterio would take for its own arguments."""
    return {key: text for key, text in tags.items() if key not in ("bidx", "ns")}


def _nodata_differs(content: Content) -> bool:
    return len({str(band.nodata) for band in content.bands}) > 1


def write(path: Path, output: Output, count: Callable[[int], None]) -> None:
    """Write the output's one page, telling `count` the pixels of each tile."""
    content, size = output.content, output.grid.size
    # Without nodata or alpha, only a mask can tell the empty margins from true zeros.
    masked = content.alpha is None and any(band.nodata is None for band in content.bands)
    with _created(path, output, size) as out:
        if output.grid.pixel_size:
            unit = "in" if output.grid.pixel_size[2] == "in" else "cm"
            x, y = 1 / np.asarray(output.grid.pixel_size_in(unit))
            out.update_tags(TIFFTAG_XRESOLUTION=x, TIFFTAG_YRESOLUTION=y)
            out.update_tags(TIFFTAG_RESOLUTIONUNIT=2 if unit == "in" else 3)
        for window, tile in output.tiles(0, output.order(tile_windows(size))):
            out.write(tile.values, window=rasterio.windows.Window(*window))
            if masked:
                out.write_mask(tile.valid, window=rasterio.windows.Window(*window))
            count(tile.valid.size)
        if content.pyramid:
            levels = max(1, int(np.ceil(np.log2(max(size) / (TILE // 2)))))
            # GDAL would not know of nodata that is held beside the file, and would mix it in.
            plain = output.labels or _nodata_differs(content)
            mixing = Resampling.nearest if plain else Resampling.average
            out.build_overviews([2 << level for level in range(levels)], mixing)
    _check_complete(path)


def _check_complete(path: Path) -> None:
    """GDAL writes the last blocks on closing, and does not raise if the disk is full by then."""
    try:
        with tifffile.TiffFile(path) as file:
            sizes = np.concatenate([page.databytecounts for page in file.pages])
            ends = np.concatenate([page.dataoffsets for page in file.pages]) + sizes
            file.filehandle.seek(file.pages.next_page_offset or 0)
            whole = not any(file.filehandle.read(file.tiff.offsetsize)) and sizes.all()
    except ValueError, struct.error:
        whole = False
    if not whole or ends.max() > path.stat().st_size:
        raise OSError("the file came out incomplete: is the disk full?")


def geo_tags(output: Output) -> list[tuple]:
    """The tags in which GDAL would keep the output's georeferencing and bands, for tifffile."""
    with tempfile.TemporaryDirectory() as folder:
        with _created(path := Path(folder, "tags.tif"), output, (1, 1)):
            pass
        with tifffile.TiffFile(path) as file:
            return [tag.astuple() for tag in file.pages.first.tags if tag.code in GEO_TAGS]


def sidecar(path: Path, output: Output) -> bytes | None:
    """The .aux.xml for what the written TIFF could not hold: some CRSs, and nodata by band."""
    root, grid = Element("PAMDataset"), output.grid
    if grid.crs:
        with _writing(), open_dataset(path, "GTiff") as written:
            held = grid_of(written).crs
        if not held or CRS.from_wkt(held) != CRS.from_wkt(grid.crs):
            if grid.gcps:
                points = SubElement(root, "GCPList", Projection=grid.crs)
                for point in grid.gcps:
                    named = zip(("Line", "Pixel", "X", "Y", "Z"), map(str, point), strict=True)
                    SubElement(points, "GCP", dict(named))
            else:
                SubElement(root, "SRS").text = grid.crs
    for k, band in enumerate(output.content.bands, 1):
        if band.nodata is not None and _nodata_differs(output.content):
            entry = SubElement(root, "PAMRasterBand", band=str(k))
            SubElement(entry, "NoDataValue").text = str(band.nodata)
    return tostring(root) if len(root) else None


def append_camera_tags(path: Path, output: Output) -> None:
    """Add EXIF, XMP and the colour profile to a written TIFF's first page.

    Neither GDAL nor tifffile writes an EXIF directory. So Pillow encodes the tags at the end of the
    file, and the first directory is written again after them, with their entries among its own.
    """
    tags: dict[int, Any] = dict(output.exif)
    blobs = {Base.XMLPacket: output.xmp, Base.InterColorProfile: output.content.icc}
    tags |= {tag: blob for tag, blob in blobs.items() if blob}
    with path.open("r+b") as file:
        head = file.read(16)
        big, order = b"+" in head[2:4], "<" if head.startswith(b"II") else ">"
        number, pointer = (struct.Struct(order + code) for code in ("QQ" if big else "HL"))
        side = 4 + 2 * pointer.size

        def entries(directory: bytes) -> tuple[dict[int, bytes], bytes]:
            """A directory's entries by tag, and its pointer to the next."""
            end = number.size + side * number.unpack_from(directory)[0]
            rows = (directory[start : start + side] for start in range(number.size, end, side))
            by_tag = {struct.unpack_from(order + "H", row)[0]: row for row in rows}
            return by_tag, directory[end : end + pointer.size]

        file.seek(pointer.unpack_from(head, pointer.size)[0])
        own, following = entries(file.read(2**16))
        added = ImageFileDirectory_v2(head[: 2 * pointer.size])
        added.update({tag: value for tag, value in tags.items() if tag not in own})
        start = file.seek(0, 2)
        if not len(added) or (not big and start > 2**32 - 2**26):  # out of a classic TIFF's reach
            return
        start += file.write(bytes(start % 2))
        encoded = added.tobytes(start)
        start += file.write(encoded + bytes(len(encoded) % 2))
        merged = sorted((own | entries(encoded)[0]).items())
        file.write(number.pack(len(merged)) + b"".join(row for _, row in merged) + following)
        file.seek(pointer.size)
        file.write(pointer.pack(start))


def write_deep_png(path: Path, values: np.ndarray, content: Content) -> None:
    """Write (H, W, C) uint16 values."""
    height, width, count = values.shape
    options = {"width": width, "height": height, "count": count, "nodata": content.bands[0].nodata}
    with _writing(), open_dataset(path, "PNG", "w", dtype="uint16", zlevel=3, **options) as out:
        out.write(values.transpose(2, 0, 1))
