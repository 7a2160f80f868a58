"""Writing files so that a failure or a kill leaves the old file, or none, but never half of one."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tiepoint.core.errors import InputError


def check_target(
    path: str | os.PathLike[str],
    suffixes: tuple[str, ...],
    inputs: Iterable[object] = (),
    overwrite: bool = True,
) -> str:
    """The lower-case suffix of a file to be written, which must be one of `suffixes`.

    It must not be a path among `inputs` nor, without `overwrite`, exist.
    """
    target = Path(path)
    if target.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")
    if not os.path.isdir(target.parent):
        raise InputError(f"cannot write {path}: there is no folder {target.parent}")
    if os.path.exists(target):
        paths = (given for given in inputs if isinstance(given, str | os.PathLike))
        if any(os.path.exists(given) and target.samefile(given) for given in paths):
            raise InputError(f"cannot write {path}: it is one of the inputs")
        if not target.is_file():
            raise InputError(f"cannot write {path}: it is not an ordinary file")
        if not overwrite:
            raise InputError(f"{path} exists already: use the option force to replace it")
    return target.suffix.lower()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` when the block succeeds."""
    target = Path(path).resolve()
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def make_folder(path: Path) -> None:
    """With its parents, unless it exists."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from error
