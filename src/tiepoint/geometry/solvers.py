"""Minimal solvers, each for a whole batch of samples.

Samples are (S, k, 3) homogeneous points of about unit size, with a last coordinate of 1. A sample
gives any number of solutions, and none that would put one of its points behind a camera. No kernel
calls another, which keeps the first compilation short.
"""

import itertools

import numpy as np

from tiepoint.core.compiled import kernel

PLANAR_SAMPLE_SIZES = {"similarity": 2, "affine": 3, "homography": 4}
# Rows r with r · H = 0, which take the place of the points that a simpler map does without.
_ENTRIES = np.eye(9)
_SIMPLER = np.array([*_ENTRIES[6:8], _ENTRIES[0] - _ENTRIES[4], _ENTRIES[1] + _ENTRIES[3]])
# Directions in general position, so that no special motion lies at a null space's infinity.
_GENERAL = np.sin(np.arange(1.0, 82.0) ** 2).reshape(9, 9)
_KNOTS = np.array([-1.0, 0.0, 1.0, 2.0])
_CUBIC_FROM_KNOTS = np.linalg.inv(np.vander(_KNOTS, increasing=True)).T
# The column of each product of three of (x, y, z, 1), in Nistér's order of elimination.
_ORDER = "xxx yyy xxy xyy xxz xx1 yyz yy1 xyz xy1 xzz xz1 x11 yzz yz1 y11 zzz zz1 z11 111"
_COLUMNS = np.array(
    [
        _ORDER.index("".join(sorted(factors, key="xyz1".index))) // 4
        for factors in itertools.product("xyz1", repeat=3)
    ]
).reshape(4, 4, 4)


def planar_maps(x0: np.ndarray, x1: np.ndarray) -> np.ndarray:
    """(M, 3, 3) maps x1 ~ H x0 that give their sample a positive last coordinate.

    Two points give a similarity. Three give an affine map and four a homography, mirrored or not.
    """
    count, size = x0.shape[:2]
    rows = np.zeros((count, 8, 9))
    rows[:, :size, :3] = rows[:, size : 2 * size, 3:6] = x0
    rows[:, :size, 6:], rows[:, size : 2 * size, 6:] = -x1[..., :1] * x0, -x1[..., 1:2] * x0
    rows[:, 2 * size :] = _SIMPLER[: 8 - 2 * size]
    H = _null_spaces(rows).reshape(-1, 3, 3)
    if size < 4:
        H[:, 2, :2] = 0  # exactly
    return _of_one_sign(H, np.einsum("si,ski->sk", H[:, 2], x0))


