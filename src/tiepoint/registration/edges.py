"""Tie points between unlike images, such as two stains or two sensors, by how their edges run.

Brightness and contrast may differ in any way from place to place; the direction of an edge stays.
"""

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.image import Image
from tiepoint.core.transforms import scales
from tiepoint.registration.quality import Scenery
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Source

AREA = 300_000  # samples
BLUR = 0.7  # samples
CELL = 4  # samples a side, over which products are summed first
WINDOW = 4  # cells: the deviation of a tie point's Gaussian window
EVERY = 3  # cells between tie points
REACH = 8  # samples: how far a tie point may lie from the warp
SHARPNESS = 3.0  # the log odds of a shift, for each deviation by which it correlates better
MIN_PEAK = 2.4  # deviations
MAX_SPREAD = 3.0  # samples


def edge_matches(
    fixed: Source, moving: Source, warp: Warp, overlap: np.ndarray, scenery: Scenery
) -> Matches:
    """On a lattice over the `overlap`'s points, near where `warp` puts them."""
    zoom = float(np.median(scales(warp.slopes(overlap))))
    step = max(np.ceil(np.sqrt(np.ptp(overlap, axis=0).prod() / AREA)), np.rint(1 / zoom), 1)
    first, second = fixed.cut(overlap, step), moving.cut(warp(overlap), step * zoom, REACH)
    if first is None or second is None or min(first.image.size) < 4 * WINDOW * CELL:
        return Matches.empty()
    width, height = (side // CELL * CELL for side in first.image.size)
    xs, ys = (step * np.arange(n) + first.to_raster[k, 2] for k, n in enumerate((width, height)))
    places = (warp.on_grid(xs, ys) - second.to_raster[:2, 2, None, None]) / second.to_raster[0, 0]
    u, v = np.nan_to_num(places, nan=-9).astype(np.float32)
    pixels = cv2.remap(second.image.pixels, u, v, cv2.INTER_LINEAR)
    theirs = _directions(pixels, cv2.remap(_valid(second.image), u, v, cv2.INTER_NEAREST))
    ours = _directions(first.image.pixels, _valid(first.image))[:height, :width]
    found, covariances, clear = _shifts(ours, theirs)
    middles = (axis.reshape(-1, CELL).mean(1)[1::EVERY] for axis in (xs, ys))
    points = np.dstack(np.meshgrid(*middles)).reshape(-1, 2)
    there, slopes, half = (
        warp(points + step * found),
        warp.slopes(points),
        np.full(len(points), 0.5),
    )
    covariances = step**2 * slopes @ covariances @ slopes.swapaxes(1, 2)
    kept = clear & np.isfinite(there).all(1) & scenery.shown(points, there)
    return Matches(points, there, half, slopes, covariances, half)[kept]


def _valid(image: Image) -> np.ndarray:
    return np.ones(image.size[::-1], np.uint8) if image.valid is None else image.valid


def _shifts(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each window of two (H, W, 2) maps, row by row: the (N, 2) shift at which they correlate,
    its (N, 2, 2) covariance, and (N,) whether it is clear."""
    (height, width), scores = ours.shape[:2], []
    theirs = np.pad(theirs, [(REACH, REACH), (REACH, REACH), (0, 0)])
    shifts = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1][::-1].reshape(2, -1).T
    for x, y in shifts + REACH:
        products = (ours * theirs[y : y + height, x : x + width]).reshape(height, -1)
        cells = cv2.resize(products, (width // CELL, height // CELL), interpolation=cv2.INTER_AREA)
        scores.append(cv2.GaussianBlur(cells, (0, 0), WINDOW)[1::EVERY, 1::EVERY].ravel())
    z = np.transpose(scores).astype(float)
    spread = z.std(1, keepdims=True)
    z = (z - z.mean(1, keepdims=True)) / (spread + 0.1 * np.median(spread) + 1e-12)
    odds = np.exp(SHARPNESS * (z - z.max(1, keepdims=True)))
    odds /= odds.sum(1, keepdims=True)
    found = odds @ shifts
    apart = shifts - found[:, None]
    covariances = np.einsum("nk,nki,nkj->nij", odds, apart, apart) + 0.3**2 * np.eye(2)
    return found, covariances, (z.max(1) > MIN_PEAK) & (scales(covariances) < MAX_SPREAD**2)


def _directions(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """(H, W, 2): each edge as a vector at twice its angle, so that its two sides are alike."""
    smooth = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), BLUR)
    gx, gy = (np.atleast_3d(cv2.Sobel(smooth, -1, k, 1 - k)) for k in (1, 0))
    xx, yy, xy = (np.einsum("hwc,hwc->hw", *pair) for pair in ((gx, gx), (gy, gy), (gx, gy)))
    known = cv2.erode(valid, np.ones((7, 7), np.uint8)) > 0
    usual = np.median((xx + yy)[known]) if known.any() else 0
    vectors = np.dstack([xx - yy, 2 * xy]) * (known / (xx + yy + usual + 1))[..., None]
    vectors = cv2.GaussianBlur(vectors.astype(np.float32), (0, 0), BLUR)
    return (vectors - cv2.GaussianBlur(vectors, (0, 0), 10 * BLUR)) * known[..., None]
