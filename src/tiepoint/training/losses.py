"""What the network is trained to do: tell points apart, find corners, and know its own limits."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.training.model import Network, corner_map

SHARPNESS = 20.0  # logits are this times the cosine
SAME_POINT_PX = 4.5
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


def pair_loss(network: Network, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `make_sample`s, and the share of points that are matched right."""
    images = batch["images"].flatten(0, 1)[:, None].contiguous(memory_format=torch.channels_last)
    with half_precision(images.device):
        outputs = network(images)
    corners, fine, coarse, trust = (values.float() for values in outputs)
    points, valid = batch["points"].flatten(0, 1), batch["valid"].flatten()

    def by_view(values: Tensor) -> Tensor:  # (2B, N, C) to (2, valid points, C)
        return values.unflatten(0, (-1, 2)).transpose(0, 1).flatten(1, 2)[:, valid]

    descriptors = torch.cat([sample(fine, points, 4), sample(coarse, points, 8)], 2)
    first, second = F.normalize(by_view(descriptors), dim=2)
    near = torch.cdist(batch["points"][:, 0], batch["points"][:, 0]) < SAME_POINT_PX
    ignored = torch.block_diag(*near)[valid][:, valid].fill_diagonal_(False)
    logits = (SHARPNESS * first @ second.T).masked_fill(ignored, -1e4)
    truth = torch.arange(len(logits), device=logits.device)
    matching = (F.cross_entropy(logits, truth) + F.cross_entropy(logits.T, truth)) / 2

    right = ((logits.argmax(1) == truth) & (logits.argmax(0) == truth)).float()
    predicted = by_view(sample(trust.mean(1, keepdim=True), points, 8))[..., 0]
    trusting = F.binary_cross_entropy_with_logits(predicted, right.expand(2, -1))

    # Peaks matter, not levels: the error's fine detail counts most.
    error = (corner_map(corners) - batch["corners"].flatten(0, 1))[:, None]
    detail = error - F.avg_pool2d(error, 5, 1, 2)
    detecting = 0.25 * error.square().mean() + detail.square().mean()
    return matching + CORNER_WEIGHT * detecting + TRUST_WEIGHT * trusting, right.mean()
