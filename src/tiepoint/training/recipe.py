"""From pictures to a folder of weights, for each of our networks."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import file_digest
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.weights import SHIPPED_WEIGHTS, Weights, write_manifest
from tiepoint.features.network import NETWORK_FILE
from tiepoint.filters.learned import FILTER_FILE
from tiepoint.matchers import spot
from tiepoint.training import export, outliers
from tiepoint.training.loop import Batches, Loss, Progress, fit, validate
from tiepoint.training.losses import pair_loss
from tiepoint.training.model import Network
from tiepoint.training.pairs import make_sample
from tiepoint.training.pictures import Pictures
from tiepoint.training.spot_losses import spot_loss, spot_sample
from tiepoint.training.spot_model import Spot

CHECKPOINT_FILE = "checkpoint.pt"
CALIBRATION_PAIRS = 64
VALIDATION_PAIRS = 96
VALIDATION_STEPS = 500
FINE_TUNING_RATE = 0.4  # of the rate from scratch


@dataclass(frozen=True)
class Recipe:
    """`sample` takes the folder of the sparse network, pictures and a generator. `export` takes the
    trained module, samples and a folder. `files` are the float weights, then what is exported."""

    build: Callable[[], torch.nn.Module]
    sample: Callable[[Path, Pictures, np.random.Generator], dict[str, np.ndarray]]
    loss: Loss
    export: Callable[[Any, Iterator[dict[str, np.ndarray]], Path], None]
    files: tuple[str, ...]
    batch: int


def _network_sample(_: Path, pictures: Pictures, rng: np.random.Generator) -> dict[str, np.ndarray]:
    return make_sample(pictures, rng)


RECIPES = {
    "net": Recipe(
        Network,
        _network_sample,
        pair_loss,
        export.export_network,
        ("network.safetensors", NETWORK_FILE),
        6,
    ),
    "spot": Recipe(
        Spot,
        spot_sample,
        spot_loss,
        export.export_spot,
        ("spot.safetensors", *spot.STAGE_FILES, spot.FINE_FILE),
        4,
    ),
    "filter": Recipe(
        outliers.OutlierNetwork,
        outliers.filter_sample,
        outliers.filter_loss,
        export.export_filter,
        ("filter.safetensors", FILTER_FILE),
        1,
    ),
}


def load_network(folder: Path, name: str = "net") -> Any:
    """The float weights of one of RECIPES, from a folder of weights."""
    network, path = RECIPES[name].build(), folder / RECIPES[name].files[0]
    try:
        network.load_state_dict(load_file(path))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{path} is missing, damaged or of another network") from error
    return network


def train_network(
    pictures: Pictures,
    out: Path,
    steps: int,
    batch: int | None = None,
    seed: int = 0,
    start: Path | None = None,
    workers: int = 0,
    name: str = "net",
    scratch: bool = False,
) -> Iterator[Progress]:
    """Train one of RECIPES from the weights in `start` and export to `out`, or resume there.

    From `scratch`, that network alone starts from nothing. `out` also gets whichever of `start`'s
    other networks still fit, so that it stands by itself.
    """
    recipe, start = RECIPES[check_choice("network", name, RECIPES)], start or SHIPPED_WEIGHTS
    if not (start / NETWORK_FILE).exists():
        raise InputError(f"cannot read the weights {start / NETWORK_FILE}: there is no such file")
    torch.manual_seed(seed)
    network = (
        recipe.build()
        if scratch
        else load_network(Weights(start).holding(recipe.files[-1]).folder, name)
    )
    if (out / NETWORK_FILE).exists() and not (out / CHECKPOINT_FILE).exists():
        raise InputError(f"{out} holds weights that this would overwrite: choose another folder")
    make_folder(out)
    size = 1 if name == "filter" else batch or recipe.batch  # its pairs differ in their size
    run = f"pictures {pictures.checksum}, batch {size}, seed {seed}"
    if name != "net":
        run += f", {name} on the network {file_digest(start / NETWORK_FILE)[:8]}"
    training, held = (
        Batches(partial(recipe.sample, start, part), size, seed + k)
        for k, part in enumerate(replace(pictures, even=not scratch).split())
    )
    score = partial(
        validate, network, recipe.loss, [held[k] for k in range(-(-VALIDATION_PAIRS // size))]
    )
    if not (out / CHECKPOINT_FILE).exists():
        yield Progress(0, np.nan, np.nan, score())
    for now in fit(
        network,
        recipe.loss,
        training,
        steps,
        out / CHECKPOINT_FILE,
        run,
        workers,
        1 if scratch else FINE_TUNING_RATE,
    ):
        yield (
            replace(now, validation=score())
            if now.step % VALIDATION_STEPS == 0 or now.step == steps
            else now
        )
    rng = np.random.default_rng(seed)
    save_network(network, name, (training.sample(rng) for _ in range(CALIBRATION_PAIRS)), out)
    # The transformer is tied to the sparse network that it was trained on.
    for other in {"net": ["filter"], "spot": ["net", "filter"], "filter": ["net", "spot"]}[name]:
        for file in RECIPES[other].files:
            if (start / file).exists():
                with atomic_path(out / file) as path:
                    shutil.copyfile(start / file, path)
    write_manifest(out)


def save_network(
    network: torch.nn.Module, name: str, samples: Iterator[dict[str, np.ndarray]], folder: Path
) -> None:
    """Write the float weights, to train further, and the ONNX files that matching runs."""
    network.cpu().eval()
    with atomic_path(folder / RECIPES[name].files[0]) as path:
        save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
    RECIPES[name].export(network, samples, folder)
