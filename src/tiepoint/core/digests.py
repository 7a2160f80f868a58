"""Short names for contents, which every cache is keyed on."""

import hashlib
from pathlib import Path


def digest(*parts: object) -> str:
    """32 hexadecimal digits that depend on the `repr` of all `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
