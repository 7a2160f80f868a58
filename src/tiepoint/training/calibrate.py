"""Fitting the verdict: run the real search on pairs whose truth is known, and see what it means.

First comes the classifier of single matches. The search then runs again with that, for the two
classifiers of whole alignments.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import torch

from tiepoint.core.atomic import atomic_path
from tiepoint.core.classifier import Classifier
from tiepoint.core.features import Matches
from tiepoint.core.image import Image
from tiepoint.core.transforms import homogeneous, scales, transform
from tiepoint.core.weights import VERDICT_FILE, Weights, write_manifest
from tiepoint.evaluation.metrics import direction_error, rotation_error
from tiepoint.geometry.models import Essential, Planar
from tiepoint.geometry.verdict import KINDS, WRONG_DEGREES, WRONG_PX, Evidence
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.choose import unflipped
from tiepoint.pipeline.context import Context
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.prepare import prepare
from tiepoint.training.pictures import Pictures
from tiepoint.training.trials import Trial, draw_trial

RIGHT_PX, FALSE_PX = 2.5, 5.0  # of a match; those in between take no part
MATCHES_KEPT = 150  # of each batch that is assessed
UNRELATED_WEIGHT = 6  # a collection holds far more unrelated pairs than can be simulated
RIDGE = 2.0  # over the number of trials; chosen by cross-validation
OTHER_OPTIONS = ({"method": "rootsift"}, {"method": "orb"}, {"filter": "ratio"}, {"preset": "fast"})


@dataclass(frozen=True, eq=False)
class Outcome:
    """The `evidence` at one point of a search, and the truth about it.

    `related` is None for chance matches between two views of one scene, which say nothing on that.
    """

    evidence: Evidence
    related: bool | None
    right: bool


@dataclass(frozen=True, eq=False)
class _Watched(Context):
    """Keeps a sample of the matches that it assesses, in the trial's pixels, with their cues."""

    seen: list[tuple[Matches, np.ndarray]] = field(default_factory=list)

    def rate(self, matches: Matches, cues: np.ndarray) -> np.ndarray:
        step = 1 + len(matches) // MATCHES_KEPT
        self.seen.append((self.unflipped(matches[::step]), cues[::step]))
        return super().rate(matches, cues)


def is_right(alignment: Alignment, trial: Trial) -> bool:
    """Whether a geometry is within the verdict's limits of the truth, and so are its tie points."""
    if alignment.geometry is None or len(trial.ties) < 4:
        return False
    model, ties = alignment.geometry.fit.model, trial.ties
    if isinstance(model, Essential) and trial.pose:
        turn, direction = (
            rotation_error(model.R, trial.pose[0]),
            direction_error(model.t, trial.pose[1]),
        )
        return max(turn, direction * alignment.geometry.direction_known) < WRONG_DEGREES
    if model.name == "rotation" and trial.pose:
        return rotation_error(model.core, trial.pose[0]) < WRONG_DEGREES
    if isinstance(model, Planar):
        errors = np.hypot(*(transform(model.matrix, ties[:, :2]) - ties[:, 2:]).T)
    else:
        lines = homogeneous(ties[:, :2]) @ model.matrix.T
        errors = 2 * np.abs((lines * homogeneous(ties[:, 2:])).sum(1)) / np.hypot(*lines.T[:2])
    # One plane of a scene with depth is right about its own points, and claims no more.
    deep = isinstance(model, Planar) and trial.kind in ("rendered", "real", "tied")
    limit = WRONG_PX * max(1, np.hypot(*trial.images[1].shape) / 1000)
    return bool(deep or np.median(errors) < limit) and true_share(alignment, trial) > 0.6


def true_share(alignment: Alignment, trial: Trial) -> float:
    """The share of the inliers that are true, each counted by its reliability."""
    inliers = alignment.matches[alignment.inliers]
    misses = trial.misses(inliers.points0, inliers.points1)
    known = inliers.reliabilities * ~np.isnan(misses)
    return float(known @ (misses < WRONG_PX) / (known.sum() + 1e-9))


def observe(
    trial: Trial, folder: Path, rng: np.random.Generator
) -> tuple[np.ndarray, list[Outcome]]:
    """Search a trial with the weights in `folder`.

    Returns (N, D + 1) cues of matches, each ending in whether it is true; and the outcome of each
    attempt that changed the evidence.
    """
    options = OTHER_OPTIONS[int(rng.integers(len(OTHER_OPTIONS)))] if rng.random() < 0.15 else {}
    plan = plan_search(weights=folder, **options)  # type: ignore[arg-type]
    first, second = (prepare(Image(np.ascontiguousarray(image))) for image in trial.images)
    plain = plan.context(first, second, trial.model, *trial.cameras)
    context = _Watched(**{part.name: getattr(plain, part.name) for part in fields(plain)})
    outcomes = {}
    for alignment in map(unflipped, plan.steps(context)):
        if (evidence := alignment.verdict.evidence).support and evidence not in outcomes:
            related = (true_share(alignment, trial) > 0.3 or None) if len(trial.ties) else False
            outcomes[evidence] = Outcome(evidence, related, is_right(alignment, trial))
    rows = []
    for matches, cues in context.seen:
        misses = trial.misses(matches.points0, matches.points1)
        misses = misses / np.maximum(1, scales(matches.affines))
        known = (misses < RIGHT_PX) | (misses > FALSE_PX)
        rows.append(np.column_stack([cues, misses < RIGHT_PX])[known])
    return np.vstack(rows or [np.zeros((0, 0))]).astype(np.float32), list(outcomes.values())


