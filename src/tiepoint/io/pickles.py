"""NumPy arrays that were pickled, as in LoFTR's scene files, read without running their code."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.errors import InputError

MAX_BYTES = 1_000_000_000


class _Recipe:
    """Stands in for NumPy's constructors, and only keeps what the file would hand them."""

    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        known = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if not (known and module.partition(".")[0] == "numpy"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return _Recipe


def _plain(value: Any) -> Any:
    """With numbers as arrays, and arrays of objects as flat lists."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, _Recipe):
        return value
    if value.state:
        _, shape, kind, by_columns, data = value.state
    elif len(value.arguments) == 2:
        (kind, data), shape, by_columns = value.arguments, (), False
    else:
        data, kind, shape, order = value.arguments
        by_columns = order == "F"
    if isinstance(data, list):
        return _plain(data)
    numbers = np.frombuffer(data, np.dtype(kind.state[1] + kind.arguments[0]))
    return numbers.reshape(shape, order="F" if by_columns else "C")[()]


def read_pickled(path: Path, names: Sequence[str]) -> list[Any]:
    """The named arrays of a .npz file, or of a pickled dictionary under that suffix."""

    def member(archive: zipfile.ZipFile, name: str) -> Any:
        if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        with archive.open(f"{name}.npy") as file:
            np.lib.format.read_magic(file)
            if np.lib.format.read_array_header_1_0(file)[2].hasobject:
                return _Reader(file).load()
            file.seek(0)
            return np.lib.format.read_array(file)

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return [_plain(member(archive, name)) for name in names]
        with path.open("rb") as file:
            stored = _Reader(file).load()
        return [_plain(stored[name]) for name in names]
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"cannot read {' and '.join(names)} from {path}: {error}") from error
