"""Affine alignment of one patch to another (Gruen, 1985), inverse compositional, compiled."""

import numpy as np

from tiepoint.core.compiled import dot, kernel

ITERATIONS = 8
CONVERGED = 0.02  # patch samples
RESIDUAL_AREA = 4.0  # samples per independent residual: interpolation and blur correlate them


@kernel
def _sample(
    image: np.ndarray, warp: np.ndarray, grid: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> bool:
    """Bilinear values at `warp` · (x, y, 1) of `grid`, clamped. False if the centre is outside.

    Three passes, because the arithmetic vectorises only apart from the scattered reads.
    """
    height, width = image.shape
    if not (0 <= warp[0, 2] <= width - 1 and 0 <= warp[1, 2] <= height - 1):
        return False
    if not abs(warp[0, 0]) + abs(warp[0, 1]) + abs(warp[1, 0]) + abs(warp[1, 1]) < 64:
        return False
    # Counted from the centre's pixel, so that float32 is precise in an image of any size.
    left, top = int(warp[0, 2]), int(warp[1, 2])
    a, b, c = np.float32(warp[0, 0]), np.float32(warp[0, 1]), np.float32(warp[0, 2] - left)
    d, e, f = np.float32(warp[1, 0]), np.float32(warp[1, 1]), np.float32(warp[1, 2] - top)
    low_x, high_x = np.float32(-left), np.float32(min(width - 1 - left, 2000) - 0.001)
    low_y, high_y = np.float32(-top), np.float32(min(height - 1 - top, 2000) - 0.001)
    xs, ys, words = grid[0], grid[1], scratch[0].view(np.uint32)
    across, down, centre = scratch[1], scratch[2], top * width + left
    for k in range(len(out)):
        x = min(max(a * xs[k] + b * ys[k] + c, low_x), high_x)
        y = min(max(d * xs[k] + e * ys[k] + f, low_y), high_y)
        column, row = np.floor(x), np.floor(y)
        across[k], down[k] = x - column, y - row
        words[k] = np.int32(row) * width + np.int32(column) + centre
    flat, stride, one = image.reshape(-1), np.uint64(width), np.uint64(1)
    for k in range(len(out)):
        at = np.uint64(words[k])  # unsigned indices need no wrap-around test
        below = flat[at + stride] | flat[at + stride + one] << 8
        words[k] = flat[at] | flat[at + one] << 8 | below << 16
    for k in range(len(out)):
        word = words[k]
        p, q = np.float32(np.uint8(word)), np.float32(np.uint8(word >> 8))
        r, s = np.float32(np.uint8(word >> 16)), np.float32(np.uint8(word >> 24))
        upper = p + across[k] * (q - p)
        out[k] = upper + down[k] * (r + across[k] * (s - r) - upper)
    return True


@kernel
def _standardize(values: np.ndarray, weights: np.ndarray) -> float:
    """To mean 0 and deviation 1 under `weights`, which sum to 1. Returns the old deviation."""
    mean, power = np.float32(dot(values, weights)), np.float32(1e-6)
    for k in range(len(values)):
        power += weights[k] * (values[k] - mean) ** 2
    gain = np.float32(1 / np.sqrt(power))
    for k in range(len(values)):
        values[k] = (values[k] - mean) * gain
    return np.sqrt(power)


@kernel
def _gradients(values: np.ndarray, side: int, gx: np.ndarray, gy: np.ndarray) -> None:
    """Central differences; the patch's outer ring gets nonsense, and has no weight."""
    left, right = values[side - 1 :], values[side + 1 :]
    below, inner_x, inner_y = values[2 * side :], gx[side:], gy[side:]
    for k in range(len(below)):
        inner_x[k] = np.float32(0.5) * (right[k] - left[k])
        inner_y[k] = np.float32(0.5) * (below[k] - values[k])


@kernel
def _invert(matrix: np.ndarray) -> None:
    """In place, for a positive definite matrix."""
    size = len(matrix)
    for p in range(size):
        pivot = 1 / matrix[p, p]
        matrix[p, p] = 1
        for c in range(size):
            matrix[p, c] *= pivot
        for r in range(size):
            if r != p:
                factor, matrix[r, p] = matrix[r, p], 0
                for c in range(size):
                    matrix[r, c] -= factor * matrix[p, c]


def window(radius: int) -> np.ndarray:
    """(3, S²) float32: x, y and the Gaussian weight of each sample of a patch, S = 2·radius + 1."""
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    weights = np.exp(-(x * x + y * y) / (0.9 * radius**2)) * (np.maximum(abs(x), abs(y)) < radius)
    return np.array([x, y, weights / weights.sum()], np.float32)


@kernel
def align_patches(
    image0: np.ndarray,
    image1: np.ndarray,
    warps0: np.ndarray,
    warps1: np.ndarray,
    grid: np.ndarray,
    rigidity: float,
) -> np.ndarray:
    """Move each of `warps1` (N, 2, 3), in place, until its patch looks like that of `warps0`.

    A warp takes the samples of `grid`, a `window`, to pixels of its uint8 image. Brightness and
    contrast are free; `rigidity` holds a warp's shape near its first guess.

    Returns (N, 4): the correlation, or 0 on failure, and the xx, xy and yy
    entries of the information matrix of the patch's position, in samples.
    """
    xs, ys, weights = grid[0], grid[1], grid[2]
    count = len(xs)
    side = int(np.sqrt(count) + 0.5)
    independent = 1 / (dot(weights, weights) * RESIDUAL_AREA)
    results = np.zeros((len(warps0), 4))
    work, scratch = np.zeros((7, count), np.float32), np.empty((3, count), np.float32)
    template, patch, residual = work[0], work[1], work[2]
    gx, gy, hx, hy = work[3], work[4], work[5], work[6]
    steepest, weighted = np.empty((6, count), np.float32), np.empty((6, count), np.float32)
    inverse, pull, step, drift = np.empty((6, 6)), np.empty(6), np.empty(6), np.empty(6)
    prior = rigidity / independent
    for n in range(len(warps0)):
        warp = warps1[n]
        if (
            not _sample(image0, warps0[n], grid, scratch, template)
            or _standardize(template, weights) < 0.3
        ):
            continue
        _gradients(template, side, gx, gy)
        for k in range(count):
            steepest[0, k], steepest[1, k] = gx[k], gy[k]
            steepest[2, k], steepest[3, k] = gx[k] * xs[k], gx[k] * ys[k]
            steepest[4, k], steepest[5, k] = gy[k] * xs[k], gy[k] * ys[k]
        for p in range(6):
            # Only what brightness and contrast cannot explain tells where the patch is.
            mean, gain = np.float32(dot(steepest[p], weights)), np.float32(0)
            for k in range(count):
                gain += weights[k] * steepest[p, k] * template[k]
            for k in range(count):
                weighted[p, k] = weights[k] * (steepest[p, k] - mean - gain * template[k])
            for q in range(p + 1):
                inverse[p, q] = inverse[q, p] = dot(weighted[p], steepest[q])
            inverse[p, p] += 1e-4 if p < 2 else prior
            drift[p] = 0
        _invert(inverse)
        correlation = 0.0
        for iteration in range(ITERATIONS):
            if not _sample(image1, warp, grid, scratch, patch):
                correlation = 0.0
                break
            _standardize(patch, weights)
            for k in range(count):
                residual[k] = weights[k] * patch[k]
            correlation = float(dot(residual, template))
            if correlation < (0.0 if iteration < 2 else 0.3):
                break
            for p in range(6):
                pull[p] = dot(weighted[p], patch) / max(correlation, 0.6)
                if p >= 2:
                    pull[p] -= prior * drift[p]
            for p in range(6):
                step[p] = 0
                for q in range(6):
                    step[p] += inverse[p, q] * pull[q]
                drift[p] += step[p]
            for r in range(2):  # compose with the step's inverse, to first order
                a, b = warp[r, 0], warp[r, 1]
                warp[r, 0], warp[r, 1] = (
                    a - a * step[2] - b * step[4],
                    b - a * step[3] - b * step[5],
                )
                warp[r, 2] -= a * step[0] + b * step[1]
            if step[0] ** 2 + step[1] ** 2 < CONVERGED**2:
                break
        if correlation <= 0:
            continue
        # Only the gradients that both patches share: those of noise hold nothing in place.
        _gradients(patch, side, hx, hy)
        precision = independent / (2 * (1 - min(correlation, 0.999)))
        results[n, 0] = correlation
        results[n, 1] = precision * dot(weighted[0], hx)
        results[n, 2] = precision * (dot(weighted[0], hy) + dot(weighted[1], hx)) / 2
        results[n, 3] = precision * dot(weighted[1], hy)
    return results


@kernel
def compare_patches(
    image0: np.ndarray, image1: np.ndarray, warps0: np.ndarray, warps1: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """(N, 4) for patches as in `align_patches`, which stay where they are: the correlation of their
    values and of their gradients, and each one's deviation in grey levels. Zeros if outside."""
    weights, count = grid[2], grid.shape[1]
    side = int(np.sqrt(count) + 0.5)
    results = np.zeros((len(warps0), 4))
    work, scratch = np.zeros((6, count), np.float32), np.empty((3, count), np.float32)
    first, second, gx, gy, hx, hy = work[0], work[1], work[2], work[3], work[4], work[5]
    for n in range(len(warps0)):
        if _sample(image0, warps0[n], grid, scratch, first) and _sample(
            image1, warps1[n], grid, scratch, second
        ):
            results[n, 2], results[n, 3] = (
                _standardize(first, weights),
                _standardize(second, weights),
            )
            _gradients(first, side, gx, gy)
            _gradients(second, side, hx, hy)
            # Less their means, since any two slopes of shading agree.
            mx, my, nx, ny = dot(gx, weights), dot(gy, weights), dot(hx, weights), dot(hy, weights)
            values = both = own = other = np.float32(0)
            for k in range(count):
                p, q, r, s = gx[k] - mx, gy[k] - my, hx[k] - nx, hy[k] - ny
                values += weights[k] * first[k] * second[k]
                both += weights[k] * (p * r + q * s)
                own += weights[k] * (p * p + q * q)
                other += weights[k] * (r * r + s * s)
            results[n, 0], results[n, 1] = values, both / np.sqrt(own * other + 1e-9)
    return results
