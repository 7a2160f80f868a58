"""Optional dependencies."""

from importlib.util import find_spec

from tiepoint.core.errors import InputError

MODULES = {
    "train": ("torch", "onnx", "safetensors"),
    "sfm": ("pycolmap", "h5py", "loky", "filelock"),
    "pretrained": ("torch", "kornia", "huggingface_hub", "safetensors"),
    "plot": ("matplotlib",),
    "cluster": ("distributed",),
}


def available(extra: str) -> bool:
    """Whether an extra is installed."""
    return all(find_spec(module) for module in MODULES[extra])


def require(extra: str) -> None:
    """Say how to install an extra, unless it is there."""
    if not available(extra):
        raise InputError(f"this needs an extra: run pip install '.[{extra}]' in Tiepoint's folder")
