"""DKM's refiners, their training pairs and their loss. The backbone stays frozen."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.core.atomic import atomic_path
from tiepoint.matchers.dkm import REFINER_FILES
from tiepoint.matchers.warps import CONTEXT, STAGES, Stage, cell_centres
from tiepoint.training import warps
from tiepoint.training.export import Samples, to_onnx
from tiepoint.training.losses import run_network
from tiepoint.training.model import Network
from tiepoint.training.pairs import draw_pair, sensed, stored
from tiepoint.training.pictures import Pictures
from tiepoint.training.scenes import smooth_noise

SIDE = 320
BENT, UNRELATED = 0.15, 0.06  # shares of the pairs
SHARPNESS = 12.0  # of the softmax over a window's correlations
RIGHT = 0.75  # cells within which a warp counts as right
SIZES = {8: (80, (1, 2, 4, 1)), 4: (32, (1, 2))}  # by stride: the width, and each block's dilation


class Block(nn.Module):
    """A residual block on (B, H, W, C): a depthwise 5×5 convolution, then a perceptron."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.spread = nn.Conv2d(width, width, 5, 1, 2 * dilation, dilation, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(x + self.spread(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Refiner(nn.Module):
    """`refiner_inputs` (B, H, W, C) to steps of the warp (B, H, W, 2) in px, and logits (B, H, W).

    Untrained, it steps to the peak of the local correlation. The convolutions learn to do better.
    """

    offsets: Tensor

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        (width, dilations), self.taps, self.stride = SIZES[stage.stride], stage.taps, stage.stride
        self.stem = nn.Linear(2 * stage.taps + CONTEXT + 4, width)
        self.blocks = nn.Sequential(*(Block(width, d) for d in dilations), nn.LayerNorm(width))
        self.head = nn.Linear(width, stage.taps + 5)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        offsets = warps.window(stage.radius, torch.device("cpu"))
        self.register_buffer("offsets", offsets, persistent=False)

    def scored(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `forward` gives, and the log-probabilities (B, H, W, taps) of the window."""
        own, shared, context = inputs.split([self.taps, self.taps, CONTEXT], 3)
        peak, shared_peak = own.amax(3, keepdim=True), shared.amax(3, keepdim=True)
        plain = SHARPNESS * (own + 0.5 * shared)
        guess = plain.softmax(3) @ self.offsets
        seen = torch.cat([own - peak, shared - shared_peak, peak - 0.25, shared_peak - 0.25], 3)
        x = self.head(self.blocks(self.stem(torch.cat([4 * seen, guess, context], 3))))
        more, gains, shift, logits = x.float().split([self.taps, 2, 2, 1], 3)
        scores = plain + more + 4 * (gains[..., :1] * own + gains[..., 1:] * shared)
        scores = scores.log_softmax(3)
        steps = self.stride * (scores.exp() @ self.offsets + 0.1 * shift)
        return steps, (logits + 12 * peak - 5)[..., 0], scores

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.scored(inputs)[:2]


class Dkm(nn.Module):
    """A refiner for each of STAGES."""

    def __init__(self) -> None:
        super().__init__()
        self.refiners = nn.ModuleList(Refiner(stage) for stage in STAGES)


def _read(values: np.ndarray, points: np.ndarray, stride: int = 1) -> np.ndarray:
    at = (points + np.float32(0.5)) / stride - np.float32(0.5)
    return cv2.remap(values, at, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def dkm_sample(pictures: Pictures, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One pair, at times smoothly bent.

    images (2, S, S): the network's input. For strides of 8 and 4, and both ways: truth
    (2, H, W, 2), NaN where it is not visible; and known (2, H, W), whether that is known.
    """
    crops = draw_pair(pictures, rng, SIDE)
    images, bend = list(crops.images), None
    there = np.where(np.array(crops.visible)[..., None], crops.warps, np.nan).astype(np.float32)
    known = np.isfinite(np.array(crops.warps)[..., 0]).astype(np.float32)
    if rng.random() < UNRELATED:
        images[1], there[:], known[:] = draw_pair(pictures, rng, SIDE).images[0], np.nan, 1
    elif rng.random() < BENT:
        bend = np.dstack([smooth_noise(rng, SIDE, 3) for _ in "xy"]) * float(rng.uniform(2, 8))
        source = cell_centres(bend.shape, 1) + bend
        images[0] = cv2.remap(images[0], source, None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
    sample = {"images": stored(sensed(images, rng), np.zeros(0))["images"]}
    for stride in (8, 4):
        cells = cell_centres((SIDE // stride,) * 2, stride)
        starts = cells if bend is None else cells + _read(bend, cells), cells
        truth, whole = (
            np.stack([_read(own, at, crops.stride) for own, at in zip(both, starts, strict=True)])
            for both in (there, known)
        )
        if bend is not None:
            unbent = truth[1].copy()
            for _ in range(4):
                truth[1] = unbent - _read(bend, np.nan_to_num(truth[1]))
        # A cell with any unknown pixel has no truth, and must not count as hidden.
        sample[f"truth{stride}"], sample[f"known{stride}"] = truth, whole > 0.999
    return sample


def dkm_loss(backbone: Network, network: Dkm, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss over all stages and both ways, and the share of visible cells that end up right.

    As in the paper, no gradient passes between stages. Each pays for its endpoint error and its
    certainty, and here also for the likelihood of the true place in its window.
    """
    _, *maps, _ = (both.detach().unflatten(0, (-1, 2)) for both in run_network(backbone, batch))
    fine, coarse = (both.transpose(0, 1).flatten(0, 1) for both in maps)
    batch = {key: values.transpose(0, 1).flatten(0, 1) for key, values in batch.items()}
    ours = warps.cell_features(fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1), 2)
    theirs = {stride: own.roll(len(own) // 2, 0) for stride, own in ours.items()}
    warp, logits = warps.global_warp(ours[8], theirs[8])
    total = warp.new_zeros(())
    for stage, refiner in zip(STAGES, network.refiners, strict=True):
        assert isinstance(refiner, Refiner)
        stride = stage.stride
        truth, known = batch[f"truth{stride}"], batch[f"known{stride}"].float()
        last = warp.detach(), logits.detach()
        warp, inputs = warps.refiner_inputs(stage, ours[stride], theirs[stride], *last)
        steps, logits, scores = refiner.scored(inputs)
        wanted = (truth - warp).nan_to_num(1e3) / stride
        errors = (steps / stride - wanted).square().sum(3).add(1e-4).sqrt()
        x, y = (1 - (wanted[..., None, :] - refiner.offsets).abs()).relu().unbind(4)
        placing = (errors + 0.3).log() - 0.3 * (x * y * scores).sum(3)
        right = errors.detach() < RIGHT
        total = total + (placing * (wanted.abs().amax(3) < stage.radius)).mean()
        total = total + F.binary_cross_entropy_with_logits(logits, right.float(), known)
        warp = warp + steps
    return total, right.sum() / truth[..., 0].isfinite().sum().clamp(min=1)


def export_dkm(network: Dkm, _: Samples, folder: Path) -> None:
    """Write an ONNX model for each refiner. They are too small to gain from int8."""
    axes = {name: {1: "rows", 2: "columns"} for name in ("inputs", "steps", "logits")}
    for stage, refiner, file in zip(STAGES, network.refiners, REFINER_FILES, strict=True):
        inputs = {"inputs": torch.zeros(1, 6, 10, 2 * stage.taps + CONTEXT)}
        with atomic_path(folder / file) as path:
            to_onnx(refiner, inputs, path, axes)
