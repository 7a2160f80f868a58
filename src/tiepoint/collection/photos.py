"""The pictures of a collection, known by their content."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tiepoint.core.camera import Camera
from tiepoint.core.digests import digest, file_digest
from tiepoint.core.errors import InputError
from tiepoint.io.pictures import SUFFIXES

COLMAP_READS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
# Folders in the output: a video's keyframes, and the photos as COLMAP and hloc need them.
KEYFRAMES = "images"
FOR_COLMAP, FOR_HLOC = COPIES = "images-colmap", "images-hloc"


@dataclass(frozen=True)
class Photo:
    """`name` is the relative POSIX path. `key` changes with the file's or the mask's content.

    `camera` is its calibration, if one was given. If `oblique`, its view at 45° is described
    beforehand, so that retrieval finds it under any rotation; otherwise, only if a pair needs it.
    """

    name: str
    path: Path
    mask: Path | None
    key: str
    camera: Camera | None = None
    oblique: bool = True

    @classmethod
    def at(cls, name: str, path: Path, mask: Path | None = None) -> Photo:
        """Reads the files."""
        try:
            key = digest(*(file_digest(file) for file in (path, mask) if file))
        except OSError as error:
            raise InputError(f"cannot read {error.filename!r}: {error.strerror}") from error
        return cls(name, path.absolute(), mask and mask.absolute(), key)


def colmap_name(name: str) -> str:
    """The name itself, or that of its copy if COLMAP cannot read the format."""
    return name if name.lower().endswith(COLMAP_READS) else f"{name}.jpg"


def hloc_name(name: str) -> str:
    """A photo's name in hloc's files: with %20 for a space, since hloc splits its lists there."""
    return re.sub(r"\s", lambda space: quote(space[0]), colmap_name(name))


def hloc_pair(*names: str) -> str:
    """The name of the entry for these photos."""
    return "/".join(hloc_name(name).replace("/", "-") for name in names)


def picture_names(folder: Path, leave_out: Sequence[Path]) -> list[str]:
    """The sorted relative paths of the pictures in a folder and below, except hidden ones."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    seen, names = {path.resolve() for path in leave_out} - {folder.resolve()}, []
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "@eaDir")))
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        names += [p.relative_to(folder).as_posix() for p in paths if p.suffix.lower() in SUFFIXES]
    return sorted(names)


def find_photos(
    folder: Path, names: Sequence[str], masks: Path | None, skip: Callable[[str, str], None]
) -> Iterator[Photo]:
    """The photos of these `names`, with their masks. `skip` hears of each that fails, and why."""
    found: dict[str, Path | None] = {}
    if masks is not None and masks.is_file():
        found = dict.fromkeys(names, masks)
    elif masks is not None:
        for name in names:
            options = masks / f"{name}.png", (masks / name).with_suffix(".png")
            found[name] = next((path for path in options if path.is_file()), None)
        if not any(found.values()):
            raise InputError(f"found no masks in {masks}: that of a/b.jpg is a/b.jpg.png")
        used = {path.resolve() for path in found.values() if path}
        for name in picture_names(masks, [folder]) if masks.resolve() != folder.resolve() else []:
            if (masks / name).resolve() not in used:
                stray = os.fspath(masks / name)
                skip(stray, f"the mask {stray!r} fits no image: that of a/b.jpg is a/b.jpg.png")
    for name in names:
        try:
            if any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
                raise InputError(f"the name {name!r} is not text that COLMAP can store")
            if not (folder / name).is_file():
                raise InputError(f"{name!r} is missing, or is not an ordinary file")
            yield Photo.at(name, folder / name, found.get(name))
        except InputError as error:
            skip(name, str(error))
