"""Robust least squares for any model, with each match weighted by its own covariance."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.geometry.models import Model
from tiepoint.geometry.residuals import normal_equations

M = TypeVar("M", bound=Model)

INLIER_SIGMAS = 3.0
LOSS_SCALE = 1.5
ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Fit(Generic[M]):
    """A model, each match's (N,) error in standard deviations, and the parameters' covariance."""

    model: M
    errors: np.ndarray
    covariance: np.ndarray

    @property
    def inliers(self) -> np.ndarray:
        """(N,) bool."""
        return self.errors < INLIER_SIGMAS

    @property
    def support(self) -> float:
        """The number of inliers, each counted by how well it fits."""
        return _support(self.errors)


def _support(errors: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    return float((weights * agreement(errors)).sum())


def agreement(errors: np.ndarray) -> np.ndarray:
    """1 for no error, falling towards 0 beyond LOSS_SCALE standard deviations."""
    return 1 / (1 + np.square(errors / LOSS_SCALE))


def polish(
    model: M, matches: Matches, rounds: int = ROUNDS, weights: np.ndarray | float = 1.0
) -> Fit[M]:
    """Minimise the Geman-McClure loss by reweighted Gauss-Newton steps.

    (N,) `weights` of about 1 multiply each match's loss; the fit's `support` leaves them out.
    """
    errors = model.errors(matches)
    support = _support(errors, weights)
    identity = np.eye(len(model.tangents))
    information = identity * 1e-9
    for _ in range(rounds):
        pulls = weights * agreement(errors) ** 2
        sums = normal_equations(model.terms(matches), model.tangents, pulls)
        information = sums[:, :-1] + identity * (1e-12 * sums.trace() + 1e-9)
        step = -np.linalg.solve(information, sums[:, -1])
        before = support
        # Reweighting takes steps that are too short, so try a longer one first.
        for length in (1.5, 0.8, 0.2):
            trial = model.moved(length * step)
            trial_errors = trial.errors(matches)
            if (reached := _support(trial_errors, weights)) > before:
                model, errors, support = trial, trial_errors, reached
                break
        if support - before < 0.02:
            break
    return Fit(model, errors, np.linalg.inv(information))
