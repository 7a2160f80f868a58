"""What a batch found."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Georeference:
    """A model's place: x, y and z are metres east, north and up from `origin`.

    origin: latitude and longitude in degrees (WGS 84), and the altitude in metres as EXIF has it.
    crs: the PROJ string of x and y. residuals: for each photo with a fix, its camera less that fix,
    in metres east, north and up. outliers: the photos whose fix was left out of the fit.
    levelled: whether the fixes lie along a line, so that the cameras had to say which way is up.
    """

    origin: list[float]
    crs: str
    residuals: dict[str, list[float]]
    outliers: list[str]
    levelled: bool


@dataclass(frozen=True)
class Summary:
    """What a batch found. True when any pair matched.

    components: the names of images that matched pairs connect, largest group first.
    skipped: why each unusable file was left out. models: the images in each reconstruction.
    points, track_length, error_px: the largest model's 3D points, their mean number of views, and
    their mean reprojection error. georeference: its place, if GPS gave one.
    reason: why there is no model. image_folder: where COLMAP finds the images under their names in
    the database. notes: what else was done that the user should know of.
    """

    images: int
    pairs: int
    matched: int
    components: list[list[str]]
    skipped: dict[str, str]
    models: list[int] | None = None
    points: int | None = None
    track_length: float | None = None
    error_px: float | None = None
    georeference: Georeference | None = None
    reason: str | None = None
    image_folder: str = ""
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.matched > 0

    def to_json(self) -> str:
        """Every field under its own name."""
        return json.dumps(asdict(self))
