"""Our DKM: its training twin against what matching runs, and its warp against the truth."""

import numpy as np
import pytest
from scenes import STEREO, about_centre, grey, pose_error, transfer_error, warped

import tiepoint
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.network import network_maps
from tiepoint.matchers import dkm, warps


def maps_of(pixels):
    return network_maps(View(np.ascontiguousarray(pixels), None, np.eye(3)), Weights())


def test_training_reads_what_matching_reads():
    torch = pytest.importorskip("torch")
    from tiepoint.training import warps as batched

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


def test_the_warp_is_right_where_it_is_certain():
    first = grey("left")[100:356, 200:520]
    H = about_centre(first, 8, 1.1, (60, -20))
    warp, certainty = dkm.DkmMatcher(Weights(), None).warp(
        maps_of(first), maps_of(warped(first, H))
    )
    true = warps.cell_centres(warp.shape, 4) @ H[:2, :2].T + H[:2, 2]
    errors, seen = np.linalg.norm(warp - true, axis=2), ((true > 0) & (true < (319, 255))).all(2)
    assert np.median(errors[seen]) < 1
    assert (certainty[seen] > 0.5).mean() > 0.8
    assert (errors[certainty > 0.5] < 3).mean() > 0.95
    assert certainty[~seen].mean() < 0.2


def test_it_finds_a_pose_and_a_turned_view():
    result = tiepoint.match(grey("left"), grey("right"), method="dkm", **STEREO)
    assert pose_error(result, np.eye(3), np.array([-1, 0, 0])) < 1.5
    first = grey("astronaut")[:320, 100:420]
    H = about_centre(first, 100, 0.9)
    assert transfer_error(tiepoint.match(first, warped(first, H), method="dkm"), H) < 0.3


def test_unrelated_and_blank_pictures_are_refused():
    first = grey("astronaut")[:160, 150:350]
    for second in (grey("camera")[80:240, 150:350], np.full_like(first, 128)):
        assert not tiepoint.match(first, second, method="dkm", preset="fast").ok


def test_sampling_favours_matches_that_stand_alone():
    rng = np.random.default_rng(0)
    crowded, spread = rng.normal(0, 0.02, (900, 4)), np.tile(rng.uniform(-1, 1, (100, 2)), 2)
    rows = dkm.balanced_sample(np.vstack([crowded, spread]), np.ones(1000), 100)
    assert len(set(rows)) == 100
    assert (rows >= 900).mean() > 0.6
