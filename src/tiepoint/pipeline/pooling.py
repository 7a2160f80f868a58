"""Thinning and merging sets of matches."""

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales

MERGE_PX = 2.0


def spread(matches: Matches, limit: int) -> Matches:
    """At most `limit` matches: first the best of each small cell, then the best of the rest."""
    if len(matches) <= limit:
        return matches
    order = np.argsort(-matches.scores, kind="stable")
    side = np.ptp(matches.points0, axis=0).max() / np.sqrt(2 * limit) + 1
    crowded = np.ones(len(matches), bool)
    crowded[np.unique(np.floor(matches.points0[order] / side) @ [1, 1j], return_index=True)[1]] = (
        False
    )
    return matches[order[np.sort(np.argsort(crowded, kind="stable")[:limit])]]


def merge(pool: Matches, found: Matches) -> Matches:
    """Both sets, keeping the better located of matches that coincide in both images."""
    both = Matches.join([pool, found])
    if not len(both):
        return both
    both = both[np.argsort(both.sigmas, kind="stable")]
    zoom = float(np.median(scales(both.affines)))
    side0, side1 = MERGE_PX * max(1, 1 / zoom), 8 * MERGE_PX * max(1, zoom)
    cells = np.floor(np.hstack([both.points0 / side0, both.points1 / side1]))
    order = np.lexsort(cells.T)
    repeats = np.append(False, (np.diff(cells[order], axis=0) == 0).all(1))
    return both[np.sort(order[~repeats])]
