"""ASLFeat's heads, equivariant to quarter turns like the network under them, and their training."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.features.aslfeat import TAPS
from tiepoint.training.losses import (
    corner_loss,
    descriptor_loss,
    half_precision,
    mean_of,
    run_network,
    sample,
    swapped,
)
from tiepoint.training.model import TURNS, Network, TurnConv
from tiepoint.training.pairs import POINTS

LENGTH = 96
LEVEL_CHANNELS = 8
JOINT_WEIGHT = 0.15


class Peaks(nn.Module):
    """The network's maps (with channels last) to a score (B, H/2, W/2), from peakiness on three
    levels: how far a feature stands out from its neighbours, and from the other channels."""

    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            TurnConv(inputs, LEVEL_CHANNELS, size, relu=False)
            for inputs, size in ((1, 3), (32, 1), (64, 1))
        )
        self.mix = nn.Parameter(torch.tensor([3.0, 2.0, 1.0]) / 20)
        self.floor = nn.Parameter(torch.zeros(1))

    def forward(self, corners: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
        maps = corners[:, None], fine.permute(0, 3, 1, 2), coarse.permute(0, 3, 1, 2)
        score: Tensor = self.floor
        for k, (layer, values) in enumerate(zip(self.levels, maps, strict=True)):
            y = layer(values)
            around = F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)
            peakiness = F.softplus(y - around) * F.softplus(y - y.mean(1, keepdim=True))
            peakiness = peakiness.amax(1, keepdim=True)
            if k:
                peakiness = F.interpolate(peakiness, scale_factor=2.0**k, mode="bilinear")
            score = score + self.mix[k] * peakiness
        return score[:, 0]


class TapLayer(TurnConv):
    """A `TurnConv` at single points: (N, size², inputs) to (N, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        kernel, bias = self.folded()
        x = F.linear(x.flatten(1), kernel.permute(0, 2, 3, 1).flatten(1), bias)
        return x.relu() if self.relu else x


def _layers(hidden: int, outputs: int) -> nn.Sequential:
    first = TapLayer(LENGTH, hidden, norm=False)
    nn.init.normal_(first.weight, std=0.03)
    nn.init.constant_(first.gain, 5)  # its inputs are unit vectors
    return nn.Sequential(first, TapLayer(hidden, outputs, 1, relu=False, norm=False))


class Shapes(nn.Module):
    """Taps (N, 9, 96) to those of the deformed kernel: offsets (N, 9, 2) in px, under one affine
    map for each point, and the masks (N, 9) that modulate them."""

    taps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.layers = _layers(64, 6 * TURNS)
        self.register_buffer("taps", torch.tensor(TAPS, dtype=torch.float32), persistent=False)

    def forward(self, taps: Tensor) -> tuple[Tensor, Tensor]:
        groups = self.layers(taps).float().reshape(-1, TURNS, 6)
        # A quarter turn leaves zoom and twist alone, and reverses both kinds of stretch.
        zoom, twist = groups[..., :2].mean(1).tanh().unbind(1)
        along, across = (groups[:, ::2, 2:4] - groups[:, 1::2, 2:4]).mean(1).tanh().unbind(1)
        maps = torch.stack([1 + along, across - twist, across + twist, 1 - along], 1)
        offsets = self.taps @ (maps * zoom.exp()[:, None]).reshape(-1, 2, 2).transpose(1, 2)
        # Each group speaks for one side and one corner, in the order of the turns.
        gates = 2 * groups[..., 4:].sigmoid()
        gates = torch.cat([gates[..., 0], gates[..., 1], torch.ones_like(zoom)[:, None]], 1)
        return offsets, torch.stack([gates[:, k] for k in (4, 0, 7, 1, 8, 3, 5, 2, 6)], 1)


class Descriptors(nn.Module):
    """The modulated convolution: taps (N, 9, 96) and masks (N, 9) to unit descriptors (N, 96)."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = _layers(256, LENGTH)

    def forward(self, taps: Tensor, masks: Tensor) -> Tensor:
        return F.normalize(taps[:, 4] + self.layers(taps * masks[..., None]), dim=1)


class Heads(nn.Module):
    """All that is trained. `aslfeat_loss` and `features.aslfeat` run the parts in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks, self.shapes, self.descriptors = Peaks(), Shapes(), Descriptors()

    def describe(self, fine: Tensor, coarse: Tensor, points: Tensor) -> Tensor:
        """Descriptors (B, N, 96) of the network's maps, at points (B, N, 2)."""

        def read(offsets: Tensor) -> Tensor:
            places = (points[:, :, None] + offsets).flatten(1, 2)
            parts = (sample(fine, places, 4), sample(coarse, places, 8))
            taps = torch.cat([part.unflatten(2, (TURNS, -1)) for part in parts], 3)
            return F.normalize(taps.reshape(-1, 9, LENGTH), dim=2)

        taps = read(self.shapes.taps)
        with half_precision(points.device, self.training):
            offsets, masks = self.shapes(taps)
        taps = read(offsets.float().unflatten(0, points.shape[:2]))
        with half_precision(points.device, self.training):
            return self.descriptors(taps, masks).float().unflatten(0, points.shape[:2])


def aslfeat_loss(
    backbone: Network, heads: Heads, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `make_sample`s, and the share of points that are matched right."""
    corners, fine, coarse, _ = run_network(backbone, batch)
    points = batch["points"].flatten(0, 1)
    matching, right = descriptor_loss(heads.describe(fine, coarse, points), batch)
    scores = heads.peaks(corners, fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1))
    # The paper's joint loss: scores should be high where the descriptors match well.
    worth = sample(scores[:, None], points[:, :POINTS], 2)[..., 0].clamp(min=0.01)
    worth = worth * swapped(worth)
    joint = mean_of(worth * matching.detach(), batch) / (mean_of(worth, batch) + 1e-9)
    loss = mean_of(matching, batch) + JOINT_WEIGHT * joint + corner_loss(scores, batch)
    return loss, mean_of(right, batch)
