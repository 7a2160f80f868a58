"""Training pairs for the spot-guided transformer, and what it is trained to do with them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.features.contrast import normalize_contrast
from tiepoint.features.grid import anchors_of
from tiepoint.matchers.cells import (
    CELL_PX,
    SHARPNESS,
    centres,
    coarse_matches,
    dual_softmax,
    find_spots,
)
from tiepoint.training.losses import corner_loss, half_precision
from tiepoint.training.model import corner_map
from tiepoint.training.multiview import Crops
from tiepoint.training.pairs import Shares, corner_targets, draw_pair, sensed
from tiepoint.training.pictures import Pictures
from tiepoint.training.spot_model import Spot, SpotAttention

SIDE = 256
CELLS = 160  # that the coarse loss looks at, per image
MATCHES = 96  # that the fine loss looks at, per pair
SHARES = Shares(modality=0.08, noisy=0.45)
UNRELATED_SHARE = 0.05
FLOOR = 0.003  # of a coarse match's confidence: lower than in matching, for examples of wrong ones
REACH_PX = 9.0
RIGHT_PX = 3.0
STAGE_WEIGHTS = (0.4, 0.3, 0.5)


def spot_sample(pictures: Pictures, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One pair, or now and then two unrelated views.

    images, corners: as from `make_sample`. cells (2, CELLS), with where their middles go
    (`targets`) and whether they are `visible` there. landings, landed (S/2, S/2, ...): the same for
    all of view 0. known: where that is the truth, and not merely the lack of a label.
    """
    crops = draw_pair(pictures, rng, SIDE, SHARES)
    if rng.random() < UNRELATED_SHARE:
        images = [crops.images[0], draw_pair(pictures, rng, SIDE, SHARES).images[0]]
        nowhere = np.full_like(crops.warps[0], np.nan)
        crops = Crops(images, [nowhere] * 2, [np.zeros_like(crops.visible[0])] * 2)
    _, corners = corner_targets(crops)
    warps = [np.where(np.isnan(warp), np.float32(0), warp.clip(0, SIDE)) for warp in crops.warps]
    chosen = []
    for warp, visible, strength in zip(warps, crops.visible, corners, strict=True):
        middles = [np.s_[y::4, x::4] for y in (1, 2) for x in (1, 2)]
        places = np.reshape([warp[middle] for middle in middles], (4, -1, 2))
        seen = np.all([visible[middle] for middle in middles], axis=0).ravel()
        seen &= np.ptp(places, axis=0).max(1) < CELL_PX  # not across the edge of a surface
        weight = (anchors_of(strength)[1] + 0.05) * seen + 1e-9
        cells = np.argsort(rng.exponential(size=len(weight)) / weight)[:CELLS]
        chosen.append((cells, places.mean(0)[cells], seen[cells]))
    cells, targets, seen = (np.stack(part) for part in zip(*chosen, strict=True))
    return {
        "images": np.stack([normalize_contrast(v) for v in sensed(crops.images, rng, SHARES)]),
        "corners": corners,
        "cells": cells,
        "targets": targets,
        "visible": seen,
        "landings": warps[0],
        "landed": crops.visible[0],
        "known": crops.visible[0] | (not crops.sparse),
    }


def _swapped(values: Tensor) -> Tensor:
    """(2B, ...) with the two images of each pair exchanged."""
    return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _messages(descriptors: Tensor, queries: Tensor) -> Tensor:
    plain = descriptors.detach().cpu().contiguous().numpy()
    choices = [
        found for pair in zip(plain[::2], plain[1::2], strict=True) for found in dual_softmax(*pair)
    ]
    spots = [find_spots(own, found, own.shape) for own, found in zip(plain, choices, strict=True)]
    read = SpotAttention.apply(queries.flatten(1, 2), _swapped(descriptors).flatten(1, 2), spots)
    support = torch.from_numpy(np.stack([own.support for own in spots])).to(read)
    return torch.cat([read, support], 2).unflatten(1, descriptors.shape[1:3]).permute(0, 3, 1, 2)


