"""The pictures of a collection, known by their content."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tiepoint.core.errors import InputError
from tiepoint.io.pictures import SUFFIXES


@dataclass(frozen=True)
class Photo:
    """`name` is the relative POSIX path. `key` changes with the file's or the mask's content."""

    name: str
    path: Path
    mask: Path | None
    key: str

    @classmethod
    def at(cls, name: str, path: Path, mask: Path | None = None) -> "Photo":
        """Reads the files."""
        try:
            key = digest(*(file_digest(file) for file in (path, mask) if file))
        except OSError as error:
            raise InputError(f"cannot read {error.filename!r}: {error.strerror}") from error
        return cls(name, path.absolute(), mask and mask.absolute(), key)


def digest(*parts: object) -> str:
    """A short name for these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """A name for a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    found = {}
    if masks is not None:
        for name in names:
            options = masks / f"{name}.png", (masks / name).with_suffix(".png")
            found[name] = next((path for path in options if path.is_file()), None)
        if not any(found.values()):
            raise InputError(f"found no masks in {masks}: that of a/b.jpg is a/b.jpg.png")
    for name in names:
        try:
            if any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
                raise InputError(f"the name {name!r} is not text that COLMAP can store")
            if not (folder / name).is_file():
                raise InputError(f"{name!r} is missing, or is not an ordinary file")
            yield Photo.at(name, folder / name, found.get(name))
        except InputError as error:
            skip(name, str(error))
