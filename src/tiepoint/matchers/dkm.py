"""DKM (Edstedt et al., 2023): a dense warp with a certainty, from which matches are sampled.

Departures from the paper: the backbone is our sparse network, frozen; the coordinate embedding is
a fixed set of waves, which is decoded without weights; and the refiners stop at stride 4, where
patch alignment takes over. They read correlations and no features, so they fit any backbone.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.threads import plain_blas
from tiepoint.core.view import View, shrunk
from tiepoint.core.weights import Weights
from tiepoint.features.grid import anchors_of
from tiepoint.features.network import MASK_MARGIN_PX, MIN_STRENGTH, Maps, network_maps
from tiepoint.matchers.base import Matcher, Proposals, Request, located
from tiepoint.matchers.cells import local_affines
from tiepoint.matchers.spot import SCORE_GAIN
from tiepoint.matchers.warps import (
    STAGES,
    cell_centres,
    cell_features,
    embedding_of,
    global_warp,
    refiner_inputs,
)

REFINER_FILES = tuple(f"dkm-refiner{k}.onnx" for k in range(len(STAGES)))
MAX_AREA = 450_000  # px² of a view: the Gaussian process takes time with the cube of it
# Wrong warps are smooth too, so no later filter can tell them from right ones.
MIN_CERTAINTY, DISTINCT = 0.5, 0.6
BANDWIDTH = 0.1  # of the matches' density, in coordinates from -1 to 1
DENSITY_SAMPLES = 400


@dataclass(frozen=True)
class DkmMatcher:
    """Runs the networks of `weights`."""

    weights: Weights
    view_selector: Matcher | None
    invariant = False
    thread_safe = True

    def describe(self, view: View) -> tuple[View, Maps]:
        view = shrunk(view, MAX_AREA)
        return view, network_maps(view, self.weights)

    def warp(self, maps0: Maps, maps1: Maps) -> tuple[np.ndarray, np.ndarray]:
        """For each 4×4 px cell of view 0: its place in view 1, (H, W, 2), and the certainty."""
        with plain_blas():
            features = cell_features(maps0, maps1)
            ours, theirs = features[8]
            tables = embedding_of(ours.shape, theirs.shape)
            (warp,), (logits,) = global_warp(ours[None], theirs[None], tables)
        for stage, file in zip(STAGES, REFINER_FILES, strict=True):
            ours, theirs = features[stage.stride]
            warp, inputs = refiner_inputs(stage, ours, theirs, warp, logits)
            steps, logits = self.weights.network(file).run(None, {"inputs": inputs[None]})
            warp, logits = warp + steps[0], logits[0]
        return warp, 0.5 + 0.5 * np.tanh(logits / 2)

    def propose(
        self, first: tuple[View, Maps], second: tuple[View, Maps], request: Request
    ) -> Proposals:
        view0, view1 = first[0], second[0].turned(request.turns)
        warp, certainties = self.warp(first[1], second[1].turned(request.turns))
        # A match is read off at each 8×8 px cell's best corner, where a patch can be aligned.
        anchors, strengths = anchors_of(first[1].corners)
        grid = first[1].coarse.shape[:2]
        points0 = cell_centres(grid, 8).reshape(-1, 2) + anchors
        at = ((points0[None] + 0.5) / 4 - 0.5).astype(np.float32)
        shifts, certainty = (
            cv2.remap(values, at, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)[0]
            for values in (warp - cell_centres(warp.shape, 4), certainties)
        )
        points1, certainty = points0 + shifts, certainty.astype(float)
        usable = view0.clear(points0, MASK_MARGIN_PX) & view1.clear(points1, MASK_MARGIN_PX)
        usable &= ((points1 >= 0) & (points1 < view1.size)).all(1) & (certainty > MIN_CERTAINTY)
        x, y = ((points1 - anchors) // 8).clip(0, np.divide(view1.size, 8) - 1).astype(int).T
        columns = view1.size[0] // 8
        cells, weights = (values.reshape(grid) for values in (y * columns + x, certainty * usable))
        affines = local_affines(cells, weights, columns)

        rows = np.flatnonzero(usable & (strengths > MIN_STRENGTH))
        ends = 2 * np.hstack([points0 / view0.size, points1 / view1.size])
        worth = (certainty * strengths) ** 2
        rows = rows[balanced_sample(ends[rows], worth[rows], min(request.limits))]
        found = Matches.between(
            located(view0, points0[rows]),
            located(view1, points1[rows], affines[rows]),
            SCORE_GAIN * certainty[rows] ** 2,
        )
        return Proposals(found, np.ones(len(rows), bool), certainty[rows] > DISTINCT)


def balanced_sample(points: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """The rows of `count` of (N, 4) matches, drawn by their `weights` over their density.

    Where there are fewer, that is all of them, in the order of the draw.
    """
    if not len(points):
        return np.zeros(0, int)
    rng = np.random.default_rng(0)
    some = points[rng.choice(len(points), DENSITY_SAMPLES, p=weights / weights.sum())]
    gaps = np.square(points).sum(1)[:, None] + np.square(some).sum(1) - 2 * points @ some.T
    density = np.exp(np.float32(-0.5 / BANDWIDTH**2) * gaps.clip(0, 0.5).astype(np.float32)).sum(1)
    waits = rng.exponential(size=len(points)) * (density + 1) / weights
    return np.argsort(waits, kind="stable")[:count]
