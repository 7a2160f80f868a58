"""Published networks from kornia, with their weights from a folder or from the model hub."""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError

SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt")


@dataclass(frozen=True)
class Checkpoint:
    """The hub's `repository` and `file`, and how to `build` the network from `kornia.feature`.

    In a folder it goes by that file's name or by `alias`, with any of SUFFIXES.
    """

    repository: str
    file: str
    build: Callable[[Any], Any]
    alias: str = ""

    def within(self, folder: Path) -> Path | None:
        """Its file in `folder`, if that has one."""
        stems = filter(None, (Path(self.file).stem, self.alias))
        paths = (folder / f"{stem}{suffix}" for stem in stems for suffix in SUFFIXES)
        return next((path for path in paths if path.is_file()), None)


def _glue(features: str) -> Callable[[Any], Any]:
    def build(kornia: Any) -> Any:
        return kornia.LightGlue(None, **kornia.LightGlue.features[features] | {"weights": None})

    return build


CHECKPOINTS = {
    "xfeat": Checkpoint("vismatch/xfeat", "xfeat.safetensors", lambda k: k.XFeat()),
    "aliked": Checkpoint(
        "kornia/aliked",
        "aliked-n16.pth",
        lambda k: k.ALIKED("aliked-n16", max_num_keypoints=2048, detection_threshold=0.0),
    ),
    "disk": Checkpoint(
        "kornia/disk", "depth-save.safetensors", lambda k: k.DISK(), "disk-depth-save"
    ),
    "xfeat-glue": Checkpoint("kornia/lightglue", "xfeat-lighterglue.pt", _glue("xfeat")),
    "aliked-glue": Checkpoint("kornia/lightglue", "aliked_lightglue.pth", _glue("aliked")),
    "disk-glue": Checkpoint("kornia/lightglue", "disk_lightglue.pth", _glue("disk")),
    "loftr": Checkpoint("kornia/loftr", "loftr_outdoor.ckpt", lambda k: k.LoFTR(None)),
    "efficient-loftr": Checkpoint(
        "kornia/Efficient_LOFTR", "eloftr_outdoor.safetensors", lambda k: k.EfficientLoFTR(None)
    ),
    "keynet": Checkpoint("kornia/keynet", "keynet_pytorch.safetensors", lambda k: k.KeyNet(False)),
    "affnet": Checkpoint(
        "kornia/affnet", "AffNet.safetensors", lambda k: k.LAFAffNetShapeEstimator(False)
    ),
    "hardnet": Checkpoint(
        "kornia/hardnet",
        "checkpoint_liberty_with_aug.safetensors",
        lambda k: k.HardNet(False),
        "hardnet",
    ),
    "sosnet": Checkpoint(
        "kornia/sosnet", "sosnet_32x32_liberty.safetensors", lambda k: k.SOSNet(False), "sosnet"
    ),
}


def locate(name: str, folder: Path) -> Path:
    """The file of one of CHECKPOINTS: in `folder`, or else downloaded."""
    return CHECKPOINTS[name].within(folder) or _download(name)


@cache
def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    wanted = CHECKPOINTS[name]
    try:
        return Path(hf_hub_download(wanted.repository, wanted.file))
    except Exception as error:  # the hub's errors, and its HTTP library's, share no narrower base
        raise InputError(
            f"cannot get {wanted.file} from {wanted.repository} on the model hub "
            f"({type(error).__name__}): put it in a folder, and give that as weights"
        ) from error


def load(name: str, path: Path, device: str) -> Any:
    """The network, ready to run, and kept until its file changes."""
    return _load(name, path, path.stat().st_mtime_ns, device)


@lru_cache(maxsize=len(CHECKPOINTS))
def _load(name: str, path: Path, _modified: int, device: str) -> Any:
    import kornia.feature
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device} was asked for, but PyTorch finds no such GPU")
    network = CHECKPOINTS[name].build(kornia.feature)
    try:
        safe = path.suffix == ".safetensors"
        state: Any = (
            load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
        )
        state = state.get("state_dict", state.get("extractor", state))
        target = network.net if name == "xfeat" else network
        missing = target.load_state_dict(
            {_renamed(name, key): value for key, value in state.items()}, strict=False
        ).missing_keys
    except (
        OSError,
        EOFError,
        RuntimeError,
        AttributeError,
        LookupError,
        ValueError,
        struct.error,
        pickle.UnpicklingError,
        SafetensorError,
    ) as error:
        raise InputError(
            f"the weights {path} are damaged, of another network, or hold more than tensors"
        ) from error
    if lacking := [
        key for key in missing if not key.endswith(("num_batches_tracked", "confidence_thresholds"))
    ]:
        raise InputError(f"the weights {path} are of another network: they lack {lacking[0]}")
    return network.eval().to(device)


def _renamed(name: str, key: str) -> str:
    """A tensor's name in kornia, from that in the authors' files."""
    key = key.removeprefix("matcher.").removeprefix("net." if name == "xfeat" else "")
    kind, *rest = key.split(".")
    if name.endswith("glue") and kind in ("self_attn", "cross_attn"):
        return ".".join(["transformers", rest[0], kind, *rest[1:]])
    return key
