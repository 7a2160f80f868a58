"""From pictures to a folder of weights, for each of our networks."""

import shutil
from collections.abc import Callable, Iterable, Iterator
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
from tiepoint.features import aslfeat
from tiepoint.features.network import FLOAT_NETWORK_FILE, NETWORK_FILE
from tiepoint.filters.learned import FILTER_FILE
from tiepoint.matchers import spot
from tiepoint.training import export, outliers
from tiepoint.training.aslfeat import Heads, aslfeat_loss, aslfeat_sample
from tiepoint.training.loop import Batches, Loss, Progress, fit, validate
from tiepoint.training.losses import pair_loss
from tiepoint.training.model import Network
from tiepoint.training.pairs import make_sample
from tiepoint.training.pictures import Pictures
from tiepoint.training.spot_losses import spot_loss, spot_sample
from tiepoint.training.spot_model import Spot

CHECKPOINT_FILE = "checkpoint.pt"
BUILT_ON_NET = ("spot", "aslfeat")  # so they are not carried along with a new one
CALIBRATION_PAIRS = 64
VALIDATION_PAIRS = 96
VALIDATION_STEPS = 500
FINE_TUNING_RATE = 0.5  # of the rate from scratch


@dataclass(frozen=True)
class Recipe:
    """`sample` takes pictures and a generator; and first the folder of the sparse network, if this
    one is trained `on_net`. `export` takes the trained module, samples and a folder. `files` are
    the float weights, then what is exported."""

    build: Callable[[], torch.nn.Module]
    sample: Callable[..., dict[str, np.ndarray]]
    loss: Loss
    export: Callable[[Any, Iterator[dict[str, np.ndarray]], Path], None]
    files: tuple[str, ...]
    batch: int
    on_net: bool = False


RECIPES = {
    "net": Recipe(
        Network,
        make_sample,
        pair_loss,
        export.export_network,
        ("network.safetensors", FLOAT_NETWORK_FILE, NETWORK_FILE),
        4,
    ),
    "spot": Recipe(
        Spot,
        spot_sample,
        spot_loss,
        export.export_spot,
        ("spot.safetensors", spot.BACKBONE_FILE, *spot.STAGE_FILES, spot.FINE_FILE),
        3,
    ),
    "aslfeat": Recipe(
        Heads,
        aslfeat_sample,
        aslfeat_loss,
        export.export_aslfeat,
        ("aslfeat.safetensors", aslfeat.SHAPES_FILE, aslfeat.DESCRIPTORS_FILE, aslfeat.PEAKS_FILE),
        4,
        on_net=True,
    ),
    "filter": Recipe(
        outliers.OutlierNetwork,
        outliers.filter_sample,
        outliers.filter_loss,
        export.export_filter,
        ("filter.safetensors", FILTER_FILE),
        1,
        on_net=True,
    ),
}


def load_network(folder: Path, name: str = "net") -> Any:
    """The float weights of one of RECIPES, from a folder of weights."""
    network, path = RECIPES[name].build(), folder / RECIPES[name].files[0]
    try:
        stored = load_file(path)
        if name == "spot" and not any(key.startswith("backbone.") for key in stored):
            stored |= load_network(folder).state_dict(prefix="backbone.")
        # Older files lack the residual block, which starts out as no change.
        block = {key: value for key, value in network.state_dict().items() if "deeper." in key}
        network.load_state_dict(block | stored)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{path} is missing, damaged or of another network") from error
    return network


def copy_files(names: Iterable[str], source: Path, folder: Path) -> None:
    """Those of these files that `source` has."""
    for name in names:
        if (source / name).exists():
            with atomic_path(folder / name) as path:
                shutil.copyfile(source / name, path)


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

    From `scratch`, that network alone starts from nothing. If `start` has no `spot` of its own,
    its sparse network becomes the backbone. `out` also gets whichever of `start`'s other networks
    still fit, so that it stands by itself.
    """
    recipe, start = RECIPES[check_choice("network", name, RECIPES)], start or SHIPPED_WEIGHTS
    if not (start / NETWORK_FILE).exists():
        raise InputError(f"cannot read the weights {start / NETWORK_FILE}: there is no such file")
    if out.resolve() == start.resolve() or (
        (out / NETWORK_FILE).exists() and not (out / CHECKPOINT_FILE).exists()
    ):
        raise InputError(f"{out} holds weights that this would overwrite: choose another folder")
    torch.manual_seed(seed)
    source = Weights(start).holding(recipe.files[-1]).folder
    network = recipe.build() if scratch else load_network(source, name)
    if new_backbone := name == "spot" and (scratch or source != start):
        network.backbone.load_state_dict(load_network(start).state_dict())
    make_folder(out)
    size = 1 if name == "filter" else batch or recipe.batch  # its pairs differ in their size
    origin = "nothing" if scratch else file_digest(source / recipe.files[0])[:8]
    run = f"{name} from {origin}, pictures {pictures.checksum}, batch {size}, seed {seed}"
    if recipe.on_net or new_backbone:
        run += f", on the network {file_digest(start / NETWORK_FILE)[:8]}"
    sample = partial(recipe.sample, start) if recipe.on_net else recipe.sample
    training, held = (
        Batches(partial(sample, part), size, seed + k) for k, part in enumerate(pictures.split())
    )
    score = partial(
        validate, network, recipe.loss, [held[k] for k in range(-(-VALIDATION_PAIRS // size))]
    )
    if not (out / CHECKPOINT_FILE).exists():
        yield Progress(0, np.nan, np.nan, score())
    pace = 1 if scratch else FINE_TUNING_RATE
    for now in fit(
        network, recipe.loss, training, steps, out / CHECKPOINT_FILE, run, workers, pace
    ):
        due = now.step % VALIDATION_STEPS == 0 or now.step == steps
        yield replace(now, validation=score()) if due else now
    rng = np.random.default_rng(seed)
    save_network(network, name, (training.sample(rng) for _ in range(CALIBRATION_PAIRS)), out)
    for other in RECIPES.keys() - {name, *(BUILT_ON_NET if name == "net" else ())}:
        copy_files(RECIPES[other].files, start, out)
    write_manifest(out)


def save_network(
    network: torch.nn.Module, name: str, samples: Iterator[dict[str, np.ndarray]], folder: Path
) -> None:
    """Write the float weights, to train further, and the ONNX files that matching runs."""
    network.cpu().eval()
    with atomic_path(folder / RECIPES[name].files[0]) as path:
        save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
    RECIPES[name].export(network, samples, folder)
