"""Robust least squares for any model, with each match weighted by its own covariance."""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.geometry.models import Model
from tiepoint.geometry.residuals import normal_equations

INLIER_SIGMAS = 3.0
LOSS_SCALE = 1.5
ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Fit[M: Model]:
    """A model; each match's (N,) error in standard deviations; the parameters' covariance; and the
    (N,) `weights` that the matches had."""

    model: M
    errors: np.ndarray
    covariance: np.ndarray
    weights: np.ndarray

    @property
    def inliers(self) -> np.ndarray:
        """(N,) bool."""
        return self.errors < INLIER_SIGMAS

    @property
    def support(self) -> float:
        """The inliers' weights, each counted by how well it fits."""
        return float(agreement(self.errors) @ self.weights)


def agreement(errors: np.ndarray) -> np.ndarray:
    """1 for no error, falling towards 0 beyond LOSS_SCALE standard deviations."""
    return 1 / (1 + np.square(errors / LOSS_SCALE))


def polish[M: Model](model: M, matches: Matches, rounds: int = ROUNDS) -> Fit[M]:
    """Minimise the Geman-McClure loss by reweighted Gauss-Newton steps.

    Each match counts by its reliability.
    """
    errors = model.errors(matches)
    weights = matches.reliabilities
    support = agreement(errors) @ weights
    identity = np.eye(len(model.tangents))
    information = identity * 1e-9
    for _ in range(rounds):
        sums = normal_equations(
            model.terms(matches), model.tangents, weights * agreement(errors) ** 2
        )
        information = sums[:, :-1] + identity * (1e-12 * sums.trace() + 1e-9)
        step = -np.linalg.solve(information, sums[:, -1])
        before = support
        # Reweighting takes steps that are too short, so try a longer one first.
        for length in (1.5, 0.8, 0.2):
            trial = model.moved(length * step)
            trial_errors = trial.errors(matches)
            if (trial_support := agreement(trial_errors) @ weights) > before:
                model, errors, support = trial, trial_errors, trial_support
                break
        if support - before < 0.02 * weights.sum() / max(len(weights), 1):
            break
    return Fit(model, errors, np.linalg.inv(information), weights)
