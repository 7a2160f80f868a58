"""Compiled sums over blocks of two images, from which direct alignment takes its steps."""

import numpy as np

from tiepoint.core.compiled import kernel

# The columns of `block_sums`. With both blocks levelled and at deviation 1, r is their difference,
# g the mean of their gradients, and d half the difference of those.
COUNT, CORRELATION, GXX, GXY, GYY, DD, GXR, GYR = range(8)
_PAD = 5  # one sample a side for gradients, and three more for the cubic's taps
_ZERO, _HALF = np.float32(0), np.float32(0.5)


@kernel
def _taps(t: np.float32) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Catmull-Rom's weights. OpenCV's cubic would shift smooth detail by up to 0.05 px."""
    u = np.float32(1) - t
    first, last = -_HALF * t * u * u, -_HALF * t * t * u
    return first, u + last - np.float32(2) * first, t + first - np.float32(2) * last, last


@kernel
def _copy(
    image: np.ndarray, x: int, y: int, width: int, height: int, stride: int, out: np.ndarray
) -> None:
    for row in range(height):
        source, target = image[y + row, x : x + width], out[row * stride :]
        for k in range(width):
            target[k] = source[k]


@kernel
def _filter(source: np.ndarray, step: int, share: np.float32, out: np.ndarray) -> None:
    a, b, c, d = _taps(share)
    second, third, fourth = source[step:], source[2 * step :], source[3 * step :]
    for k in range(len(fourth)):
        out[k] = a * source[k] + b * second[k] + c * third[k] + d * fourth[k]


@kernel
def _warp(
    image: np.ndarray, H: np.ndarray, x: int, y: int, width: int, height: int, out: np.ndarray
) -> None:
    flat, stride = image.reshape(-1), np.uint64(image.shape[1])
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for row in range(height):
        for column in range(width):
            px, py = x + column, y + row
            scale = 1 / (H[2, 0] * px + H[2, 1] * py + H[2, 2])
            u = (H[0, 0] * px + H[0, 1] * py + H[0, 2]) * scale
            v = (H[1, 0] * px + H[1, 1] * py + H[1, 2]) * scale
            value = np.float32(np.nan)
            if scale > 0 and 1 <= u < image.shape[1] - 2 and 1 <= v < image.shape[0] - 2:
                a, b, c, d = _taps(np.float32(u - int(u)))
                at, value = np.uint64((int(v) - 1) * image.shape[1] + int(u) - 1), _ZERO
                for tap in _taps(np.float32(v - int(v))):
                    across = a * flat[at] + b * flat[at + one]
                    value += tap * (across + c * flat[at + two] + d * flat[at + three])
                    at += stride
            out[row * (width + _PAD - 2) + column] = value


@kernel
def _sums(
    a: np.ndarray,
    b: np.ndarray,
    use: np.ndarray,
    xs: np.ndarray,
    ys: np.ndarray,
    stride: int,
    out: np.ndarray,
) -> None:
    """Of flat blocks with a margin, over the samples where `use` is 1 and no neighbour is NaN.

    `xs` and `ys` are the samples' coordinates.
    """
    n = len(use)
    a0, left_a, right_a, below_a = a[stride:], a[stride - 1 :], a[stride + 1 :], a[2 * stride :]
    b0, left_b, right_b, below_b = b[stride:], b[stride - 1 :], b[stride + 1 :], b[2 * stride :]
    for k in range(n):
        around = a[k] + left_a[k] + right_a[k] + below_a[k] + a0[k]
        around += b[k] + left_b[k] + right_b[k] + below_b[k] + b0[k]
        use[k] = use[k] if around == around else _ZERO
    count = mean_a = mean_b = mean_x = mean_y = _ZERO
    for k in range(n):
        p, q, on = a0[k], b0[k], use[k] > 0
        count, mean_x, mean_y = count + use[k], mean_x + use[k] * xs[k], mean_y + use[k] * ys[k]
        mean_a += p if on else _ZERO
        mean_b += q if on else _ZERO
    if count < 24:
        return
    mean_a, mean_b, mean_x, mean_y = mean_a / count, mean_b / count, mean_x / count, mean_y / count
    uu = uv = vv = au = av = bu = bv = _ZERO
    for k in range(n):
        p, q, on = a0[k] - mean_a, b0[k] - mean_b, use[k] > 0
        p, q = p if on else _ZERO, q if on else _ZERO
        u, v = (xs[k] - mean_x) * use[k], (ys[k] - mean_y) * use[k]
        uu, uv, vv = uu + u * u, uv + u * v, vv + v * v
        au, av, bu, bv = au + p * u, av + p * v, bu + q * u, bv + q * v
    det = uu * vv - uv * uv
    if not det > 1:
        return
    # Vignetting tilts the two blocks differently, so each loses its plane.
    au, av = (au * vv - av * uv) / det, (av * uu - au * uv) / det
    bu, bv = (bu * vv - bv * uv) / det, (bv * uu - bu * uv) / det
    mean_a, mean_b = mean_a - au * mean_x - av * mean_y, mean_b - bu * mean_x - bv * mean_y
    aa = bb = ab = _ZERO
    for k in range(n):
        p = a0[k] - (mean_a + au * xs[k] + av * ys[k])
        q = b0[k] - (mean_b + bu * xs[k] + bv * ys[k])
        p, q = p if use[k] > 0 else _ZERO, q if use[k] > 0 else _ZERO
        aa, bb, ab = aa + p * p, bb + q * q, ab + p * q
    # Flat, but for the rounding of float32.
    if not (aa > count * (1e-5 * mean_a) ** 2 and bb > count * (1e-5 * mean_b) ** 2):
        return
    gain_a, gain_b = np.sqrt(count / aa), np.sqrt(count / bb)
    half_a, half_b = gain_a * _HALF, gain_b * _HALF
    x = y = xx = xy = yy = dd = xr = yr = xu = xv = xm = yu = yv = ym = _ZERO
    for k in range(n):
        on = use[k] > 0
        ax = ((right_a[k] - left_a[k]) * _HALF - au) * half_a
        ay = ((below_a[k] - a[k]) * _HALF - av) * half_a
        bx = ((right_b[k] - left_b[k]) * _HALF - bu) * half_b
        by = ((below_b[k] - b[k]) * _HALF - bv) * half_b
        p = (a0[k] - (mean_a + au * xs[k] + av * ys[k])) * gain_a
        q = (b0[k] - (mean_b + bu * xs[k] + bv * ys[k])) * gain_b
        d = (ax - bx) * (ax - bx) + (ay - by) * (ay - by)
        gx, gy = ax + bx if on else _ZERO, ay + by if on else _ZERO
        r, m, u, v = q - p if on else _ZERO, q + p if on else _ZERO, xs[k] - mean_x, ys[k] - mean_y
        xu, xv, xm = xu + gx * u, xv + gx * v, xm + gx * m
        yu, yv, ym = yu + gy * u, yv + gy * v, ym + gy * m
        x, y, xx, xy, yy = x + gx, y + gy, xx + gx * gx, xy + gx * gy, yy + gy * gy
        dd, xr, yr = dd + (d if on else _ZERO), xr + gx * r, yr + gy * r
    out[COUNT], out[CORRELATION] = count, ab / np.sqrt(aa) / np.sqrt(bb)
    # A block's plane and gain are free, so what they could mimic says nothing of its place.
    mm = 2 * count * (1 + out[CORRELATION]) + 1e-3
    tilt_xu, tilt_xv = (xu * vv - xv * uv) / det, (xv * uu - xu * uv) / det
    tilt_yu, tilt_yv = (yu * vv - yv * uv) / det, (yv * uu - yu * uv) / det
    out[GXX] = xx - x * x / count - xm * xm / mm - xu * tilt_xu - xv * tilt_xv
    out[GXY] = xy - x * y / count - xm * ym / mm - xu * tilt_yu - xv * tilt_yv
    out[GYY] = yy - y * y / count - ym * ym / mm - yu * tilt_yu - yv * tilt_yv
    out[DD], out[GXR], out[GYR] = dd, xr, yr


@kernel
def block_sums(
    first: np.ndarray,
    second: np.ndarray,
    H: np.ndarray,
    corners: np.ndarray,
    width: int,
    height: int,
) -> np.ndarray:
    """(B, 8) sums for the blocks of `first` at (B, 2) whole `corners`, with `second` under `H`.

    The images are float32, and NaN where they are not to be used. A block must be at least one
    sample inside `first`. Its row is zero if it is flat, or mostly NaN.
    """
    stride = width + _PAD
    sums = np.zeros((len(corners), 8))
    a = np.zeros(stride * (height + _PAD), np.float32)
    b, spare, inner = a.copy(), a.copy(), a[: stride * height].copy()
    use, xs, ys = inner.copy(), inner.copy(), inner.copy()
    for row in range(height):
        for k in range(1, width + 1):
            at = row * stride + k
            inner[at], xs[at], ys[at] = 1, k - width / 2, row - height / 2
    turned = abs(H[0, 0] - 1) + abs(H[1, 1] - 1) + abs(H[0, 1]) + abs(H[1, 0])
    shifted = turned + abs(H[2, 0]) + abs(H[2, 1]) + abs(H[2, 2] - 1) < 1e-9
    dx, dy = int(np.floor(H[0, 2])), int(np.floor(H[1, 2]))
    for k in range(len(corners)):
        x, y = corners[k, 0] - 1, corners[k, 1] - 1
        _copy(first, x, y, width + 2, height + 2, stride, a)
        u, v = x + dx - 1, y + dy - 1
        if shifted and 0 <= u <= second.shape[1] - stride and 0 <= v <= len(second) - height - _PAD:
            _copy(second, u, v, stride, height + _PAD, stride, b)
            _filter(b, 1, np.float32(H[0, 2] - dx), spare)
            _filter(spare, stride, np.float32(H[1, 2] - dy), b)
        else:
            _warp(second, H, x, y, width + 2, height + 2, b)
        for i in range(len(use)):
            use[i] = inner[i]
        _sums(a, b, use, xs, ys, stride, sums[k])
    return sums
