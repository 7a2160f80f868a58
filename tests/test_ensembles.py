"""Ensembles, outside matchers, and augmentation."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scenes import (
    LEFT,
    RIGHT,
    STEREO,
    about_centre,
    grey,
    matches_of,
    stereo_error,
    transfer_error,
    warped,
)

import tiepoint
from tiepoint.core.transforms import homogeneous, transform
from tiepoint.evaluation.metrics import disagreement
from tiepoint.geometry.average import average_matrices, variance
from tiepoint.geometry.estimate import Problem, estimate
from tiepoint.io.matches import read_matches
from tiepoint.pipeline.ensembles import RULES, pooled

SMALL = grey("astronaut")[:240, 100:380].copy()
H = about_centre(SMALL, 20, 1.1)
MOVED = warped(SMALL, H)


def nothing(*_):
    return [], []


def random_fundamental(rng):
    u, _, vt = np.linalg.svd(rng.standard_normal((3, 3)))
    return u * [1, rng.uniform(0.3, 1), 0] @ vt


@pytest.fixture(scope="module")
def images():
    return tiepoint.extract(LEFT), tiepoint.extract(RIGHT)


@pytest.mark.parametrize("seed", range(10))
def test_an_average_of_one_f_under_any_signs_and_scales_is_that_f(seed):
    rng = np.random.default_rng(seed)
    F, factors = random_fundamental(rng), rng.choice([-1, 1], 4) * 10 ** rng.uniform(-6, 6, 4)
    found = average_matrices(factors[:, None, None] * F, rng.uniform(1, 9, 4), 2)
    assert np.allclose(found * np.sign((found * F).sum()), F / np.linalg.norm(F))


@pytest.mark.parametrize("seed", range(5))
def test_an_average_has_rank_2_in_any_order_and_follows_its_weights(seed):
    rng = np.random.default_rng(seed)
    matrices, weights = np.array([random_fundamental(rng) for _ in range(3)]), np.array([1e6, 2, 1])
    found = average_matrices(matrices, np.ones(3), 2)
    assert np.linalg.matrix_rank(found, 1e-9) == 2
    assert np.allclose(found, average_matrices(matrices[::-1], np.ones(3), 2))
    assert np.allclose(
        np.abs(average_matrices(matrices, weights, 2)),
        np.abs(matrices[0]) / np.linalg.norm(matrices[0]),
        atol=1e-4,
    )


def test_variance_falls_with_the_number_of_matches():
    # Well apart, since matches at one place count once.
    points = np.random.default_rng(0).permutation(np.mgrid[0:240:20j, 0:240:20j].reshape(2, -1).T)
    problem = Problem("homography", (280, 240), (280, 240))
    few, many = (
        estimate(matches_of(p, transform(H, p)), problem).fit for p in (points[:100], points)
    )
    assert variance(few, many.model) / variance(many, many.model) == pytest.approx(4, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_pooling_merges_duplicates_in_any_order(seed):
    points = np.random.default_rng(seed).permutation(120).reshape(60, 2) * 4 + 0.5
    parts = [matches_of(p, p + 8) for p in (points[:40], points[20:] + 0.01, points[10:30])]
    first, *rest = (pooled(order) for order in permutations(parts))
    assert len(first) == 60
    assert all(np.array_equal(first.points0, other.points0) for other in rest)


def test_the_order_of_members_changes_nothing():
    first, second = (
        tiepoint.match(SMALL, MOVED, method=m) for m in ("net+orb+sift", "sift+net+orb")
    )
    assert np.array_equal(first.H, second.H)
    assert np.array_equal(first.found_by[:, [2, 0, 1]], second.found_by)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_finds_the_pose(images, rule, tmp_path):
    result = tiepoint.match(*images, method="net+sift", ensemble=rule, preset="fast", **STEREO)
    assert stereo_error(result) < 1.5
    assert result.members == ("net", "sift")
    assert result.found_by.any(1).all()
    assert (result.found_by.sum(0) > 30).all()
    result.save(tmp_path / "a.npz")
    assert tiepoint.load(tmp_path / "a.npz").to_json() == result.to_json()


@pytest.mark.parametrize("rule", RULES)
def test_a_member_that_finds_nothing_changes_nothing(rule):
    alone, both = (
        tiepoint.match(SMALL, MOVED, method="net"),
        tiepoint.match(SMALL, MOVED, method=[nothing, "net"], ensemble=rule, preset="default"),
    )
    assert np.array_equal(alone.H, both.H)
    assert np.array_equal(alone.points1, both.points1)
    assert both.found_by.mean(0).tolist() == [0, 1]


@pytest.mark.parametrize("model", ["similarity", "homography"])
def test_planar_maps_are_averaged_too(model):
    assert (
        transfer_error(
            tiepoint.match(SMALL, MOVED, method="net+sift", ensemble="variance", model=model), H
        )
        < 0.2
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "net+absent.csv"},
        {"method": "net+surf"},
        {"ensemble": "agree"},
        {"device": "cuda"},
        {"augment": "scale:0"},
        {"augment": "turn:nan"},
        {"augment": [np.eye(2)]},
    ],
)
def test_what_cannot_take_part_is_an_error(options):
    with pytest.raises(tiepoint.InputError):
        tiepoint.match(SMALL, MOVED, **options)


def test_a_file_of_matches_is_a_member(run):
    turned = about_centre(SMALL, 140, 0.9)
    points = np.random.default_rng(0).uniform(50, 190, (300, 2))
    np.savetxt("a+b.txt", np.hstack([points, transform(turned, points) + 0.8]))
    result = tiepoint.match(SMALL, warped(SMALL, turned), method=["orb", "a+b.txt"])
    assert transfer_error(result, turned) < 0.2
    assert result.found_by[:, 1].sum() > 150
    with pytest.raises(tiepoint.InputError, match="outside image 1"):
        tiepoint.match(SMALL, SMALL[:99, :99], method="a+b.txt")


@pytest.mark.parametrize(
    "text",
    [
        "1 2 3 4\n5 6 7 8",
        "\ufeffx0,y0,x1,y1\r\n\r\n1,2,3,4\r\n5, 6, 7, 8\r\n",
        ",x0,y0,x1,y1,by\n0,1,2,3,4,dkm\n1,5,6,7,8,dkm",
        "X1\tY1\tx0\ty0\n3\t4\t1\t2\n7\t8\t5\t6",
    ],
)
def test_match_files_as_people_save_them(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert np.column_stack(read_matches(tmp_path / "m.csv")).tolist() == [
        [1, 2, 3, 4, 1],
        [5, 6, 7, 8, 1],
    ]


@pytest.mark.parametrize(
    "text", ["", "1,2,3,4\n#DIV/0!,2,3,4", "1,5;2;3;4", "1 2 3 4\n1 2 3", "a b c d"]
)
def test_a_doubtful_match_file_is_refused(tmp_path, text):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(tiepoint.InputError, match=r"m\.csv"):
        read_matches(tmp_path / "m.csv")


def test_a_saved_result_is_a_file_of_matches(run, stereo):
    for name in ("m.npz", "m.csv"):
        stereo.save(name)
        assert np.allclose(read_matches(Path(name))[1], stereo.points1, atol=1e-3)
    assert run("match", LEFT, RIGHT, "--method=net+m.csv", "--out=m.csv")[0] == 2


@pytest.mark.parametrize("seed", range(10))
def test_augmented_points_obey_the_augmented_f(seed):
    rng = np.random.default_rng(seed)
    maps = [
        np.linalg.qr(rng.standard_normal((2, 2)))[0]
        @ np.triu(rng.uniform(0.6, 1.5, (2, 2)))
        * [rng.choice([-1, 1]), 1]
        for _ in "01"
    ]
    dots, F, points0 = (
        np.zeros((2, 40, 50), np.uint8),
        random_fundamental(rng),
        rng.uniform(0, 40, (20, 2)),
    )
    dots[:, 9:14, 29:34] = 255
    lines = homogeneous(points0) @ F.T
    points1 = np.cross(lines, rng.standard_normal((20, 3)))
    pair = tiepoint.augment(*dots, maps)
    x0, x1 = homogeneous(transform(pair.A0, points0)), points1 @ pair.A1.T
    assert np.allclose(np.einsum("ni,ij,nj->n", x1, pair.F(F), x0), 0, atol=1e-6)
    for image, A, linear in zip((pair.image0, pair.image1), (pair.A0, pair.A1), maps, strict=True):
        centre = np.average(np.argwhere(image >= 0)[:, ::-1], axis=0, weights=image.ravel())
        assert np.allclose(A[:2, :2], linear)
        assert np.allclose(centre, transform(A, np.array([[31.0, 11]])), atol=0.1)


def test_a_flipped_pair_has_the_flipped_f(stereo):
    pair = tiepoint.augment(LEFT, RIGHT, "flip")
    found = tiepoint.match(pair.image0, pair.image1, model="fundamental")
    assert disagreement(found.F, pair.F(stereo.F), found.size0, found.size1) < 0.05


def test_test_time_augmentation_adds_members():
    result = tiepoint.match(
        SMALL, MOVED, augment=["flip", "turn1:-20", ([[1, 0.2], [0, 1]],) * 2], preset="fast"
    )
    assert result.members == ("preset", "preset/flip", "preset/turn1:-20", "preset/map3")
    assert (result.found_by.sum(0) > 100).all()
    assert transfer_error(result, H) < 0.1
