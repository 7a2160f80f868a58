"""Robust first guesses for each model, by locally optimised RANSAC.

Hypotheses are scored as `polish` scores them, each match by its own covariance. Optional (N,)
`weights`, of any scale, say how often a match is sampled and how much it counts; 0 leaves it out.
The same matches and seed give the same guesses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.transforms import cross_matrix, homogeneous
from tiepoint.geometry import solvers
from tiepoint.geometry.models import Essential, Fundamental, Model, Planar
from tiepoint.geometry.polish import INLIER_SIGMAS, LOSS_SCALE, agreement, polish

MAX_MATCHES = 300
ENOUGH_ALIGNED = 40
SIGMAS = 2.0
MAX_ITERATIONS = 1000
FIRST_BATCH = 48  # samples; each later batch doubles the total
MISS_CHANCE = 1e-4  # of drawing no clean sample; low, since noise spoils many a clean one
LOCAL_ROUNDS = 3
MAX_TRIES = 4  # hypotheses optimised from each batch, where rivals are wanted
PROMISING = 0.8  # of the best raw score so far: worth a local optimisation
EXPLAINED_WEIGHT = 0.15  # of a match that a better hypothesis explains, in the search for a rival
SAME_POSE_DEG = 5.0
OWN_SHARE = 0.2  # of its inliers that a rival F does not share with a better one
EPIPOLE_TRIALS = 60

# From (S, k) rows of matches to M hypotheses: their scores, and the model of each by its number.
type _Proposals[M: Model] = tuple[np.ndarray, Callable[[int], M]]


@dataclass(frozen=True, eq=False)
class _Pool:
    """The matches that RANSAC works on, whose reliabilities are positive."""

    matches: Matches

    @property
    def weights(self) -> np.ndarray:
        """(N,) how often each is sampled, and how much it counts."""
        return self.matches.reliabilities

    @cached_property
    def columns(self) -> np.ndarray:
        """(8, N): x0, y0, x1, y1, the covariance's xx, xy and yy, and the weight."""
        m, C = self.matches, self.matches.covariances
        rows = [*m.points0.T, *m.points1.T, C[:, 0, 0], C[:, 0, 1], C[:, 1, 1], self.weights]
        return np.array(rows, float)


@dataclass(frozen=True, eq=False)
class _Hypothesis[M: Model]:
    model: M
    errors: np.ndarray

    def score(self, pool: _Pool) -> float:
        return float(agreement(self.errors) @ pool.weights)


def guess_planar(
    name: str,
    matches: Matches,
    seed: int,
    iterations: int = MAX_ITERATIONS,
    weights: np.ndarray | None = None,
) -> Planar | None:
    """A similarity, an affine map or a homography."""
    size, rng = solvers.PLANAR_SAMPLE_SIZES[name], np.random.default_rng(seed)
    if (pool := _draw(matches, weights, max(size, 4), rng)) is None:
        return None
    blank = Planar.of(name, np.eye(3), pool.matches)
    x0, x1 = _conditioned(pool, blank.right, np.linalg.inv(blank.left))

    def propose(pool: _Pool, rows: np.ndarray) -> _Proposals[Planar]:
        cores = solvers.planar_maps(x0[rows], x1[rows])
        # Mirror images are out, and so are maps that flatten the image onto a line or a point.
        cores = cores[(np.linalg.det(cores) > 1e-5) & (cores[:, 2, 2] != 0)]
        scores = _transfer_scores(blank.left @ cores @ blank.right, pool.columns)
        return scores, lambda i: replace(blank, core=cores[i] / abs(cores[i, 2, 2]))

    for found in _search(pool, propose, size, iterations, rng)[:1]:
        with np.errstate(all="ignore"):
            model = Planar.of(name, found.model.matrix, pool.matches[found.errors < INLIER_SIGMAS])
        if np.isfinite(model.core).all() and np.linalg.cond(model.core) < 1e4:
            return model
    return None


def guess_fundamentals(
    matches: Matches,
    seed: int,
    count: int,
    iterations: int = MAX_ITERATIONS,
    weights: np.ndarray | None = None,
) -> list[Fundamental]:
    """Up to `count` by seven points, best first, each with inliers that no better one has."""
    rng = np.random.default_rng(seed)
    if (pool := _draw(matches, weights, 7, rng)) is None:
        return []
    blank = Fundamental.of(np.eye(3), pool.matches)
    x0, x1 = _conditioned(pool, blank.right, blank.left.T)
    to_pixels = np.linalg.inv(blank.left)

    def propose(pool: _Pool, rows: np.ndarray) -> _Proposals[Fundamental]:
        cores, epipoles = solvers.seven_point(x0[rows], x1[rows])
        F = blank.left @ cores @ blank.right
        scores = _epipolar_scores(F, epipoles @ to_pixels, np.zeros_like(F), pool.columns)
        return scores, lambda i: replace(blank, core=cores[i] / np.linalg.norm(cores[i]))

    return _rivals(pool, propose, 7, iterations, count, rng)


