"""Training pairs for the spot-guided transformer, and what it is trained to do with them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.features.grid import anchors_of
from tiepoint.matchers.cells import CELL_PX, SHARPNESS, centres
from tiepoint.training.losses import corner_loss, half_precision, run_network, swapped
from tiepoint.training.multiview import Crops
from tiepoint.training.pairs import SIDE, Shares, corner_targets, draw_pair, sensed, stored
from tiepoint.training.pictures import Pictures
from tiepoint.training.spot_cells import choices, local_affines, messages, places
from tiepoint.training.spot_model import Spot

CELLS = 256  # that the coarse loss looks at, per image
MATCHES = 128  # that the fine loss looks at, per pair
SHARES = Shares(modality=0.08, noisy=0.45)
UNRELATED_SHARE = 0.05
FLOOR = 0.003  # of a coarse match's confidence: lower than in matching, for examples of wrong ones
REACH_PX = 9.0
RIGHT_PX = 3.0
STAGE_WEIGHTS = (0.4, 0.3, 0.5)


def spot_sample(pictures: Pictures, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One pair, or now and then two unrelated views.

    images, corners: as from `make_sample`. cells (2, CELLS), with where their middles go
    (`targets`) and whether they are `visible` there. landings, landed: the same for the `anchors`
    of all cells of view 0. known: where that is the truth, and not merely the lack of a label.
    """
    crops = draw_pair(pictures, rng, SIDE, SHARES)
    if rng.random() < UNRELATED_SHARE:
        images = [crops.images[0], draw_pair(pictures, rng, SIDE, SHARES).images[0]]
        nowhere = np.full_like(crops.warps[0], np.nan)
        crops = Crops(images, [nowhere] * 2, [np.zeros_like(crops.visible[0])] * 2)
    strengths, corners = corner_targets(crops)
    warps = [np.where(np.isnan(warp), np.float32(0), warp.clip(0, SIDE)) for warp in crops.warps]
    chosen = []
    for warp, visible, strength in zip(warps, crops.visible, corners, strict=True):
        middles = [np.s_[y::4, x::4] for y in (1, 2) for x in (1, 2)]
        ends = np.reshape([warp[middle] for middle in middles], (4, -1, 2))
        seen = np.all([visible[middle] for middle in middles], axis=0).ravel()
        seen &= np.ptp(ends, axis=0).max(1) < CELL_PX  # not across the edge of a surface
        weight = (anchors_of(strength)[1] + 0.05) * seen + 1e-9
        cells = np.argsort(rng.exponential(size=len(weight)) / weight)[:CELLS]
        chosen.append((cells, ends.mean(0)[cells], seen[cells]))
    cells, targets, seen = (np.stack(part) for part in zip(*chosen, strict=True))
    anchors = anchors_of(strengths[0])[0]
    x, y = ((centres(np.arange(len(anchors)), SIDE // CELL_PX) + anchors) // 2).astype(int).T
    return stored(sensed(crops.images, rng, SHARES), corners) | {
        "cells": cells,
        "targets": targets,
        "visible": seen,
        "anchors": anchors.astype(np.float32),
        "landings": warps[0][y, x],
        "landed": crops.visible[0][y, x],
        "known": crops.visible[0][y, x] | (not crops.sparse),
    }


def run_stages(network: Spot, tokens: Tensor) -> list[Tensor]:
    """Each stage's descriptors (2B, H, W, 64), for tokens (2B, 96, H, W), pair after pair."""
    found: list[Tensor] = []
    message, on = None, tokens.new_ones(())
    for stage in network.stages:
        with half_precision(tokens.device, network.training):
            tokens, descriptors, queries = stage(tokens, swapped(tokens), on, message)
        found.append(descriptors)
        if len(found) < len(network.stages):
            message = messages(descriptors, queries)
    return found


def _coarse_loss(descriptors: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Over both directions, this is the negative log of the dual softmax at the true places."""
    cells, targets, visible = (
        batch[name].flatten(0, 1) for name in ("cells", "targets", "visible")
    )
    flat = descriptors.flatten(1, 2)
    asked = flat.gather(1, cells[..., None].expand(-1, -1, flat.shape[2]))
    chances = torch.softmax(SHARPNESS * asked @ swapped(flat).mT, 2).view(
        -1, 1, *descriptors.shape[1:3]
    )
    ends = ((targets + 0.5) / SIDE * 2 - 1).view(-1, 1, 1, 2)
    there = F.grid_sample(chances, ends, padding_mode="border", align_corners=False)
    return -((there.view_as(visible) + 1e-6).log() * visible).sum() / (visible.sum() + 1)


def _fine_loss(
    network: Spot, descriptors: Tensor, fine: Tensor, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    grid, (both, confidence) = descriptors.shape[1:3], choices(descriptors)
    index, confidence, device = both[::2], confidence[::2], both.device
    kept = both[1::2].gather(1, index) == torch.arange(index.shape[1], device=device)
    kept &= confidence > FLOOR
    counts = kept.sum(1, keepdim=True)
    ranks = (torch.arange(MATCHES, device=device) * counts) // MATCHES
    cells = (confidence * kept).argsort(1, descending=True).gather(1, ranks)
    affines, worth = local_affines(index, kept, cells, grid), counts / MATCHES
    asked = torch.arange(len(cells), device=device)[:, None], cells
    anchors, truth, landed, known = (
        batch[name][asked] for name in ("anchors", "landings", "landed", "known")
    )
    points0, points1 = ((places(c, grid[1]) + 0.5) * CELL_PX - 0.5 for c in (cells, index[asked]))
    points1 = points1 + (affines @ anchors[..., None])[..., 0]
    evidence = confidence[asked].clamp(min=FLOOR).log()[..., None]
    placed, log_sigmas, logits = network.fine(
        fine[::2], fine[1::2], points0 + anchors, points1, affines, evidence
    )
    errors = ((placed - truth).square().sum(2) + 0.01).sqrt()
    near = landed & ((points1 - truth).norm(dim=2) < REACH_PX)
    placing = ((errors / log_sigmas.exp() + 2 * log_sigmas) * near).sum() / (near.sum() + 1)
    right = landed & (errors < RIGHT_PX)
    judging = F.binary_cross_entropy_with_logits(logits, right.float(), known * worth.clamp(max=1))
    return 0.25 * placing + 0.5 * judging, (right * worth).sum() / (batch["landed"].sum() + 1)


def spot_loss(network: Spot, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `spot_sample`s, and the share of visible cells matched within 3 px."""
    corners, fine, coarse, _ = run_network(network.backbone, batch)
    tokens = torch.cat([coarse, F.avg_pool2d(fine, 2)], 1)
    stages = run_stages(network, tokens * (tokens.square().mean(1, keepdim=True) + 1e-6).rsqrt())
    placing, matched = _fine_loss(network, stages[-1], fine, batch)
    matching = sum(w * _coarse_loss(d, batch) for w, d in zip(STAGE_WEIGHTS, stages, strict=True))
    return placing + matching + corner_loss(corners, batch), matched
