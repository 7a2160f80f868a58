"""The steps of the spot-guided transformer (Yu et al., 2023) that pick cells of a grid.

Descriptors are (H, W, D) float32 of unit length, one per cell. Cells are numbered row by row.
"""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.compiled import dot, kernel
from tiepoint.core.threads import split_products
from tiepoint.matchers.nearest import products

CELL_PX = 8
SHARPNESS = 20.0  # logits are this times the cosine
NEIGHBOUR_SHARPNESS = 2.0
WHOLE = 512  # whole-numbered descriptors of this length multiply exactly on any number of threads


@dataclass(frozen=True, eq=False)
class Choices:
    """For each of N cells: the `index` of the most similar cell of the other grid, and the product
    of the two softmaxes there, its `confidence`."""

    index: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True, eq=False)
class Spots:
    """What each of N cells attends to.

    keys (N, K): cells of the other grid, each once, then -1. priors (N, K): 0-1, how well a key
    agrees with where the cell's neighbours went. support (N, 2): the cell's own confidence, and its
    neighbours'.
    """

    keys: np.ndarray
    priors: np.ndarray
    support: np.ndarray


def dual_softmax(first: np.ndarray, second: np.ndarray) -> tuple[Choices, Choices]:
    """The choices of both grids. The matrix of all pairs is never held."""
    ours, theirs = (np.rint(d.reshape(-1, d.shape[-1]) * WHOLE) for d in (first, second))
    # Per cell: the highest product, where it is, and the sum of the exponentials.
    found0 = np.zeros((3, len(ours)), np.float32)
    found0[0] = -np.inf

    def scan(own: slice) -> np.ndarray:
        found = np.empty((3, len(theirs)), np.float32)
        for rows, block in products(theirs, ours[own]):
            _scan(block, rows.start, *(values[own] for values in found0), found)
        found[1] += own.start
        return found

    parts = np.array(split_products(scan, len(ours), len(theirs)))
    found1 = np.take_along_axis(parts, parts[:, :1].argmax(0, keepdims=True), 0)[0]
    found1[2] = parts[:, 2].sum(0)

    def choices(own: np.ndarray, other: np.ndarray) -> Choices:
        index = own[1].astype(np.intp)
        weight = np.exp(SHARPNESS * (own[0] / WHOLE**2 - 1))
        return Choices(index, np.minimum(weight / own[2] * (weight / other[2, index]), 1))

    return choices(found0, found1), choices(found1, found0)


@kernel
def _scan(
    products: np.ndarray,
    start: int,
    best: np.ndarray,
    index: np.ndarray,
    sums: np.ndarray,
    found1: np.ndarray,
) -> None:
    one, gain, shift = (
        np.float32(1),
        np.float32(SHARPNESS / 32 / WHOLE**2),
        np.float32(SHARPNESS / 64),
    )
    c2, c3, c4, c5 = np.float32(1 / 2), np.float32(1 / 6), np.float32(1 / 24), np.float32(1 / 120)
    for j in range(len(products)):
        row, position = products[j], np.float32(start + j)
        total, most = np.float32(0), np.int32(-(2**31))
        for i in range(len(row)):
            # exp(x) as a series for exp(x / 32), squared five times: that vectorises.
            x = row[i] * gain - shift - shift
            weight = one + x * (one + x * (c2 + x * (c3 + x * (c4 + x * c5))))
            for _ in range(5):
                weight *= weight
            total += weight
            sums[i] += weight
            highest, chosen = best[i], index[i]
            index[i] = position if row[i] > highest else chosen
            best[i] = row[i] if row[i] > highest else highest
            most = max(most, np.int32(row[i]))
        where = np.int32(len(row))
        for i in range(len(row)):
            where = min(where, np.int32(i) if np.int32(row[i]) == most else np.int32(len(row)))
        found1[0, start + j], found1[1, start + j], found1[2, start + j] = most, where, total


