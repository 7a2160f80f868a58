"""Smoothing that keeps edges and slopes: a plane is fitted around every pixel.

The weights of neighbours are products of the links on the way to them, so the sums of all the fits
come from a few recursive passes (Gastal and Oliveira, 2011), whatever their reach.
"""

import numpy as np

from tiepoint.core.compiled import kernel

LIKE = 10.0  # grey levels within which two pixels probably show one surface


@kernel
def fit_planes(
    values: np.ndarray, weights: np.ndarray, links: np.ndarray, ridge: float
) -> np.ndarray:
    """(2, H, W): at each pixel the value of the plane through its neighbours, and their weight.

    `links` (2, H + 1, W + 1), in 0-1, join each pixel to that on its left and that above. `ridge`,
    in px², holds slopes towards zero.
    """
    height, width = values.shape
    # Moments about the pixel itself: w, wv, wx, wxv, wxx, and then wy, wyv, wyy, wxy.
    rows = np.empty((height, 5, width), np.float32)
    for y in range(height):
        w = wv = wx = wxv = wxx = np.float32(0)
        for x in range(width):
            a = links[0, y, x]
            wxx, wx, wxv = a * (wxx - wx - wx + w), a * (wx - w), a * (wxv - wv)
            w, wv = a * w + weights[y, x], a * wv + weights[y, x] * values[y, x]
            for k, moment in enumerate((w, wv, wx, wxv, wxx)):
                rows[y, k, x] = moment
        w = wv = wx = wxv = wxx = np.float32(0)
        for x in range(width - 1, -1, -1):
            a = links[0, y, x + 1]
            wxx, wx, wxv = a * (wxx + wx + wx + w), a * (wx + w), a * (wxv + wv)
            w, wv = a * w, a * wv
            for k, moment in enumerate((w, wv, wx, wxv, wxx)):
                rows[y, k, x] += moment
            w, wv = w + weights[y, x], wv + weights[y, x] * values[y, x]
    above = np.empty((height, 9, width), np.float32)
    m = np.zeros((9, width), np.float32)
    for y in range(height):
        _carry(m, links[1, y], np.float32(-1))
        _add(m, rows[y])
        above[y] = m
    found = np.empty((2, height, width), np.float32)
    m[:] = 0
    for y in range(height - 1, -1, -1):
        _carry(m, links[1, y + 1], np.float32(1))
        t = above[y]
        _add(t, m)
        for x in range(width):
            share = np.float32(1) / (t[0, x] + np.float32(1e-20))
            v, mx, my = t[1, x] * share, t[2, x] * share, t[5, x] * share
            xv, yv = t[3, x] * share - mx * v, t[6, x] * share - my * v
            xx, yy = t[4, x] * share - mx * mx + ridge, t[7, x] * share - my * my + ridge
            xy = t[8, x] * share - mx * my
            tilt = mx * (yy * xv - xy * yv) + my * (xx * yv - xy * xv)
            found[0, y, x] = v - tilt / max(xx * yy - xy * xy, ridge * (xx + yy - ridge), ridge)
            found[1, y, x] = t[0, x]
        _add(m, rows[y])
    return found


@kernel
def _add(total: np.ndarray, more: np.ndarray) -> None:
    for k in range(len(more)):
        for x in range(more.shape[1]):
            total[k, x] += more[k, x]


@kernel
def _carry(m: np.ndarray, links: np.ndarray, side: float) -> None:
    """Move a row's moments to the next row, from which they lie at y = `side`."""
    for x in range(m.shape[1]):
        m[7, x] += side * (m[5, x] + m[5, x]) + m[0, x]
    for to, of in ((5, 0), (6, 1), (8, 2)):
        for x in range(m.shape[1]):
            m[to, x] += side * m[of, x]
    for k in range(9):
        for x in range(m.shape[1]):
            m[k, x] *= links[x]


@kernel
def weighted_median(
    values: np.ndarray, weights: np.ndarray, tones: np.ndarray, wanted: np.ndarray, stride: int
) -> np.ndarray:
    """`values` (H, W), with each `wanted` pixel set to the median, to 0.1, of its neighbours of
    like `tones` (H, W, 3). Those are the 9×9 that lie `stride` apart."""
    height, width = values.shape
    found = values.copy()
    near, votes = np.empty(81, np.float32), np.empty(81, np.float32)
    for y in range(height):
        rows = range(y - min(4, y // stride) * stride, min(y + 4 * stride + 1, height), stride)
        for x in range(width):
            if not wanted[y, x]:
                continue
            left, right = x - min(4, x // stride) * stride, min(x + 4 * stride + 1, width)
            count, total, low, high = 0, np.float32(0), values[y, x], values[y, x]
            for row in rows:
                for column in range(left, right, stride):
                    i, j, far = np.uint32(row), np.uint32(column), np.float32(0)
                    for k in range(3):
                        far += abs(tones[i, j, k] - tones[y, x, k])
                    unlike = np.float32(1) + far * far * np.float32(LIKE**-2)
                    near[count], votes[count] = values[i, j], weights[i, j] / (unlike * unlike)
                    low, high = min(low, near[count]), max(high, near[count])
                    total += votes[count]
                    count += 1
            while high - low > 0.1:
                middle, below = np.float32(0.5) * (low + high), np.float32(0)
                for k in range(count):
                    below += votes[k] if near[k] <= middle else np.float32(0)
                low, high = (low, middle) if below + below > total else (middle, high)
            found[y, x] = np.float32(0.5) * (low + high)
    return found
