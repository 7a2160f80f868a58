"""The one way that tight loops are compiled."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

# Reordering sums lets loops use SIMD; NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep the machine code: beside the source, or in the user's cache
    folder, or else in a temporary one."""
    compile_and_keep = numba.njit(cache=True, **_OPTIONS)
    try:
        return compile_and_keep(function)
    except RuntimeError:  # a read-only install without a home folder, as in many containers
        pass
    config: Any = numba.config
    before = config.CACHE_DIR
    try:
        config.CACHE_DIR = str(_private_folder())
        return compile_and_keep(function)
    except OSError, RuntimeError:
        return numba.njit(**_OPTIONS)(function)
    finally:
        config.CACHE_DIR = before


def _private_folder() -> Path:
    """One that nobody else can write to, since what is cached there is run."""
    user = os.getuid() if os.name == "posix" else 0
    folder = Path(tempfile.gettempdir()) / f"tiepoint-{user}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if os.name == "posix" and (status.st_uid != user or status.st_mode & 0o077):
        raise PermissionError(f"{folder} is not private")
    return folder


@kernel
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    """Of float32 vectors. Numba's own needs SciPy, and is slower on short ones."""
    total = np.float32(0)
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@kernel
def keep_least(values: np.ndarray, indices: np.ndarray, value: float, index: int) -> np.float32:
    """Put an entry into ascending `values` and their `indices`, dropping the last. Returns the new
    last value. Of equal values, the earlier comes first."""
    k = len(values) - 1
    while k > 0 and values[k - 1] > value:
        values[k], indices[k] = values[k - 1], indices[k - 1]
        k -= 1
    values[k], indices[k] = value, index
    return values[-1]
