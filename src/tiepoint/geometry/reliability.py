"""What speaks for a single match, before any geometry is known.

Patches of smooth shading or of one edge align almost anywhere, so a high correlation says little.
These cues ask what is harder to fake: that fine gradients agree, that the wider surroundings do,
that the match is fixed in two directions, and that its neighbours move exactly with it.
"""

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.transforms import determinants, scales
from tiepoint.geometry.patches import compare_patches, window
from tiepoint.geometry.refine import Levels, on_levels

SPACINGS = (1.0, 2.5, 6.0)  # of the patches' samples, in pixels of the matched view
NEAR, FAR = 30.0, 90.0  # the radii of a match's neighbourhoods, in the same pixels
FINEST = 0.15  # px of the view: large images are located better, but that says no more
_GRID = window(5)


def match_cues(
    rough: Matches,
    refined: Matches,
    levels: tuple[Levels, Levels],
    noise_sigma: float,
    guided: bool,
) -> np.ndarray:
    """(N, D) inputs of the classifier `match`, for matches before and after `refine`.

    `guided` says that they were sought where their neighbours predict, so that their scores and
    their agreement with those mean less.
    """
    zoom = scales(refined.affines)
    pixel = np.maximum(1, zoom)  # of the coarser image, in image 1
    unit = np.maximum(rough.sigmas, pixel)
    aligned = refined.correlations > 0
    likeness = []
    for spacing in SPACINGS:
        steps = (spacing * unit / zoom)[:, None, None]
        warps0 = np.dstack([steps * np.eye(2), refined.points0])
        warps1 = np.dstack([steps * refined.affines, refined.points1])
        likeness.append(on_levels(compare_patches, warps0, warps1, *levels, _GRID))
    mean = refined.sigmas**2
    apart = np.sqrt(np.maximum(mean**2 - determinants(refined.covariances), 0))
    moved = np.hypot(*(refined.points1 - rough.points1).T) / unit
    bent = np.abs(refined.affines - rough.affines).sum((1, 2)) / zoom
    stretch = np.square(refined.affines).sum((1, 2)) / (2 * zoom**2)
    worth = aligned * np.clip(likeness[0][:, 1] + likeness[1][:, 1], 0, 2) ** 2 / 4
    ends = np.vstack([refined.points0.T, refined.points1.T]).astype(np.float32, order="C")
    around = _neighbours(ends, np.ascontiguousarray(refined.affines), unit, zoom, worth)
    return np.column_stack(
        [
            aligned,
            np.log(1.005 - refined.correlations),
            np.log((mean + apart) / unit**2 + FINEST**2) / 2,
            np.log((mean - apart) / unit**2 + FINEST**2) / 2,
            np.sqrt(noise_sigma * pixel / unit),
            np.log(moved + 0.2),
            np.log(bent + 0.05),
            np.log(stretch),
            np.sqrt(rough.scores.clip(0, 0.6)) * (not guided),
            *(np.log(1.02 - found[:, :2]) for found in likeness),
            np.log(likeness[0][:, 2] + 0.5),
            np.abs(np.log((likeness[1][:, 2] + 0.5) / (likeness[1][:, 3] + 0.5))),
            np.log1p(around),
            np.full(len(zoom), guided),
        ]
    )


@kernel
def _neighbours(
    ends: np.ndarray, affines: np.ndarray, unit: np.ndarray, zoom: np.ndarray, worth: np.ndarray
) -> np.ndarray:
    """(N, 5) for matches (4, N) as x0, y0, x1, y1: how many others are NEAR, how many of those move
    with it and their summed `worth`, and the last two for those within FAR."""
    count = ends.shape[1]
    sums, worths = np.zeros((count, 5)), worth.astype(np.float32)
    x0, y0, x1, y1 = ends[0], ends[1], ends[2], ends[3]
    zero, one, slope = np.float32(0), np.float32(1), np.float32(0.05**2)
    for i in range(count):
        a, b = np.float32(affines[i, 0, 0]), np.float32(affines[i, 0, 1])
        c, d = np.float32(affines[i, 1, 0]), np.float32(affines[i, 1, 1])
        gain0, gain1 = np.float32((zoom[i] / unit[i]) ** 2), np.float32(unit[i] ** -2)
        near = near_fit = near_worth = far_fit = far_worth = zero
        for j in range(count):
            x, y = x0[j] - x0[i], y0[j] - y0[i]
            u, v = x1[j] - x1[i] - a * x - b * y, y1[j] - y1[i] - c * x - d * y
            apart = (x * x + y * y) * gain0
            miss = (u * u + v * v) * gain1 / (np.float32(0.5) + slope * apart)
            fit = one / (one + miss * miss)
            other = apart > np.float32(9)  # a nearer match shares its pixels
            is_near = one if other & (apart < np.float32(NEAR**2)) else zero
            is_far = one if other & (apart < np.float32(FAR**2)) else zero
            near, near_fit, far_fit = (
                near + is_near,
                near_fit + is_near * fit,
                far_fit + is_far * fit,
            )
            near_worth += is_near * fit * worths[j]
            far_worth += is_far * fit * worths[j]
        sums[i, 0], sums[i, 1], sums[i, 2] = near, near_fit, near_worth
        sums[i, 3], sums[i, 4] = far_fit, far_worth
    return sums
