"""The map from fixed to moving pixels, and fitting one of a given kind."""

from dataclasses import dataclass, replace

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, inverses, jacobians, transform
from tiepoint.geometry import ransac
from tiepoint.geometry.models import Planar
from tiepoint.geometry.polish import agreement, polish

GLOBAL_MODELS = ("translation", "similarity", "affine", "homography")
MODELS = (*GLOBAL_MODELS, "local")
RIDGE = 1e-4  # of the stiffness: lets the field fade where there are no points


def _splines(positions: np.ndarray, extent: int, count: int) -> np.ndarray:
    """(N, count): cubic B-splines whose knots span `extent` pixels, constant beyond them."""
    knots = np.clip((positions + 0.5) / extent, 0, 1) * (count - 3) + 1
    apart = np.abs(knots[:, None] - np.arange(count))
    return (np.maximum(2 - apart, 0) ** 3 - 4 * np.maximum(1 - apart, 0) ** 3) / 6


@dataclass(frozen=True, eq=False)
class Warp:
    """x_moving = H x_fixed, plus for the model `local` a smooth field of offsets.

    `field` (2, rows, columns) holds its B-spline coefficients in moving pixels, over a fixed image
    of (width, height) `size`.
    """

    model: str
    H: np.ndarray
    size: tuple[int, int]
    field: np.ndarray | None = None

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """(N, 2) fixed pixels to moving pixels; NaN beyond a homography's horizon."""
        moved = transform(self.H, points)
        moved[points @ self.H[2, :2] + self.H[2, 2] <= 0] = np.nan
        if self.field is not None:
            across, down = self._splines(*points.T)
            moved += (down @ self.field * across).sum(2).T
        return moved

    def on_grid(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """The same for every pair of `xs` and `ys`, as (2, len(ys), len(xs))."""
        mapped = (self.H[:, :1] * xs + self.H[:, 2:])[:, None] + (self.H[:, 1:2] * ys)[..., None]
        if self.H[2, :2].any():
            mapped /= np.where(mapped[2] > 0, mapped[2], np.nan)
        if self.field is not None:
            across, down = self._splines(xs, ys)
            mapped[:2] += down @ self.field @ across.T
        return mapped[:2]

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """The (N, 2, 2) derivative at (N, 2) fixed pixels."""
        if self.field is None:
            return jacobians(self.H, points)
        return np.stack([self(points + step) - self(points - step) for step in np.eye(2) / 2], 2)

    def _splines(self, xs: np.ndarray, ys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.field is not None
        _, rows, columns = self.field.shape
        return _splines(xs, self.size[0], columns), _splines(ys, self.size[1], rows)

    def errors(self, matches: Matches) -> np.ndarray:
        """(N,), in standard deviations."""
        offsets = self(matches.points0) - matches.points1
        squares = np.einsum("ni,nij,nj->n", offsets, inverses(matches.covariances), offsets)
        return np.sqrt(np.nan_to_num(squares, nan=np.inf))


def fit_global(
    model: str, matches: Matches, base: np.ndarray, seed: int, start: Planar | None = None
) -> Planar | None:
    """One of GLOBAL_MODELS that, followed by the affine 3×3 map `base`, fits the matches."""
    plain = unbased(matches, base)
    if start is None and model == "translation":
        shift = np.median(plain.points1 - plain.points0, axis=0)
        start = Planar.of(model, affine(np.eye(2), shift), plain)
    start = start or ransac.guess_planar(model, plain, seed)
    return start and polish(start, plain).model


def unbased(matches: Matches, base: np.ndarray) -> Matches:
    """The matches with the affine 3×3 map `base` undone in the moving image."""
    return matches.transformed(np.eye(3), np.linalg.inv(base))


def fit_field(flat: Warp, matches: Matches, cells: int, stiffness: float) -> Warp:
    """Add a field of `cells` along the longer side to a global warp.

    `stiffness` weighs its bending against the pull of an average cell's matches.
    """
    columns, rows = (max(1, round(cells * side / max(flat.size))) + 3 for side in flat.size)
    warp = replace(flat, model="local", field=np.zeros((2, rows, columns)))
    across, down = warp._splines(*matches.points0.T)
    basis = (down[:, :, None] * across[:, None]).reshape(len(matches), -1)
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
    return replace(warp, field=coefficients.T.reshape(2, rows, columns))
