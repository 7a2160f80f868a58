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

from tiepoint import __version__
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import file_digest
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.weights import SHIPPED_WEIGHTS, Weights, write_manifest
from tiepoint.dense.judge import JUDGE_FILE
from tiepoint.dense.mend import MENDER_FILE
from tiepoint.features import aslfeat
from tiepoint.features.network import FLOAT_NETWORK_FILE, NETWORK_FILE
from tiepoint.filters.learned import FILTER_FILE
from tiepoint.matchers import spot
from tiepoint.matchers.dkm import REFINER_FILES
from tiepoint.training import dense, dkm, export, outliers
from tiepoint.training.aslfeat import Heads, aslfeat_loss
from tiepoint.training.batches import Batches
from tiepoint.training.loop import Effort, Loss, Progress, fit, validate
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
VALIDATIONS = 10  # in a run


@dataclass(frozen=True)
class Recipe:
    """`sample` takes pictures and a generator; and first the folder of the weights that make its
    pairs, if trained `on_net`. `loss` takes the module and a batch; and first that network itself,
    if it has a `frozen_net`. `export` takes the trained module, samples and a folder. `files` are
    the float weights, then what is exported. `batch` suits a CPU. `static` is as in `fit`."""

    build: Callable[[], torch.nn.Module]
    sample: Callable[..., dict[str, np.ndarray]]
    loss: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    export: Callable[[Any, Iterator[dict[str, np.ndarray]], Path], None]
    files: tuple[str, ...]
    batch: int
    on_net: bool = False
    frozen_net: bool = False
    static: bool = False


RECIPES = {
    "net": Recipe(
        Network,
        make_sample,
        pair_loss,
        export.export_network,
        ("network.safetensors", FLOAT_NETWORK_FILE, NETWORK_FILE),
        4,
        static=True,
    ),
    "spot": Recipe(
        Spot,
        spot_sample,
        spot_loss,
        export.export_spot,
        ("spot.safetensors", spot.BACKBONE_FILE, *spot.STAGE_FILES, spot.FINE_FILE),
        3,
        static=True,
    ),
    "aslfeat": Recipe(
        Heads,
        make_sample,
        aslfeat_loss,
        export.export_aslfeat,
        ("aslfeat.safetensors", aslfeat.SHAPES_FILE, aslfeat.DESCRIPTORS_FILE, aslfeat.PEAKS_FILE),
        4,
        frozen_net=True,
        static=True,
    ),
    "dkm": Recipe(
        dkm.Dkm,
        dkm.dkm_sample,
        dkm.dkm_loss,
        dkm.export_dkm,
        ("dkm.safetensors", *REFINER_FILES),
        2,
        frozen_net=True,
        static=True,
    ),
    "dense": Recipe(
        dense.DenseNetworks,
        dense.dense_sample,
        dense.dense_loss,
        dense.export_dense,
        ("dense.safetensors", JUDGE_FILE, MENDER_FILE),
        4,
        on_net=True,
        static=True,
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
        # Older files lack the context block, which starts out as nothing.
        block = {key: value for key, value in network.state_dict().items() if "context." in key}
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
    effort: Effort,
    batch: int | None = None,
    seed: int = 0,
    start: Path | None = None,
    name: str = "net",
    scratch: bool = False,
    device: str = "cpu",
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
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device is cuda, but PyTorch finds no GPU")
    torch.manual_seed(seed)
    source = Weights(start).holding(recipe.files[-1]).folder
    network: Any = recipe.build() if scratch else load_network(source, name)
    if new_backbone := name == "spot" and (scratch or source != start):
        network.backbone.load_state_dict(load_network(start).state_dict())
    make_folder(out)
    size = 1 if name == "filter" else batch or recipe.batch  # its pairs differ in their size
    origin = "nothing" if scratch else file_digest(source / recipe.files[0])[:8]
    run = f"{name} {__version__} from {origin}, pictures {pictures.checksum}"
    run += f", batch {size}, pace {effort.pace:g}, seed {seed}"
    if recipe.on_net or recipe.frozen_net or new_backbone:
        run += f", on the network {file_digest(start / NETWORK_FILE)[:8]}"
    sample = partial(recipe.sample, start) if recipe.on_net else recipe.sample
    loss: Loss = recipe.loss
    if recipe.frozen_net:
        loss = partial(loss, load_network(start).to(device).eval().requires_grad_(False))
    sources = [partial(sample, part) for part in pictures.split()]
    training, held = Batches(sources[0], size, seed), Batches(sources[1], recipe.batch, seed + 1)
    checks = [held[k] for k in range(-(-VALIDATION_PAIRS // held.size))]
    score = partial(validate, network.to(device), loss, checks)
    if not (out / CHECKPOINT_FILE).exists():
        yield Progress(0, 0, np.nan, np.nan, score())
    scored = 0
    for now in fit(network, loss, training, effort, out / CHECKPOINT_FILE, run, recipe.static):
        last, scored = scored, int(now.done * VALIDATIONS)
        yield replace(now, validation=score()) if scored > last else now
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
