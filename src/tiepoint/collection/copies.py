"""Folders of the photos as COLMAP and hloc can read them, where the user's own will not do."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import PIL.Image

from tiepoint.collection.frames import QUALITY
from tiepoint.collection.photos import (
    FOR_COLMAP,
    FOR_HLOC,
    KEYFRAMES,
    Photo,
    colmap_name,
    hloc_name,
)
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import digest
from tiepoint.io.images import read_image


def as_exported(photo: Photo, facts: dict) -> dict:
    """A photo's facts, or those of its copy, which is stored upright."""
    return facts if colmap_name(photo.name) == photo.name else facts | {"orientation": 1}


def stage_images(staged: Path, photos: Sequence[Photo], store: Path, video: bool) -> str | None:
    """Make the folders that are needed. Returns the name of COLMAP's, if it needs one."""
    converted = any(colmap_name(photo.name) != photo.name for photo in photos)
    own = KEYFRAMES if video else FOR_COLMAP if converted else None
    wanted: dict[str, Callable[[str], str]] = {own: colmap_name} if own else {}
    if any(hloc_name(photo.name) != colmap_name(photo.name) for photo in photos):
        wanted[FOR_HLOC] = hloc_name
    for folder, rename in wanted.items():
        for photo in photos:
            source = photo.path if colmap_name(photo.name) == photo.name else _jpeg(photo, store)
            make_folder((target := staged / folder / rename(photo.name)).parent)
            try:  # what is in the store must outlive it
                (os.link if source.is_relative_to(store) else os.symlink)(source, target)
            except OSError:  # not every file system has links
                shutil.copyfile(source, target)
    return own


def _jpeg(photo: Photo, store: Path) -> Path:
    if not (path := store / "copies" / f"{digest(photo.key, QUALITY)}.jpg").exists():
        make_folder(path.parent)
        with atomic_path(path) as partial:
            PIL.Image.fromarray(read_image(photo.path).pixels).save(partial, quality=QUALITY)
    return path
