"""Maps of the plane, as users give them."""

import os

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath, Matrix
from tiepoint.io.tables import numbers, read_rows


def read_map(given: FilePath | Matrix, name: str) -> np.ndarray:
    """An invertible 3×3 map, from a 3×3 or 2×3 matrix, its numbers joined by commas, or a file.

    `name` is that of the option, for messages.
    """
    if isinstance(given, str) and "," in given and not os.path.exists(given):
        values = numbers(name, given.split(","), 6, 9)
    elif isinstance(given, str | os.PathLike):
        values = numbers(str(given), [word for _, row in read_rows(given) for word in row], 6, 9)
    else:
        try:
            values = np.array(given, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a 3×3 matrix of numbers") from error
        if values.shape not in ((2, 3), (3, 3)) or not np.isfinite(values).all():
            raise InputError(f"{name} must be a 3×3 matrix of finite numbers")
    H = np.append(values, [0, 0, 1])[:9].reshape(3, 3)
    if not np.linalg.cond(H) < 1e14:
        raise InputError(f"{name} must be invertible")
    return H
