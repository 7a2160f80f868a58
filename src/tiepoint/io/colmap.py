"""COLMAP's models."""

from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError
from tiepoint.core.extras import require


def read_model(folder: Path) -> Any:
    """The `pycolmap.Reconstruction` in a folder, or in its subfolder 0."""
    require("sfm")
    import pycolmap

    if not any(folder.glob("images.*")) and (folder / "0").is_dir():
        folder = folder / "0"
    try:
        scene = pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(f"{folder} is not a COLMAP model, or is damaged") from error
    if not scene.num_points3D():
        raise InputError(f"the model {folder} has no 3D points")
    return scene