def run_stages(network: Spot, tokens: Tensor) -> list[Tensor]:
    """Each stage's descriptors (2B, H, W, 64), for tokens (2B, 96, H, W), pair after pair."""
    found: list[Tensor] = []
    message, on = None, tokens.new_ones(())
    for stage in network.stages:
        with half_precision(tokens.device, network.training):
            tokens, descriptors, queries = stage(tokens, _swapped(tokens), on, message)
        found.append(descriptors)
        if len(found) < len(network.stages):
            message = _messages(descriptors, queries)
    return found


def _coarse_loss(descriptors: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Over both directions, this is the negative log of the dual softmax at the true places."""
    cells, targets, visible = (
        batch[name].flatten(0, 1) for name in ("cells", "targets", "visible")
    )
    flat = descriptors.flatten(1, 2)
    asked = flat.gather(1, cells[..., None].expand(-1, -1, flat.shape[2]))
    chances = torch.softmax(SHARPNESS * asked @ _swapped(flat).mT, 2).view(
        -1, 1, *descriptors.shape[1:3]
    )
    places = ((targets + 0.5) / SIDE * 2 - 1).view(-1, 1, 1, 2)
    there = F.grid_sample(chances, places, padding_mode="border", align_corners=False)
    return -((there.view_as(visible) + 1e-6).log() * visible).sum() / (visible.sum() + 1)


def _fine_loss(
    network: Spot, descriptors: Tensor, fine: Tensor, corners: Tensor, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    plain, columns = descriptors.detach().cpu().numpy(), descriptors.shape[2]
    parts = []
    for *pair, strength in zip(plain[::2], plain[1::2], corners[::2].cpu().numpy(), strict=True):
        found = coarse_matches(*pair, FLOOR)
        found = found if len(found.cells0) else coarse_matches(*pair, -1)
        rows = np.linspace(0, len(found.cells0) - 1, MATCHES).astype(int)
        counts = np.full(MATCHES, len(found.cells0) / MATCHES)
        parts.append(
            (
                anchors_of(strength)[0][found.cells0[rows]],
                centres(found.cells0[rows], columns),
                centres(found.cells1[rows], columns),
                found.affines[rows],
                found.confidence[rows],
                counts,
            )
        )
    anchors, points0, points1, affines, confidence, worth = (
        torch.from_numpy(np.stack(part)).to(descriptors) for part in zip(*parts, strict=True)
    )
    x, y = ((points0 + anchors) / 2).long().unbind(2)
    asked = torch.arange(len(x))[:, None], y, x
    truth, landed, known = (batch[name][asked] for name in ("landings", "landed", "known"))
    points1 = points1 + (affines @ anchors[..., None])[..., 0]
    placed, log_sigmas, logits = network.fine(
        fine[::2],
        fine[1::2],
        points0 + anchors,
        points1,
        affines,
        confidence.log()[..., None],
    )
    errors = ((placed - truth).square().sum(2) + 0.01).sqrt()
    near = landed & ((points1 - truth).norm(dim=2) < REACH_PX)
    placing = ((errors / log_sigmas.exp() + 2 * log_sigmas) * near).sum() / (near.sum() + 1)
    right = landed & (errors < RIGHT_PX)
    judging = F.binary_cross_entropy_with_logits(logits, right.float(), known.float())
    visible_cells = batch["landed"].sum() / (CELL_PX / 2) ** 2
    return 0.25 * placing + 0.5 * judging, (right * worth).sum() / (visible_cells + 1)


def spot_loss(network: Spot, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `spot_sample`s, and the share of visible cells matched within 3 px."""
    images = batch["images"].flatten(0, 1)[:, None].contiguous(memory_format=torch.channels_last)
    with half_precision(images.device):
        corners, fine, coarse, _ = (values.float() for values in network.backbone(images))
    corners, tokens = corner_map(corners), torch.cat([coarse, F.avg_pool2d(fine, 2)], 1)
    stages = run_stages(network, tokens * (tokens.square().mean(1, keepdim=True) + 1e-6).rsqrt())
    placing, matched = _fine_loss(network, stages[-1], fine, corners.detach(), batch)
    matching = sum(w * _coarse_loss(d, batch) for w, d in zip(STAGE_WEIGHTS, stages, strict=True))
    return placing + matching + corner_loss(corners, batch), matched
