"""AdaLAM (Cavalli et al., 2020): keep the matches that agree with a local affine map.

Departures from the paper: nothing is returned when no neighbourhood is verified; maps are fitted
in the frame of the seed's own turn and scale, so any zoom between the images passes; the refit has
a translation; a crowded neighbourhood is trimmed to its own scatter; and mirrored maps are refused.
"""

from dataclasses import replace

import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.transforms import angles, scales

AREA_RATIO = 100
EXPANSION = 4
MAX_TURN = np.radians(30)
MAX_ZOOM = 1.5
MAX_STRETCH = 5.0
HYPOTHESES = 128
MIN_CONFIDENCE = 200
MIN_INLIERS = 6
CROWD, TAIL = 20, 4.0  # so many inliers show their own scatter; beyond this many means is no inlier
FREE = 3  # the seed and the two samples fit by construction, and are no evidence


def adalam(matches: Matches, seeds: np.ndarray, areas: tuple[float, float]) -> Matches:
    """The verified matches, best first, each with the affine map of its neighbourhood.

    `seeds` (N,) marks matches good enough to start a neighbourhood. `areas` are the px² of each
    image that the keypoints were drawn from. A point of image 1 votes once, however often matched.
    """
    order = np.argsort(-matches.scores, kind="stable")
    matches = matches[order]
    radius0, radius1 = np.sqrt(np.divide(areas, np.pi * AREA_RATIO))
    targets = np.unique(matches.points1 @ np.array([1, 1j]), return_inverse=True)[1]
    kept, affines = _verify(
        matches.points0,
        matches.points1,
        angles(matches.affines),
        scales(matches.affines),
        targets,
        seeds[order],
        radius0,
        radius1,
    )
    return replace(matches, affines=affines)[kept]


