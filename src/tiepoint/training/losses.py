"""What the network is trained to do: tell points apart, find corners, and know its own limits."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.training.model import Network, corner_map

SHARPNESS = 20.0  # logits are this times the cosine
SAME_POINT_PX = 4.5
DESPAIR = 0.12  # a point counts by its chance to this power, so hopeless ones count less
CORNER_WEIGHT = 12.0
TRUST_WEIGHT = 0.5
_NATIVE_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def half_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """bfloat16, only where the processor has it: emulated, it is slower than float32."""
    native = torch.cuda.is_bf16_supported() if device.type == "cuda" else _NATIVE_BFLOAT16
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and native)


def sample(maps: Tensor, points: Tensor, stride: int) -> Tensor:
    """Bilinear values (B, N, C) of `maps` (B, C, H/stride, W/stride) at pixels (B, N, 2)."""
    size = points.new_tensor([maps.shape[3], maps.shape[2]]) * stride
    grid = ((points + 0.5) / size * 2 - 1)[:, None]
    values = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    return values[:, :, 0].transpose(1, 2)


def by_view(values: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Values (2B, N, C) at a batch's points, to (2, valid points, C)."""
    return values.unflatten(0, (-1, 2)).transpose(0, 1).flatten(1, 2)[:, batch["valid"].flatten()]


def descriptor_loss(descriptors: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each point's two-way cross-entropy against all others of the batch, for descriptors
    (2B, N, C) at its points; and whether it is matched right. Both are (valid points,)."""
    first, second = F.normalize(by_view(descriptors, batch), dim=2)
    places = by_view(batch["points"].flatten(0, 1), batch)[0]
    counts = batch["valid"].sum(1).tolist()
    same = [torch.cdist(own, own) < SAME_POINT_PX for own in places.split(counts)]
    rivals = ~torch.block_diag(*same).fill_diagonal_(False)
    # Cosines are bounded, so one exponential serves both softmaxes.
    odds = (SHARPNESS * first @ second.T).exp() * rivals
    true = SHARPNESS * (first * second).sum(1)
    best = torch.maximum(odds.detach().amax(0), odds.detach().amax(1))
    entropy = (odds.sum(0).log() + odds.sum(1).log()) / 2 - true
    return -(-DESPAIR * entropy).expm1() / DESPAIR, (odds.diagonal() >= best).float()


def corner_loss(corners: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Of a (2B, H/2, W/2) map. Peaks matter, not levels: the error's fine detail counts most."""
    error = (corners - batch["corners"].flatten(0, 1))[:, None]
    detail = error - F.avg_pool2d(F.avg_pool2d(error, (1, 5), 1, (0, 2)), (5, 1), 1, (2, 0))
    return CORNER_WEIGHT * (0.25 * error.square().mean() + detail.square().mean())


def pair_loss(network: Network, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `make_sample`s, and the share of points that are matched right."""
    images = batch["images"].flatten(0, 1)[:, None].contiguous(memory_format=torch.channels_last)
    with half_precision(images.device):
        outputs = network(images)
    corners, fine, coarse, trust = (values.float() for values in outputs)
    points = batch["points"].flatten(0, 1)
    descriptors = torch.cat([sample(fine, points, 4), sample(coarse, points, 8)], 2)
    matching, right = descriptor_loss(descriptors, batch)

    predicted = by_view(sample(trust.mean(1, keepdim=True), points, 8), batch)[..., 0]
    trusting = F.binary_cross_entropy_with_logits(predicted, right.expand(2, -1))

    detecting = corner_loss(corner_map(corners), batch)
    return matching.mean() + detecting + TRUST_WEIGHT * trusting, right.mean()
