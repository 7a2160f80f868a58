"""`matchers.cells` and `matchers.attention` in PyTorch: for whole batches, and with a gradient.

Descriptors are (2B, H, W, D), pair after pair. Each grid has N = H · W cells.
"""

import torch
from torch import Tensor

from tiepoint.matchers.attention import TOTAL_GAIN
from tiepoint.matchers.cells import NEIGHBOUR_SHARPNESS, SHARPNESS
from tiepoint.training.losses import swapped

REACH, GUIDES = 2, 4


def places(cells: Tensor, columns: int) -> Tensor:
    """The column and row (..., 2) of cells, as floats."""
    return torch.stack([cells % columns, cells // columns], -1).float()


def _window(centres: Tensor, reach: int, grid: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """The K cells around `centres` (..., 2): steps (K, 2), numbers (..., K), and which exist."""
    side = 2 * reach + 1
    steps = places(torch.arange(side * side, device=centres.device), side) - reach
    x, y = (centres[..., None, k] + steps[:, k] for k in (0, 1))
    inside = (x >= 0) & (y >= 0) & (x < grid[1]) & (y < grid[0])
    return steps, ((y * grid[1] + x) * inside).long(), inside


def _take(values: Tensor, cells: Tensor) -> Tensor:
    """`values` (B, N) at `cells` (B, ...)."""
    return values.gather(1, cells.flatten(1)).view_as(cells)


@torch.no_grad()
def choices(descriptors: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's most similar cell of the other grid, and the dual softmax there; (2B, N)."""
    flat = descriptors.flatten(1, 2)
    logits = SHARPNESS * flat @ swapped(flat).mT
    best, index = logits.max(2)
    totals = logits.exp_().sum(2).log()
    return index, (2 * best - totals - swapped(totals).gather(1, index)).exp()


@torch.no_grad()
def _spots(descriptors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`Spots`' keys, priors and support. A key may recur: the last result is 1 over how often."""
    flat, grid = descriptors.flatten(1, 2), descriptors.shape[1:3]
    index, confidence = choices(descriptors)
    cells = torch.arange(flat.shape[1], device=flat.device).expand_as(index)
    steps, around, inside = _window(places(cells, grid[1]), REACH, grid)
    alike = (NEIGHBOUR_SHARPNESS * (flat @ flat.mT).gather(2, around)).exp()
    alike *= inside & steps.any(1)
    scores, best = (alike * _take(confidence, around)).topk(GUIDES, 2)
    scores = torch.cat([(alike.amax(2) * confidence)[..., None], scores], 2)
    scores = scores / alike.sum(2, keepdim=True) + 1e-12
    total = scores.sum(2)
    guides = torch.cat([cells[..., None], around.gather(2, best)], 2)
    apart = places(cells, grid[1])[:, :, None] - places(guides, grid[1])
    chosen = places(_take(index, guides), grid[1])
    keys, inside = (part.flatten(2) for part in _window(chosen, REACH, grid)[1:])
    x, y = ((chosen[..., None, k] + steps[:, k]).flatten(2) for k in (0, 1))
    tightness, shares = 1 / (1.5 + 0.3 * apart.square().sum(3)), scores / total[..., None]
    priors, counts = torch.zeros_like(x), torch.zeros_like(x)
    for k in range(GUIDES + 1):
        dx, dy = x - chosen[:, :, k, :1], y - chosen[:, :, k, 1:]
        counts += torch.maximum(dx.abs(), dy.abs()) <= REACH
        misses = (dx - apart[:, :, k, :1]).square() + (dy - apart[:, :, k, 1:]).square()
        priors += shares[..., k, None] / (1 + tightness[..., k, None] * misses).square()
    support = torch.stack([confidence, total * len(steps) / (GUIDES + 1)], 2).sqrt()
    return keys, priors, support, inside / counts


def messages(descriptors: Tensor, queries: Tensor) -> Tensor:
    """What each cell reads at its spots, and their support: (2B, D + 4, H, W)."""
    keys, priors, support, once = _spots(descriptors)
    values = swapped(descriptors).flatten(1, 2)
    logits = queries.flatten(1, 2) @ values.mT
    weights = priors * once * logits.gather(2, keys).exp()
    total = weights.sum(2, keepdim=True) + 1e-30
    shares = weights / total
    read = torch.zeros_like(logits).scatter_add_(2, keys, shares) @ values
    parts = [read, TOTAL_GAIN * total.log(), (shares * priors).sum(2, keepdim=True), support]
    return torch.cat(parts, 2).unflatten(1, descriptors.shape[1:3]).permute(0, 3, 1, 2)


def local_affines(index: Tensor, kept: Tensor, cells: Tensor, grid: torch.Size) -> Tensor:
    """(B, M, 2, 2): the map that the `kept` choices `index` (B, N) follow around `cells` (B, M)."""
    steps, around, inside = _window(places(cells, grid[1]), 4, grid)
    moves = places(_take(index, around), grid[1]) - places(_take(index, cells), grid[1])[:, :, None]
    usable, misses = _take(kept, around) & inside, moves - steps
    identity = torch.eye(2, device=cells.device)
    for slack in (0.45, 0.15):
        weights = usable & (misses.square().sum(3) < 1.2 + 2 * slack**2 * steps.square().sum(1))
        weights = weights[..., None].float()
        count = weights.sum(2, keepdim=True) + 1e-9
        here, there = (v - (weights * v).sum(2, keepdim=True) / count for v in (steps, moves))
        spread, cross = (v.mT @ (weights * here) + 3 * identity for v in (here, there))
        adjugate = (spread[..., 0, 0] + spread[..., 1, 1])[..., None, None] * identity - spread
        maps = cross @ adjugate / _determinants(spread)
        misses = there - here @ maps.mT
    return torch.where(_determinants(maps) < 0.1, identity, maps)


def _determinants(maps: Tensor) -> Tensor:
    return maps[..., :1, :1] * maps[..., 1:, 1:] - maps[..., :1, 1:] * maps[..., 1:, :1]