@kernel
def _verify(
    points0: np.ndarray,
    points1: np.ndarray,
    turns: np.ndarray,
    zooms: np.ndarray,
    targets: np.ndarray,
    seeds: np.ndarray,
    radius0: float,
    radius1: float,
) -> tuple[np.ndarray, np.ndarray]:
    total = len(points0)
    affines = np.zeros((total, 2, 2))
    seed_distance = np.full(total, np.inf)
    members = np.empty(total, np.int64)
    voted = np.full(total, -1)
    local = np.empty((4, total), np.float32)
    errors = np.empty(total, np.float32)
    counts = np.empty(total + 1, np.int64)
    fitted = np.empty(6)
    reach0, reach1 = EXPANSION * radius0, EXPANSION * radius1
    for seed in range(total):
        if not seeds[seed] or _outshone(points0, seeds, seed, radius0):
            continue
        size = np.int64(0)  # a literal would compile the callees twice
        for i in range(total):
            x, y = points0[i, 0] - points0[seed, 0], points0[i, 1] - points0[seed, 1]
            u, v = points1[i, 0] - points1[seed, 0], points1[i, 1] - points1[seed, 1]
            if not (x * x + y * y < reach0**2) & (u * u + v * v < reach1**2):
                continue
            gap, zoom = abs(turns[i] - turns[seed]), zooms[i] / zooms[seed]
            if min(gap, 2 * np.pi - gap) > MAX_TURN or not 1 / MAX_ZOOM < zoom < MAX_ZOOM:
                continue
            if voted[targets[i]] != seed:
                voted[targets[i]] = seed
                members[size] = i
                local[0, size], local[1, size] = x * zooms[seed] / reach1, y * zooms[seed] / reach1
                local[2, size], local[3, size] = u / reach1, v / reach1
                size += 1
        if size < MIN_INLIERS:
            continue
        limit = _fit_neighbourhood(local, size, errors, counts, fitted)
        if limit == 0:  # `errors` and `fitted` may never have been written
            continue
        for k in range(size):
            i = members[k]
            distance = local[0, k] ** 2 + local[1, k] ** 2
            if errors[k] < limit and distance < seed_distance[i]:
                seed_distance[i] = distance
                for entry in range(4):
                    affines[i, entry // 2, entry % 2] = fitted[entry] * zooms[seed]
    return seed_distance < np.inf, affines


@kernel
def _outshone(points: np.ndarray, seeds: np.ndarray, seed: int, radius: float) -> bool:
    """Whether a better seed lies within `radius`."""
    for i in range(seed):
        x, y = points[i, 0] - points[seed, 0], points[i, 1] - points[seed, 1]
        if seeds[i] & (x * x + y * y < radius * radius):
            return True
    return False


@kernel
def _fit_neighbourhood(
    local: np.ndarray, size: int, errors: np.ndarray, counts: np.ndarray, fitted: np.ndarray
) -> float:
    """Fill `fitted` and `errors` for the best map. Returns the inliers' error limit, or 0."""
    x, y, u, v = local[0], local[1], local[2], local[3]
    trial = np.zeros(6)
    most, tried = 0, 0
    for i in range(1, size):
        for j in range(i):
            tried += 1
            det = x[i] * y[j] - x[j] * y[i]
            if abs(det) < 1e-4:
                continue
            trial[0], trial[1] = (
                (u[i] * y[j] - u[j] * y[i]) / det,
                (u[j] * x[i] - u[i] * x[j]) / det,
            )
            trial[2], trial[3] = (
                (v[i] * y[j] - v[j] * y[i]) / det,
                (v[j] * x[i] - v[i] * x[j]) / det,
            )
            if _plausible(trial):
                inliers = _count_inliers(local, size, trial, errors, counts)
                if inliers > most:
                    most = inliers
                    for entry in range(6):
                        fitted[entry] = trial[entry]
        if tried >= HYPOTHESES or most > 0.8 * size:
            break
    if most < MIN_INLIERS:
        return 0.0
    _count_inliers(local, size, fitted, errors, counts)
    _least_squares(local, size, errors, most / (size * MIN_CONFIDENCE), fitted)
    most = _count_inliers(local, size, fitted, errors, counts) if _plausible(fitted) else 0
    limit = most / (size * MIN_CONFIDENCE) if most >= MIN_INLIERS else 0.0
    if most >= CROWD:
        total = 0.0
        for k in range(size):
            total += np.sqrt(errors[k]) * (errors[k] < limit)
        limit = min(limit, (TAIL * total / most) ** 2 + 1e-6)
    return limit


@kernel
def _plausible(A: np.ndarray) -> bool:
    """Not mirrored, with both singular values within MAX_STRETCH of 1."""
    mean, skew = np.hypot(A[0] + A[3], A[2] - A[1]) / 2, np.hypot(A[0] - A[3], A[2] + A[1]) / 2
    return mean + skew < MAX_STRETCH and mean - skew > 1 / MAX_STRETCH


@kernel
def _count_inliers(
    local: np.ndarray, size: int, A: np.ndarray, errors: np.ndarray, counts: np.ndarray
) -> int:
    """The most matches whose errors are MIN_CONFIDENCE times denser than uniform outliers'.

    A histogram of the errors stands in for the paper's sort.
    """
    a, b, c, d = np.float32(A[0]), np.float32(A[1]), np.float32(A[2]), np.float32(A[3])
    e, f = np.float32(A[4]), np.float32(A[5])
    x, y, u, v = local[0], local[1], local[2], local[3]
    for k in range(size):
        errors[k] = (a * x[k] + b * y[k] + e - u[k]) ** 2 + (c * x[k] + d * y[k] + f - v[k]) ** 2
        counts[k] = 0
    for k in range(size):
        counts[int(min(errors[k] * (size * MIN_CONFIDENCE), size))] += 1
    inliers, within = 0, 0
    for rank in range(1, size + 1 - FREE):
        within += counts[rank - 1]
        if within - FREE >= rank:
            inliers = within
    return inliers


@kernel
def _least_squares(
    local: np.ndarray, size: int, errors: np.ndarray, limit: float, fitted: np.ndarray
) -> None:
    n = sx = sy = su = sv = xx = xy = yy = ux = uy = vx = vy = 0.0
    for k in range(size):
        if errors[k] < limit:
            x, y, u, v = local[0, k], local[1, k], local[2, k], local[3, k]
            n, sx, sy, su, sv = n + 1, sx + x, sy + y, su + u, sv + v
            xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
            ux, uy, vx, vy = ux + u * x, uy + u * y, vx + v * x, vy + v * y
    xx, xy, yy = xx - sx * sx / n, xy - sx * sy / n, yy - sy * sy / n
    ux, uy, vx, vy = ux - su * sx / n, uy - su * sy / n, vx - sv * sx / n, vy - sv * sy / n
    det = xx * yy - xy * xy
    fitted[0], fitted[1] = (ux * yy - uy * xy) / det, (uy * xx - ux * xy) / det
    fitted[2], fitted[3] = (vx * yy - vy * xy) / det, (vy * xx - vx * xy) / det
    fitted[4] = (su - fitted[0] * sx - fitted[1] * sy) / n
    fitted[5] = (sv - fitted[2] * sx - fitted[3] * sy) / n
