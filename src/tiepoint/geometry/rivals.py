"""Counting each place once, and comparing geometries where they disagree."""

import math
from dataclasses import dataclass

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.geometry.models import Essential, Model, Planar
from tiepoint.geometry.polish import INLIER_SIGMAS, Fit, agreement

CELLS_PER_DIAGONAL = 60  # matches within one cell share their pixels, and their errors
MIN_CELL_PX = 8
PRECISE_PX = 0.4  # the deviation of a well-located match
AFFINE_ERROR = 0.17  # relative, of an aligned patch's map
SAME_POSE_DEG = 10.0
OWN_SHARE = 0.15  # of its support that a rival without a pose has where the other has none


def typical_zoom(matches: Matches) -> float:
    """How many times larger things are in image 1, among the more reliable matches."""
    if not len(matches):
        return 1.0
    better = matches.reliabilities >= 0.5 * matches.reliabilities.max()
    return float(np.median(scales(matches.affines[better])))


def cell_side(matches: Matches, size0: tuple[int, int], size1: tuple[int, int]) -> float:
    """The px of image 1 within which matches count as one place."""
    zoom = typical_zoom(matches)
    diagonal = min(np.hypot(*size1), np.hypot(*size0) * zoom)
    return float(max(diagonal / CELLS_PER_DIAGONAL, MIN_CELL_PX * max(1, zoom)))


def cells_of(
    matches: Matches, size0: tuple[int, int], size1: tuple[int, int], width: float = 1
) -> np.ndarray:
    """(2, N): the number of each match's cell in image 0 and in image 1, counted from 0.

    Cells cover the same ground in both, and are `width` times the size that counts as one place.
    """
    zoom, side = typical_zoom(matches), width * cell_side(matches, size0, size1)
    ends = matches.points0 * (zoom / side), matches.points1 / side
    return np.array([np.unique(np.floor(p) @ [1, 1j], return_inverse=True)[1] for p in ends])


def qualities(matches: Matches) -> np.ndarray:
    """(N,) reliabilities, less for matches that are located less well than the good ones are.

    Such a match fits more geometries by chance. One on an edge is fixed in one direction only.
    """
    if not len(matches):
        return matches.reliabilities
    sigmas = matches.sigmas / np.maximum(1, scales(matches.affines))
    good = np.sort(sigmas[matches.reliabilities >= 0.5 * matches.reliabilities.max()])
    usual = max(1.3 * good[len(good) // 6], PRECISE_PX)
    return matches.reliabilities * np.minimum(1, usual / sigmas) ** 1.5


def place_weights(matches: Matches, cells: np.ndarray) -> np.ndarray:
    """(N,) `qualities`, scaled down where those of one cell add up to more than one.

    So a place counts once however often it was found, and its several partners share its vote.
    """
    weights = qualities(matches)
    return weights / np.maximum(1, np.maximum(*(np.bincount(own, weights)[own] for own in cells)))


def conformity(model: Model, matches: Matches) -> np.ndarray:
    """(N,) 0-1: how well each match's affine map agrees with the model, apart from its place.

    A true one takes the epipolar lines around it to their partners. Chance seldom does both.
    """
    if isinstance(model, Planar):
        return np.ones(len(matches))
    F = model.matrix
    normals0 = matches.points1 @ F[:2, :2] + F[2, :2]
    normals1 = matches.points0 @ F[:2, :2].T + F[:2, 2]
    misses = np.einsum("nij,ni->nj", matches.affines, normals1) + normals0
    allowed = AFFINE_ERROR**2 * np.einsum("ni,ni->n", normals0, normals0)
    return np.nan_to_num(allowed / (allowed + np.einsum("ni,ni->n", misses, misses) + 1e-300))


def turn_gap(a: Essential, b: Essential) -> float:
    """Degrees between the rotations of two poses."""
    return _degrees((np.vdot(a.R, b.R) - 1) / 2)


def pose_gap(a: Model, b: Model) -> float:
    """Degrees between two poses, in rotation or direction; infinite for other models."""
    if not (isinstance(a, Essential) and isinstance(b, Essential)):
        return np.inf
    return max(turn_gap(a, b), _degrees(a.t @ b.t))


def _degrees(cosine: float) -> float:
    return math.degrees(math.acos(min(max(cosine, -1), 1)))


def is_rival(other: Fit, best: Fit) -> bool:
    """Whether two fits to the same matches are different answers."""
    if isinstance(best.model, Essential) and isinstance(other.model, Essential):
        return pose_gap(other.model, best.model) > SAME_POSE_DEG
    own = other.inliers & (best.errors > 2 * INLIER_SIGMAS)
    return bool(own @ other.weights > OWN_SHARE * (other.inliers @ other.weights))


@dataclass(frozen=True)
class Contest:
    """`lead`, `margin` and `contested`, as `Evidence` has them."""

    lead: float = 1.0
    margin: float = np.inf
    contested: float = 0.0


def contest(best: Fit, rival: Fit, cells: np.ndarray) -> Contest:
    """Compare two fits to the same matches, which lie in these (N,) `cells` of image 0."""
    ours, theirs = (
        np.bincount(cells, agreement(fit.errors) * fit.weights) for fit in (best, rival)
    )
    gains = ours - theirs
    other_partners = np.bincount(cells, rival.weights * rival.inliers * ~best.inliers)
    own_partners = np.bincount(cells, best.weights * best.inliers * ~rival.inliers)
    return Contest(
        float(gains.sum() / (np.abs(gains).sum() + 1)),
        float(gains.sum() / np.sqrt(gains @ gains + 0.5)),
        float(2 * np.minimum(own_partners, other_partners).sum() / (ours.sum() + 1e-9)),
    )
