"""Sub-pixel refinement of matches, from the resolution they were found at down to full size."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import inverses, scales
from tiepoint.geometry.patches import align_patches, window

RADIUS, MAX_RADIUS = 5, 10  # patch samples
RIGIDITY = 12.0  # 1 / the variance expected in the entries of a match's affine map
MIN_CORRELATION = 0.6
MAX_SHIFT = 5.0  # patch samples
FLOOR = 0.08  # patch samples: no alignment is trusted beyond this
FIRST_STEP = 1.8  # the first patch's sample spacing, in the match's standard deviations
MAX_RESIZE = 0.3
UNMODELLED = 1.4  # relief and shading add to the error that a flat patch's residual predicts
LOOSEST = 3.0  # patch samples: the deviation along a bare edge


@dataclass(frozen=True)
class Levels:
    """A pyramid to align on: `pixels(k)` is the smoothed uint8 image, halved k < `count` times."""

    pixels: Callable[[int], np.ndarray]
    count: int

    def choose(self, steps: np.ndarray) -> np.ndarray:
        """The level for each spacing of samples, in full-size pixels."""
        return np.clip(np.log2(steps) + 0.4, 0, self.count - 1).astype(int)


def refine(
    matches: Matches,
    levels0: Levels,
    levels1: Levels,
    noise_sigma: float = 0.0,
    radius: int | None = None,
    rigidity: float = RIGIDITY,
) -> Matches:
    """Move each points1 to where its patch aligns best, and give it a covariance.

    Patches shrink by halves until they reach the pixels of the coarser image; each match keeps the
    size that locates it best. Matches that align at no size stay as they were, with a correlation
    of 0. `noise_sigma`, the 0-1 deviation of the noise, widens the covariances and, unless their
    `radius` is given, the patches.
    """
    zoom = scales(matches.affines)
    finest = np.maximum(1, 1 / zoom)
    halvings = np.maximum(np.rint(np.log2(FIRST_STEP * matches.sigmas / zoom / finest)), 1).astype(
        int
    )
    points1, affines = matches.points1.copy(), matches.affines.copy()
    covariances, correlations = matches.covariances.copy(), np.zeros(len(matches))
    variances = np.full(len(matches), np.inf)
    grid = window(radius or round(min(RADIUS + 50 * noise_sigma, MAX_RADIUS)))
    for halving in range(halvings.max(initial=-1), -1, -1):
        rows = np.flatnonzero(
            (halvings >= halving) & ((correlations > 0) | (halvings - halving < 2))
        )
        steps = finest[rows] * 2**halving
        warps0 = np.dstack([steps[:, None, None] * np.eye(2), matches.points0[rows]])
        warps1 = np.dstack([steps[:, None, None] * affines[rows], points1[rows]])
        fit = on_levels(align_patches, warps0, warps1, levels0, levels1, grid, rigidity)
        frames = warps1[:, :, :2]
        covariance = frames @ _covariances(fit[:, 1:]) @ frames.swapaxes(1, 2)
        variance = scales(covariance)
        spacing = steps * zoom[rows]
        good = fit[:, 0] > MIN_CORRELATION
        good &= np.hypot(*(warps1[:, :, 2] - points1[rows]).T) < MAX_SHIFT * spacing
        good &= np.abs(scales(frames) / spacing - 1) < MAX_RESIZE
        good &= variance < variances[rows]
        rows = rows[good]
        points1[rows], affines[rows] = warps1[good, :, 2], frames[good] / steps[good, None, None]
        covariances[rows], variances[rows] = covariance[good], variance[good]
        correlations[rows] = fit[good, 0]
    covariances[correlations > 0] *= (
        1 + 6 * noise_sigma
    ) ** 2  # blurred noise repeats across samples
    return replace(
        matches,
        points1=points1,
        affines=affines,
        covariances=covariances,
        correlations=correlations,
    )


def on_levels(
    patches: Callable[..., np.ndarray],
    warps0: np.ndarray,
    warps1: np.ndarray,
    levels0: Levels,
    levels1: Levels,
    *settings: object,
) -> np.ndarray:
    """(N, 4): the kernel `patches` for warps in full-size pixels, each on suitable levels."""
    chosen0, chosen1 = levels0.choose(warps0[:, 0, 0]), levels1.choose(scales(warps1[:, :, :2]))
    fit = np.zeros((len(warps0), 4))
    to_corner = np.array([0, 0, 0.5])
    for key in np.unique(chosen0 * levels1.count + chosen1).tolist():
        k0, k1 = divmod(key, levels1.count)
        rows = (chosen0 == k0) & (chosen1 == k1)
        fixed = (warps0[rows] + to_corner) / 2**k0 - to_corner
        moving = (warps1[rows] + to_corner) / 2**k1 - to_corner
        fit[rows] = patches(levels0.pixels(k0), levels1.pixels(k1), fixed, moving, *settings)
        warps1[rows] = (moving + to_corner) * 2**k1 - to_corner
    return fit


def _covariances(information: np.ndarray) -> np.ndarray:
    """(N, 2, 2), in patch samples², from the xx, xy and yy entries of information matrices."""
    xx, xy, yy = information.T
    lift = np.maximum(np.hypot((xx - yy) / 2, xy) - (xx + yy) / 2, 0) + LOOSEST**-2
    matrices = np.stack([xx + lift, xy, xy, yy + lift], axis=1).reshape(-1, 2, 2)
    return UNMODELLED**2 * (inverses(matrices) + FLOOR**2 * np.eye(2))
