"""The samples that matching starts from, and the limits on what is read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError

MAX_PIXELS = 2**30  # of an image that is held in memory
MAX_STORED_PIXELS = 2**36  # of one that is read a window at a time
MAX_SIDE = 2**20
MAX_MIXED_BANDS = 16


@dataclass(frozen=True, eq=False)
class Decoded:
    """Upright samples (H, W, C) of the chosen bands, and (H, W) bool `valid` or None for all.

    `colour` says that three bands are red, green and blue.
    """

    bands: np.ndarray
    valid: np.ndarray | None = None
    camera: Camera | None = None
    lossy: bool = False
    colour: bool = True


def check_size(width: int, height: int, most: int = MAX_PIXELS) -> None:
    """Refuse an image that is empty or too large."""
    if width * height == 0:
        raise InputError(f"it has no pixels ({width}×{height})")
    if width * height > most or max(width, height) > MAX_SIDE:
        limit = f"{most:,} in all and {MAX_SIDE:,} a side"
        raise InputError(f"{width}×{height} pixels is over the limit of {limit}")


def check_number(what: str, number: object, count: int) -> int:
    """The index of a band or page that users count from 1."""
    if (
        isinstance(number, bool)
        or not isinstance(number, int | np.integer)
        or not 1 <= number <= count
    ):
        raise InputError(f"there is no {what} {number!r}: {what}s are counted from 1 to {count}")
    return int(number) - 1


def choose_bands(usual: Sequence[int]) -> list[int]:
    """An even sample of at most MAX_MIXED_BANDS of these indices."""
    return list(usual[:: -(-len(usual) // MAX_MIXED_BANDS)])


def both_valid(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """The intersection of two masks, where None is everything."""
    return second if first is None else first if second is None else first & second
