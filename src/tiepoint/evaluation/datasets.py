"""Telling a dataset's layout, and listing its pairs."""

import os
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.errors import InputError, check_choice
from tiepoint.evaluation import imc, planar, posed, stereo
from tiepoint.evaluation.pairs import Pair
from tiepoint.io.lines import read_lines

# What a folder of each layout holds.
MARKS = {
    "jsonl": ("pairs.jsonl",),
    "hpatches": ("H_1_[0-9]*",),
    "oxford": ("H1to[0-9]*p",),
    "tum": ("rgb.txt", "groundtruth.txt"),
    "imc": ("calibration.csv", "pair_covisibility.csv"),
    "webcam": ("test/image_color",),
    "colmap": ("points3D.bin", "points3D.txt"),
    "stereo": tuple(names[2] for names in stereo.FILES),
    "views": ("views.txt",),
    "list": ("*pairs*.txt",),
    "loftr": ("[0-9][0-9][0-9][0-9]_*_*.npz",),
}
# Folders of published benchmarks, whose pictures mean nothing without their lists.
UNLISTED = ("Undistorted_SfM", "phoenix", "scene[0-9][0-9][0-9][0-9]_[0-9][0-9]")
LAYOUTS = ("auto", *MARKS, "pictures")
DEPTH = 2  # of folders below the dataset, in which its scenes are sought


def read_dataset(
    dataset: Path,
    layout: str = "auto",
    images: Path | None = None,
    step: int = 10,
    camera: Any = None,
) -> list[Pair]:
    """The pairs of a file, of a scene's folder, or of all the scenes in a folder."""
    check_choice("layout", layout, LAYOUTS)
    dataset = Path(os.path.abspath(dataset))
    if dataset.is_file():
        by_suffix = {".jsonl": "jsonl", ".npz": "loftr"}.get(dataset.suffix.lower(), "list")
        scenes = [(layout if layout in ("jsonl", "loftr", "list") else by_suffix, dataset)]
    elif dataset.is_dir():
        scenes = [] if layout == "pictures" else _scenes(dataset, layout, DEPTH)
    else:
        raise InputError(f"there is no file or folder {dataset}")
    if not scenes and layout not in ("auto", "pictures", "webcam"):
        raise InputError(f"found no {MARKS[layout][0]} in {dataset}")
    if not scenes and layout == "auto":
        patterns = ("*/" * depth + name for depth in range(DEPTH + 1) for name in UNLISTED)
        if part := next((path for pattern in patterns for path in dataset.glob(pattern)), None):
            raise InputError(
                f"{part} is from MegaDepth or ScanNet, but no list of pairs is with it: name the "
                "list and give this folder as its images, or force the layout pictures"
            )
    kinds = {kind for kind, _ in scenes}
    if images is not None and not images.is_dir():
        raise InputError(f"there is no folder of images {images}")
    if images is not None and not kinds & {"list", "views", "loftr", "colmap"}:
        raise InputError(f"images serves only lists of pairs and COLMAP's models, not {dataset}")
    if camera is not None and "tum" not in kinds:
        raise InputError(f"camera serves only sequences in TUM's layout, not {dataset}")

    def read(kind: str, path: Path) -> Iterable[Pair]:
        match kind:
            case "jsonl":
                return posed.manifest(path if path.is_file() else path / "pairs.jsonl")
            case "list":
                return posed.pair_list(path, images)
            case "views":
                return posed.posed_views(path, images)
            case "loftr":
                return posed.loftr_scene(path, images)
            case "tum":
                return posed.tum(path, step, camera)
            case "colmap":
                return posed.colmap(path, images or _colmap_images(path))
        return {
            "hpatches": planar.hpatches,
            "oxford": planar.oxford,
            "webcam": planar.webcam,
            "imc": imc.scene,
            "stereo": stereo.scene,
            "pictures": planar.pictures,
        }[kind](path)

    scenes = scenes or [("webcam" if layout == "webcam" else "pictures", dataset)]
    if not (pairs := [pair for scene in scenes for pair in read(*scene)]):
        raise InputError(f"{dataset} has no pairs with a truth")
    return pairs


def _scenes(folder: Path, layout: str, depth: int) -> list[tuple[str, Path]]:
    for kind, marks in MARKS.items():
        if layout in ("auto", kind) and (
            found := sorted(path for mark in marks for path in folder.glob(mark))
        ):
            if kind == "loftr":
                return [(kind, path) for path in found]
            if kind != "list":
                return [(kind, folder)]
            # Lists of names alone, as hloc's, hold no truth.
            if lists := [path for path in found if _fields(path) > 20]:
                return [(kind, path) for path in lists]
    below = sorted(path for path in folder.glob("[!.]*") if path.is_dir()) if depth else []
    return [scene for path in below for scene in _scenes(path, layout, depth - 1)]


def _fields(path: Path) -> int:
    lines = (line for _, line in read_lines(path) if not line.startswith("#"))
    return len(next(lines, "").replace(",", " ").replace(";", " ").split())


def _colmap_images(model: Path) -> Path:
    for parent in (model, *model.parents[:2]):
        if (parent / "images").is_dir():
            return parent / "images"
    raise InputError(f"found no folder named images beside the model {model}: give its images")


def thinned(pairs: list[Pair], limit: int | None) -> list[Pair]:
    """At most `limit` evenly spaced pairs of each scene."""
    kept = []
    for _, group in groupby(sorted(pairs, key=lambda pair: pair.scene), lambda pair: pair.scene):
        own = list(group)
        kept += [
            own[round(k)] for k in np.linspace(0, len(own) - 1, min(limit or len(own), len(own)))
        ]
    return kept