def fit_classifier(
    inputs: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    units: int,
    ridge: float,
    rising: int = 0,
) -> Classifier:
    """A classifier with so many hidden `units` for (N, D) `inputs`, by weighted cross-entropy.

    Its answer can only grow with each of the first `rising` inputs: any other sign would be owed
    to the simulation, and would mislead on real pairs. Each unit is then a reason for doubt.
    """
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-6
    x, y, w = (
        torch.tensor(values, dtype=torch.float32)
        for values in ((inputs - mean) / deviation, labels, weights / weights.mean())
    )
    rng, depth, steps = torch.Generator().manual_seed(0), inputs.shape[1], 1500
    hidden = (torch.randn(depth + 1, units, generator=rng) / depth**0.5).requires_grad_()
    output = (0.1 * torch.randn(depth + units + 1, generator=rng)).requires_grad_()
    if rising:
        output.data[depth:-1] = -0.3
    optimizer = torch.optim.Adam([hidden, output])
    for step in range(steps):
        rows = torch.randint(len(x), (1024,), generator=rng)
        logits = torch.cat([x[rows], (x[rows] @ hidden[:-1] + hidden[-1]).relu()], 1) @ output[:-1]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits + output[-1], y[rows], w[rows]
        )
        optimizer.zero_grad()
        (loss + ridge * (hidden[:-1].square().sum() + output[:-1].square().sum())).backward()
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / steps)
        optimizer.step()
        if rising:
            hidden.data[:rising].clamp_(max=0)
            output.data[:rising].clamp_(min=0)
            output.data[depth:-1].clamp_(max=0)
    # Take the standardisation into the coefficients.
    first, last = (values.detach().double().numpy() for values in (hidden, output))
    for layer in (first, last):
        layer[:depth] = (layer[:depth].T / deviation).T
        layer[-1] -= mean @ layer[:depth]
    return Classifier(first, last)


def fit_matches(tables: Iterable[np.ndarray]) -> dict[str, Classifier]:
    """The classifier `match`, from each trial's cues. A long search counts little more."""
    kept = [table for table in tables if len(table)]
    rows = np.vstack(kept)
    weights = np.concatenate([np.full(len(table), (len(table) + 100) ** -0.5) for table in kept])
    return {"match": fit_classifier(rows[:, :-1], rows[:, -1], weights, 24, 2e-5)}


def fit_alignments(trials: Iterable[Sequence[Outcome]]) -> dict[str, Classifier]:
    """The classifiers `related` and `right`, from each trial's outcomes."""
    trials = [own for own in trials if own]
    rows = [(outcome, len(own) ** -0.5) for own in trials for outcome in own]
    inputs, worth = np.array([o.evidence.vector() for o, _ in rows]), np.array([w for _, w in rows])
    related, unrelated, right = np.array(
        [(o.related is True, o.related is False, o.right) for o, _ in rows]
    ).T
    fits = {
        "related": (related, worth * (related + UNRELATED_WEIGHT * unrelated)),
        "right": (right, worth * ~unrelated),
    }
    rising, ridge = inputs.shape[1] - KINDS, RIDGE / len(trials)
    return {name: fit_classifier(inputs, *fit, 8, ridge, rising) for name, fit in fits.items()}


def write_verdict(folder: Path, fitted: dict[str, Classifier]) -> None:
    """Store these classifiers in `folder`, beside the others that its weights use now."""
    stored = json.loads(Weights(folder).path(VERDICT_FILE).read_bytes())
    for name, own in fitted.items():
        stored[name] = [own.hidden.round(5).tolist(), own.output.round(5).tolist()]
    with atomic_path(folder / VERDICT_FILE) as path:
        path.write_text(json.dumps(stored) + "\n")
    write_manifest(folder)


def calibrate(pictures: Pictures, folder: Path, trials: int = 1200) -> Iterator[int]:
    """Fit the verdict to the networks in `folder`, yielding how many of `trials` are done.

    The first third of the trials is for the classifier of matches.
    """
    tables, outcomes, split = [], [], trials // 3
    for number in range(trials):
        rng = np.random.default_rng([1, number])
        table, own = observe(draw_trial(pictures, rng), folder, rng)
        tables.append(table)
        outcomes.append(own)
        if number + 1 == split:
            write_verdict(folder, fit_matches(tables))
        yield number + 1
    write_verdict(folder, fit_alignments(outcomes[split:]))
