import numpy as np
import pytest
from scenes import about_centre, grey, transfer_error, warped

import tiepoint
from tiepoint.core.view import View
from tiepoint.features import classic, multiscale
from tiepoint.matchers import pruning
from tiepoint.matchers.nearest import nearest_neighbours

IMAGE = grey("astronaut")[:192, 128:320].copy()


def test_the_widest_margin_decides():
    assert pruning.within_margin(np.array([1.0, 2, 9, 10, 14])) == 2
    assert pruning.within_margin(np.array([1.0, 8, 9, 10])) == 1
    assert pruning.within_margin(np.array([3.0])) == 1


@pytest.mark.parametrize("downwards", [True, False])
@pytest.mark.parametrize("count", [2, 15, 300])
def test_pruning_equals_the_slow_rule(downwards, count):
    rng = np.random.default_rng(count)
    first, second = (rng.integers(200, size=(n, 4, 32)).astype(np.float32) for n in (40, count))
    found = pruning.Pruning(4, downwards)(first.reshape(40, -1), second.reshape(count, -1))
    order = range(4) if downwards else range(3, -1, -1)
    for own, chosen in zip(first, found.index, strict=True):
        distances = np.linalg.norm((own - second).astype(float), axis=2)
        alive = np.argsort(distances[:, order[0]], kind="stable")[: pruning.CANDIDATES]
        for scale in order:
            alive = alive[np.argsort(distances[alive, scale], kind="stable")]
            alive = alive[: 1 + np.diff(distances[alive, scale], append=-1e9).argmax()]
        assert chosen == alive[0]


def test_one_scale_is_nearest_neighbours():
    first, second = np.random.default_rng(0).integers(99, size=(2, 1100, 32)).astype(np.float32)
    pruned, plain = pruning.Pruning(1, True)(first, second), nearest_neighbours(first, second)
    assert np.array_equal(pruned.index, plain.index)
    assert np.allclose(pruned.ratio, plain.ratio)


def test_sift_at_its_own_scale_is_opencvs():
    view = View(IMAGE, None, np.eye(3))
    ours, theirs = (
        multiscale.MultiScale(multiscale.sift_at, (1.0,))(view, 200),
        classic.sift(view, 200),
    )
    assert np.array_equal(ours.points, theirs.points)
    assert np.median(np.abs(ours.descriptors - theirs.descriptors).max(1)) <= 1


def test_votes_count_the_steadier_half():
    levels = np.array([[[0, 0, 0, 0], [1, 9, 2, 8], [1, 3, 7, 8]]], np.float32)
    assert multiscale.voted(levels).tolist() == [[3, 1, 1, 1]]


@pytest.mark.parametrize(
    "method",
    [
        "sift-top-bottom",
        "rootsift-bottom-top@3",
        "sift-concat@2",
        "net-top-bottom",
        "patch",
        "dsp-sift",
        "asv-sift",
    ],
)
def test_each_is_an_ordinary_method(method):
    H = about_centre(IMAGE, 70, 1.3)
    assert (
        transfer_error(tiepoint.match(IMAGE, warped(IMAGE, H), method=method, preset="fast"), H)
        < 0.5
    )
    assert not tiepoint.match(np.zeros_like(IMAGE), IMAGE, method=method, preset="fast")


@pytest.mark.parametrize(
    "method", ["sift-top-bottom@0", "sift-concat@99", "orb-concat", "spot@top9"]
)
def test_bad_variants_are_named(method):
    with pytest.raises(tiepoint.InputError, match=r"scales|unknown"):
        tiepoint.match(IMAGE, IMAGE, method=method)
