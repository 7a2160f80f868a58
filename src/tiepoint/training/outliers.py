"""The outlier-removal network, and its training on the real matcher's output."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.core.errors import InputError
from tiepoint.core.weights import Weights
from tiepoint.filters.learned import NEIGHBOURS, THRESHOLD, filter_inputs
from tiepoint.matchers.base import Request
from tiepoint.matchers.methods import net
from tiepoint.pipeline.prepare import prepare
from tiepoint.pipeline.views import first_view
from tiepoint.training.pictures import Pictures
from tiepoint.training.posed import PosedPair, ScenePair, posed_pair, scene_pair

WIDTH = 24
RIGHT_PX, WRONG_PX = 4.0, 8.0  # matches in between take no part in the loss
RIDGE = 0.15  # pulls a local affine map towards the first guess
INPUTS = ("own", "neighbours", "offsets")
TRIES = 20


class Round(nn.Module):
    """Each match hears from its neighbours, and from the statistics of all matches."""

    def __init__(self) -> None:
        super().__init__()
        self.send = nn.Linear(WIDTH, WIDTH)
        self.update = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, state: Tensor, edges: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        messages = (F.embedding(neighbours, self.send(state)) + edges).relu()
        centred = state - state.mean(0)
        context = centred * (centred.square().mean(0) + 0.1).rsqrt()
        return state + self.update(torch.cat([state, context, messages.mean(0)], 1)), messages


class OutlierNetwork(nn.Module):
    """`filter_inputs` to a logit (N,) and a correction (N, 2, 2) of each match's affine map.

    Half-way, it fits that map to the neighbours that it trusts, and goes on with the residuals.
    """

    def __init__(self) -> None:
        super().__init__()
        self.node, self.edge = nn.Linear(3, WIDTH), nn.Linear(5, WIDTH)
        self.trust, self.misfit, self.own_misfit = (
            nn.Linear(WIDTH, 1),
            nn.Linear(3, WIDTH),
            nn.Linear(3, WIDTH),
        )
        self.rounds = nn.ModuleList(Round() for _ in range(3))
        self.verdict = nn.Linear(WIDTH, 1)

    def forward(self, own: Tensor, neighbours: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        neighbours = neighbours.T
        x, y, u, v = offsets.permute(2, 1, 0).unbind()  # each (K, N)
        here, there, apart = _size(x, y), _size(u, v), _size(u - x, v - y)
        cosine = (x * u + y * v) * (-here - there).exp()
        edges = self.edge(torch.stack([here, there, apart, cosine, (here - there).abs()], 2))
        state = self.node(torch.cat([own, 2 * own[:, :1].sqrt()], 1))
        for layer in self.rounds[:2]:
            state, messages = layer(state, edges, neighbours)

        weights = self.trust(messages)[..., 0].sigmoid()
        total = weights.sum(0) + 0.05
        mx, my, mu, mv = ((weights * value).sum(0) / total for value in (x, y, u - x, v - y))
        cx, cy, du, dv = x - mx, y - my, u - x - mu, v - y - mv
        wx, wy = weights * cx, weights * cy
        xx, xy, yy = (wx * cx).sum(0) + RIDGE, (wx * cy).sum(0), (wy * cy).sum(0) + RIDGE
        det = xx * yy - xy * xy
        px, py = (yy * wx - xy * wy) / det, (xx * wy - xy * wx) / det
        a, b, c, d = (px * du).sum(0), (py * du).sum(0), (px * dv).sum(0), (py * dv).sum(0)
        misfit = _size(du - a * cx - b * cy, dv - c * cx - d * cy)
        own_misfit = _size(mu - a * mx - b * my, mv - c * mx - d * my)

        state = state + self.own_misfit(
            torch.stack([own_misfit, total.log(), (weights * misfit).sum(0) / total], 1)
        )
        edges = self.misfit(torch.stack([misfit, here, weights], 2))
        state, _ = self.rounds[2](state, edges, neighbours)
        return self.verdict(state)[:, 0], torch.stack([a + 1, b, c, d + 1], 1).reshape(-1, 2, 2)


def _size(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y + 1e-3).log() / 2


def filter_sample(
    backbone: Path, pictures: Pictures, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """`filter_inputs` and true `errors` for one scene, sometimes matched at a wrong turn."""
    matcher = net(Weights(backbone))
    pair: PosedPair | ScenePair
    for _ in range(TRIES):
        if pictures.rendered and rng.random() < 0.7:
            pair = scene_pair(pictures.rendered[int(rng.integers(len(pictures.rendered)))], rng)
        else:
            pair = posed_pair(pictures, rng, degrees=75)
        specs = [first_view(prepare(image), matcher) for image in pair.images]
        request = Request(
            0 if rng.random() < 0.8 else int(rng.integers(1, 4)),
            [(768, 768), (2048, 2048)][rng.integers(2)],
        )
        found = matcher.propose(specs[0].describe(matcher), specs[1].describe(matcher), request)
        if len(found.matches) > NEIGHBOURS:
            matches, inputs = filter_inputs(found, specs[1].area_px2)
            return inputs | {"errors": pair.errors(matches.points0, matches.points1)}
    raise InputError("the pictures have too little detail to train the filter on")


def filter_loss(network: OutlierNetwork, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The cross-entropy on a batch of one `filter_sample`, and the share of right decisions."""
    errors = batch["errors"][0]
    logits, _ = network(*(batch[name][0] for name in INPUTS))
    right = errors < RIGHT_PX
    # Where true matches are few, each is worth more.
    worth = (right.numel() / (2 * right.sum() + 20)).clamp(1, 9).sqrt()
    counted = (right | (errors > WRONG_PX)).float()
    loss = F.binary_cross_entropy_with_logits(logits, right.float(), counted, pos_weight=worth)
    return loss, (((logits.sigmoid() > THRESHOLD) == right) * counted).sum() / (
        counted.sum() + 1e-9
    )
