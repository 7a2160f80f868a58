"""The map from fixed to moving pixels, and fitting one of a given kind."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, angles, inverses, jacobians, transform, turn
from tiepoint.geometry import ransac
from tiepoint.geometry.models import Planar
from tiepoint.geometry.polish import agreement, polish

GLOBAL_MODELS = ("translation", "rigid", "similarity", "affine", "homography")
MODELS = (*GLOBAL_MODELS, "local", "dense")
RIDGE = 1e-4  # of the stiffness: lets the field fade where there are no points
MIN_CURVATURE = 0.25  # px: with less, a plain matrix is worth more than the difference
_ENTRIES = np.eye(9).reshape(9, 3, 3)
_TURN, _ZOOM = _ENTRIES[3] - _ENTRIES[1], _ENTRIES[0] + _ENTRIES[4]
# (P, 3, 3): how each global model's matrix leaves the identity along its P parameters.
GENERATORS = {
    "translation": _ENTRIES[[2, 5]],
    "rigid": np.array([*_ENTRIES[[2, 5]], _TURN]),
    "similarity": np.array([*_ENTRIES[[2, 5]], _TURN, _ZOOM]),
    "affine": _ENTRIES[:6],
    "homography": _ENTRIES[:8],
}
NEWTON_STEPS = 30
INVERSE_SPACING = 4  # px between the points at which a field is inverted for a whole grid


def _knots(positions: np.ndarray, extent: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 4) indices and values of the cubic B-splines, among `count`, that reach a position.

    Their knots span `extent` pixels, and they are constant beyond.
    """
    knots = np.nan_to_num((positions + 0.5) / extent).clip(0, 1) * (count - 3) + 1
    indices = np.minimum(knots.astype(int), count - 3)[:, None] + np.arange(-1, 3)
    apart = np.abs(knots[:, None] - indices)
    return indices, (np.maximum(2 - apart, 0) ** 3 - 4 * np.maximum(1 - apart, 0) ** 3) / 6


def _splines(positions: np.ndarray, extent: int, count: int) -> tuple[np.ndarray, slice]:
    """The same as a matrix (N, K), for the K splines in the slice."""
    indices, values = _knots(positions, extent, count)
    matrix = np.zeros((len(positions), np.ptp(indices) + 1))
    np.put_along_axis(matrix, indices - indices.min(), values, 1)
    return matrix, slice(indices.min(), indices.max() + 1)


def _field_at(field: np.ndarray, size: tuple[int, int], points: np.ndarray) -> np.ndarray:
    columns, across = _knots(points[:, 0], size[0], field.shape[2])
    rows, down = _knots(points[:, 1], size[1], field.shape[1])
    return np.einsum("knij,ni,nj->nk", field[:, rows[:, :, None], columns[:, None]], down, across)


def _basis(points: np.ndarray, size: tuple[int, int], cells: int) -> tuple[np.ndarray, int, int]:
    """(N, rows × columns) splines at points, for `cells` along the longer side; rows; columns."""
    columns, rows = (max(1, round(cells * side / max(size))) + 3 for side in size)
    across, down = np.zeros((len(points), columns)), np.zeros((len(points), rows))
    np.put_along_axis(across, *_knots(points[:, 0], size[0], columns), 1)
    np.put_along_axis(down, *_knots(points[:, 1], size[1], rows), 1)
    return (down[:, :, None] * across[:, None]).reshape(len(points), -1), rows, columns


