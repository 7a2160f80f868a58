"""The spot-guided transformer's steps against slow references, and the whole of it."""

import numpy as np
import pytest
from scenes import LEFT, RIGHT, STEREO, grey, matches_of, noisy, picture, stereo_error

import tiepoint
from tiepoint.core.transforms import transform, turn
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.network import network_maps
from tiepoint.geometry.depth import depth_zooms
from tiepoint.geometry.estimate import Problem
from tiepoint.matchers import attention, cells, spot
from tiepoint.matchers.base import Request
from tiepoint.matchers.registry import resolve

VIEW = View(grey("camera")[64:320, 128:320].copy(), None, np.eye(3))


def grids(seed, shapes=((7, 9), (11, 6)), depth=16):
    rng = np.random.default_rng(seed)
    values = [rng.standard_normal((*shape, depth), np.float32) for shape in shapes]
    return [v / np.linalg.norm(v, axis=2, keepdims=True) for v in values]


def flat(grid):
    return grid.reshape(-1, grid.shape[2])


def reference_mask(own, choices, shape, size, top):
    """Which cells of the other grid each cell may attend to, as the paper words it."""
    places, theirs = (np.argwhere(np.ones(s[:2])) for s in (own.shape, shape))
    mask = np.zeros((len(places), len(theirs)), bool)
    for p, place in enumerate(places):
        near = [q for q in range(len(places)) if 0 < np.abs(places[q] - place).max() <= size // 2]
        similarity = np.exp(cells.NEIGHBOUR_SHARPNESS * flat(own)[near] @ flat(own)[p])
        best = np.argsort(-similarity / similarity.sum() * choices.confidence[near])[:top]
        for q in (p, *np.array(near)[best]):
            mask[p] |= np.abs(theirs - theirs[choices.index[q]]).max(1) <= size // 2
    return mask


@pytest.mark.parametrize("side", [1, 13, 170])  # the last is split among threads
def test_the_dual_softmax_equals_the_dense_one(side):
    first, second = grids(side, ((side, 9), (side // 3 + 2, 17)))
    a, b = (
        np.rint(flat(grid) * cells.WHOLE).astype(float) / cells.WHOLE for grid in (first, second)
    )
    weights = np.exp(cells.SHARPNESS * a @ b.T)
    dense = weights**2 / weights.sum(0) / weights.sum(1, keepdims=True)
    for found, own, chances in zip(
        cells.dual_softmax(first, second), (weights, weights.T), (dense, dense.T), strict=True
    ):
        assert np.array_equal(found.index, own.argmax(1))
        assert np.allclose(found.confidence, chances[np.arange(len(own)), found.index], rtol=0.01)


@pytest.mark.parametrize(("size", "top"), [(5, 4), (3, 1), (7, 6), (3, 6)])
def test_spot_attention_equals_masked_full_attention(size, top):
    own, other = grids(size + top)
    choices, _ = cells.dual_softmax(own, other)
    spots = cells.find_spots(own, choices, other.shape, size, top)
    mask = reference_mask(own, choices, other.shape, size, top)
    priors = np.zeros(mask.shape)
    rows, slots = np.nonzero(spots.keys >= 0)
    priors[rows, spots.keys[rows, slots]] = spots.priors[rows, slots]
    assert np.array_equal(priors > 0, mask)
    assert len(rows) == mask.sum()  # no key twice

    weights = np.where(mask, priors * np.exp(10 * flat(own) @ flat(other).T), 0)
    shares = weights / weights.sum(1, keepdims=True)
    expected = np.column_stack(
        [shares @ flat(other), np.log(weights.sum(1)) / 4, (shares * priors).sum(1)]
    )
    assert np.allclose(
        attention.attend(10 * flat(own), flat(other), spots.keys, spots.priors), expected, atol=1e-4
    )


def test_attention_without_spots_is_attention_to_every_cell():
    own, other = map(flat, grids(0))
    keys = np.tile(np.arange(len(other), dtype=np.int32), (len(own), 1))
    expected = attention.attend(own, other, keys, np.full(keys.shape, attention.EVEN_PRIOR))
    assert np.allclose(attention.attend_everywhere(own, other), expected, atol=1e-5)


def test_local_affines_follow_a_turn_and_a_zoom():
    linear = 1.4 * turn(0.3)
    x, y = (
        np.rint(np.mgrid[:20, :20][::-1].transpose(1, 2, 0) @ linear.T + 15)
        .astype(int)
        .transpose(2, 0, 1)
    )
    found = cells.local_affines(y * 60 + x, np.ones((20, 20)), 60)
    assert np.abs(np.median(found, axis=0) - linear).max() < 0.05


def test_depth_gives_the_zoom_of_each_match():
    world = np.random.default_rng(0).uniform([-2, -2, 4], [2, 2, 9], (200, 3))
    cameras, moved = (
        (tiepoint.Camera(500, 500, 320, 240), tiepoint.Camera(750, 750, 320, 240)),
        world + np.array([1, 0, -2]),
    )
    ends = [
        (points @ camera.K.T)[:, :2] / points[:, 2:]
        for points, camera in zip((world, moved), cameras, strict=True)
    ]
    zooms = depth_zooms(Problem("essential", (640, 480), (640, 480), *cameras), matches_of(*ends))
    assert np.isfinite(zooms).mean() > 0.95
    assert np.nanmax(np.abs(zooms / (1.5 * world[:, 2] / moved[:, 2]) - 1)) < 0.01


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_turned_maps_are_those_of_the_turned_view(turns):
    turned = VIEW.turned(turns)
    steered, computed = (
        network_maps(VIEW, Weights()).turned(turns),
        network_maps(turned, Weights()),
    )
    for name, values in vars(steered).items():
        assert np.corrcoef(values.ravel(), getattr(computed, name).ravel())[0, 1] > 0.98
    x, y = transform(turned.to_image, np.array([[30.0, 70]]))[0].astype(int)
    assert turned.pixels[70, 30] == VIEW.pixels[y, x]


@pytest.mark.parametrize(
    "variant", ["", "no-attention", "no-coarse", "no-spots", "no-scaling", "size9", "top1"]
)
def test_every_switch_still_finds_a_shift(variant):
    matcher = resolve(f"spot@{variant}")[0].matcher
    other = View(grey("camera")[75:299, 109:349].copy(), None, np.eye(3))
    found = matcher.propose(matcher.describe(VIEW), matcher.describe(other), Request()).matches
    assert len(found) > 100
    assert np.median(np.linalg.norm(found.points1 - found.points0 - [19, -11], axis=1)) < 1


def test_a_large_view_is_shrunk(monkeypatch):
    monkeypatch.setattr(spot, "MAX_AREA", 128 * 96)
    view, _ = resolve("spot")[0].matcher.describe(VIEW)
    assert view.size == (96, 128)
    assert np.allclose(transform(view.to_image, np.array([[-0.5, -0.5]])), -0.5)


def test_pose_under_noise():
    first, second = (
        noisy(picture(name), "gaussian", 0.2, seed) for seed, name in enumerate(("left", "right"))
    )
    assert stereo_error(tiepoint.match(first, second, method="spot", **STEREO)) < 3


def test_masked_cells_are_not_matched():
    mask = np.ones(picture("left").shape[:2], bool)
    mask[:, :400] = False
    result = tiepoint.match(LEFT, RIGHT, method="spot", mask0=mask, preset="fast")
    assert result.ok
    assert result.candidates.points0[:, 0].min() > 400


def test_unrelated_photos_are_rejected():
    assert not tiepoint.match(picture("astronaut"), picture("camera"), method="spot", preset="fast")