def guess_essentials(
    matches: Matches,
    K0: np.ndarray,
    K1: np.ndarray,
    seed: int,
    count: int,
    iterations: int = MAX_ITERATIONS,
    weights: np.ndarray | None = None,
) -> list[Essential]:
    """Up to `count` poses by five points, best first, all over SAME_POSE_DEG apart."""
    rng = np.random.default_rng(seed)
    if (pool := _draw(matches, weights, 5, rng)) is None:
        return []
    to_ray0, to_ray1 = np.linalg.inv(K0), np.linalg.inv(K1)
    x0, x1 = _conditioned(pool, to_ray0, to_ray1)

    def propose(pool: _Pool, rows: np.ndarray) -> _Proposals[Essential]:
        E, R, t = solvers.five_point(x0[rows], x1[rows])
        scores = _epipolar_scores(to_ray1.T @ E @ to_ray0, t @ K1.T, K1 @ R @ to_ray0, pool.columns)
        return scores, lambda i: Essential.from_pose(_nearest_rotation(R[i]), t[i], K0, K1)

    return _rivals(pool, propose, 5, iterations, count, rng)


def guess_fundamental(
    matches: Matches, seed: int, weights: np.ndarray | None = None
) -> Fundamental | None:
    """The best of `guess_fundamentals`."""
    return next(iter(guess_fundamentals(matches, seed, 1, weights=weights)), None)


def guess_essential(
    matches: Matches,
    K0: np.ndarray,
    K1: np.ndarray,
    seed: int,
    iterations: int = MAX_ITERATIONS,
    weights: np.ndarray | None = None,
) -> Essential | None:
    """The best of `guess_essentials`."""
    return next(iter(guess_essentials(matches, K0, K1, seed, 1, iterations, weights)), None)


def poses_of_plane(plane: Planar, K0: np.ndarray, K1: np.ndarray) -> list[Essential]:
    """The up to four motions that would give this homography of a plane."""
    _, rotations, shifts, _ = cv2.decomposeHomographyMat(
        np.linalg.solve(K1, plane.matrix @ K0), np.eye(3)
    )
    motions = zip(rotations, shifts, strict=True)
    return [Essential.from_pose(R, t.ravel(), K0, K1) for R, t in motions if _usable(t, 4)]


def guess_parallax(plane: Planar, off_plane: Matches, seed: int) -> Fundamental | None:
    """F from a homography and two matches off its plane, which seven-point samples rarely hold."""
    if len(off_plane) < 4:
        return None
    on_plane = homogeneous(off_plane.points0) @ plane.matrix.T
    lines = np.cross(on_plane, homogeneous(off_plane.points1))
    first, second = np.random.default_rng(seed).integers(len(lines), size=(2, EPIPOLE_TRIALS))
    epipoles = np.cross(lines[first], lines[second])
    through = np.cross(epipoles[:, None], on_plane)
    offsets = np.abs(np.einsum("ei,ni->en", epipoles, lines))
    limits = SIGMAS * off_plane.sigmas * np.hypot(through[..., 0], through[..., 1])
    votes = (offsets < limits).sum(1)
    F = cross_matrix(epipoles[votes.argmax()]) @ plane.matrix
    return Fundamental.of(F, off_plane) if _usable(F, votes.max()) else None


def guess_rotation(matches: Matches, K0: np.ndarray, K1: np.ndarray) -> Planar:
    """The rotation that best turns the rays of image 0 onto those of image 1; not robust."""
    R = _nearest_rotation(_rays(matches.points1, K1).T @ _rays(matches.points0, K0))
    return Planar("rotation", R, K1, np.linalg.inv(K0))


def _rays(points: np.ndarray, K: np.ndarray) -> np.ndarray:
    directions = homogeneous(points) @ np.linalg.inv(K).T
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    _, u, vt = cv2.SVDecomp(matrix)
    return u * [1, 1, cv2.determinant(u @ vt)] @ vt


def _usable(matrix: np.ndarray, inliers: int) -> bool:
    return inliers >= 4 and bool(np.isfinite(matrix).all() and matrix.any())


