"""What the caller knows of a pair before the search."""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales, transform


@dataclass(frozen=True, eq=False)
class Prior:
    """A rough 3×3 map `H` from image 0 to image 1. No tie point lies more than `max_shift` px of
    image 1 from where `H` puts it."""

    H: np.ndarray
    max_shift: float = np.inf

    def admits(self, matches: Matches, margin: np.ndarray | float = 0) -> np.ndarray:
        """(N,): whether each match is within the bound, widened by `margin` px."""
        shifts = np.hypot(*(transform(self.H, matches.points0) - matches.points1).T)
        return (shifts <= self.max_shift + margin) | np.isinf(self.max_shift)

    def transformed(self, first: np.ndarray, second: np.ndarray) -> Prior:
        """In other coordinates, to which these affine 3×3 maps lead from each image."""
        H = second @ self.H @ np.linalg.inv(first)
        return Prior(H, self.max_shift * float(scales(second[:2, :2])))
