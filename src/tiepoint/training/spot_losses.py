"""Training pairs for the spot-guided transformer, and what it is trained to do with them."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.grid import grid_of
from tiepoint.features.network import network_maps
from tiepoint.matchers.cells import (
    CELL_PX,
    SHARPNESS,
    centres,
    coarse_matches,
    dual_softmax,
    find_spots,
)
from tiepoint.training.losses import half_precision
from tiepoint.training.pairs import Rendering, Shares, render_pair, transfer
from tiepoint.training.pictures import Pictures
from tiepoint.training.spot_model import Spot, SpotAttention

SIDE = 256
CELLS = 160  # that the coarse loss looks at, per image
MATCHES = 96  # that the fine loss looks at, per pair
SHARES = Shares(aligned=0.15, modality=0.12, noisy=0.55)
UNRELATED_SHARE = 0.05
FLOOR = 0.003  # of a coarse match's confidence: lower than in matching, for examples of wrong ones
REACH_PX = 9.0
RIGHT_PX = 3.0
STAGE_WEIGHTS = (0.4, 0.3, 0.5)


def _truth(points: np.ndarray, own: Rendering, other: Rendering) -> tuple[np.ndarray, np.ndarray]:
    where = points[None].astype(np.float32)
    there, _, visible = transfer(
        cv2.remap(own.surface, where[..., 0], where[..., 1], cv2.INTER_LINEAR), other, 2.5
    )
    return there[0].clip(-SIDE, 2 * SIDE), visible[0]


def spot_sample(
    backbone: Path, pictures: Pictures, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """One pair, as the network in the folder `backbone` sees it.

    tokens, fine: both `Grid`s. cells (2, CELLS), with where their middles go (`targets`) and
    whether they are `visible` there. anchors, landings, landed: the same for view 0's anchors.
    """
    views = render_pair(pictures, rng, SIDE, SHARES)
    related = rng.random() > UNRELATED_SHARE
    shown = views if related else [views[0], render_pair(pictures, rng, SIDE, SHARES)[0]]
    grids = [
        grid_of(
            network_maps(
                View(np.rint(view.pixels * 255).astype(np.uint8), None, np.eye(3)),
                Weights(backbone),
            )
        )
        for view in shown
    ]
    middles = centres(np.arange((SIDE // CELL_PX) ** 2), SIDE // CELL_PX)
    chosen = []
    for this in (0, 1):
        there, visible = _truth(middles, views[this], views[1 - this])
        weight = (grids[this].strengths.clip(0) + 0.15) * visible + 1e-9
        cells = np.argsort(rng.exponential(size=len(weight)) / weight)[:CELLS]
        chosen.append((cells, there[cells], visible[cells] & related))
    cells, targets, seen = (np.stack(part) for part in zip(*chosen, strict=True))
    landings, landed = _truth(middles + grids[0].anchors, views[0], views[1])
    return {
        "tokens": np.stack([grid.tokens for grid in grids]),
        "fine": np.stack([grid.fine for grid in grids]),
        "cells": cells,
        "targets": targets,
        "visible": seen,
        "anchors": grids[0].anchors.astype(np.float32),
        "landings": landings,
        "landed": landed & related,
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
    network: Spot, descriptors: Tensor, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    plain, columns = descriptors.detach().cpu().numpy(), descriptors.shape[2]
    parts = []
    for pair in zip(plain[::2], plain[1::2], strict=True):
        found = coarse_matches(*pair, FLOOR)
        found = found if len(found.cells0) else coarse_matches(*pair, -1)
        rows = np.linspace(0, len(found.cells0) - 1, MATCHES).astype(int)
        counts = np.full(MATCHES, len(found.cells0) / MATCHES)
        parts.append(
            (
                found.cells0[rows],
                centres(found.cells0[rows], columns),
                centres(found.cells1[rows], columns),
                found.affines[rows],
                found.confidence[rows],
                counts,
            )
        )
    cells, points0, points1, affines, confidence, worth = (
        torch.from_numpy(np.stack(part)).to(descriptors) for part in zip(*parts, strict=True)
    )
    asked = torch.arange(len(cells))[:, None], cells.long()
    anchors, truth, landed = (batch[name][asked] for name in ("anchors", "landings", "landed"))
    points1 = points1 + (affines @ anchors[..., None])[..., 0]
    placed, log_sigmas, logits = network.fine(
        batch["fine"][:, 0],
        batch["fine"][:, 1],
        points0 + anchors,
        points1,
        affines,
        confidence.log()[..., None],
    )
    errors = ((placed - truth).square().sum(2) + 0.01).sqrt()
    near = landed & ((points1 - truth).norm(dim=2) < REACH_PX)
    placing = ((errors / log_sigmas.exp() + 2 * log_sigmas) * near).sum() / (near.sum() + 1)
    right = landed & (errors < RIGHT_PX)
    judging = F.binary_cross_entropy_with_logits(logits, right.float())
    return 0.25 * placing + 0.5 * judging, (right * worth).sum() / (batch["landed"].sum() + 1)


def spot_loss(network: Spot, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The loss on a batch of `spot_sample`s, and the share of visible cells matched within 3 px."""
    stages = run_stages(
        network, batch["tokens"].flatten(0, 1).contiguous(memory_format=torch.channels_last)
    )
    fine, matched = _fine_loss(network, stages[-1], batch)
    return fine + sum(
        w * _coarse_loss(d, batch) for w, d in zip(STAGE_WEIGHTS, stages, strict=True)
    ), matched
