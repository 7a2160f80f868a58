"""TIFF files. tifffile finds the images in one, their axes and their calibration; GDAL decodes."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import tifffile
from PIL.ExifTags import IFD, Base

from tiepoint.core.errors import InputError
from tiepoint.io import ome
from tiepoint.io.gdal import GdalPixels, open_with_gdal
from tiepoint.io.grid import Window, pixel_size
from tiepoint.io.pictures import RAW
from tiepoint.io.raster import Raster

_RAW_PHOTOMETRICS = (tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW)
# These flavours of TIFF would have tifffile open other files.
_ONE_FILE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
_DAMAGED = (tifffile.TiffFileError, struct.error, ValueError, LookupError, TypeError, RuntimeError)
# What ImageJ says of the grid or of the file, and not of the values.
_SHAPED_STALE = ("shape", "axes", "truncated")
_IMAGEJ_STALE = ("ImageJ", "images", "channels", "slices", "frames", "ROI", "Overlays")


class _RawPixels:
    """Uncompressed pages that follow each other from the byte `start`, as ImageJ stores them."""

    def __init__(self, path: Path, start: int, dtype: np.dtype, shape: Sequence[int]) -> None:
        self.path, self.start, self.dtype, self.shape = path, start, dtype, tuple(shape)

    def read(self, page: int, bands: Sequence[int], window: Window) -> tuple[np.ndarray, None]:
        # Mapped anew each time, so that what has been read does not stay in memory.
        offset = self.start + page * prod(self.shape) * self.dtype.itemsize
        stored = np.memmap(self.path, self.dtype, "r", offset, self.shape)
        part = np.asarray(stored)[window.slices].transpose(2, 0, 1)
        return np.array([part[k] for k in bands], self.dtype.newbyteorder("=")), None

    def close(self) -> None:
        pass


def open_tiff(path: Path) -> list[Raster]:
    """The images in a TIFF file. Pages of one size and type form one stack."""
    try:
        with tifffile.TiffFile(path, **_ONE_FILE) as file:
            _check(file)
            xml, images = ome.own_images(file.ome_metadata, path.name)
            if xml is None:
                return list(_rasters(path, file, images))
        with tifffile.TiffFile(path, omexml=xml, **_ONE_FILE) as file:
            return list(_rasters(path, file, images))
    except InputError:
        raise
    except (*_DAMAGED, ElementTree.ParseError) as error:
        raise InputError(f"it is truncated or damaged ({error})") from error


def _check(file: Any) -> None:
    """Refuse a raw file, whose first page is a thumbnail, and a file that has lost pages."""
    first, handle = file.pages.first, file.filehandle
    handle.seek(8)
    canon = handle.read(3) == b"CR\2"
    if canon or any(
        page.photometric in _RAW_PHOTOMETRICS for page in (first, *(first.pages or ()))
    ):
        raise InputError(RAW)
    if first.imagedepth > 1:
        raise InputError("its tiles are three-dimensional: save it with a page for each plane")
    if not file.is_scanimage:  # whose long files end without an offset
        handle.seek(file.pages.next_page_offset)
        if any(handle.read(file.tiff.offsetsize)):
            raise InputError(f"it is truncated or damaged after page {len(file.pages)}")


def _rasters(path: Path, file: Any, images: list[Any]) -> Iterator[Raster]:
    described = file.series if file.is_ome or file.is_imagej or file.is_shaped else []
    exif = tiff_exif(path)
    if described:  # the description would not be true of any other file
        exif.pop(Base.ImageDescription, None)
    whole = all(
        series.kind in ("ome", "imagej", "shaped")
        and (series.is_truncated or len(series) * series.keyframe.size == series.size)
        and all(page is not None for page in series.pages)
        for series in described
    )
    # Frames that were appended one by one each have a description of their own.
    appended = len(described) > 1 and described[0].kind == "shaped" and len(described[0]) == 1
    if not described or not whole or appended or described[0].keyframe.is_reduced:
        for raster in _undescribed(path, file, exif):
            yield ome.calibrated(raster, images[0]) if images else raster
        return
    for k, series in enumerate(described):
        raster = _series(path, file, series, exif)
        if series.kind == "ome" and len(images) == len(described):
            raster = ome.described(raster, images[k])
        elif series.kind == "imagej":
            raster = _from_imagej(raster, series.keyframe, file.imagej_metadata)
        elif series.kind == "shaped":
            said = {k: v for k, v in file.shaped_metadata[k].items() if k not in _SHAPED_STALE}
            raster = replace(raster, content=replace(raster.content, metadata=said))
        yield raster


def _series(path: Path, file: Any, series: Any, exif: PIL.Image.Exif) -> Raster:
    """A stack whose axes the file describes."""
    first, count = series.keyframe, series.size // series.keyframe.size
    raster = _stack(path, file, first, [page.offset for page in series.pages], {}, exif)
    sides = [side for side in zip(series.axes, series.shape, strict=True) if side[1] > 1]
    outer = [side for k, side in enumerate(sides) if prod(n for _, n in sides[:k]) < count]
    if prod(n for _, n in outer) != count or set(dict(outer)) & set("XYS"):
        outer = [("I", count)]
    content = replace(
        raster.content,
        axes="".join(axis for axis, _ in outer),
        shape=tuple(n for _, n in outer),
        flavour="" if series.kind == "shaped" else series.kind,
        pyramid=raster.content.pyramid or series.is_pyramidal,
    )
    pixels = raster.pixels
    plain = first.shaped[0] == 1 and first.photometric < 4 and first.dtype == content.dtype
    if count > 1 and plain and series.dataoffset is not None:
        if series.dataoffset + series.nbytes > file.filehandle.size:
            raise InputError("it is truncated or damaged: its last planes are missing")
        dtype = content.dtype.newbyteorder(file.byteorder)
        pixels = _RawPixels(path, series.dataoffset, dtype, first.shaped[2:])
    elif count > len(series):
        raise InputError("it lists only the first of its pages: save it again as OME-TIFF")
    return replace(raster, content=content, pixels=pixels)


def _undescribed(path: Path, file: Any, exif: PIL.Image.Exif) -> Iterator[Raster]:
    """A stack for each run of pages of one size and type. Thumbnails and masks are no pages."""
    listed = [page.aspage() for page in file.pages]
    pages = [page for page in listed if not page.is_reduced and not page.is_mask]
    pages = pages or [max([*listed, *(listed[0].pages or ())], key=lambda page: page.size)]
    full = [page for page in listed if not page.is_reduced]
    masks = {page.offset: after.offset for page, after in pairwise(full) if after.is_mask}
    pyramid = any(page.is_reduced for page in listed[1:])
    for _, alike in groupby(pages, lambda page: (page.shaped, page.dtype)):
        run = list(alike)
        raster = _stack(path, file, run[0], [page.offset for page in run], masks, exif)
        content = replace(raster.content, pyramid=raster.content.pyramid or pyramid)
        if len(run) > 1:
            content = replace(content, axes="I", shape=(len(run),))
        yield replace(raster, content=content)


def _stack(
    path: Path, file: Any, first: Any, offsets: list[int], masks: dict, exif: PIL.Image.Exif
) -> Raster:
    """The pages in the directories at `offsets`, as their `first` describes them.

    `masks` leads from a page's offset to its mask's.
    """
    # Only under its plain name does GDAL read a file's sidecars.
    named = [None if offset == file.pages.first.offset else offset for offset in offsets]
    found = {k: (path, masks[offset]) for k, offset in enumerate(offsets) if offset in masks}
    raster = open_with_gdal(GdalPixels(path, "GTiff", named, dict(found)))
    if Base.ImageDescription not in exif:
        raster.content.tags[""].pop("TIFFTAG_IMAGEDESCRIPTION", None)
    xmp, icc = (first.tags.valueof(tag, b"") for tag in (Base.XMLPacket, Base.InterColorProfile))
    content = replace(
        raster.content,
        exif=exif,
        xmp=xmp.encode() if isinstance(xmp, str) else bytes(xmp),
        icc=bytes(icc) if first.photometric != tifffile.PHOTOMETRIC.SEPARATED else b"",
    )
    unit = {2: "in", 3: "cm"}.get(first.resolutionunit) if "XResolution" in first.tags else None
    grid = replace(raster.grid, pixel_size=_spacing(first, unit))
    return replace(raster, grid=grid, content=content)


def _spacing(page: Any, unit: object) -> tuple[float, float, str] | None:
    x, y = page.resolution
    return pixel_size(1 / x, 1 / y, unit) if x and y else None


def _from_imagej(raster: Raster, first: Any, said: dict[str, Any]) -> Raster:
    kept = {k: v for k, v in said.items() if k not in (*_IMAGEJ_STALE, "xorigin", "yorigin")}
    grid = replace(raster.grid, pixel_size=_spacing(first, said.get("unit")))
    return replace(raster, grid=grid, content=replace(raster.content, metadata=kept))


def tiff_exif(path: Path) -> PIL.Image.Exif:
    """The first page's tags, read without its pixels: Pillow refuses most multi-band files."""
    tags = PIL.Image.Exif()
    with path.open("rb") as file:
        head = file.read(16)
        if head.startswith(b"MM\0+"):  # Pillow cannot read it, and no camera writes it
            return tags
        tags.endian, tags.bigtiff = "<" if head.startswith(b"II") else ">", head[2] == 43
        [offset] = struct.unpack_from("<8xQ" if tags.bigtiff else f"{tags.endian}4xL", head)
        tags.load_from_fp(file, offset)
        for directory in (IFD.Exif, IFD.GPSInfo):
            tags.get_ifd(directory)  # kept from here on, when the file is closed
        if IFD.Interop in tags.get_ifd(IFD.Exif):
            tags.get_ifd(IFD.Interop)
        dict(tags)
    return tags