def _draw(
    matches: Matches, weights: np.ndarray | None, least: int, rng: np.random.Generator
) -> _Pool | None:
    """At most MAX_MATCHES in random order, and only aligned ones if there are enough of those."""
    weights = np.ones(len(matches)) if weights is None else np.asarray(weights, float)
    usable = (weights > 0) & np.isfinite(matches.points0 + matches.points1).all(1)
    aligned = usable & (matches.correlations > 0)
    enough = aligned.sum() >= max(ENOUGH_ALIGNED, 0.2 * usable.sum())
    rows = np.flatnonzero(aligned if enough else usable)
    if len(rows) < least:
        return None
    # Each is kept with a chance in proportion to its weight, or for certain, and stands for the
    # rest (priority sampling: Duffield, Lund and Thorup, 2007).
    priorities = weights[rows] / (1 - rng.random(len(rows)))
    order = np.argsort(-priorities)
    floor = priorities[order[MAX_MATCHES]] if len(rows) > MAX_MATCHES else 0
    rows = rows[order[:MAX_MATCHES]]
    kept = np.maximum(weights[rows], floor)
    return _Pool(replace(matches[rows], reliabilities=kept / kept.mean()))


def _conditioned(pool: _Pool, from0: np.ndarray, from1: np.ndarray) -> tuple[np.ndarray, ...]:
    points = pool.matches.points0, pool.matches.points1
    return tuple(homogeneous(p) @ to.T for p, to in zip(points, (from0, from1), strict=True))


def _search[M: Model](
    pool: _Pool,
    propose: Callable[[_Pool, np.ndarray], _Proposals[M]],
    size: int,
    iterations: int,
    rng: np.random.Generator,
    tries: int = 1,
) -> list[_Hypothesis[M]]:
    """Every hypothesis that was optimised, best first: up to `tries` from each batch of samples."""
    found: list[_Hypothesis[M]] = []
    sigmas = pool.matches.sigmas  # precise matches give precise hypotheses, but may not rule
    chances = pool.weights / np.maximum(sigmas, 0.5 * np.median(sigmas))
    shares = np.cumsum(chances) / chances.sum()
    drawn, needed, best_raw = 0, iterations, 0.0
    while drawn < needed:
        batch = min(max(FIRST_BATCH, drawn), needed - drawn)
        drawn += batch
        rows = np.searchsorted(shares[:-1], rng.random((batch, size)))
        with np.errstate(all="ignore"):  # degenerate samples give NaN, and score nothing
            scores, model_of = propose(pool, _without_repeats(rows, len(shares)))
        best_raw = max(best_raw, scores.max(initial=0))
        for i in np.argsort(-scores, kind="stable")[:tries]:
            if scores[i] > PROMISING * best_raw:
                found += _optimised(model_of(i), pool)
        found.sort(key=lambda hypothesis: -hypothesis.score(pool))
        if found:
            share = (found[0].errors < SIGMAS) @ chances / chances.sum()
            needed = min(iterations, int(-np.log(MISS_CHANCE) / max(share**size, 1e-9)))
    return found


def _optimised[M: Model](model: M, pool: _Pool) -> list[_Hypothesis[M]]:
    """The model after a few rounds of `polish`; nothing if it has next to no inliers."""
    fit = polish(model, pool.matches, LOCAL_ROUNDS)
    return [_Hypothesis(fit.model, fit.errors)] if fit.inliers.sum() >= 4 else []


