"""The spot-guided transformer's layers, on top of its own copy of the sparse network.

Three stages refine a token per cell. Between them, each cell attends to its spots in the other
image; `matchers.cells` picks those. A fine stage then places each match within its cell.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.matchers.cells import SHARPNESS
from tiepoint.training.model import Network

WIDTH = 96
DESCRIPTOR = 64
MESSAGE = DESCRIPTOR + 4
COARSE_CELLS = 4  # a side of a token of the coarse level
HEADS = 4
STAGES = 3
FINE_STRIDE = 4
WINDOW = 5


def _linear(inputs: int, outputs: int, gain: float = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


def _hidden(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class Enhance(nn.Module):
    """Depthwise-separable convolutions that reach 3, 5 and 7 cells (Li et al., 2024)."""

    def __init__(self) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH, bias=False) for _ in range(3)
        )
        self.mix = nn.Sequential(_hidden(WIDTH, 128), _linear(128, WIDTH, 0.1))

    def forward(self, tokens: Tensor) -> Tensor:
        total = wider = tokens
        for convolution in self.scales:
            wider = convolution(wider)
            total = total + wider
        return tokens + self.mix(total)


class Attention(nn.Module):
    """Full attention from tokens (B, N, C) to tokens (B, M, C)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.merge = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        x, y = self.norm(own), self.norm(other)
        parts = self.query(x), self.key(y), self.value(y)
        heads = [
            part.reshape(part.shape[0], -1, HEADS, WIDTH // HEADS).transpose(1, 2) for part in parts
        ]
        message = (
            (
                torch.softmax(heads[0] @ heads[1].transpose(2, 3) * (WIDTH // HEADS) ** -0.5, 3)
                @ heads[2]
            )
            .transpose(1, 2)
            .flatten(2)
        )
        return own + self.merge(torch.cat([x, message], 2))


class Stage(nn.Module):
    """One image's tokens (B, 96, H, W), given the other's, to new tokens, descriptors and queries.

    `message` (B, 68, H, W) is what the cells read at their spots; the first stage has none.
    `coarse` is 1, or 0 to switch the coarse level off. Descriptors and queries: (B, H, W, 64).
    """

    def __init__(self, first: bool) -> None:
        super().__init__()
        self.read = (
            None
            if first
            else nn.Sequential(_hidden(WIDTH + MESSAGE, 128), _linear(128, WIDTH, 0.1))
        )
        self.within, self.across = Attention(), Attention()
        self.descend = _linear(WIDTH, WIDTH, 0.05)
        self.enhance = Enhance()
        self.heads = _linear(WIDTH, 2 * DESCRIPTOR + 16, 0.05)

    def forward(
        self, own: Tensor, other: Tensor, coarse: Tensor, message: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        pooled = [F.avg_pool2d(x, COARSE_CELLS, ceil_mode=True) for x in (own, other)]
        ours, theirs = (x.flatten(2).transpose(1, 2) for x in pooled)
        context = (
            self.across(self.within(ours, ours), theirs).transpose(1, 2).reshape(pooled[0].shape)
        )
        context = (self.descend(context) * coarse).contiguous(memory_format=torch.channels_last)
        context = F.interpolate(context, scale_factor=float(COARSE_CELLS), mode="nearest")
        tokens = own + context[:, :, : own.shape[2], : own.shape[3]].to(own.dtype)
        if self.read is not None and message is not None:
            tokens = tokens + self.read(torch.cat([tokens, message.to(tokens.dtype)], 1))
        tokens = self.enhance(tokens)
        heads = self.heads(tokens).permute(0, 2, 3, 1).float()
        plain = F.normalize(
            tokens[:, :DESCRIPTOR].permute(0, 2, 3, 1) + heads[..., :DESCRIPTOR], dim=3
        )
        queries = F.normalize(plain + heads[..., DESCRIPTOR : 2 * DESCRIPTOR] / 8, dim=3)
        if message is not None:  # a cell takes after what it found, as far as it trusts that
            gate = torch.sigmoid(heads[..., -1:] - 1)
            plain = F.normalize(plain + gate * message[:, :DESCRIPTOR].permute(0, 2, 3, 1), dim=3)
        return tokens, plain, queries * (SHARPNESS / 2)


class Fine(nn.Module):
    """Compares a 5×5 window around each end of M matches, the second laid out along `affines`.

    maps (B, 32, H/4, W/4), points (B, M, 2) in pixels, affines (B, M, 2, 2), and `evidence`
    (B, M, 1), the log of the coarse confidence. Returns points1, the log of their deviation in
    pixels, and the logit that the match is right.
    """

    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        line = (torch.arange(WINDOW) - WINDOW // 2) * float(FINE_STRIDE)
        self.register_buffer("steps", torch.cartesian_prod(line, line).flip(1), persistent=False)
        self.embed = _linear(32, 32, 0.2)
        self.weigh = nn.Sequential(
            nn.Linear(WINDOW**4 + 3, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, WINDOW**2 + 2),
        )

    def _window(self, maps: Tensor, places: Tensor) -> Tensor:
        axes = [(places[..., k] + 0.5) * (2 / FINE_STRIDE) / maps.shape[3 - k] - 1 for k in (0, 1)]
        values = F.grid_sample(maps + self.embed(maps), torch.stack(axes, 3), align_corners=False)
        return values.permute(0, 2, 3, 1)

    def forward(
        self,
        maps0: Tensor,
        maps1: Tensor,
        points0: Tensor,
        points1: Tensor,
        affines: Tensor,
        evidence: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        steps1 = self.steps @ affines.transpose(2, 3)
        windows = (
            self._window(maps0, points0[:, :, None] + self.steps),
            self._window(maps1, points1[:, :, None] + steps1),
        )
        lengths = [window.square().sum(3, keepdim=True).add(1e-3).sqrt() for window in windows]
        cosines = (windows[0] / lengths[0]) @ (windows[1] / lengths[1]).transpose(2, 3)
        found = self.weigh(
            torch.cat(
                [cosines.flatten(2), evidence / 3, *(length.mean(2) / 4 for length in lengths)], 2
            )
        )
        heat = torch.softmax(8 * cosines[:, :, WINDOW**2 // 2] + found[..., 2:], 2)
        return points1 + (heat[..., None] * steps1).sum(2), found[..., 0], found[..., 1]


class Spot(nn.Module):
    """All that is trained. `training.spot_losses` and `matchers.spot` run the parts in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Network()
        self.backbone.to4.requires_grad_(False)  # edges and blobs: costly to train, and settled
        self.stages = nn.ModuleList(Stage(first=not k) for k in range(STAGES))
        self.fine = Fine()
