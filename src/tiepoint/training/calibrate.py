"""Fitting the verdict: run the real search on pairs whose truth is known, and see what it means."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.atomic import atomic_path
from tiepoint.core.camera import Camera
from tiepoint.core.image import Image
from tiepoint.core.transforms import homogeneous, transform
from tiepoint.evaluation.metrics import direction_error, rotation_error
from tiepoint.geometry.estimate import Problem
from tiepoint.geometry.models import Essential, Model, Planar
from tiepoint.geometry.verdict import KINDS, WRONG_DEGREES, WRONG_PX, Evidence
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.prepare import prepare
from tiepoint.training import sensors
from tiepoint.training.pairs import transfer
from tiepoint.training.pictures import Pictures
from tiepoint.training.posed import PosedPair, posed_pair
from tiepoint.training.scenes import crop

RIDGE = 0.3
UNRELATED_WEIGHT = 10  # a collection holds far more unrelated pairs than can be simulated
OPTIONS = (
    {"method": "sift"},
    {"method": "orb"},
    {"method": "sift", "filter": "ratio"},
    {"filter": "none"},
    {"filter": "ratio"},
)
MODELS = ("essential", "essential", "auto", "homography")


@dataclass(frozen=True)
class Outcome:
    """The evidence at one point of a search, and the truth about it.

    `related` is None for chance matches between two views of one scene, which say nothing on that.
    """

    evidence: Evidence
    related: bool | None
    right: bool


def _states(
    images: Sequence[Image], problem: Problem, rng: np.random.Generator
) -> Iterator[Alignment]:
    """The search after each attempt that changed its evidence."""
    options = OPTIONS[int(rng.integers(len(OPTIONS)))] if rng.random() < 0.2 else {}
    seen = {Evidence()}
    plan = plan_search(**options)  # type: ignore[arg-type]
    context = replace(plan.context(prepare(images[0]), prepare(images[1])), problem=problem)
    for search in plan.steps(context):
        if search.verdict.evidence not in seen:
            seen.add(search.verdict.evidence)
            yield search


def is_right(model: Model, pair: PosedPair) -> bool:
    """Whether a geometry is within the verdict's limits of the truth."""
    if isinstance(model, Essential):
        errors = rotation_error(model.R, pair.R), direction_error(model.t, pair.t)
        return max(errors) < WRONG_DEGREES
    there, _, visible = transfer(pair.views[0].surface, pair.views[1])
    points0, points1 = np.argwhere(visible)[::50, ::-1], there[visible][::50]
    if isinstance(model, Planar):
        errors = np.linalg.norm(transform(model.matrix, points0) - points1, axis=1)
    else:
        lines = homogeneous(points0) @ model.matrix.T
        errors = np.abs((lines * homogeneous(points1)).sum(1)) / np.hypot(*lines.T[:2])
    return len(errors) > 0 and bool(errors.mean() < WRONG_PX)


def related_outcomes(pictures: Pictures, rng: np.random.Generator) -> Iterator[Outcome]:
    """From one rendered scene, under changes of viewpoint that are often too large."""
    model = str(rng.choice(MODELS))
    source = Pictures([_repetitive(pictures, rng)]) if rng.random() < 0.35 else pictures
    pair = posed_pair(source, rng, degrees=100, flat=model == "homography")
    model = "homography" if pair.flat else model
    images = pair.images
    if rng.random() < 0.5:  # a small overlap, which holds a geometry poorly
        low = rng.integers(0, 200, 2)
        high = low + rng.integers(120, 280, 2)
        other = cv2.resize(_photo(pictures, rng).pixels, images[1].size)
        other[low[0] : high[0], low[1] : high[1]] = images[1].pixels[
            low[0] : high[0], low[1] : high[1]
        ]
        images[1] = Image(other)
    camera = pair.camera if model == "essential" else None
    for search in _states(
        images, Problem(model, images[0].size, images[1].size, camera, camera), rng
    ):
        assert search.geometry is not None
        inliers = search.pool[search.fits(search.pool)]
        true = (pair.errors(inliers.points0, inliers.points1) < WRONG_PX).mean() > 0.3
        right = is_right(search.geometry.fit.model, pair)
        yield Outcome(search.verdict.evidence, True if true else None, right)


