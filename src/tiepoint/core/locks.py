"""Keeping two runs out of one output folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiepoint.core.atomic import make_folder
from tiepoint.core.errors import InputError


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The folder `out`, for this run alone. The system frees the lock however the run ends."""
    from filelock import FileLock, Timeout

    make_folder(out / "store")
    try:
        with FileLock(out / "store" / "lock", blocking=False):
            yield
    except Timeout as error:
        raise InputError(f"another run is using {out}") from error
    except OSError as error:
        raise InputError(f"cannot write in {out}: {error.strerror or error}") from error
