"""Optional dependencies."""

from importlib.util import find_spec

from tiepoint.core.errors import InputError

MODULES = {
    "train": ("torch", "onnx", "safetensors"),
    "sfm": ("pycolmap", "h5py", "loky", "filelock"),
    "cluster": ("distributed",),
}


def require(extra: str) -> None:
    """Say how to install an extra, unless it is there."""
    if not all(find_spec(module) for module in MODULES[extra]):
        raise InputError(f"this needs an extra: run pip install '.[{extra}]' in Tiepoint's folder")
