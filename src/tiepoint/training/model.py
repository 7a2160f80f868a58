"""The detector-descriptor network, exactly equivariant to quarter turns.

Every filter exists in four turned copies, and the channels form four groups, one per turn. Turning
the image only turns the maps and shifts the groups, so one pass describes all four orientations.
Once the copies are written out it is a plain convolutional network.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TURNS = 4
# The groups, in the order of the half-resolution pixels that they predict within a cell.
SUBPIXEL_GROUPS = [0, 3, 1, 2]


class TurnConv(nn.Module):
    """Convolution with four turned copies of each filter, then batch norm and ReLU.

    Even kernels halve the resolution, which keeps the pixel grid centred. Channel counts include
    the four copies.
    """

    sources: Tensor

    def __init__(
        self, inputs: int, outputs: int, size: int = 3, *, relu: bool = True, norm: bool = True
    ) -> None:
        super().__init__()
        self.stride, self.padding = 2 - size % 2, (size - 1) // 2
        self.relu = relu
        spread = (1 if norm else 0.1) * (inputs * size * size) ** -0.5
        self.weight = nn.Parameter(spread * torch.randn(outputs // TURNS, inputs, size, size))
        index = torch.arange(self.weight.numel()).view_as(self.weight)
        copies = [index.roll(k * (inputs // TURNS), 1).rot90(k, (2, 3)) for k in range(TURNS)]
        sources = torch.cat(copies).permute(0, 2, 3, 1).flatten()  # channels last, the quick layout
        self.register_buffer("sources", sources, persistent=False)
        self.gain = nn.Parameter(torch.ones(outputs // TURNS))
        self.bias = nn.Parameter(torch.zeros(outputs // TURNS))
        self.norm = nn.BatchNorm2d(outputs, affine=False, momentum=0.02) if norm else None

    def kernel(self) -> Tensor:
        """All four copies, (outputs, inputs, size, size)."""
        outputs, inputs, size, _ = self.weight.shape
        copies = self.weight.flatten().index_select(0, self.sources)
        return copies.view(TURNS * outputs, size, size, inputs).permute(0, 3, 1, 2)

    def folded(self) -> tuple[Tensor, Tensor]:
        """Kernel and bias of the one plain convolution that this layer is at inference."""
        gain: Tensor = self.gain
        bias: Tensor = self.bias
        if self.norm is not None:
            assert self.norm.running_mean is not None
            assert self.norm.running_var is not None
            gain = gain * (self.norm.running_var.view(TURNS, -1).mean(0) + self.norm.eps).rsqrt()
            bias = bias - gain * self.norm.running_mean.view(TURNS, -1).mean(0)
        return self.kernel() * gain.repeat(TURNS)[:, None, None, None], bias.repeat(TURNS)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.norm is not None and self.weight.requires_grad:
            x = F.batch_norm(
                F.conv2d(x, self.kernel(), None, self.stride, self.padding),
                self.norm.running_mean,
                self.norm.running_var,
                self.gain.repeat(TURNS),
                self.bias.repeat(TURNS),
                training=True,
                momentum=0.02,
            )
        else:
            x = F.conv2d(x, *self.folded(), self.stride, self.padding)
        return x.relu_() if self.relu else x


class Context(nn.Module):
    """What the wider surroundings add to a map, found at half its resolution, where weights are
    cheap. It starts as nothing."""

    def __init__(self, inputs: int, outputs: int, width: int = 256) -> None:
        super().__init__()
        self.enter = TurnConv(inputs, width)
        self.block = nn.Sequential(TurnConv(width, width), TurnConv(width, width))
        self.leave = TurnConv(width, outputs, 1, relu=False)
        nn.init.zeros_(self.leave.gain)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.enter(F.max_pool2d(x, 2, ceil_mode=True))
        return _enlarged(self.leave(coarse + self.block(coarse)), x)


class Rise(nn.Module):
    """Adds to a map one of half its resolution."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + _enlarged(coarse, fine, "nearest")


def _enlarged(x: Tensor, like: Tensor, mode: str = "bilinear") -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # or it would widen the map to float32
        return F.interpolate(x, like.shape[2:], mode=mode)


class Network(nn.Module):
    """Contrast-normalised images (B, 1, H, W), sides multiples of 16, to four maps.

    corners (B, 4, H/4, W/4): corner strength, one half-resolution pixel per channel.
    fine (B, 32, H/4, W/4) and coarse (B, 64, H/8, W/8): the two parts of the descriptor.
    trust (B, 4, H/8, W/8): its mean over channels is the logit that a point there gets matched.
    """

    def __init__(self) -> None:
        super().__init__()
        self.to4 = nn.Sequential(TurnConv(1, 16, 4), TurnConv(16, 32, 4), TurnConv(32, 32))
        self.to8 = nn.Sequential(TurnConv(32, 64, 4), TurnConv(64, 96))
        self.to16 = nn.Sequential(TurnConv(96, 192, 4), TurnConv(192, 192), TurnConv(192, 192))
        self.context = Context(192, 96)
        self.from16 = TurnConv(192, 96, 1, relu=False)
        self.mix8 = TurnConv(96, 96)
        self.from8 = TurnConv(96, 32, 1, relu=False)
        self.rise = Rise()
        self.mix4 = TurnConv(32, 32)
        self.corners = TurnConv(32, 4, 1, relu=False, norm=False)
        self.fine = TurnConv(32, 32, 1, relu=False)
        self.coarse = TurnConv(96, 64, 1, relu=False)
        self.trust = TurnConv(96, 4, 1, relu=False, norm=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x4 = self.to4(image)
        x8 = self.to8(x4)
        x16 = self.to16(x8)
        x8 = self.mix8(x8 + _enlarged(self.from16(x16) + self.context(x16), x8))
        x4 = self.mix4(self.rise(x4, self.from8(x8)))
        return self.corners(x4), self.fine(x4), self.coarse(x8), self.trust(x8)


def corner_map(corners: Tensor) -> Tensor:
    """(B, 4, H/4, W/4) to (B, H/2, W/2)."""
    ordered = torch.cat([corners[:, k : k + 1] for k in SUBPIXEL_GROUPS], 1)
    return F.pixel_shuffle(ordered, 2)[:, 0]
