"""What EXIF says about which way is up, the lens, and the place."""

import numpy as np
from PIL.ExifTags import GPS, IFD, Base, Interop
from PIL.Image import Exif

from tiepoint.core.camera import MAX_DIAGONAL_FOCALS, Camera
from tiepoint.core.transforms import affine

FULL_FRAME_DIAGONAL_MM = float(np.hypot(36, 24))
MIN_SENSOR_MM = 2.0
MM_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_SIZE_TAGS = (
    *(Base.ExifImageWidth, Base.ExifImageHeight, Base.ImageWidth, Base.ImageLength),
    *(Interop.RelatedImageWidth, Interop.RelatedImageHeight),
)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stored pixels (H, W, ...) as they are meant to be seen."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def exif_camera(exif: Exif, width: int, height: int) -> Camera | None:
    """The camera that the tags imply for an upright image of this size, if any."""
    tags = dict(exif) | exif.get_ifd(IFD.Exif)
    if IFD.Interop in tags:
        tags = exif.get_ifd(IFD.Interop) | tags

    def number(tag: int) -> float:
        try:
            return float(tags.get(tag, 0))
        except TypeError, ValueError:  # a damaged tag must not make the picture unreadable
            return 0.0

    focal = number(Base.FocalLengthIn35mmFilm) * np.hypot(width, height) / FULL_FRAME_DIAGONAL_MM
    if not focal > 0:
        unit = MM_PER_UNIT.get(tags.get(Base.FocalPlaneResolutionUnit, 2), np.inf)
        per_mm = number(Base.FocalPlaneXResolution) / unit
        # The resolution is that of the picture as taken. An editor that shrinks it rewrites some
        # of the tags for its size; if it rewrote them all, the sensor seems to shrink too.
        taken = max(map(number, _SIZE_TAGS)) or max(width, height)
        if taken < MIN_SENSOR_MM * per_mm:
            return None
        focal = number(Base.FocalLength) * per_mm * max(width, height) / taken
    if not np.hypot(width, height) / MAX_DIAGONAL_FOCALS < focal < np.inf:
        return None
    centre = (width - 1) / 2, (height - 1) / 2
    return Camera(focal, focal, *centre, size=(width, height), guessed=True)


def orientation_of(exif: Exif) -> int:
    """1 to 8; a missing or meaningless tag is 1, for as stored."""
    tag = exif.get(Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1


def stored_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """The (width, height) in the file of an image whose upright size is `size`."""
    return (size[1], size[0]) if orientation >= 5 else (size[0], size[1])


def to_stored(size: tuple[int, int], orientation: int) -> np.ndarray:
    """The 3×3 map from the pixels of an upright image of this `size` to those in its file."""
    corners = np.mgrid[:2, :2][::-1].transpose(1, 2, 0) * np.subtract(
        stored_size(size, orientation), 1
    )
    (origin, right), (below, _) = upright(corners, orientation)
    return affine(np.sign([right - origin, below - origin]).T, origin)


def gps_position(exif: Exif) -> tuple[float, float] | None:
    """Latitude and longitude in degrees, if the tags hold a fix."""
    tags = exif.get_ifd(IFD.GPSInfo)
    try:
        latitude, longitude = (
            float(np.array(tags[tag], float) @ [1, 1 / 60, 1 / 3600])
            * (-1 if tags.get(tag - 1) in ("S", "W") else 1)
            for tag in (GPS.GPSLatitude, GPS.GPSLongitude)
        )
    except KeyError, TypeError, ValueError:
        return None
    # Cameras without a fix write zeros, or 0/0.
    return (latitude, longitude) if abs(latitude) + abs(longitude) > 0 else None
