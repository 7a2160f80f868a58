"""Smooth fields over an image, fitted to values at scattered points."""

import numpy as np

SPANS = 10  # along the longer side


def _basis(x: np.ndarray, side: int, spans: int) -> np.ndarray:
    """(N, spans + 3) cubic B-splines over 0 to `side`, which go on straight beyond it."""
    x = x / side * spans
    within = x.clip(0, spans)
    far = np.abs(within[:, None] - np.arange(-1, spans + 2))
    values = ((2 - far).clip(0) ** 3 - 4 * (1 - far).clip(0) ** 3) / 6
    values[:, [0, 2]] += (x - within).clip(None, 0)[:, None] * [-0.5, 0.5]
    values[:, [-3, -1]] += (x - within).clip(0)[:, None] * [-0.5, 0.5]
    return values


class Spline:
    """Penalised least squares at (N, 2) `points` of an image of (width, height) `size`.

    `axes` are the x and the y of a lattice on which fits are wanted. A fit's `stiffness` is the
    penalty on bending, per hundred points of full weight.
    """

    def __init__(self, points: np.ndarray, size: tuple[int, int], axes: list[np.ndarray]) -> None:
        spans = [max(2, round(SPANS * side / max(size))) for side in size]
        across, down = (_basis(points[:, k], size[k], spans[k]) for k in (0, 1))
        self.rows = (down[:, :, None] * across[:, None]).reshape(len(points), -1)
        self.across, self.down = (_basis(axes[k], size[k], spans[k]) for k in (0, 1))
        count = self.rows.shape[1]
        each = np.eye(count).reshape(down.shape[1], across.shape[1], count)
        twists = np.sqrt(2) * np.diff(np.diff(each, axis=0), axis=1)
        bends = np.diff(each, 2, axis=0), np.diff(each, 2, axis=1), twists
        penalties = np.vstack([bend.reshape(-1, count) for bend in bends])
        self.bending = penalties.T @ penalties + 1e-8 * np.eye(count)

    def _influence(self, weights: np.ndarray, stiffness: float) -> np.ndarray:
        """(coefficients, N): from the values to the fit."""
        weighted = self.rows.T * weights
        penalty = stiffness * max(weights.sum() / 100, 1) * self.bending
        return np.linalg.inv(weighted @ self.rows + penalty) @ weighted

    def fit(self, values: np.ndarray, weights: np.ndarray, stiffness: float) -> np.ndarray:
        """(nodes + N, K): the fit to (N, K) `values`, on the lattice and then at the points."""
        found = self._influence(weights, stiffness) @ values
        grid = found.T.reshape(-1, self.down.shape[1], self.across.shape[1])
        nodes = (self.down @ grid @ self.across.T).reshape(len(grid), -1).T
        return np.vstack([nodes, self.rows @ found])

    def residuals(
        self, values: np.ndarray, weights: np.ndarray, stiffness: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """(N, K) `values` less their fit; and (N,) the factor on that if a point is left out."""
        influence = self._influence(weights, stiffness)
        leverages = np.einsum("nk,kn->n", self.rows, influence)
        return values - self.rows @ (influence @ values), 1 / (1 - leverages).clip(1e-6)
