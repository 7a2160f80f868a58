"""The minimal solvers on exact samples, and RANSAC on spoiled matches."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import matches_of, pose_error

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, cross_matrix, transform, turn
from tiepoint.geometry import ransac, solvers
from tiepoint.geometry.models import Planar
from tiepoint.geometry.polish import polish

K = np.array([[700.0, 0, 400], [0, 700, 300], [0, 0, 1]])
MOTIONS = {
    "any": lambda rng: (rng.normal(0, 0.2, 3), rng.normal(size=3)),
    "sideways": lambda rng: (np.zeros(3), np.array([1.0, 0, 0])),
    "forward": lambda rng: (np.zeros(3), np.array([0, 0, -1.0])),
}


def scene(rng, count, motion="any", relief=2.0):
    """Rays of `count` points in two cameras, and R and t."""
    vector, t = MOTIONS[motion](rng)
    R, t = cv2.Rodrigues(vector)[0], t / np.linalg.norm(t)
    X = rng.uniform(-1, 1, (count, 3)) * [2, 2, relief] + [0, 0, 5]
    return *(P / P[:, 2:] for P in (X, X @ R.T + t)), R, t


def test_real_roots_are_those_of_numpy():
    polynomials = np.random.default_rng(0).normal(size=(200, 11))
    for polynomial, found in zip(polynomials, solvers.real_roots(polynomials), strict=True):
        roots = np.roots(polynomial[::-1])
        assert found[np.isfinite(found)] == pytest.approx(np.sort(roots[roots.imag == 0].real))


@pytest.mark.parametrize(("motion", "relief"), [*((m, 2) for m in MOTIONS), ("any", 0)])
def test_five_points_give_the_pose(motion, relief):
    rng, errors = np.random.default_rng(0), []
    for _ in range(200):
        x0, x1, R, t = scene(rng, 5, motion, relief)
        _, rotations, shifts = solvers.five_point(x0[None], x1[None])
        off = np.abs(rotations - R).max((1, 2)) + np.abs(shifts - t).max(1)
        errors.append(off.min(initial=1))
    assert np.quantile(errors, 0.95) < 1e-4


@pytest.mark.parametrize("motion", MOTIONS)
def test_seven_points_give_the_fundamental_matrix(motion):
    rng = np.random.default_rng(0)
    for _ in range(100):
        x0, x1, R, t = scene(rng, 7, motion)
        F, epipoles = solvers.seven_point(x0[None], x1[None])
        # The two signs are tied, so their product is that of the truth.
        F /= np.linalg.norm(F, axis=(1, 2), keepdims=True)
        found = np.einsum("mij,mk->mijk", F, epipoles)
        true = np.multiply.outer(cross_matrix(t) @ R / np.sqrt(2), t)
        assert np.abs(found - true).max((1, 2, 3)).min() < 1e-5


@pytest.mark.parametrize(
    ("size", "H"),
    [
        (2, affine(1.3 * turn(2), np.array([0.2, -1]))),
        (3, affine(turn(0.4) * [-1.2, 0.7], np.array([0.2, -1]))),
        (4, np.array([[1, 0.2, 0.1], [-0.1, 0.8, 0.3], [0.2, 0.1, 1]])),
        (4, np.array([[-1, 0.2, 0.1], [0.1, 0.8, 0.3], [0.2, 0.1, 1]])),
    ],
)
def test_planar_maps(size, H):
    x0 = np.random.default_rng(0).uniform(-1, 1, (50, size, 3))
    x0[..., 2] = 1
    x1 = x0 @ H.T
    found = solvers.planar_maps(x0, x1 / x1[..., 2:])
    assert len(found) == 50
    assert np.abs(found - H / np.linalg.norm(H)).max() < 1e-8


def test_a_folded_quadrilateral_gives_no_homography():
    square = np.array([[[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1.0]]])
    assert not len(solvers.planar_maps(square, square[:, [0, 1, 3, 2]]))


def moving_body(rng, count, relief=2.0):
    """Noisy matches of one rigid motion, and its R and t."""
    x0, x1, R, t = scene(rng, count, relief=relief)
    noise = rng.normal(0, 0.3, (count, 2))
    return matches_of((x0 @ K.T)[:, :2], (x1 @ K.T)[:, :2] + noise), R, t


def clutter(rng, count):
    return matches_of(*rng.uniform(0, 700, (2, count, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_a_pose_is_found_among_as_many_wrong_matches(seed):
    rng = np.random.default_rng(seed)
    body, R, t = moving_body(rng, 400)
    matches = Matches.join([clutter(rng, 400), body])
    found, again = (ransac.guess_essential(matches, K, K, seed) for _ in range(2))
    assert pose_error(found, R, t) < 1
    assert np.array_equal(found.core, again.core)
    assert (ransac.guess_fundamental(matches, seed).errors(body) < 3).mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_rivals_come_in_order_and_weights_decide_it(seed):
    rng = np.random.default_rng(seed)
    (large, *pose0), (small, *pose1) = moving_body(rng, 300), moving_body(rng, 120)
    matches = Matches.join([large, small, clutter(rng, 30)])
    first, second = ransac.guess_essentials(matches, K, K, seed, 2)
    assert max(pose_error(first, *pose0), pose_error(second, *pose1)) < 2
    first, second = ransac.guess_fundamentals(matches, seed, 2)
    assert min((first.errors(large) < 3).mean(), (second.errors(small) < 3).mean()) > 0.85

    weights = np.repeat([0.1, 1, 1], [300, 120, 30])
    assert pose_error(ransac.guess_essential(matches, K, K, seed, weights=weights), *pose1) < 2
    assert (ransac.guess_fundamental(matches, seed, weights).errors(small) < 3).mean() > 0.85


def test_each_match_is_scored_by_its_own_covariance():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 700, (100, 2))
    along = np.column_stack([rng.normal(0, 2, 60), np.zeros(60)])
    edges = matches_of(points[:60], points[:60] + along + [30, 0])
    corners = matches_of(points[60:], points[60:] + np.array([0, 50]))
    for variances, shift in (([25, 0.5], [30, 0]), ([0.1, 25.4], [0, 50])):
        edges = replace(edges, covariances=np.tile(np.diag(variances), (60, 1, 1)))
        H = ransac.guess_planar("similarity", Matches.join([edges, corners]), 0).matrix
        assert transform(H, np.array([[350.0, 350]]))[0] - 350 == pytest.approx(shift, abs=4)


def test_points_behind_the_cameras_do_not_vote():
    rng = np.random.default_rng(0)
    x0, x1, R, t = scene(rng, 100)
    X = rng.uniform(-1, 1, (140, 3)) * 2 + [0, 0, 5]
    X[::2] *= -1  # these fit one E, but only half of them at a time fit one pose
    seen = [transform(K, P[:, :2] / P[:, 2:]) for P in (x0, x1, X, X + np.array([0, 1, 0]))]
    matches = Matches.join([matches_of(*seen[:2]), matches_of(*seen[2:])])
    assert pose_error(ransac.guess_essential(matches, K, K, 0), R, t) < 1


@pytest.mark.parametrize("name", ["affine", "homography"])
def test_a_mirror_image_does_not_hide_a_proper_map(name):
    points, H = np.random.default_rng(0).uniform(0, 700, (100, 2)), affine(turn(0.3))
    there = np.vstack([points[:60] * [-1, 1], transform(H, points[60:])])
    found = ransac.guess_planar(name, matches_of(points, there), 0).matrix
    assert np.abs(transform(found, points) - transform(H, points)).max() < 0.5


def test_polish_follows_the_weights():
    points = np.random.default_rng(0).uniform(0, 700, (100, 2))
    matches = matches_of(points, points + np.repeat([[0.0, 0], [1, 0]], 50, axis=0), sigma=4)
    start = Planar.of("translation", affine(np.eye(2), 2.0), matches)
    found = polish(start, replace(matches, reliabilities=np.repeat([50.0, 150], 50))).model
    assert found.matrix[:2, 2] == pytest.approx([0.75, 0], abs=0.05)


@pytest.mark.parametrize("count", [0, 3, 30])
def test_too_few_or_coincident_matches_give_nothing(count):
    same = matches_of(np.full((count, 2), 5), np.full((count, 2), 9))
    assert ransac.guess_planar("homography", same, 0) is None
    assert len(ransac.guess_fundamentals(same, 0, 2)) <= (count > 7)
    assert len(ransac.guess_essentials(same[:4], K, K, 0, 2)) == 0
