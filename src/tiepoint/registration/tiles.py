"""Tie points at full resolution: a lattice of patches, aligned in tiles spread over the overlap."""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import scales
from tiepoint.geometry.refine import refine
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.registration.grid import lattice, within
from tiepoint.registration.quality import Scenery
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Cutout, Source

WHOLE_SIDE = 1600  # an overlap of up to this many samples a side is one tile
TILE_SIDE = 192
TILES = 14  # a side
POINTS = 2000
RADIUS, MAX_RADIUS = 12, 28
RIGIDITY = 1e5  # the warp has given each patch its shape
GROWTH = 120
MIN_SPACING = 10


def overlap_points(warp: Warp, moving_size: tuple[int, int], seen: np.ndarray) -> np.ndarray:
    """Evenly spread fixed pixels (N, 2) that the moving image shows, which include `seen`."""
    points = lattice(warp.size, 100)
    inside = points[within(warp(points), moving_size)]
    if len(inside) > 400:
        return inside
    # A small overlap falls through the lattice: lay a finer one around what is known of it.
    known = np.vstack([inside, seen])
    reach = np.ptp(known, axis=0) + np.divide(warp.size, 100)
    points = known.mean(0) + (lattice((2, 2), 100) - 0.5) * 3 * reach
    inside = points[within(points, warp.size) & within(warp(points), moving_size)]
    return inside if len(inside) else seen


@dataclass(frozen=True)
class Look:
    """How two images matched: under noise of this 0-1 deviation, with the fixed one's contrast
    reversed if `negative`, and with impulses and stripes removed if `clean`. If there were any,
    the images are `filtered`."""

    noise_sigma: float
    negative: bool = False
    clean: bool = True
    filtered: bool = False

    @property
    def radius(self) -> int:
        """Of a patch, in samples."""
        return round(min(RADIUS + GROWTH * self.noise_sigma, MAX_RADIUS))


def tile_matches(
    fixed: Source,
    moving: Source,
    warp: Warp,
    overlap: np.ndarray,
    doubt: float,
    look: Look,
    scenery: Scenery,
) -> Matches:
    """Aligned matches near where `warp` puts them, which is good to `doubt` moving pixels.

    `overlap` is from `overlap_points`.
    """
    zoom = float(np.median(scales(warp.slopes(overlap))))
    step = max(1, 1 / zoom)  # fixed pixels per sample of the coarser image
    low, span = overlap.min(0), np.ptp(overlap, axis=0)
    side = span if span.prod() < (WHOLE_SIDE * step) ** 2 else np.minimum(span, TILE_SIDE * step)
    counts = np.clip(span // np.maximum(side, 1), 1, TILES).astype(int)
    spacing = max(np.sqrt((side * counts).prod() / POINTS), MIN_SPACING * step)
    offsets = np.array(
        list(product(*(np.arange(extent % spacing / 2, extent + 1e-6, spacing) for extent in side)))
    )
    starts = product(
        *(np.linspace(0, room, count) for room, count in zip(span - side, counts, strict=True))
    )
    margin = look.radius + 4 + 4 * doubt / max(1, zoom)

    def align(start: np.ndarray) -> Matches:
        points = np.rint(start + offsets)  # on whole pixels, the template needs no interpolation
        points = points[within(points, fixed.size) & within(warp(points), moving.size)]
        points = points[scenery.shown(points, warp(points))]
        if not len(points):
            return Matches.empty()
        count, there = len(points), warp(points)
        first, second = fixed.cut(points, step, 2 * margin), moving.cut(there, zoom, 3 * margin)
        assert first is not None
        assert second is not None
        covariances = np.tile(doubt**2 * np.eye(2), (count, 1, 1))
        guesses = Matches(
            points, there, np.ones(count), warp.slopes(points), covariances, np.zeros(count)
        )
        return _refined(guesses, first, second, look)

    tiles = sorted((low + start for start in starts), key=lambda start: start[1])
    return Matches.join(parallel_map(align, tiles))


def _refined(guesses: Matches, first: Cutout, second: Cutout, look: Look) -> Matches:
    a, b = prepare(first.image, look.clean), prepare(second.image, look.clean)
    radius = look.radius
    local = guesses.transformed(np.linalg.inv(first.to_raster), np.linalg.inv(second.to_raster))
    zoom = float(np.median(scales(local.affines)))
    clear = _clear(a, local.points0, radius * max(1, 1 / zoom)) & _clear(
        b, local.points1, radius * max(1, zoom)
    )
    levels = (a.negative() if look.negative else a).levels, b.levels
    found = refine(local[clear], *levels, max(a.noise_sigma, b.noise_sigma), radius, RIGIDITY)
    return found[found.correlations > 0].transformed(first.to_raster, second.to_raster)


def _clear(image: Prepared, points: np.ndarray, radius: float) -> np.ndarray:
    """(N,): whether a patch at each point holds almost nothing but valid pixels."""
    valid = image.image.valid
    valid = np.full(image.size[::-1], 255, np.uint8) if valid is None else valid
    side = round(radius)
    share = cv2.blur(valid, (side, side), borderType=cv2.BORDER_CONSTANT)
    x, y = np.rint(points).clip(0, np.subtract(image.size, 1)).astype(int).T
    return share[y, x] > 245