def _repetitive(pictures: Pictures, rng: np.random.Generator) -> np.ndarray:
    """A photo under copies of one motif, whose false matches look as good as true ones."""
    photo, other = (pictures.photos[int(i)] for i in rng.integers(len(pictures.photos), size=2))
    side, turned = int(rng.integers(40, 130)), rng.random() < 0.5
    motif = crop(other, rng, side)
    canvas = cv2.resize(photo, (800, 800)) / np.float32(255)
    trace = rng.uniform(0, 0.25)
    for y, x in product(range(0, 800 - side - 12, side), repeat=2):
        dy, dx = rng.integers(12, size=2) * turned
        window = canvas[y + dy : y + dy + side, x + dx : x + dx + side]
        if rng.random() < 0.85:
            window[:] = trace * window + (1 - trace) * np.rot90(
                motif, int(rng.integers(4)) * turned
            )
    return (canvas * 255).astype(np.uint8)


def _photo(pictures: Pictures, rng: np.random.Generator, index: int | None = None) -> Image:
    index = int(rng.integers(len(pictures.photos))) if index is None else index
    return Image(cv2.cvtColor(pictures.photos[index], cv2.COLOR_RGB2GRAY))


def unrelated_outcomes(pictures: Pictures, rng: np.random.Generator) -> Iterator[Outcome]:
    """From two photos far apart in the list, since neighbours may show one place."""
    count = len(pictures.photos)
    first = int(rng.integers(count))
    second = int(first + rng.integers(count // 3, count - count // 3)) % count
    images = [_photo(pictures, rng, index) for index in (first, second)]
    if rng.random() < 0.25:
        kind, level = str(rng.choice(sensors.NOISE_KINDS)), rng.uniform(0.03, 0.2)
        noisy = (sensors.add_noise(i.pixels / np.float32(255), kind, level, rng) for i in images)
        images = [Image(np.rint(pixels * 255).astype(np.uint8)) for pixels in noisy]
    problem = Problem(str(rng.choice(MODELS)), images[0].size, images[1].size)
    if problem.model == "essential":
        cameras = [Camera(max(i.size), max(i.size), *np.divide(i.size, 2)) for i in images]
        problem = replace(problem, camera0=cameras[0], camera1=cameras[1])
    for search in _states(images, problem, rng):
        yield Outcome(search.verdict.evidence, False, False)


def fit_logistic(inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Coefficients (D,) for (N, D) `inputs` whose last column is 1, by Newton's method."""
    penalty = np.diag(RIDGE * inputs.var(0) + 1e-6)
    coefficients = np.zeros(inputs.shape[1])
    for _ in range(50):
        chances = 0.5 + 0.5 * np.tanh(inputs @ coefficients / 2)
        slope = inputs.T @ (weights * (chances - labels)) + penalty @ coefficients
        curvature = inputs.T * (weights * chances * (1 - chances)) @ inputs + penalty
        coefficients -= np.linalg.solve(curvature, slope)
    return coefficients


def fit_rising(inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`fit_logistic` without the inputs that would count against a match as they get better.

    Those owe their sign to the simulation, and mislead on real pairs.
    """
    used = np.ones(inputs.shape[1], bool)
    while True:
        coefficients = np.zeros(len(used))
        coefficients[used] = fit_logistic(inputs[:, used], labels, weights)
        effects = (coefficients * inputs.std(0))[:-KINDS]
        if effects.min() >= 0:
            return coefficients
        used[effects.argmin()] = False


def write_calibration(outcomes: Sequence[Outcome], path: Path) -> None:
    """Fit both logistic models, and store them."""
    inputs = np.array([outcome.evidence.vector() for outcome in outcomes])
    related, unrelated, right = np.array(
        [(outcome.related is True, outcome.related is False, outcome.right) for outcome in outcomes]
    ).T
    fitted = {
        "related": fit_rising(inputs, related, related + UNRELATED_WEIGHT * unrelated),
        "right": fit_rising(inputs, right, ~unrelated),
    }
    with atomic_path(path) as partial:
        partial.write_text(json.dumps({k: v.round(4).tolist() for k, v in fitted.items()}) + "\n")
