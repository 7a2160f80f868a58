"""Compiled errors of matches under H and F, with their derivatives by the matrix's nine entries.

Errors are those of points1, in standard deviations of each match's own covariance.
"""

import numpy as np

from tiepoint.core.compiled import kernel


@kernel
def transfer(H: np.ndarray, p0: np.ndarray, p1: np.ndarray, C: np.ndarray) -> np.ndarray:
    """(N, 2, 10): for each axis of the transfer error, nine derivatives and then the error."""
    terms = np.zeros((len(p0), 2, 10))
    for i in range(len(p0)):
        x, y = p0[i, 0], p0[i, 1]
        depth = H[2, 0] * x + H[2, 1] * y + H[2, 2]
        u = (H[0, 0] * x + H[0, 1] * y + H[0, 2]) / depth
        v = (H[1, 0] * x + H[1, 1] * y + H[1, 2]) / depth
        along, across = terms[i, 0], terms[i, 1]
        along[9], across[9] = u - p1[i, 0], v - p1[i, 1]
        for k, value in enumerate((x / depth, y / depth, 1 / depth)):
            along[k], along[6 + k] = value, -u * value
            across[3 + k], across[6 + k] = value, -v * value
        slope = C[i, 0, 1] / C[i, 0, 0]  # whitening by the Cholesky factor
        first, second = 1 / np.sqrt(C[i, 0, 0]), 1 / np.sqrt(C[i, 1, 1] - slope * C[i, 0, 1])
        for k in range(10):
            across[k] = (across[k] - slope * along[k]) * second
            along[k] *= first
    return terms


@kernel
def off_line(F: np.ndarray, p0: np.ndarray, p1: np.ndarray, C: np.ndarray) -> np.ndarray:
    """(N, 1, 10): nine derivatives, and then the signed distance from the epipolar line."""
    terms = np.empty((len(p0), 1, 10))
    for i in range(len(p0)):
        x, y = p0[i, 0], p0[i, 1]
        a = F[0, 0] * x + F[0, 1] * y + F[0, 2]
        b = F[1, 0] * x + F[1, 1] * y + F[1, 2]
        c = F[2, 0] * x + F[2, 1] * y + F[2, 2]
        ca, cb = C[i, 0, 0] * a + C[i, 0, 1] * b, C[i, 0, 1] * a + C[i, 1, 1] * b
        gain = 1 / np.sqrt(a * ca + b * cb)
        error = (a * p1[i, 0] + b * p1[i, 1] + c) * gain
        u, v = p1[i, 0] - error * gain * ca, p1[i, 1] - error * gain * cb  # the foot on the line
        for k, value in enumerate((x * gain, y * gain, gain)):
            terms[i, 0, k], terms[i, 0, 3 + k], terms[i, 0, 6 + k] = u * value, v * value, value
        terms[i, 0, 9] = error
    return terms


@kernel
def lengths(terms: np.ndarray, possible: np.ndarray) -> np.ndarray:
    """(N,) sizes of the errors; infinite where they are undefined or not `possible`."""
    errors = np.empty(len(terms))
    for i in range(len(terms)):
        square = 0.0
        for axis in range(terms.shape[1]):
            square += terms[i, axis, 9] ** 2
        errors[i] = np.sqrt(square) if possible[i] and square >= 0 else np.inf
    return errors


@kernel
def normal_equations(terms: np.ndarray, tangents: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[JᵀWJ | JᵀWr], (P, P + 1), for parameters that move the matrix along (P, 9) `tangents`."""
    count = len(tangents)
    sums, row = np.zeros((count, count + 1)), np.empty(count + 1)
    for i in range(len(terms)):
        for axis in range(terms.shape[1] if weights[i] > 1e-4 else 0):
            for p in range(count):
                slope = 0.0
                for k in range(9):
                    slope += tangents[p, k] * terms[i, axis, k]
                row[p] = slope
            row[count] = terms[i, axis, 9]
            for p in range(count):
                for q in range(count + 1):
                    sums[p, q] += weights[i] * row[p] * row[q]
    return sums


@kernel
def in_front(
    to_ray0: np.ndarray,
    to_ray1: np.ndarray,
    t: np.ndarray,
    p0: np.ndarray,
    p1: np.ndarray,
    C: np.ndarray,
) -> np.ndarray:
    """(N,): whether the rays, which 3×3 maps give in camera 1's axes, meet ahead of both."""
    ahead = np.empty(len(p0), np.bool_)
    for i in range(len(p0)):
        aa = ab = bb = at = bt = 0.0
        for k in range(3):
            a = to_ray0[k, 0] * p0[i, 0] + to_ray0[k, 1] * p0[i, 1] + to_ray0[k, 2]
            b = to_ray1[k, 0] * p1[i, 0] + to_ray1[k, 1] * p1[i, 1] + to_ray1[k, 2]
            aa, ab, bb, at, bt = aa + a * a, ab + a * b, bb + b * b, at + a * t[k], bt + b * t[k]
        # Noise can put a distant point on either side of infinity.
        noise = 4.5 * (C[i, 0, 0] + C[i, 1, 1]) * to_ray1[0, 0] ** 2
        distant = ab > 0 and aa * bb - ab * ab < noise * aa * bb
        ahead[i] = distant or (ab * bt > bb * at and aa * bt > ab * at)
    return ahead
