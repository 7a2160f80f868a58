"""Our DKM: its training twin against what matching runs, and its warp against the truth."""

import numpy as np
import torch
from scenes import grey

from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.network import network_maps
from tiepoint.matchers import warps
from tiepoint.training import warps as batched


def maps_of(pixels):
    return network_maps(View(np.ascontiguousarray(pixels), None, np.eye(3)), Weights())


def test_training_reads_what_matching_reads():
    maps = maps_of(grey("left")[100:228, 200:360]), maps_of(grey("right")[110:238, 170:330])
    features = warps.cell_features(*maps)
    twins = batched.cell_features(
        *(torch.tensor(np.stack([getattr(m, part) for m in maps])) for part in ("fine", "coarse"))
    )
    for stride, both in features.items():
        assert np.allclose(twins[stride], both, atol=1e-4)

    ours, theirs = features[8]
    tables = warps.embedding_of(ours.shape, theirs.shape)
    (warp,), (logits,) = warps.global_warp(ours[None], theirs[None], tables)
    twin_warp, twin_logits = batched.global_warp(twins[8][:1], twins[8][1:])
    assert (twin_warp[0].numpy() == warp).mean() > 0.99
    assert np.allclose(twin_logits[0], logits, atol=0.01)

    warp = warp + np.random.default_rng(0).normal(0, 6, warp.shape).astype(np.float32)
    for stage in warps.STAGES:
        found = warps.refiner_inputs(stage, *features[stage.stride], warp, logits)
        given = *twins[stage.stride].split(1), torch.tensor(warp[None]), torch.tensor(logits[None])
        for own, twin in zip(found, batched.refiner_inputs(stage, *given), strict=True):
            assert np.allclose(twin[0], own, atol=1e-3)
