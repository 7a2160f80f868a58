"""Datasets whose truth is a homography: HPatches, Oxford, fixed cameras, and synthetic warps."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tiepoint.collection.photos import picture_names
from tiepoint.core.errors import InputError
from tiepoint.evaluation.outputs import is_plot
from tiepoint.evaluation.pairs import Pair, Truth
from tiepoint.io.pictures import SUFFIXES
from tiepoint.io.tables import read_matrix

WARPS = 3
# Published HPatches tables leave these out, for their size.
OVERSIZED = {"i_contruction", "i_crownnight", "i_dc", "i_pencils", "i_whitebuilding"}
OVERSIZED |= {"v_artisans", "v_astronautis", "v_talent"}


def hpatches(folder: Path) -> Iterator[Pair]:
    """1.ppm against each k.ppm that has an H_1_k."""
    return _sequence(folder, r"H_1_(\d+)", "")


def oxford(folder: Path) -> Iterator[Pair]:
    """img1 against each imgk that has an H1tokp."""
    return _sequence(folder, r"H1to(\d+)p", "img")


def _sequence(folder: Path, pattern: str, prefix: str) -> Iterator[Pair]:
    files = sorted(folder.iterdir())

    def image(number: int) -> Path:
        stem = f"{prefix}{number}"
        return next(
            (p for p in files if p.stem == stem and p.suffix.lower() in SUFFIXES),
            folder / f"{stem}.ppm",
        )

    truths = {int(found[1]): path for path in files if (found := re.fullmatch(pattern, path.name))}
    for number in sorted(truths):
        yield Pair(
            f"{folder.name}/1-{number}",
            folder.name,
            image(1),
            image(number),
            Truth(read_matrix(truths[number])),
        )


def webcam(folder: Path) -> Iterator[Pair]:
    """A fixed camera's first picture against each later one: those of test/image_color, if any."""
    within = folder / "test" / "image_color"
    within = within if within.is_dir() else folder
    names = _own_pictures(within)
    for name in names[1:]:
        yield Pair(
            f"{folder.name}/{name}", folder.name, within / names[0], within / name, Truth(np.eye(3))
        )


def _own_pictures(folder: Path) -> list[str]:
    """Without the plots that any evaluation left in there."""
    return [name for name in picture_names(folder, []) if not is_plot(folder / name)]


def pictures(folder: Path) -> Iterator[Pair]:
    """Each picture against three random warps of itself."""
    if not (names := _own_pictures(folder)):
        raise InputError(f"found no dataset and no pictures in {folder}")
    for name in names:
        for k in range(1, WARPS + 1):
            yield Pair(f"{name}/warp{k}", folder.name, folder / name, None, Truth(np.eye(3)))
