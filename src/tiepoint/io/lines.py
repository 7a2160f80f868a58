"""Lists in text files."""

import os
import unicodedata
from collections.abc import Iterator

from tiepoint.core.errors import InputError

MAX_BYTES = 1_000_000_000


def read_lines(path: str | os.PathLike[str], tabbed: bool = False) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, after where it stands for use in messages.

    If `tabbed`, leading tabs are kept: they stand for empty fields.
    """
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes")
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                # Spreadsheets pad rows with separators.
                if line := line.lstrip(" " if tabbed else None).rstrip().rstrip(",; \t"):
                    yield f"{path}, line {number}", line
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def plain_name(name: str) -> str:
    """A relative path in the one spelling that all systems' ways of writing it share."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
