"""The one writer: tiles to a file, with all that was known of their values and their grid."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.core.threads import parallel_map, thread_count
from tiepoint.io.grid import Grid, Window, tile_windows
from tiepoint.io.raster import Content

SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")
SIDECARS = (".aux.xml", ".ovr", ".msk")
# Pillow's name for a format, and the sample types, band counts and side that it can hold.
_PNG, _JPEG = ("PNG", ("uint8", "uint16"), (1, 2, 3, 4), 2**20), ("JPEG", ("uint8",), (1, 3), 65500)
_PICTURES = {".png": _PNG, ".jpg": _JPEG, ".jpeg": _JPEG}
_OF_THE_CAMERA = "Make Model Software DateTime Artist Copyright ImageDescription UniqueCameraModel"
_OF_THE_SENSOR = "CameraSerialNumber BlackLevel BlackLevelRepeatDim WhiteLevel"
_KEPT = [Base[name] for name in f"{_OF_THE_CAMERA} {_OF_THE_SENSOR}".split()]
# They hold offsets into the file that they came from, or count its pixels as stored.
_OF_THE_FILE = (Base.MakerNote, IFD.Interop, Base.ExifImageWidth, Base.ExifImageHeight)
_OF_THE_GRID = (
    Base.FocalLengthIn35mmFilm,
    Base.FocalPlaneXResolution,
    Base.FocalPlaneYResolution,
    Base.FocalPlaneResolutionUnit,
    Base.SubjectLocation,
    0x9214,  # the subject's area
)

Progress = Callable[[float], None]


@dataclass(frozen=True, eq=False)
class Tile:
    """(C, H, W) `values`, and (H, W) whether each pixel is `valid`."""

    values: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True, eq=False)
class Output:
    """An image to be written. `render` gives the tile of a page in a window, on any thread.

    `order` sorts windows so that the source is read from top to bottom. `labels` says that values
    must not be averaged. `resampled` says that the pixels are no longer those of the camera.
    """

    grid: Grid
    content: Content
    render: Callable[[int, Window], Tile]
    order: Callable[[list[Window]], list[Window]] = list
    labels: bool = False
    resampled: bool = True

    def tiles(self, page: int, windows: Sequence[Window]) -> Iterator[tuple[Window, Tile]]:
        """These windows of a page in turn, rendered a few at a time side by side."""
        count = 4 * thread_count()
        for start in range(0, len(windows), count):
            batch = windows[start : start + count]
            yield from zip(batch, parallel_map(lambda w: self.render(page, w), batch), strict=True)

    def assembled(self, page: int) -> tuple[np.ndarray, np.ndarray]:
        """The values (H, W, C) and the validity (H, W) of a whole page."""
        valid = np.zeros(self.grid.size[::-1], bool)
        values = np.empty((*valid.shape, len(self.content.bands)), self.content.dtype)
        for window, tile in self.tiles(page, self.order(tile_windows(self.grid.size))):
            values[window.slices], valid[window.slices] = tile.values.transpose(1, 2, 0), tile.valid
        return values, valid

    @property
    def exif(self) -> PIL.Image.Exif:
        """The EXIF tags that are still true."""
        source, kept = self.content.exif, PIL.Image.Exif()
        kept.update({tag: source[tag] for tag in _KEPT if tag in source})
        stale = _OF_THE_FILE + _OF_THE_GRID * self.resampled
        for directory, dropped in ((IFD.Exif, stale), (IFD.GPSInfo, ())):
            if tags := {k: v for k, v in source.get_ifd(directory).items() if k not in dropped}:
                kept[directory] = tags
        return kept

    @property
    def xmp(self) -> bytes:
        """The XMP packet, saying that the pixels are upright."""
        return re.sub(rb"""(tiff:Orientation(?:=["']|>))\d""", rb"\g<1>1", self.content.xmp)


def is_picture(path: str | os.PathLike[str]) -> bool:
    """Whether the name asks for PNG or JPEG."""
    return Path(path).suffix.lower() in _PICTURES


def check_format(path: str | os.PathLike[str], content: Content, grid: Grid) -> None:
    """Refuse a format that would lose part of the content, or the grid's georeferencing."""
    if not is_picture(path):
        return
    name, dtypes, counts, side = _PICTURES[Path(path).suffix.lower()]
    bands, nodata = content.bands, {band.nodata for band in content.bands}
    deep_colour = content.dtype != np.uint8 and len(bands) > 1
    losses = {
        "georeferencing": grid.georeferenced,
        f"{content.pages} pages": content.pages > 1,
        f"{len(bands)} bands of {content.dtype}": content.dtype.name not in dtypes
        or len(bands) not in counts,
        f"more than {side:,} pixels a side": max(grid.size) > side,
        "a palette": content.palette is not None and (name == "JPEG" or content.dtype != np.uint8),
        "scales and offsets": any((band.scale, band.offset) != (1, 0) for band in bands),
        "the names and units of bands": any(band.name or band.unit for band in bands),
        "these nodata values": nodata != {None}
        and (name == "JPEG" or len(bands) in (2, 4) or None in nodata),
        "values that count from white": content.min_is_white and content.palette is None,
        "XMP of this length": name == "JPEG" and len(content.xmp) > 65_000,
        "EXIF or XMP beside 16-bit colour": deep_colour
        and bool(content.xmp or content.exif.get_ifd(IFD.Exif)),
    }
    if lost := next((what for what, found in losses.items() if found), None):
        raise InputError(f"cannot write {path}: {name} cannot hold {lost}; name it .tif")


def write_image(path: str | os.PathLike[str], output: Output, progress: Progress | None) -> None:
    """Write atomically, telling `progress` the share that is done.

    A name that ends in .ome.tif gives OME-TIFF. Any other TIFF has the flavour that was read.
    """
    from tiepoint.io import write_stack, write_tiff

    content, (width, height) = output.content, output.grid.size
    check_format(path, content, output.grid)
    done: list[int] = [0]

    def count(pixels: int) -> None:
        done[0] += pixels
        if progress:
            progress(done[0] / (width * height * content.pages))

    flavour = "ome" if Path(path).stem.lower().endswith(".ome") else content.flavour
    with atomic_path(path) as partial:
        sidecar = None
        if is_picture(path):
            _write_picture(partial, output, count)
        else:
            if flavour or content.pages > 1:
                write_stack.write(partial, output, flavour, count)
            else:
                write_tiff.write(partial, output, count)
            write_tiff.append_camera_tags(partial, output)
            sidecar = write_tiff.sidecar(partial, output)
        # What GDAL and QGIS noted about an earlier file of this name would override the new one's.
        for suffix in SIDECARS:
            Path(f"{os.fspath(path)}{suffix}").unlink(missing_ok=True)
        if sidecar:
            with atomic_path(f"{os.fspath(path)}.aux.xml") as beside:
                beside.write_bytes(sidecar)


def _write_picture(path: Path, output: Output, count: Callable[[int], None]) -> None:
    content, name = output.content, _PICTURES[path.suffix.lower()][0]
    values = output.assembled(0)[0]
    if values.dtype != np.uint8 and values.shape[2] > 1:  # which Pillow cannot write
        from tiepoint.io.write_tiff import write_deep_png

        write_deep_png(path, values, content)
    else:
        picture = PIL.Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        options: dict[str, Any] = {"exif": output.exif or b"", "icc_profile": content.icc}
        inches = output.grid.pixel_size_in("in")
        if inches is not None and (1 / inches).max() < (2**16 if name == "JPEG" else 1e8):
            options["dpi"] = tuple((1 / inches).tolist())
        if name == "JPEG":
            options |= {"quality": 95, "xmp": output.xmp}
        else:
            texts = content.tags.get("", {}).items()
            options |= {"compress_level": 3, "pnginfo": _png_texts(texts, output.xmp)}
        if content.palette is not None:
            picture.putpalette(content.palette[:, :3].tobytes())
            if (content.palette[:, 3] < 255).any():
                options["transparency"] = content.palette[:, 3].tobytes()
        elif content.bands[0].nodata is not None:
            clear = tuple(content.fill.tolist())
            options["transparency"] = clear if len(clear) == 3 else clear[0]
        picture.save(path, name, **options)
    count(values[..., 0].size)


def _png_texts(texts: Iterable[tuple[str, str]], xmp: bytes) -> PngInfo:
    chunks = PngInfo()
    for key, text in texts:
        chunks.add_text(key.encode("latin-1", "replace")[:79], text)
    if xmp:
        chunks.add_itxt("XML:com.adobe.xmp", xmp)
    return chunks
