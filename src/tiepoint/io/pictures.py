"""Image files and PIL images."""

import struct
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
from PIL.ImageFile import ImageFile

from tiepoint.core.errors import InputError
from tiepoint.io.decoded import Decoded, check_number, check_size, choose_bands
from tiepoint.io.exif import apply_exif

# Not all that Pillow knows: some of its formats start outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "AVIF", "HEIF", "TGA")
SUFFIXES = ".jpg .jpeg .png .tif .tiff .bmp .ppm .pgm .webp .avif .heic .heif .jp2".split()  # noqa: SIM905
LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_DRIVERS: dict[str, bytes | tuple[bytes, ...]] = {
    "GTiff": _TIFF,
    "JP2OpenJPEG": _JPEG_2000,
    "PNG": b"\x89PNG",
    "PNM": (b"P5", b"P6"),
}
_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)
_limit_lock = threading.Lock()


def gdal_driver(path: Path) -> str | None:
    """GDAL's name for a file's format, among those that hold more than 8-bit RGB."""
    head = _head(path)
    return next((name for name, marks in _DRIVERS.items() if head.startswith(marks)), None)


def stored_exif(path: Path) -> PIL.Image.Exif:
    """The tags of a file, without its pixels."""
    if (head := _head(path)).startswith(_TIFF + _JPEG_2000):
        return _tiff_tags(path, head)
    with _open(path, head) as picture:
        # For PNG, Pillow would decode everything in search of tags that follow the pixels.
        return PIL.Image.Image.getexif(picture)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except (OSError, ValueError) as error:
        raise InputError(str(getattr(error, "strerror", error)).lower()) from error
    if not head:
        raise InputError("the file is empty")
    return head


def read_file(path: Path, band: int | None, page: int | None) -> Decoded:
    """Decode a file by its content, whatever its name says."""
    if (head := _head(path)).startswith(_TIFF + _JPEG_2000):
        from tiepoint.io.rasters import read_raster

        if head.startswith(_JPEG_2000):
            return read_raster(path, "JP2OpenJPEG", band, page)
        return apply_exif(read_raster(path, "GTiff", band, page), _tiff_tags(path, head))
    with _open(path, head) as picture:
        # Pillow would keep only the top 8 bits of deep colour.
        deep_png = picture.format == "PNG" and head[24] == 16 and head[25] != 0
        deep_ppm = head.startswith(b"P6") and picture.tile[0].codec_name == "ppm"
        if deep_png or (deep_ppm and picture.tile[0].args[-1] > 255):  # type: ignore[index,operator]
            from tiepoint.io.rasters import read_raster

            stored = read_raster(path, "PNG" if deep_png else "PNM", band, page)
            return apply_exif(stored, picture.getexif())
        return read_picture(picture, band, page)


def _open(path: Path, head: bytes) -> ImageFile:
    heif = head[4:8] == b"ftyp" and b"avi" not in head[8:]
    if heif:
        import pillow_heif

        pillow_heif.register_heif_opener()
    # Pillow's own limit is global and lower than ours, so it is lifted for the header alone.
    with _limit_lock:
        theirs, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            return PIL.Image.open(path, formats=[f for f in FORMATS if heif or f != "HEIF"])
        except PIL.UnidentifiedImageError as error:
            raise InputError(
                "it is not an image of a known format, or its header is damaged"
            ) from error
        except _DAMAGED as error:
            raise InputError(f"it is truncated or damaged ({error})") from error
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = theirs


def _tiff_tags(path: Path, head: bytes) -> PIL.Image.Exif:
    """Read without opening the image, as Pillow refuses most multi-band files."""
    tags = PIL.Image.Exif()
    if head.startswith(_TIFF[:2]):  # BigTIFF is not written by cameras
        with path.open("rb") as file:
            tags.load_from_fp(file)
            for directory in (PIL.ExifTags.IFD.Exif, PIL.ExifTags.IFD.GPSInfo):
                tags.get_ifd(directory)  # kept from here on, when the file is closed
            dict(tags)
    return tags


def read_picture(picture: PIL.Image.Image, band: int | None, page: int | None) -> Decoded:
    """Decode a PIL image: its current frame, or `page`."""
    frame = picture.tell()
    try:
        if page is not None:
            picture.seek(check_number("page", page, getattr(picture, "n_frames", 1)))
        check_size(*picture.size)
        picture.load()
        stored = _samples(picture)
        count = stored.bands.shape[2]
        if band is not None:
            stored = replace(stored, bands=stored.bands[..., choose_bands(band, count, ())])
        return apply_exif(replace(stored, lossy=picture.format in LOSSY), picture.getexif())
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(f"it is truncated or damaged ({error})") from error
    finally:
        if picture.tell() != frame:
            picture.seek(frame)


def _samples(picture: PIL.Image.Image) -> Decoded:
    if picture.mode.startswith(("I", "F")):
        values, clear = np.asarray(picture), picture.info.get("transparency")
        return Decoded(values[..., None], None if clear is None else values != clear)
    grey = picture.mode in ("1", "L", "LA", "La")
    mode = ("L" if grey else "RGB") + "A" * picture.has_transparency_data
    values = np.atleast_3d(np.asarray(picture if picture.mode == mode else picture.convert(mode)))
    return Decoded(values[..., :-1], values[..., -1] > 0) if mode[-1] == "A" else Decoded(values)
