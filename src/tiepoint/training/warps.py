"""What `matchers.warps` computes for one pair, in PyTorch and for a batch. Channels are last."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.matchers import warps
from tiepoint.matchers.warps import DOUBT, OUTSIDE, REACH, Stage


@cache
def centres(rows: int, columns: int, stride: int, device: torch.device) -> Tensor:
    """`cell_centres` on a device."""
    return torch.from_numpy(warps.cell_centres((rows, columns), stride)).to(device)


def window(radius: int, device: torch.device) -> Tensor:
    """(taps, 2): the (x, y) of a square's cells from its middle, row by row."""
    return centres(2 * radius + 1, 2 * radius + 1, 1, device).flatten(0, 1) - radius


@cache
def _tables(shape0: tuple[int, ...], shape1: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(np.array(t)).to(device) for t in warps.embedding_of(shape0, shape1)]


def _resized(values: Tensor, like: Tensor, mode: str = "bilinear") -> Tensor:
    return F.interpolate(values.permute(0, 3, 1, 2), like.shape[1:3], mode=mode).permute(0, 2, 3, 1)


def _cosines(ours: Tensor, theirs: Tensor) -> Tensor:
    return ours.flatten(1, 2) @ theirs.flatten(1, 2).mT


def cell_features(fine: Tensor, coarse: Tensor, strangers: int = 0) -> dict[int, Tensor]:
    """Of (2B, H, W, C) maps, in which view k is paired with view k + B.

    Rivals are also sought in the views of so many other pairs, as if the view were larger.
    """
    at8, at4 = (
        F.normalize(torch.cat([_resized(coarse, like), _resized(fine, like)], 3), dim=3)
        for like in (coarse, fine)
    )
    pairs = len(at8) // 2
    others = (at8.roll(pairs + k, 0) for k in range(min(strangers + 1, pairs)))
    rivals = torch.stack([_cosines(at8, other).amax(2) for other in others]).amax(0)
    rivals = rivals.view(*at8.shape[:3], 1)
    return {8: torch.cat([at8, rivals], 3), 4: torch.cat([at4, _resized(rivals, at4)], 3)}


def solve(gram: Tensor, values: Tensor) -> Tensor:
    """By Newton-Schulz steps, since a CUDA graph cannot record PyTorch's own solvers."""
    gram, eye = gram.double(), torch.eye(gram.shape[1], device=gram.device).double()
    inverse = eye / gram.sum(2, keepdim=True).amax(1, keepdim=True)
    for _ in range(math.ceil(math.log2(10 * gram.shape[1] / warps.NOISE))):
        inverse = torch.baddbmm(inverse, inverse, gram @ inverse, beta=2, alpha=-1)
    return (inverse @ values.double()).float()


def global_warp(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """`warps.global_warp`."""
    tables = _tables(ours.shape[1:3], theirs.shape[1:3], ours.device)
    return warps.global_warp(ours, theirs, tables, torch, solve)


def _around(values: Tensor, radius: int, every: int = 1, fill: float = 0) -> Tensor:
    """(B, H, W, C) to (B, H, W, taps, C): each cell's `window`, of cells `every` apart."""
    padded = F.pad(values, (0, 0, *[radius * every] * 4), value=fill)
    side = 2 * radius * every + 1
    squares = padded.unfold(1, side, 1).unfold(2, side, 1)[..., ::every, ::every]
    return squares.flatten(4).transpose(3, 4)


def _adopted(shifts: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    distances = window(REACH, shifts.device).norm(dim=1)
    offers = _around(logits[..., None], REACH, fill=-1e9)[..., 0]
    best, which = (offers - DOUBT * (distances + (distances > 0))).max(3)
    return _around(shifts, REACH).take_along_dim(which[..., None, None], 3)[..., 0, :], best


def _correlate(ours: Tensor, theirs: Tensor, cells: Tensor, radius: int) -> Tensor:
    rows, columns = theirs.shape[1:3]
    volume = _cosines(
        F.pad(ours[..., :-1], (0, 1), value=1),
        torch.cat([theirs[..., :-1], -theirs[..., -1:] / 2 - OUTSIDE], 3),
    )
    x, y = (2 * (cells.reshape(-1, 1, 1, 2) + window(radius, cells.device)) + 1).unbind(3)
    at = torch.stack([x / columns, y / rows], 3) - 1
    # The operator itself, since cuDNN's version takes no more than 65,535 images.
    found = torch.grid_sampler_2d(volume.view(-1, 1, rows, columns), at, 0, 0, False)
    return found.view(*cells.shape[:3], -1) + OUTSIDE


def _with_neighbours(windows: Tensor, shifts: Tensor, radius: int) -> Tensor:
    apart = (shifts[..., None, :] - _around(shifts, 1, 2)).round()
    x, y = (apart[..., None, :] + window(radius, shifts.device)).unbind(5)
    inside = (x.abs() <= radius) & (y.abs() <= radius)
    taps = ((y + radius) * (2 * radius + 1) + x + radius) * inside
    return (_around(windows, 1, 2).gather(4, taps.long()) * inside).mean(3)


def refiner_inputs(
    stage: Stage, ours: Tensor, theirs: Tensor, warp: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """`warps.refiner_inputs`."""
    (rows, columns), (last_rows, last_columns) = ours.shape[1:3], warp.shape[1:3]
    shifts = warp - centres(last_rows, last_columns, stage.stride * rows // last_rows, warp.device)
    if rows != last_rows:
        shifts, logits = (
            _resized(shifts, ours, "nearest"),
            _resized(logits[..., None], ours)[..., 0],
        )
    else:
        shifts, logits = _adopted(shifts, logits)
    warp, shifts = centres(rows, columns, stage.stride, warp.device) + shifts, shifts / stage.stride
    cells = (warp + 0.5) / stage.stride - 0.5
    windows = _correlate(ours, theirs, cells, stage.radius)
    usual = F.avg_pool2d(F.pad(shifts.permute(0, 3, 1, 2), [2] * 4, "replicate"), 5, 1)
    departures = ((usual.permute(0, 2, 3, 1) - shifts) / 2).tanh()
    x, y = cells.unbind(3)
    outside = (x < 0) | (y < 0) | (x > theirs.shape[2] - 1) | (y > theirs.shape[1] - 1)
    context = departures.norm(dim=3), logits / 4, 4 * ours[..., -1] - 3, outside.float()
    shared = _with_neighbours(windows, shifts, stage.radius)
    return warp, torch.cat([windows, shared, departures, torch.stack(context, 3)], 3)
