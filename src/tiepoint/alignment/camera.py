"""What all images of one camera share, and would pull them out of place: dust and vignetting."""

from collections.abc import Sequence

import cv2
import numpy as np

from tiepoint.registration.correlate import Detail
from tiepoint.registration.shifts import Part

SPECK = 4  # deviations by which dust stands out
MIN_DUST, MAX_DUST = 0.01, 0.4  # of the detail, below which it pulls nothing; and of the area


class Pattern:
    """The detail that sticks to the camera, from the `details` of some of its images.

    It is a mean in which, at each place, the barest of them count most.
    """

    def __init__(self, details: Sequence[Detail]) -> None:
        self.total, self.weight = np.zeros((2, *details[0].values.shape))
        for detail in details:
            weight = _bareness(detail)
            self.total += weight * detail.values
            self.weight += weight

    def removed(self, detail: Detail, sampled: bool) -> Detail:
        """An image's detail, less as much of the others' pattern as it shows at each place."""
        own = _bareness(detail) if sampled else 0
        shared = ((self.total - own * detail.values) / (self.weight - own + 1e-30)).astype("f4")
        shown, power = (cv2.blur(shared * other, (11, 11)) for other in (detail.values, shared))
        share = np.clip(shown / (power + np.float32(1e-20)), 0, 3)
        return Detail(detail.values - share * shared, detail.noise)


def _bareness(detail: Detail) -> np.ndarray:
    energy = cv2.blur(np.square(detail.values, dtype=float), (15, 15))
    return 1 / (energy + 1e-4 * energy.mean() + 1e-30) * (energy > 0)


def specks(pairs: Sequence[tuple[Detail, Detail, np.ndarray]]) -> np.ndarray | None:
    """(H, W) bool: the dust and hot pixels in frames that drift, or None if they do not matter.

    Each pair is two frames and the 3×3 map between their samples. What the first shows and the
    second does not, at one place in most pairs, is on the camera.
    """
    left, flags = [], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for first, second, H in pairs:
        a = first.values
        b = cv2.warpPerspective(second.values, H, a.shape[::-1], flags=flags)
        gain = (a * b).sum() / ((b * b).sum() + 1e-30)
        left.append((a - gain * b) * (b != 0) / (a.std() + 1e-30))
    size = np.abs(np.median(left, axis=0))
    found = size > SPECK * 1.48 * np.median(size)
    matters = np.mean(np.square(size * found)) > MIN_DUST and found.mean() < MAX_DUST
    return found if matters else None


def radii(part: Part, size: tuple[int, int]) -> np.ndarray:
    """(H, W): each sample's squared distance from the middle of its image; 1 at a corner."""
    xs, ys = (
        part.to_image[k, k] * np.arange(count) + part.to_image[k, 2] - (size[k] - 1) / 2
        for k, count in enumerate(part.values.shape[::-1])
    )
    return (4 * (xs**2 + ys[:, None] ** 2) / np.square(size).sum()).astype(np.float32)


def falloff(first: Part, second: Part, size: tuple[int, int], H: np.ndarray) -> float:
    """The k under which light falls off as exp(-k `radii`), or NaN if the overlap does not tell.

    `H` leads from the first image to the second, and both have this `size`.
    """
    local, flags = np.linalg.solve(second.to_image, H @ first.to_image), cv2.WARP_INVERSE_MAP + 1
    b, theirs = (
        cv2.warpPerspective(v, local, first.values.shape[::-1], None, flags, borderValue=np.nan)
        for v in (second.values, radii(second, size))
    )
    seen = np.isfinite(first.values + b)
    if seen.sum() < 100:
        return np.nan
    a, b, further = first.values[seen], b[seen], (theirs - radii(first, size))[seen]
    a, b = (v - v.mean() for v in (a, b))
    if not (a * b).sum() > 0.7 * np.sqrt((a * a).sum() * (b * b).sum()):
        return np.nan
    # Their difference is a share of their mean that grows with `further`, on any dark level.
    a, b, further = a / a.std(), b / b.std(), further - further.mean()
    terms = np.column_stack([further * (a + b) / 2, further, a + b, np.ones(len(a))])
    return float(np.linalg.lstsq(terms, a - b)[0][0])