def _neighbours(positions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The (2, N) indices and weights that interpolate linearly among `count` samples."""
    at = np.nan_to_num(positions).clip(0, count - 1)
    low = at.astype(int)
    return np.array([low, np.minimum(low + 1, count - 1)]), np.array([1 - at + low, at - low])


def _on_lattice(values: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """(2, H, W) `values`, interpolated at each pair of their columns `xs` and rows `ys`."""
    (columns, across), (rows, down) = map(_neighbours, (xs, ys), values.shape[:0:-1], strict=True)
    part = values[:, :, columns.min() : columns.max() + 1]
    part = part[:, rows[0]] * down[0, :, None] + part[:, rows[1]] * down[1, :, None]
    before, after = (part.take(side, 2) for side in columns - columns.min())
    return before * across[0] + after * across[1]


def mapped_grid(H: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """(2, len(ys), len(xs)): where `H` takes each pair of `xs` and `ys`; NaN past its horizon."""
    mapped = (H[:, :1] * xs + H[:, 2:])[:, None] + (H[:, 1:2] * ys)[..., None]
    if H[2, :2].any() or H[2, 2] != 1:
        mapped /= np.where(mapped[2] > 0, mapped[2], np.nan)
    return mapped[:2]


@dataclass(frozen=True, eq=False)
class Warp:
    """x_moving = H x_fixed, plus smooth fields of offsets over a fixed image of `size`.

    `field` is the local model's. `curvature` is what a change of CRS adds to an affine map. Each is
    (2, rows, columns) B-spline coefficients in moving pixels, or None. The dense model adds `flow`,
    (2, rows, columns) offsets that are interpolated linearly; `flow_frame` has the x and the y of
    the first, and their spacing, in fixed pixels.
    """

    model: str
    H: np.ndarray
    size: tuple[int, int]
    field: np.ndarray | None = None
    curvature: np.ndarray | None = None
    flow: np.ndarray | None = None
    flow_frame: tuple[float, float, float] | None = None

    @property
    def fields(self) -> list[np.ndarray]:
        """The smooth ones that there are."""
        return [field for field in (self.field, self.curvature) if field is not None]

    @property
    def bent(self) -> bool:
        """Whether there is more to it than `H`."""
        return bool(self.fields) or self.flow is not None

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """(N, 2) fixed pixels to moving pixels; NaN beyond a homography's horizon."""
        points = np.asarray(points, float)
        moved = _in_front(self.H, points)
        for field in self.fields:
            moved += _field_at(field, self.size, points)
        if self.flow is not None and self.flow_frame:
            x, y = ((points - self.flow_frame[:2]) / self.flow_frame[2]).T
            columns, across = _neighbours(x, self.flow.shape[2])
            rows, down = _neighbours(y, self.flow.shape[1])
            around = self.flow[:, rows[:, None], columns[None]]
            moved += np.einsum("kijn,in,jn->nk", around, down, across)
        return moved

    def inverse(self, points: np.ndarray) -> np.ndarray:
        """(N, 2) moving pixels to fixed pixels; NaN where no fixed pixel leads."""
        points = np.asarray(points, float)
        back = _in_front(np.linalg.inv(self.H), points)
        rows = np.arange(len(points) if self.bent else 0)
        for step in range(NEWTON_STEPS):
            misses = points[rows] - self(back[rows])
            far = np.hypot(*misses.T) > 1e-6
            if not (rows := rows[far]).size:
                return back
            # Newton's steps may circle where a field folds, which plain, damped ones do not.
            slopes = self.slopes(back[rows]) if step < 6 else 2 * jacobians(self.H, back[rows])
            with np.errstate(all="ignore"):
                back[rows] += (inverses(slopes) @ misses[far, :, None])[..., 0]
        back[rows[~(np.hypot(*(points[rows] - self(back[rows])).T) < 0.5)]] = np.nan
        return back

    def on_grid(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """The warp of every pair of `xs` and `ys`, as (2, len(ys), len(xs))."""
        mapped = mapped_grid(self.H, xs, ys)
        for field in self.fields:
            across, columns = _splines(xs, self.size[0], field.shape[2])
            down, rows = _splines(ys, self.size[1], field.shape[1])
            mapped += down @ field[:, rows, columns] @ across.T
        if self.flow is not None and self.flow_frame:
            left, top, step = self.flow_frame
            mapped += _on_lattice(self.flow, (xs - left) / step, (ys - top) / step)
        return mapped

    def inverse_on_grid(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """The same for the inverse, and for evenly spaced `xs` and `ys`."""
        if not self.bent:
            return mapped_grid(np.linalg.inv(self.H), xs, ys)
        spacing = INVERSE_SPACING if self.flow is None else INVERSE_SPACING // 2
        few = [np.linspace(v[0], v[-1], -(-len(v) // spacing) + 1) for v in (xs, ys)]
        back = self.inverse(np.stack(np.meshgrid(*few), 2).reshape(-1, 2))
        at = (np.linspace(0, len(own) - 1, len(v)) for own, v in zip(few, (xs, ys), strict=True))
        return _on_lattice(back.T.reshape(2, len(few[1]), len(few[0])), *at)

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """The (N, 2, 2) derivative at (N, 2) fixed pixels, without the flow, which has steps."""
        if not self.fields:
            return jacobians(self.H, points)
        own = replace(self, flow=None)
        return np.stack([own(points + step) - own(points - step) for step in np.eye(2) / 2], 2)

    def errors(self, matches: Matches) -> np.ndarray:
        """(N,), in standard deviations."""
        offsets = self(matches.points0) - matches.points1
        squares = np.einsum("ni,nij,nj->n", offsets, inverses(matches.covariances), offsets)
        return np.sqrt(np.nan_to_num(squares, nan=np.inf))


def _in_front(H: np.ndarray, points: np.ndarray) -> np.ndarray:
    moved = transform(H, points)
    moved[points @ H[2, :2] + H[2, 2] <= 0] = np.nan
    return moved


class _Rigid(Planar):
    """A turn and a shift."""

    def moved(self, step: np.ndarray) -> Self:
        return replace(self, core=affine(turn(step[2]), step[:2]) @ self.core)

    def _core_tangents(self) -> np.ndarray:
        return GENERATORS["rigid"] @ self.core


def fit_global(
    model: str, matches: Matches, base: Warp, seed: int, start: Planar | None = None
) -> Planar | None:
    """One of GLOBAL_MODELS that, followed by `base`, fits the matches.

    `base` is what is known beforehand: an affine map, and perhaps a curvature.
    """
    bent = base(matches.points0) - transform(base.H, matches.points0)
    plain = replace(matches, points1=matches.points1 - bent)
    plain = plain.transformed(np.eye(3), np.linalg.inv(base.H))
    if start is None and model in ("translation", "rigid"):
        loose = model == "rigid" and ransac.guess_planar("similarity", plain, seed)
        linear = turn(float(angles(loose.matrix[:2, :2])) if loose else 0)
        shift = np.median(plain.points1 - plain.points0 @ linear.T, axis=0)
        start = (_Rigid if model == "rigid" else Planar).of(model, affine(linear, shift), plain)
    start = start or ransac.guess_planar(model, plain, seed)
    return start and polish(start, plain).model


def curved(H: np.ndarray, size: tuple[int, int], points0: np.ndarray, points1: np.ndarray) -> Warp:
    """An affine map, with the curvature that takes (N, 2) exact `points0` to `points1`."""
    offsets = points1 - transform(H, points0)
    if not np.abs(offsets).max() > MIN_CURVATURE:
        return Warp("affine", H, size)
    basis, rows, columns = _basis(points0, size, 4)
    return Warp(
        "affine", H, size, None, np.linalg.lstsq(basis, offsets)[0].T.reshape(2, rows, columns)
    )


def fit_field(flat: Warp, matches: Matches, cells: int, stiffness: float) -> Warp:
    """Add a field of `cells` along the longer side to a global warp.

    `stiffness` weighs its bending against the pull of an average cell's matches.
    """
    basis, rows, columns = _basis(matches.points0, flat.size, cells)
    bends = [
        np.kron(np.diff(np.eye(rows), i, 0), np.diff(np.eye(columns), 2 - i, 0)) for i in range(3)
    ]
    bending = sum(b.T @ b for b in bends) + RIDGE * np.eye(rows * columns)
    offsets = np.nan_to_num(matches.points1 - flat(matches.points0))
    precision = np.minimum(1, np.median(matches.sigmas) / matches.sigmas) ** 2
    misses = np.hypot(*offsets.T)
    # The tolerance starts wide enough for the relief, and narrows to the matches' own noise.
    for quantile in (0.9, 0.8, 0.6, 0.5):
        weights = (
            precision * agreement(misses / (np.quantile(misses, quantile) + matches.sigmas)) ** 2
        )
        pulled = basis.T * weights
        penalty = stiffness * weights.sum() / (rows * columns) * bending
        coefficients = np.linalg.solve(pulled @ basis + penalty, pulled @ offsets)
        misses = np.hypot(*(basis @ coefficients - offsets).T)
    return replace(flat, model="local", field=coefficients.T.reshape(2, rows, columns))