def seven_point(x0: np.ndarray, x1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(M, 3, 3) matrices of rank 2 with x1ᵀ F x0 = 0, and their (M, 3) epipoles e in image 1.

    Their signs make (e × x1) · F x0 positive, as it is for every point ahead of both cameras
    (Chum, Werner and Matas, 2004).
    """
    basis = _epipolar_null_spaces(x0, x1)
    at_knots = np.linalg.det(basis[:, :1] + _KNOTS[:, None, None] * basis[:, 1:])
    roots = real_roots(at_knots @ _CUBIC_FROM_KNOTS)
    sample, which = np.nonzero(np.isfinite(roots))
    F = basis[sample, 0] + roots[sample, which, None, None] * basis[sample, 1]
    epipoles, sides = _epipoles(F, x0[sample], x1[sample])
    return _of_one_sign(F, sides), epipoles[_one_sign(sides)]


def five_point(x0: np.ndarray, x1: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(M, 3, 3) E = [t]× R, (M, 3, 3) R and (M, 3) unit t, from rays (Nistér, 2004)."""
    basis = _epipolar_null_spaces(x0, x1)
    reduced = _eliminate(_cubic_constraints(basis))
    B, determinants = _hide_z(reduced)
    E, sample = _back_substitute(basis, B, real_roots(determinants))
    x0, x1 = x0[sample], x1[sample]
    t, sides = _epipoles(E, x0, x1)
    sound = _one_sign(sides)
    E, t, x0, x1 = _of_one_sign(E, sides), t[sound], x0[sound], x1[sound]
    # That leaves the sign of t. A vote by parallax is not upset by noise on distant points.
    R = _rotations(E, t)
    turned = x0 @ R.swapaxes(1, 2)
    votes = np.einsum("sk,ski,si->s", (turned * x1).sum(2), x1, t)
    votes -= np.einsum("sk,ski,si->s", (x1 * x1).sum(2), turned, t)
    signs = np.where(votes < 0, -1.0, 1.0)
    return E * signs[:, None, None], R, t * signs[:, None]


def _rotations(E: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The (M, 3, 3) R with E = [t]× R, for (M, 3) unit t (Horn, 1990)."""
    after, before = [1, 2, 0], [2, 0, 1]
    below, above = E[:, after], E[:, before]
    cofactors = below[..., after] * above[..., before] - below[..., before] * above[..., after]
    return cofactors - (t[:, after, None] * above - t[:, before, None] * below)


def _one_sign(sides: np.ndarray) -> np.ndarray:
    return (sides * sides[:, :1] > 0).all(1)


def _of_one_sign(matrices: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Those whose (M, k) `sides` agree in sign, negated where that sign is negative."""
    return (matrices * np.sign(sides[:, :1, None]))[_one_sign(sides)]


def _epipolar_null_spaces(x0: np.ndarray, x1: np.ndarray) -> np.ndarray:
    count, size = x0.shape[:2]
    rows = (x1[..., None] * x0[..., None, :]).reshape(count, size, 9)
    return _null_spaces(np.ascontiguousarray(rows)).reshape(count, 9 - size, 3, 3)


@kernel
def _null_spaces(rows: np.ndarray) -> np.ndarray:
    """Orthonormal (S, 9 - k, 9) bases of the null spaces of (S, k, 9) rows, by Gram-Schmidt."""
    count, size = rows.shape[:2]
    spaces, Q = np.empty((count, 9 - size, 9)), np.empty((9, 9))
    for s in range(count):
        for i in range(9):
            for k in range(9):
                Q[i, k] = rows[s, i, k] if i < size else _GENERAL[i, k]
            for j in range(i + 1):
                product = 0.0
                for k in range(9):
                    product += Q[i, k] * Q[j, k]
                for k in range(9):
                    Q[i, k] = Q[i, k] - product * Q[j, k] if j < i else Q[i, k] / np.sqrt(product)
            for k in range(9 if i >= size else 0):
                spaces[s, i - size, k] = Q[i, k]
    return spaces


@kernel
def real_roots(polynomials: np.ndarray) -> np.ndarray:
    """(S, D) ascending real roots, padded with NaN, of (S, D + 1) coefficients, constant first.

    The roots of each derivative bracket those of the one before it.
    """
    count, degree = len(polynomials), polynomials.shape[1] - 1
    roots, chain = np.empty((count, degree)), np.empty((degree + 1, degree + 1))
    for s in range(count):
        bound = 0.0
        for k in range(degree + 1):
            chain[degree, k] = polynomials[s, k] / polynomials[s, degree]
            if k < degree:
                bound = max(bound, 2.01 * abs(chain[degree, k]) ** (1 / (degree - k)))
        for d in range(degree - 1, 0, -1):
            for k in range(d + 1):
                chain[d, k] = chain[d + 1, k + 1] * (k + 1) / (d + 1)
        found = 0
        for d in range(1, degree + 1):
            turns, found, left, was_positive = found, 0, -bound, d % 2 == 0
            for i in range(turns + 1):
                right, value = roots[s, i] if i < turns else bound, 1.0
                for k in range(d - 1, -1, -1):
                    value = value * right + chain[d, k]
                positive, low, high, z = value > 0, left, right, (left + right) / 2
                for _ in range(60 if positive != was_positive else 0):  # Laguerre, or else halving
                    value, slope, bend = 1.0, 0.0, 0.0
                    for k in range(d - 1, -1, -1):
                        bend, slope = bend * z + slope, slope * z + value
                        value = value * z + chain[d, k]
                    low, high = (low, z) if (value > 0) == positive else (z, high)
                    spread = np.sqrt(abs((d - 1) * ((d - 1) * slope**2 - 2 * d * value * bend)))
                    step = d * value / (slope + (spread if positive else -spread))
                    z -= step
                    if abs(step) < (1e-6 if d == degree else 3e-3) * min(abs(z), right - left):
                        break
                    z = z if low < z < high else (low + high) / 2
                if positive != was_positive:
                    roots[s, found] = z
                    found += 1
                left, was_positive = right, positive
        for i in range(found, degree):
            roots[s, i] = np.nan
    return roots


@kernel
def _cubic_constraints(basis: np.ndarray) -> np.ndarray:
    """(S, 10, 20): 2 E Eᵀ E - tr(E Eᵀ) E = 0 and det E = 0, for E = (x, y, z, 1) · `basis`."""
    systems, G = np.zeros((len(basis), 10, 20)), np.empty((3, 4))
    for s in range(len(basis)):
        for a in range(4):
            for b in range(4):
                A, B = basis[s, a], basis[s, b]
                for i in range(3):
                    for j in range(3):
                        G[i, j] = A[i, 0] * B[j, 0] + A[i, 1] * B[j, 1] + A[i, 2] * B[j, 2]
                    j, k = (i + 1) % 3, (i + 2) % 3
                    G[i, 3] = A[0, j] * B[1, k] - A[0, k] * B[1, j]
                half_trace = (G[0, 0] + G[1, 1] + G[2, 2]) / 2
                for c in range(4):
                    C, column = basis[s, c], _COLUMNS[a, b, c]
                    for i in range(3):
                        systems[s, 9, column] += G[i, 3] * C[2, i]
                        for j in range(3):
                            product = G[i, 0] * C[0, j] + G[i, 1] * C[1, j] + G[i, 2] * C[2, j]
                            systems[s, 3 * i + j, column] += product - half_trace * C[i, j]
    return systems


@kernel
def _eliminate(systems: np.ndarray) -> np.ndarray:
    """Gauss-Jordan elimination of (S, 10, 20) systems, in place."""
    for s in range(len(systems)):
        for i in range(10):
            pivot = i
            for j in range(i + 1, 10):
                pivot = j if abs(systems[s, j, i]) > abs(systems[s, pivot, i]) else pivot
            scale = 1 / systems[s, pivot, i]
            for k in range(20):
                entry = systems[s, pivot, k] * scale
                systems[s, pivot, k] = systems[s, i, k]
                systems[s, i, k] = entry
            for j in range(min(i, 4), 10):  # the first four rows are not needed again
                factor = systems[s, j, i] if j != i else 0.0
                for k in range(20):
                    systems[s, j, k] -= factor * systems[s, i, k]
    return systems


@kernel
def _hide_z(reduced: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(S, 3, 3, 5) polynomials in z with B(z) (x, y, 1)ᵀ = 0, and their (S, 11) determinants."""
    B, determinants = np.zeros((len(reduced), 3, 3, 5)), np.zeros((len(reduced), 11))
    for s in range(len(reduced)):
        for i in range(3):
            for j in range(3):
                for power in range(4 if j == 2 else 3):
                    column = (19 if j == 2 else 12 + 3 * j) - power
                    B[s, i, j, power] += reduced[s, 4 + 2 * i, column]
                    B[s, i, j, power + 1] -= reduced[s, 5 + 2 * i, column]
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            for p in range(4):
                for q in range(4):
                    minor = B[s, j, 0, p] * B[s, k, 1, q] - B[s, k, 0, p] * B[s, j, 1, q]
                    for r in range(5):
                        determinants[s, p + q + r] += minor * B[s, i, 2, r]
    return B, determinants


@kernel
def _back_substitute(
    basis: np.ndarray, B: np.ndarray, roots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """An essential matrix of norm √2 for each root z, and the sample that it came from."""
    E, samples = np.empty((roots.size, 3, 3)), np.empty(roots.size, np.int64)
    at, count = np.empty((2, 3)), 0
    for s in range(len(roots)):
        for z in roots[s]:
            if not abs(z) < np.inf:
                break
            for i in range(2):
                for j in range(3):
                    at[i, j] = 0.0
                    for power in range(4, -1, -1):
                        at[i, j] = at[i, j] * z + B[s, i, j, power]
            x = at[0, 1] * at[1, 2] - at[0, 2] * at[1, 1]
            y = at[0, 2] * at[1, 0] - at[0, 0] * at[1, 2]
            w = at[0, 0] * at[1, 1] - at[0, 1] * at[1, 0]
            scale = np.sqrt(2 / (x * x + y * y + w * w * (z * z + 1)))
            for i in range(3):
                for j in range(3):
                    rest = w * (z * basis[s, 2, i, j] + basis[s, 3, i, j])
                    E[count, i, j] = scale * (x * basis[s, 0, i, j] + y * basis[s, 1, i, j] + rest)
            samples[count] = s
            count += 1
    return E[:count], samples[:count]


@kernel
def _epipoles(F: np.ndarray, x0: np.ndarray, x1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(M, 3) unit vectors e with eᵀ F = 0, and (M, k) values of (e × x1) · F x0."""
    epipoles, sides = np.zeros((len(F), 3)), np.zeros(x0.shape[:2])
    for m in range(len(F)):
        longest = 0.0
        for i in range(3):  # the best conditioned cross product of two columns
            j = (i + 1) % 3
            x = F[m, 1, i] * F[m, 2, j] - F[m, 2, i] * F[m, 1, j]
            y = F[m, 2, i] * F[m, 0, j] - F[m, 0, i] * F[m, 2, j]
            z = F[m, 0, i] * F[m, 1, j] - F[m, 1, i] * F[m, 0, j]
            length = np.sqrt(x * x + y * y + z * z)
            if length > longest:
                longest = length
                epipoles[m, 0], epipoles[m, 1], epipoles[m, 2] = x / length, y / length, z / length
        for n in range(x0.shape[1]):
            for i in range(3):
                j, k = (i + 1) % 3, (i + 2) % 3
                line = F[m, i, 0] * x0[m, n, 0] + F[m, i, 1] * x0[m, n, 1] + F[m, i, 2]
                sides[m, n] += line * (epipoles[m, j] * x1[m, n, k] - epipoles[m, k] * x1[m, n, j])
    return epipoles, sides
