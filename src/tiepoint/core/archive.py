"""Our .npz files: named arrays, a `format_version`, a `kind`, and the other values as JSON."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tiepoint.core.errors import InputError


def write_archive(
    file: IO[bytes], kind: str, version: int, values: dict[str, Any], compress: bool = True
) -> None:
    """Store `values`, which are arrays or what JSON can hold."""
    arrays: dict[str, Any] = {k: v for k, v in values.items() if isinstance(v, np.ndarray)}
    rest = json.dumps({key: value for key, value in values.items() if key not in arrays})
    save = np.savez_compressed if compress else np.savez
    save(file, format_version=version, kind=kind, metadata=rest, **arrays)


@contextmanager
def read_archive(path: str | os.PathLike[str], kind: str, version: int) -> Iterator[dict[str, Any]]:
    """The stored values. One that the block finds missing or malformed means a damaged file."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            if (found := int(stored["format_version"])) > version:
                raise InputError(f"{path} has format version {found}: upgrade Tiepoint to read it")
            if stored["kind"] != kind:
                raise InputError(f"{path} holds a {stored['kind']}, not a {kind}")
            values = dict(stored) | json.loads(str(stored["metadata"]))
        yield values
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a .npz file of Tiepoint") from error
