"""From folders of pictures to a folder of weights."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from tiepoint.core.atomic import make_folder
from tiepoint.core.errors import InputError
from tiepoint.io.images import read_image
from tiepoint.io.pictures import SUFFIXES
from tiepoint.training.export import FLOAT_FILE, export_network
from tiepoint.training.loop import Batches, Progress, fit
from tiepoint.training.model import Network
from tiepoint.training.pairs import Pictures, make_sample

CHECKPOINT_FILE = "checkpoint.pt"
LONG_SIDE = 1024
MIN_SIDE = 64
CALIBRATION_PAIRS = 64


def load_pictures(images: Path, aligned: Path | None, report: Callable[[str], None]) -> Pictures:
    """Read the training pictures into memory. Those that cannot be used go to `report`."""

    def read(folder: Path) -> dict[Path, np.ndarray]:
        found = {}
        for path in sorted(folder.rglob("*")):
            try:
                if path.suffix.lower() in SUFFIXES:
                    found[path] = _read(path)
            except InputError as error:
                report(f"skipped: {error}")
        if not found:
            raise InputError(f"found no usable pictures in {folder}")
        return found

    pairs = []
    ends = (
        {path.with_suffix(""): pixels for path, pixels in read(aligned).items()} if aligned else {}
    )
    for path, first in ends.items():
        if path.name.endswith("_a"):
            second = ends.get(path.with_name(f"{path.name[:-1]}b"))
            if second is None or second.shape != first.shape:
                raise InputError(f"{path} has no partner ending in _b of the same size")
            pairs.append((first, second))
    if aligned and not pairs:
        raise InputError(f"found no pairs named NAME_a and NAME_b in {aligned}")
    return Pictures(list(read(images).values()), pairs)


def _read(path: Path) -> np.ndarray:
    pixels = read_image(path).pixels
    if (scale := LONG_SIDE / max(pixels.shape)) < 1 and min(pixels.shape[:2]) * scale >= 1:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if min(pixels.shape[:2]) < MIN_SIDE:
        raise InputError(f"{path} is under {MIN_SIDE} px a side")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def load_network(folder: Path) -> Network:
    """The float network in a folder of weights."""
    network = Network()
    try:
        network.load_state_dict(load_file(folder / FLOAT_FILE))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder / FLOAT_FILE} is missing, damaged or of another network"
        ) from error
    return network


def train_network(
    pictures: Pictures,
    out: Path,
    steps: int,
    batch: int = 6,
    seed: int = 0,
    start: Path | None = None,
    workers: int = 0,
) -> Iterator[Progress]:
    """Train, from the weights in `start` if given, and export to `out`, or resume there."""
    torch.manual_seed(seed)
    network = load_network(start) if start else Network()
    if (out / FLOAT_FILE).exists() and not (out / CHECKPOINT_FILE).exists():
        raise InputError(f"{out} holds weights that this would overwrite: choose another folder")
    make_folder(out)
    content = 0
    for pixels in (*pictures.photos, *(first for first, _ in pictures.aligned)):
        content = zlib.crc32(pixels.tobytes(), content)
    run = f"pictures {content:08x}, batch {batch}, seed {seed}"
    yield from fit(
        network, Batches(pictures, batch, seed), steps, out / CHECKPOINT_FILE, run, workers
    )
    rng = np.random.default_rng(seed)
    export_network(
        network, (make_sample(pictures, rng)["images"][0] for _ in range(CALIBRATION_PAIRS)), out
    )
