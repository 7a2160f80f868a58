"""Finished work, one file a piece, named by all that it depends on."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.core.archive import read_archive, write_archive
from tiepoint.core.atomic import atomic_path, make_folder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Store:
    """Pieces are written atomically and never changed, so any number of workers may share it."""

    folder: Path

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / f"{kind}s" / key[:2] / f"{key}.npz"

    def has(self, kind: str, key: str) -> bool:
        """Whether this piece is done."""
        return self._path(kind, key).exists()

    def write(self, kind: str, key: str, values: dict[str, Any]) -> None:
        """Store arrays, and what JSON can hold."""
        path = self._path(kind, key)
        make_folder(path.parent)
        with atomic_path(path) as partial, partial.open("wb") as file:
            write_archive(file, kind, FORMAT_VERSION, values, compress=False)

    def read(self, kind: str, key: str) -> AbstractContextManager[dict[str, Any]]:
        """The stored values, as `read_archive` gives them."""
        return read_archive(self._path(kind, key), kind, FORMAT_VERSION)
