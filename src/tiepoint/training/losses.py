"""What the network is trained to do: tell points apart, find corners, and know its own limits."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.training.model import Network, corner_map
from tiepoint.training.pairs import CORNER_STEP, INPUT_STEP, POINTS

SHARPNESS = 20.0  # logits are this times the cosine
SAME_POINT_PX = 4.5
DESPAIR = 0.12  # a point counts by its chance to this power, so hopeless ones count less
CORNER_WEIGHT = 12.0
TRUST_WEIGHT = 0.5
_NATIVE_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def half_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """bfloat16, only where the processor has it: emulated, it is slower than float32."""
    native = torch.cuda.is_bf16_supported() if device.type == "cuda" else _NATIVE_BFLOAT16
    return torch.autocast(device.type, torch.bfloat16, wanted and native, cache_enabled=False)


def swapped(values: Tensor) -> Tensor:
    """(2B, ...) with the two images of each pair exchanged."""
    return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def run_network(network: Network, batch: dict[str, Tensor]) -> list[Tensor]:
    """The float32 maps of a batch's 2B images, pair after pair, with the corners as one map."""
    images = INPUT_STEP * batch["images"].flatten(0, 1)[..., None].permute(0, 3, 1, 2)
    with half_precision(images.device):
        corners, *maps = network(images)
    return [values.float() for values in (corner_map(corners), *maps)]


def sample(maps: Tensor, points: Tensor, stride: int) -> Tensor:
    """Bilinear values (B, N, C) of `maps` (B, C, H/stride, W/stride) at pixels (B, N, 2)."""
    axes = [(points[..., k] + 0.5) * (2 / stride / maps.shape[3 - k]) - 1 for k in (0, 1)]
    grid = torch.stack(axes, 2)[:, None]
    values = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    return values[:, :, 0].transpose(1, 2)


def mean_of(values: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Of (2B, POINTS), over the correspondences that count."""
    counted = batch["valid"].repeat_interleave(2, 0)
    return (values * counted).sum() / (counted.sum() + 1e-6)


@torch.no_grad()
def _look_alikes(descriptors: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """For each view, the most similar one that shows another place, and whether there is any."""
    gist = descriptors.mean(1)
    gist = F.normalize(gist - gist.mean(0), dim=1)
    likeness, index = (gist @ gist.T).masked_fill(places[:, None] == places, -2).max(1)
    return index, likeness > -2


def descriptor_loss(descriptors: Tensor, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For descriptors (2B, N, C) at a batch's points: each correspondence's cross-entropy, and
    whether it is matched right, both (2B, POINTS). Its rivals are all the points of the other view,
    and those of the place in the batch that looks most like its own."""
    descriptors, points = F.normalize(descriptors, dim=2), swapped(batch["points"].flatten(0, 1))
    others, asked = swapped(descriptors), SHARPNESS * descriptors[:, :POINTS]
    index, found = _look_alikes(descriptors, batch["place"].repeat_interleave(2))
    strangers = descriptors.index_select(0, index) * found[:, None, None]
    x, y = (axis[:, :POINTS, None] - axis[:, None] for axis in points.unbind(2))
    same = F.pad(torch.hypot(x, y) < SAME_POINT_PX, (0, strangers.shape[1]))
    # Cosines are bounded, so the exponentials cannot overflow.
    odds = (asked @ torch.cat([others, strangers], 1).mT).masked_fill_(same, -SHARPNESS).exp_()
    true = (asked * others[:, :POINTS]).sum(2).exp()
    entropy, best = (odds.sum(2) / true).log1p(), true > odds.detach().amax(2)
    entropy = (entropy + swapped(entropy)) / 2
    return -(-DESPAIR * entropy).expm1() / DESPAIR, (best & swapped(best)).float()


def corner_loss(corners: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Of a (2B, H/2, W/2) map. Peaks matter, not levels: the error's fine detail counts most."""
    error = (corners - CORNER_STEP * batch["corners"].flatten(0, 1))[:, None]
    detail = error - F.avg_pool2d(F.avg_pool2d(error, (1, 5), 1, (0, 2)), (5, 1), 1, (2, 0))
    return CORNER_WEIGHT * (0.25 * error.square().mean() + detail.square().mean())


def pair_loss(network: Network, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `make_sample`s, and the share of points that are matched right."""
    corners, fine, coarse, trust = run_network(network, batch)
    points = batch["points"].flatten(0, 1)
    descriptors = torch.cat([sample(fine, points, 4), sample(coarse, points, 8)], 2)
    matching, right = descriptor_loss(descriptors, batch)
    predicted = sample(trust.mean(1, keepdim=True), points[:, :POINTS], 8)[..., 0]
    trusting = F.binary_cross_entropy_with_logits(predicted, right, reduction="none")
    loss = mean_of(matching + TRUST_WEIGHT * trusting, batch) + corner_loss(corners, batch)
    return loss, mean_of(right, batch)
