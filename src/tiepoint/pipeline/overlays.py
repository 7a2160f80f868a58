"""Logos, timestamps and frames: what two pictures share without sharing a scene."""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.pipeline.prepare import Prepared

GRID = 14  # cells a side
MARGIN = 2  # cells along each edge, where overlays and frames usually are
CELL_PX = 12
MIN_DETAIL = 2.0  # grey levels
MIN_MATCHES, LARGE_MATCHES = 5, 15
STILL_SHARE = 0.3  # of the middle of the picture: more than any watermark covers
EXACT_CORRELATION = 0.9


def _cells(points: np.ndarray, image: Prepared) -> tuple[np.ndarray, np.ndarray]:
    """(rows, columns) of the grid."""
    columns, rows = np.clip((points + 0.5) / image.size * GRID, 0, GRID - 1).astype(int).T
    return rows, columns


def _occupied(points: np.ndarray, image: Prepared) -> np.ndarray:
    grid = np.zeros((GRID, GRID), bool)
    grid[_cells(points, image)] = True
    return grid


def _detailed(image: Prepared) -> np.ndarray:
    """(GRID, GRID): the cells that hold something to match."""

    def compute() -> np.ndarray:
        side = GRID * CELL_PX
        level = next((v for v in image.pyramid[::-1] if min(v.size) >= side), image.pyramid[0])
        small = cv2.resize(level.pixels, (side, side), interpolation=cv2.INTER_AREA)
        detail = small.astype(np.float32) - cv2.blur(small, (5, 5))
        if level.valid is not None:
            detail *= cv2.erode(cv2.resize(level.valid, (side, side)), np.ones((5, 5))) == 255
        noise = 255 * image.noise_sigma * side / np.sqrt(np.prod(image.size))
        power = np.square(detail).reshape(GRID, CELL_PX, GRID, CELL_PX).mean((1, 3))
        return power > MIN_DETAIL**2 + 1.5 * noise**2

    return image.keep("detailed", compute)


def anchored(matches: Matches, first: Prepared, second: Prepared) -> np.ndarray:
    """(N,): matches at one place in both frames, measured from a corner or in proportion."""
    moved = matches.points1 - matches.points0
    growth = np.subtract(second.size, first.size)
    tolerance = np.maximum(2.5 * matches.sigmas, 1)[:, None]
    from_corner = (np.minimum(np.abs(moved), np.abs(moved - growth)) < tolerance).all(1)
    in_proportion = np.abs(moved - (matches.points0 + 0.5) * growth / first.size) < tolerance
    return from_corner | in_proportion.all(1)


@dataclass(frozen=True, eq=False)
class Overlay:
    """Matches on what is drawn over both pictures."""

    matches: Matches

    @property
    def large(self) -> bool:
        """Whether it is surely drawn. A few matches also stay in place at the far end of a road."""
        return len(self.matches) >= LARGE_MATCHES

    def covers(self, matches: Matches, first: Prepared, second: Prepared) -> np.ndarray:
        """(N,): whether each match has both ends by the overlay, or stays in place as it does."""
        ends = (
            (matches.points0, self.matches.points0, first),
            (matches.points1, self.matches.points1, second),
        )
        # Ticks and labels that differ lie next to those that stay, and match each other.
        around = np.ones((3, 3) if self.large else (1, 1), np.uint8)
        on = [
            cv2.dilate(_occupied(drawn, image).view(np.uint8), around)[_cells(points, image)] > 0
            for points, drawn, image in ends
        ]
        return (on[0] & on[1]) | anchored(matches, first, second)


def suspects(matches: Matches, first: Prepared, second: Prepared) -> Matches:
    """The matches that stay in place, unless they fill the picture as a fixed camera's do."""
    still = matches[anchored(matches, first, second)]
    return (
        still
        if len(still) >= MIN_MATCHES and _middle_share(still, first) < STILL_SHARE
        else still[:0]
    )


def _middle_share(matches: Matches, image: Prepared) -> float:
    middle = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    occupied, detailed = _occupied(matches.points0, image), _detailed(image)
    if (detailed & ~occupied).sum() <= occupied.sum() // 2:  # there is little else to see
        return 1.0
    return occupied[middle].sum() / max((detailed | occupied)[middle].sum(), 1)


def find_overlay(refined: Matches, first: Prepared, second: Prepared) -> Overlay | None:
    """Decide on refined `suspects`. Two sensors on one grid match in few places, but loosely."""
    aligned = refined[refined.correlations > 0]
    still = aligned[anchored(aligned, first, second)]
    if len(still) < max(MIN_MATCHES, len(aligned) / 2):
        return None
    exact = np.median(still.correlations) > EXACT_CORRELATION
    return Overlay(still) if exact or _middle_share(still, first) < STILL_SHARE / 4 else None
