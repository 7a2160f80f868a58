"""Images that are held in memory: what Pillow decodes, and arrays."""

import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import IFD
from PIL.ImageFile import ImageFile

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import check_number, check_size
from tiepoint.io.grid import Grid, Window, pixel_size
from tiepoint.io.raster import Band, Content, Raster, plain_bands
from tiepoint.io.tones import is_alpha

# Not all that Pillow knows: some of its formats start outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "AVIF", "HEIF", "TGA")
SUFFIXES = ".jpg .jpeg .png .tif .tiff .bmp .ppm .pgm .webp .avif .heic .heif .jp2".split()  # noqa: SIM905
LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
RAW = "it is a camera's raw file, which must be developed into a TIFF or a JPEG first"
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_2000_MARKS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_DRIVERS = {"JPEG": "JPEG", "MPO": "JPEG", "PNG": "PNG", "BMP": "BMP", "GIF": "GIF", "PPM": "PNM"}
_WIDER = {"bool": "uint8", "float16": "float32", "float128": "float64", "complex256": "complex128"}
_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)
_limit_lock = threading.Lock()

Arrays = tuple[np.ndarray, np.ndarray | None]


class ArrayPixels:
    """Values (pages, H, W, C) and their mask (pages, H, W), which `load` gives again if asked."""

    def __init__(self, load: Callable[[], Arrays], loaded: Arrays | None = None) -> None:
        self._load, self._loaded, self._lock = load, loaded, threading.Lock()

    def read(self, page: int, bands: Sequence[int], window: Window) -> Arrays:
        with self._lock:
            values, mask = self._loaded = self._loaded or self._load()
        part = values[page][window.slices]
        if list(bands) != list(range(part.shape[2])):
            part = part[..., list(bands)]
        with np.errstate(over="ignore"):  # what only a long double can hold counts as infinite
            part = part.astype(_held_as(part.dtype), copy=False)
        return part.transpose(2, 0, 1), None if mask is None else mask[page][window.slices]

    def close(self) -> None:
        self._loaded = None


def _held_as(dtype: np.dtype) -> np.dtype:
    """The type in this machine's byte order, or a wider one if OpenCV or GDAL cannot take it."""
    return np.dtype(_WIDER.get(dtype.name, dtype.name))


def open_array(source: Any, stack: bool = False) -> Raster:
    """An H×W or H×W×C array, masked or not; or a `stack` of them along a first axis."""
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"it is not an array of numbers ({error})") from error
    if array.dtype.kind not in "buifc" or array.ndim - stack not in (2, 3):
        given = f"{array.dtype} of shape {array.shape}" if array.ndim else type(source).__name__
        shapes = "N×H×W or N×H×W×C" if stack else "H×W or H×W×C"
        raise InputError(f"expected a path, a PIL image, or numbers shaped {shapes}; got {given}")
    shape = (1,) * (not stack) + array.shape + (1,) * (array.ndim - stack == 2)
    pages, height, width, count = shape
    check_size(width, height if count * pages else 0)
    if height <= 4 and count > 16:
        raise InputError(f"shape {array.shape} has its channels first; expected H×W×C")
    values, mask = array.reshape(shape), None
    if np.ma.is_masked(source):
        hidden = np.ma.getmaskarray(source).reshape(shape)
        mask = ~hidden[..., ~hidden.all((0, 1, 2)) | hidden.all()].any(3)
    alpha = count in (2, 4) and array.dtype.kind != "c" and is_alpha(values[0, ..., -1])
    content = Content(
        _held_as(array.dtype), plain_bands(count, alpha), count - 1 if alpha else None
    )
    if stack:
        content = replace(content, axes="T", shape=(pages,))
    return Raster("", Grid((width, height)), content, ArrayPixels(lambda: (values, mask)))


