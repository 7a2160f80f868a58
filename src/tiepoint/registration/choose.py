"""The simplest warp that held-out tie points support."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.geometry.models import Planar
from tiepoint.geometry.polish import agreement
from tiepoint.registration.warp import GLOBAL_MODELS, Warp, fit_field, fit_global

BLOCKS = 8  # a side: neighbouring points share their errors, so they are held out together
FOLDS = 4
FIELDS = ((5, 1e-3), (10, 1e-3), (18, 3e-3))  # cells, and stiffness
MIN_POINTS, MIN_LOCAL_POINTS = 16, 40
SIGNIFICANCE = 3.0  # standard errors by which a freer model must win
MIN_GAIN = 0.02  # and the share of the loss that it must remove
NEGLIGIBLE = 1e-4  # loss a point: without noise, rounding would decide
# The share of the overlap that the points' hull must span to hold each model.
MIN_SPAN = {"affine": 0.05, "homography": 0.2, "local": 0.2}

Fitter = Callable[[Matches], Warp | None]


@dataclass(frozen=True, eq=False)
class Choice:
    """A `warp` fitted to all matches, and for each match the (N, 2) `residuals` in moving pixels
    and the (N,) `errors` in standard deviations under a fit that left it out."""

    warp: Warp
    residuals: np.ndarray
    errors: np.ndarray


def choose_warp(
    matches: Matches,
    reach: float,
    models: Sequence[str],
    base: Warp,
    seed: int,
) -> Choice | None:
    """The first of `models`, simplest first, that no later one clearly beats on held-out points.

    Matches within `reach` fixed pixels share their noise, which a free model would take for shape;
    so only one of them has a say in the choice.
    """
    cells = np.floor(matches.points0 / reach)
    central = np.argsort(np.hypot(*(matches.points0 / reach - cells - 0.5).T), kind="stable")
    apart = matches[central[np.unique(cells[central] @ [1, 1j], return_index=True)[1]]]
    if len(apart) < MIN_POINTS:
        apart = matches[central[:MIN_POINTS]]
    fitters = _fitters(matches, len(apart), models, base, seed)
    trials = [(fit, choice) for fit in fitters if (choice := _validated(fit, apart))]
    if not trials:
        return None
    return _validated(trials[first_unbeaten([choice.errors for _, choice in trials])][0], matches)


def first_unbeaten(errors: Sequence[np.ndarray]) -> int:
    """Of models with these (N,) `errors` at the same points, the first that none clearly beats."""
    # Measured against the best model's scatter, whatever the covariances claimed.
    scatter = max(min(float(np.median(own)) for own in errors), 0.3)
    losses = np.array([1 - agreement(own / (2 * scatter)) for own in errors])
    excess, count = losses - min(losses, key=np.sum), losses.shape[1]
    slight = max(MIN_GAIN * losses.sum(1).min(), NEGLIGIBLE * count)
    doubt = SIGNIFICANCE * excess.std(1) * np.sqrt(count)
    return int(np.argmax(excess.sum(1) <= np.maximum(doubt, slight)))


def _validated(fit: Fitter, matches: Matches) -> Choice | None:
    span = np.ptp(matches.points0, axis=0) + 1
    column, row = (BLOCKS * (matches.points0 - matches.points0.min(0)) / span).astype(int).T
    folds = (column + 2 * row) % FOLDS
    if np.bincount(folds).max() > 0.6 * len(matches):
        folds = np.arange(len(matches)) % FOLDS
    residuals, errors = np.full((len(matches), 2), np.inf), np.full(len(matches), np.inf)
    for held in (folds == fold for fold in range(FOLDS)):
        if held.any() and (warp := fit(matches[~held])):
            residuals[held] = matches.points1[held] - warp(matches.points0[held])
            errors[held] = warp.errors(matches[held])
    warp = fit(matches)
    return Choice(warp, residuals, errors) if warp else None


def _fitters(
    matches: Matches,
    count: int,
    models: Sequence[str],
    base: Warp,
    seed: int,
) -> Iterator[Fitter]:
    def flat(model: str) -> Fitter:
        start = fit_global(model, matches, base, seed)

        def fit(some: Matches) -> Warp | None:
            found: Planar | None = start and fit_global(model, some, base, seed, start)
            if found is None:
                return None
            H = base.H @ found.matrix
            return replace(base, model=model, H=H / (some.points0.mean(0) @ H[2, :2] + H[2, 2]))

        return fit

    yield from (flat(model) for model in models if model in GLOBAL_MODELS)
    if "local" in models and (count >= MIN_LOCAL_POINTS or len(models) == 1):
        # Loosely, so that it follows the whole surface and not just one level of it.
        loose = replace(
            matches, covariances=matches.covariances + (max(base.size) / 200) ** 2 * np.eye(2)
        )
        if under := fit_global(
            "homography" if count >= MIN_LOCAL_POINTS else "affine", loose, base, seed
        ):
            warp = replace(base, H=base.H @ under.matrix)
            for cells, stiffness in FIELDS:
                if cells == FIELDS[0][0] or cells**2 < count:
                    yield partial(fit_field, warp, cells=cells, stiffness=stiffness)
