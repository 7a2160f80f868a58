"""COLMAP's models."""

import signal
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy  # noqa: F401 - after pycolmap, its zlib would abort Python

from tiepoint.core.errors import InputError
from tiepoint.core.extras import require


def load_pycolmap() -> ModuleType:
    """Import it, and take back SIGTERM, which its logging library answers with a native stack."""
    require("sfm")
    handler = signal.getsignal(signal.SIGTERM)
    import pycolmap

    with suppress(ValueError, TypeError):  # only the main thread may, and only for Python's own
        signal.signal(signal.SIGTERM, handler)
    return pycolmap


def read_model(folder: Path) -> Any:
    """The `pycolmap.Reconstruction` in a folder, or in its subfolder 0."""
    pycolmap = load_pycolmap()
    if not any(folder.glob("images.*")) and (folder / "0").is_dir():
        folder = folder / "0"
    try:
        scene = pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(f"{folder} is not a COLMAP model, or is damaged") from error
    if not scene.num_points3D():
        raise InputError(f"the model {folder} has no 3D points")
    return scene