def file_head(path: Path) -> bytes:
    """A file's first bytes, which tell its format."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except (OSError, ValueError) as error:
        raise InputError(str(getattr(error, "strerror", error)).lower()) from error
    if not head:
        raise InputError("the file is empty")
    return head


def stored_exif(path: Path) -> PIL.Image.Exif:
    """The EXIF tags of a file, with its orientation as stored."""
    if (head := file_head(path)).startswith(JPEG_2000_MARKS):
        return PIL.Image.Exif()
    if head.startswith(TIFF_MARKS):
        from tiepoint.io.tiffs import tiff_exif

        return tiff_exif(path)
    with _open(path, head) as picture, _damage_named():
        return picture.getexif()


def open_picture_file(path: Path, head: bytes, page: int | None) -> Raster:
    """A file that Pillow opens, with its world file and .aux.xml if it has any."""
    with _open(path, head) as picture:
        driver = _DRIVERS.get(picture.format or "")
        # Pillow would keep only the top 8 bits of deep colour.
        deep_png = picture.format == "PNG" and head[24] == 16 and head[25] != 0
        deep_ppm = head.startswith(b"P6") and picture.tile[0].codec_name == "ppm"
        if deep_png or (deep_ppm and picture.tile[0].args[-1] > 255):  # type: ignore[index,operator]
            from tiepoint.io.gdal import GdalPixels, open_with_gdal

            check_size(*picture.size)
            check_number("page", 1 if page is None else page, 1)
            raster = open_with_gdal(GdalPixels(path, "PNG" if deep_png else "PNM"))
            with _damage_named():
                return _with_tags(raster, picture)
        raster = open_picture(picture, page, lambda: _open(path, head))
    ending = path.suffix[1:]
    worlds = (".wld", f".{ending}w", f".{ending[:1]}{ending[-1:]}w", f"{path.suffix}.aux.xml")
    names = (f"{path.stem}{spelled}" for end in worlds for spelled in (end, end.upper()))
    if driver and any(os.path.isfile(path.with_name(name)) for name in names):
        from tiepoint.io.gdal import with_sidecars

        return with_sidecars(raster, path, driver)
    return raster


def _open(path: Path, head: bytes) -> ImageFile:
    heif = head[4:8] == b"ftyp" and b"avi" not in head[8:]
    if heif:
        import pi_heif

        pi_heif.register_heif_opener()
    # Pillow's own limit is global and lower than ours, so it is lifted for the header alone.
    with _limit_lock, _damage_named():
        theirs, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            return PIL.Image.open(path, formats=[f for f in FORMATS if heif or f != "HEIF"])
        except PIL.UnidentifiedImageError as error:
            raise InputError(
                "it is not an image of a known format, or its header is damaged"
            ) from error
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = theirs


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(f"it is truncated or damaged ({error})") from error


def open_picture(
    picture: PIL.Image.Image,
    page: int | None,
    reopen: Callable[[], AbstractContextManager[PIL.Image.Image]] | None = None,
) -> Raster:
    """A PIL image's current frame, or `page`. `reopen` gives the image again once it is closed."""

    def load() -> Arrays:
        with reopen() if reopen else nullcontext(picture) as again, _frame(again, page):
            return _samples(again)[0][None], None

    with _frame(picture, page):
        values, content = _samples(picture)
        pixels = ArrayPixels(load, (values[None], None))
        return _with_tags(Raster("", Grid(picture.size), content, pixels), picture)


@contextmanager
def _frame(picture: PIL.Image.Image, page: int | None) -> Iterator[None]:
    """Within this, the picture is at `page` and loaded."""
    frame = picture.tell()
    try:
        with _damage_named():
            if page is not None:
                picture.seek(check_number("page", page, getattr(picture, "n_frames", 1)))
            check_size(*picture.size)
            picture.load()
            yield
    finally:
        if picture.tell() != frame:
            picture.seek(frame)


def _samples(picture: PIL.Image.Image) -> tuple[np.ndarray, Content]:
    """The (H, W, C) values of a loaded picture, and what they mean."""
    clear, lossy = picture.info.get("transparency"), picture.format in LOSSY
    if picture.mode == "P":
        indices = picture.crop((0, 0, 256, 1))
        indices.frombytes(bytes(range(256)))
        palette = np.asarray(indices.convert("RGBA"))[0, : len(picture.getpalette() or ()) // 3]
        palette = palette if len(palette) else np.asarray(indices.convert("RGBA"))[0]
        values = np.asarray(picture)[..., None]
        return values, Content(values.dtype, (Band("palette"),), palette=palette)
    if not picture.mode.startswith(("I", "F")):
        grey, alpha = picture.mode in ("1", "L", "LA", "La"), picture.has_transparency_data
        if picture.mode != "L" and (mode := ("L" if grey else "RGB") + "A" * alpha) != picture.mode:
            picture = picture.convert(mode)
    values = np.atleast_3d(np.asarray(picture))
    count, alpha = values.shape[2], picture.mode.endswith("A")
    bands = (Band("gray", clear),) if count == 1 else plain_bands(count, alpha)
    return values, Content(_held_as(values.dtype), bands, count - 1 if alpha else None, lossy=lossy)


def _with_tags(raster: Raster, picture: PIL.Image.Image) -> Raster:
    exif, info = picture.getexif(), picture.info
    for directory in (IFD.Exif, IFD.GPSInfo):
        exif.get_ifd(directory)  # kept from here on, when the file is closed
    texts = getattr(picture, "text", {}) if picture.format == "PNG" else {}
    texts = {k: str(v) for k, v in texts.items() if not k.startswith(("XML:", "Raw profile"))}
    xmp, icc = info.get("xmp") or b"", picture.mode != "CMYK" and info.get("icc_profile")
    xmp = xmp.encode() if isinstance(xmp, str) else bytes(xmp)
    content = replace(raster.content, exif=exif, xmp=xmp, icc=icc or b"")
    x, y = map(float, info.get("dpi") or (0, 0))
    grid = replace(raster.grid, pixel_size=pixel_size(1 / x, 1 / y, "in") if x and y else None)
    return replace(raster, grid=grid, content=replace(content, tags=content.tags or {"": texts}))