def _rivals[M: Model](
    pool: _Pool,
    propose: Callable[[_Pool, np.ndarray], _Proposals[M]],
    size: int,
    iterations: int,
    count: int,
    rng: np.random.Generator,
) -> list[M]:
    """The `count` best distinct hypotheses. Each further search favours what is unexplained."""
    found = _search(pool, propose, size, iterations, rng, tries=min(2 * count - 1, MAX_TRIES))
    if found:
        # A wrong match with much leverage holds a fit to itself. One half of the inliers lacks it.
        best, inliers = found[0].model, np.flatnonzero(found[0].errors < INLIER_SIGMAS)
        for half in (inliers[::2], inliers[1::2]) if len(inliers) >= 4 * size else ():
            freed = polish(best, pool.matches[half], LOCAL_ROUNDS)
            found += _optimised(freed.model, pool)
    for _ in range(count - 1 if found else 0):
        explained = np.min([known.errors for known in found], axis=0) < INLIER_SIGMAS
        if (~explained).sum() < size:
            break
        rest = _Pool(
            replace(
                pool.matches, reliabilities=pool.weights * np.where(explained, EXPLAINED_WEIGHT, 1)
            )
        )
        found += _search(rest, propose, size, iterations // 2, rng)
    chosen: list[_Hypothesis[M]] = []
    for hypothesis in sorted(found, key=lambda hypothesis: -hypothesis.score(pool)):
        if len(chosen) < count and all(_distinct(hypothesis, better) for better in chosen):
            chosen.append(hypothesis)
    return [hypothesis.model for hypothesis in chosen]


def _distinct(rival: _Hypothesis, better: _Hypothesis) -> bool:
    if isinstance(a := rival.model, Essential):
        cosine = min((np.vdot(a.R, better.model.R) - 1) / 2, a.t @ better.model.t)
        return bool(cosine < np.cos(np.radians(SAME_POSE_DEG)))
    inliers = rival.errors < INLIER_SIGMAS
    own = inliers & (better.errors > 2 * INLIER_SIGMAS)
    return bool(own.sum() > max(7, OWN_SHARE * inliers.sum()))


@kernel
def _without_repeats(rows: np.ndarray, count: int) -> np.ndarray:
    """(S, k) numbers below `count`, in place, with each repeat moved on to the next free one."""
    for sample in rows:
        for i in range(1, len(sample)):
            j = 0
            while j < i:
                if sample[j] == sample[i]:
                    sample[i], j = (sample[i] + 1) % count, -1
                j += 1
    return rows


@kernel
def _transfer_scores(H: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(M,) weighted `agreement` of the matches that each of (M, 3, 3) maps keeps ahead."""
    scores = np.empty(len(H))
    for m in range(len(H)):
        total = 0.0
        for i in range(columns.shape[1]):
            x, y = columns[0, i], columns[1, i]
            xx, xy, yy = columns[4, i], columns[5, i], columns[6, i]
            depth = H[m, 2, 0] * x + H[m, 2, 1] * y + H[m, 2, 2]
            du = H[m, 0, 0] * x + H[m, 0, 1] * y + H[m, 0, 2] - depth * columns[2, i]
            dv = H[m, 1, 0] * x + H[m, 1, 1] * y + H[m, 1, 2] - depth * columns[3, i]
            unit = LOSS_SCALE**2 * (xx * yy - xy * xy) * depth * depth
            gain = columns[7, i] * unit / (unit + yy * du * du - 2 * xy * du * dv + xx * dv * dv)
            total += gain if (depth > 0) & (gain > 0) else 0.0
        scores[m] = total
    return scores


@kernel
def _epipolar_scores(
    F: np.ndarray, epipoles: np.ndarray, far: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """(M,) weighted `agreement` of the matches that lie ahead of both cameras.

    Those end between the epipole in image 1 and where the (M, 3, 3) homography `far` of the plane
    at infinity puts them. Without cameras `far` is zero, and only the epipole is a bound.
    """
    scores = np.empty(len(F))
    for m in range(len(F)):
        total, ex, ey, ew = 0.0, epipoles[m, 0], epipoles[m, 1], epipoles[m, 2]
        for i in range(columns.shape[1]):
            x, y, u, v = columns[0, i], columns[1, i], columns[2, i], columns[3, i]
            a = F[m, 0, 0] * x + F[m, 0, 1] * y + F[m, 0, 2]
            b = F[m, 1, 0] * x + F[m, 1, 1] * y + F[m, 1, 2]
            offset = a * u + b * v + F[m, 2, 0] * x + F[m, 2, 1] * y + F[m, 2, 2]
            variance = a * a * columns[4, i] + 2 * a * b * columns[5, i] + b * b * columns[6, i]
            unit = LOSS_SCALE**2 * variance
            gain = columns[7, i] * unit / (unit + offset * offset)
            side = a * (ey - ew * v) + b * (ew * u - ex)
            depth = far[m, 2, 0] * x + far[m, 2, 1] * y + far[m, 2, 2]
            du = far[m, 0, 0] * x + far[m, 0, 1] * y + far[m, 0, 2] - depth * u
            dv = far[m, 1, 0] * x + far[m, 1, 1] * y + far[m, 1, 2] - depth * v
            beyond = a * dv - b * du  # noise can put a distant point past infinity
            noise = 4.5 * (columns[4, i] + columns[6, i]) * (a * a + b * b) * depth * depth
            total += gain if (side > 0) & (beyond * abs(beyond) <= noise) & (gain > 0) else 0.0
        scores[m] = total
    return scores
