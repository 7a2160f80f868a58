"""The spot-guided transformer (Yu et al., 2023): matching every 8×8 px cell, without a detector.

Departures from the paper: the backbone is a copy of our sparse network; attention is weighted by
where a cell's neighbours expect it; a cell chooses its most similar cell, not the one of highest
dual softmax; and the fine stage reads the correlation of two whole windows, without attention.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import scales
from tiepoint.core.view import View, shrunk
from tiepoint.core.weights import Weights
from tiepoint.features.grid import Grid, grid_of
from tiepoint.features.network import MASK_MARGIN_PX, NETWORK_FILE, Maps, network_maps
from tiepoint.matchers.attention import attend, attend_everywhere
from tiepoint.matchers.base import Matcher, Proposals, Request, located
from tiepoint.matchers.cells import centres, coarse_matches, dual_softmax, find_spots

STAGE_FILES = ("spot-stage0.onnx", "spot-stage1.onnx", "spot-stage2.onnx")
BACKBONE_FILE = "spot-backbone.onnx"
FINE_FILE = "spot-fine.onnx"
MAX_AREA = 700_000  # px² of a view: time grows with the square of it
MIN_CONFIDENCE = 0.01  # of the dual softmax
MIN_CERTAINTY, DISTINCT = 0.15, 0.5  # of the fine stage
SCORE_GAIN = 0.3  # to the range of one less Lowe's ratio, which filters and the verdict expect
MAX_RESCALE = 1.6  # the most that depth may differ from the local fit and be believed


@dataclass(frozen=True)
class Switches:
    """Parts of the model, to measure what each is worth. None of them needs other weights."""

    attention: bool = True
    coarse: bool = True
    spots: bool = True
    scaling: bool = True
    size: int = 5
    top: int = 4


VARIANTS = {
    "": Switches(),
    "no-attention": Switches(attention=False, coarse=False),
    "no-coarse": Switches(coarse=False),
    "no-spots": Switches(spots=False),
    "no-scaling": Switches(scaling=False),
    **{f"size{size}": Switches(size=size) for size in (3, 5, 7, 9)},
    **{f"top{top}": Switches(top=top) for top in range(1, 7)},
}


@dataclass(frozen=True)
class SpotMatcher:
    """Runs the networks of `weights`."""

    weights: Weights
    view_selector: Matcher | None
    switches: Switches = VARIANTS[""]
    invariant = False
    thread_safe = True

    def describe(self, view: View) -> tuple[View, Maps]:
        view = shrunk(view, MAX_AREA)
        # Until it had a backbone of its own, it was stored with the sparse network that it used.
        name = BACKBONE_FILE if BACKBONE_FILE in self.weights.manifest else NETWORK_FILE
        return view, network_maps(view, self.weights, name)

    def descriptors(self, tokens: list[np.ndarray]) -> list[np.ndarray]:
        """Both grids' tokens (96, H, W), through all stages, to their descriptors (H, W, 64)."""
        coarse = np.array(self.switches.coarse, np.float32)
        feeds = [
            {"own": tokens[side][None], "other": tokens[1 - side][None], "coarse": coarse}
            for side in (0, 1)
        ]
        files = STAGE_FILES if self.switches.attention else STAGE_FILES[:1]
        for name in files:
            run = partial(self.weights.network(name).run, None)
            states, descriptors, queries = zip(*parallel_map(run, feeds), strict=True)
            plain = [found[0] for found in descriptors]
            if name != files[-1]:
                messages = self._messages(plain, queries)
                feeds = [
                    {
                        "own": states[side],
                        "other": states[1 - side],
                        "coarse": coarse,
                        "message": messages[side],
                    }
                    for side in (0, 1)
                ]
        return plain

    def _messages(self, descriptors: list[np.ndarray], queries: Any) -> list[np.ndarray]:
        choices, switches = dual_softmax(*descriptors), self.switches

        def message(side: int) -> np.ndarray:
            own, other = descriptors[side], descriptors[1 - side]
            spots = find_spots(own, choices[side], other.shape, switches.size, switches.top)
            flat = (values.reshape(-1, own.shape[2]) for values in (queries[side], other))
            read = (
                attend(*flat, spots.keys, spots.priors)
                if switches.spots
                else attend_everywhere(*flat)
            )
            return np.vstack([read.T, spots.support.T]).reshape(1, -1, *own.shape[:2])

        return parallel_map(message, [0, 1])

    def propose(
        self, first: tuple[View, Maps], second: tuple[View, Maps], request: Request
    ) -> Proposals:
        view0, view1 = first[0], second[0].turned(request.turns)
        grids: list[Grid] = parallel_map(
            lambda side: grid_of(side[0].turned(side[1])),
            [(first[1], 0), (second[1], request.turns)],
        )
        ours, theirs = self.descriptors([grid.tokens for grid in grids])
        coarse = coarse_matches(ours, theirs, MIN_CONFIDENCE)
        anchors, affines = grids[0].anchors[coarse.cells0], coarse.affines
        points0 = centres(coarse.cells0, grids[0].tokens.shape[2]) + anchors
        points1 = centres(coarse.cells1, grids[1].tokens.shape[2]) + np.einsum(
            "nij,nj->ni", affines, anchors
        )
        worth = np.sqrt(coarse.confidence) * (grids[0].strengths[coarse.cells0].clip(0) + 0.05)
        worth *= view0.clear(points0, MASK_MARGIN_PX) & view1.clear(points1, MASK_MARGIN_PX)
        best = np.argsort(-worth, kind="stable")[
            : min(min(request.limits), np.count_nonzero(worth))
        ]
        if not len(best):
            return Proposals.vouched(Matches.empty())
        points0, points1, affines = points0[best], points1[best], affines[best]
        ends0 = located(view0, points0)
        if not self.switches.scaling:
            affines = np.broadcast_to(np.eye(2), affines.shape)
        elif request.zooms is not None:
            rough = Matches.between(ends0, located(view1, points1, affines), worth[best])
            rescale = request.zooms(replace(rough, covariances=9 * rough.covariances)) / scales(
                rough.affines
            )
            affines = (
                affines
                * np.where(np.abs(np.log(rescale)) < np.log(MAX_RESCALE), rescale, 1)[:, None, None]
            )

        inputs = {
            "maps0": grids[0].fine,
            "maps1": grids[1].fine,
            "points0": points0,
            "points1": points1,
            "affines": affines,
            "evidence": np.log(coarse.confidence[best])[:, None],
        }
        fine = self.weights.network(FINE_FILE)
        placed, log_sigmas, logits = (
            found[0].astype(float)
            for found in fine.run(
                None, {name: values[None].astype(np.float32) for name, values in inputs.items()}
            )
        )
        certainty = 0.5 + 0.5 * np.tanh(logits / 2)
        matches = Matches.between(ends0, located(view1, placed, affines), SCORE_GAIN * certainty**2)
        widening = np.exp(log_sigmas + 0.5).clip(1, 3)[:, None, None] ** 2
        kept = certainty > MIN_CERTAINTY
        return Proposals(
            replace(matches, covariances=matches.covariances * widening)[kept],
            kept[kept],
            certainty[kept] > DISTINCT,
        )
