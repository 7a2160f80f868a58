"""The one way that tight loops are compiled."""

from collections.abc import Callable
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
    """Compile on first use, and keep the machine code on disk wherever that can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # a read-only install without a home folder, as in many containers
        return numba.njit(**_OPTIONS)(function)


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