def find_spots(
    descriptors: np.ndarray, choices: Choices, other: tuple[int, ...], size: int = 5, top: int = 4
) -> Spots:
    """The size × size windows, in a grid of shape `other`, around the choices of each cell and of
    its `top` neighbours by similarity × confidence."""
    return Spots(
        *_spots(descriptors, choices.index, choices.confidence, other[0], other[1], size // 2, top)
    )


@kernel
def _guides(
    descriptors: np.ndarray,
    confidence: np.ndarray,
    y: int,
    x: int,
    reach: int,
    cells: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `cells` with the cell (y, x) and then its best neighbours; unfilled `scores` are -1."""
    height, width, _ = descriptors.shape
    scores[:] = -1
    total, closest = 1e-9, 1e-9
    for v in range(max(y - reach, 0), min(y + reach + 1, height)):
        for u in range(max(x - reach, 0), min(x + reach + 1, width)):
            if v != y or u != x:
                similarity = np.exp(
                    np.float32(NEIGHBOUR_SHARPNESS) * dot(descriptors[y, x], descriptors[v, u])
                )
                total, closest = total + similarity, max(closest, similarity)
                score, k = similarity * confidence[v * width + u], len(cells) - 1
                if k and score > scores[k]:
                    while k > 1 and score > scores[k - 1]:
                        cells[k], scores[k] = cells[k - 1], scores[k - 1]
                        k -= 1
                    cells[k], scores[k] = v * width + u, score
    cells[0], scores[0] = y * width + x, closest * confidence[y * width + x]
    for k in range(len(scores)):
        scores[k] = scores[k] / total + 1e-12 if scores[k] >= 0 else -1


@kernel
def _spots(
    descriptors: np.ndarray,
    index: np.ndarray,
    confidence: np.ndarray,
    rows: int,
    columns: int,
    reach: int,
    top: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    height, width, _ = descriptors.shape
    most = (top + 1) * (2 * reach + 1) ** 2
    keys, priors = (
        np.full((height * width, most), -1, np.int32),
        np.zeros((height * width, most), np.float32),
    )
    support = np.empty((height * width, 2), np.float32)
    cells, scores = np.zeros(top + 1, np.int64), np.empty(top + 1)
    taken_by, us, vs = (
        np.full(rows * columns, -1),
        np.empty(most, np.float32),
        np.empty(most, np.float32),
    )
    for p in range(height * width):
        y, x = divmod(p, width)
        _guides(descriptors, confidence, y, x, reach, cells, scores)
        count, total = 0, 0.0
        for k in range(top + 1):
            if scores[k] >= 0:
                total += scores[k]
                row, column = divmod(index[cells[k]], columns)
                for v in range(max(row - reach, 0), min(row + reach + 1, rows)):
                    for u in range(max(column - reach, 0), min(column + reach + 1, columns)):
                        if taken_by[v * columns + u] != p:
                            taken_by[v * columns + u] = p
                            keys[p, count], us[count], vs[count] = v * columns + u, u, v
                            count += 1
        for k in range(top + 1):
            if scores[k] >= 0:
                # A neighbour expects the cell as far from its own choice as from itself.
                dy, dx = y - cells[k] // width, x - cells[k] % width
                row, column = divmod(index[cells[k]], columns)
                eu, ev = np.float32(column + dx), np.float32(row + dy)
                tightness, share = (
                    np.float32(1 / (1.5 + 0.3 * (dx * dx + dy * dy))),
                    np.float32(scores[k] / total),
                )
                for n in range(count):
                    fall = np.float32(1) + tightness * ((us[n] - eu) ** 2 + (vs[n] - ev) ** 2)
                    priors[p, n] += share / (fall * fall)
        support[p, 0], support[p, 1] = (
            np.sqrt(confidence[p]),
            np.sqrt(total * (2 * reach + 1) ** 2 / (top + 1)),
        )
    return keys, priors, support


@kernel
def local_affines(index: np.ndarray, weights: np.ndarray, columns: int) -> np.ndarray:
    """(H · W, 2, 2): the linear map that the choices `index` (H, W) follow around each cell.

    Cells count by `weights` (H, W), and one of zero weight keeps the identity. The other grid has
    `columns` columns.
    """
    height, width = index.shape
    affines = np.zeros((height * width, 2, 2))
    us, vs = index % columns, index // columns
    for p in range(height * width):
        y, x = divmod(p, width)
        a, b, c, d, tu, tv = 1.0, 0.0, 0.0, 1.0, 0.0, 0.0
        for slack in (0.45, 0.15):
            # Sums for a least-squares fit, begun with a pull towards the identity.
            n, sx, sy, su, sv = 1e-9, 0.0, 0.0, 0.0, 0.0
            xx, xy, yy, ux, uy, vx, vy = 3.0, 0.0, 3.0, 3.0, 0.0, 0.0, 3.0
            if weights[y, x] == 0:
                break
            for row in range(max(y - 4, 0), min(y + 5, height)):
                for column in range(max(x - 4, 0), min(x + 5, width)):
                    dx, dy, du, dv = (
                        column - x,
                        row - y,
                        us[row, column] - us[y, x],
                        vs[row, column] - vs[y, x],
                    )
                    miss = (du - a * dx - b * dy - tu) ** 2 + (dv - c * dx - d * dy - tv) ** 2
                    w = weights[row, column] * (
                        miss < 1.2 + slack * slack * 2 * (dx * dx + dy * dy)
                    )
                    n, sx, sy, su, sv = n + w, sx + w * dx, sy + w * dy, su + w * du, sv + w * dv
                    xx, xy, yy = xx + w * dx * dx, xy + w * dx * dy, yy + w * dy * dy
                    ux, uy, vx, vy = (
                        ux + w * du * dx,
                        uy + w * du * dy,
                        vx + w * dv * dx,
                        vy + w * dv * dy,
                    )
            xx, xy, yy = xx - sx * sx / n, xy - sx * sy / n, yy - sy * sy / n
            ux, uy, vx, vy = ux - su * sx / n, uy - su * sy / n, vx - sv * sx / n, vy - sv * sy / n
            det = xx * yy - xy * xy
            a, b, c, d = (
                (ux * yy - uy * xy) / det,
                (uy * xx - ux * xy) / det,
                (vx * yy - vy * xy) / det,
                (vy * xx - vx * xy) / det,
            )
            tu, tv = (su - a * sx - b * sy) / n, (sv - c * sx - d * sy) / n
        if a * d - b * c < 0.1:
            a, b, c, d = 1.0, 0.0, 0.0, 1.0
        affines[p, 0, 0], affines[p, 0, 1], affines[p, 1, 0], affines[p, 1, 1] = a, b, c, d
    return affines


@dataclass(frozen=True, eq=False)
class CoarseMatches:
    """`cells0`, `cells1` (M,) with their `confidence`, best first, and `affines` (M, 2, 2)."""

    cells0: np.ndarray
    cells1: np.ndarray
    confidence: np.ndarray
    affines: np.ndarray


def coarse_matches(first: np.ndarray, second: np.ndarray, floor: float) -> CoarseMatches:
    """The cells that choose each other with a confidence above `floor`."""
    ours, theirs = dual_softmax(first, second)
    kept = (theirs.index[ours.index] == np.arange(len(ours.index))) & (ours.confidence > floor)
    grid = first.shape[:2]
    affines = local_affines(
        ours.index.reshape(grid), kept.reshape(grid).astype(float), second.shape[1]
    )
    cells = np.argsort(-ours.confidence * kept, kind="stable")[: kept.sum()]
    return CoarseMatches(cells, ours.index[cells], ours.confidence[cells], affines[cells])


def centres(cells: np.ndarray, columns: int) -> np.ndarray:
    """(M, 2) pixels of the middles of cells."""
    return np.stack([cells % columns, cells // columns], axis=-1) * CELL_PX + (CELL_PX - 1) / 2
