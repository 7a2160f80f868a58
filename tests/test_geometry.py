"""Estimation from synthetic correspondences."""

import cv2
import numpy as np
import pytest
from scenes import matches_of, pose_error

from tiepoint import Camera
from tiepoint.core.transforms import affine, homogeneous, transform, turn
from tiepoint.geometry.estimate import Problem, estimate

SIZE = (800, 600)
PINHOLE = Camera(700, 710, 400, 300)
LENSES = [
    PINHOLE,
    Camera(700, 710, 400, 300, (-0.2, 0.05)),
    Camera(700, 710, 400, 300, (-0.2, 0.05, 0.002, -0.001, 0.01)),
    Camera(500, 500, 400, 300, (0.05, -0.02, 0.01, 0), "fisheye"),
]
MAPS = {
    "similarity": affine(1.2 * turn(0.7), np.array([40, -90])),
    "affine": affine(turn(0.3) * [1.2, 0.8], np.array([40, -20])),
    "homography": np.array([[1, 0.1, 10], [-0.1, 0.9, 30], [3e-4, 1e-4, 1]]),
}
seeded = pytest.mark.parametrize("seed", range(3))


def spoiled(points0, points1, rng):
    """With noise, and a third of the matches wrong."""
    points1 = points1 + rng.normal(0, 0.3, points1.shape)
    points1[::3] = rng.permutation(points1[::3])
    return matches_of(points0, points1)


def two_views(seed, camera=PINHOLE, relief=1.5, baseline=1.0):
    rng = np.random.default_rng(seed)
    R, t = cv2.Rodrigues(rng.normal(0, 0.1, 3))[0], baseline * rng.normal([1, 0, 0], 0.2)
    X = rng.uniform(-1, 1, (300, 3)) * [2, 1.5, relief] + [0, 0, 6]
    ideal = [(P @ camera.K.T)[:, :2] / P[:, 2:] for P in (X, X @ R.T + t)]
    return spoiled(*map(camera.distort, ideal), rng), ideal, R, t


@seeded
@pytest.mark.parametrize("camera", LENSES)
def test_pose(camera, seed):
    matches, _, R, t = two_views(seed, camera)
    found = estimate(matches, Problem("auto", SIZE, SIZE, camera, camera))
    assert (found.case, found.fit.model.name) == ("general", "essential")
    assert pose_error(found.fit.model, R, t) < 1
    assert found.fit.inliers[1::3].mean() > 0.95


@seeded
def test_fundamental(seed):
    matches, (ideal0, ideal1), _, _ = two_views(seed)
    model = estimate(matches, Problem("auto", SIZE, SIZE)).fit.model
    lines = homogeneous(ideal0) @ model.matrix.T
    assert model.name == "fundamental"
    assert np.abs((lines * homogeneous(ideal1)).sum(1) / np.hypot(*lines.T[:2])).mean() < 0.12
    assert np.linalg.matrix_rank(model.core, 1e-9) == 2


@seeded
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("asked", [True, False])
def test_planar_maps_are_fitted_and_told_apart(name, asked, seed):
    rng = np.random.default_rng(seed)
    points = rng.random((300, 2)) * SIZE
    true = transform(MAPS[name], points)
    found = estimate(spoiled(points, true, rng), Problem(name if asked else "auto", SIZE, SIZE))
    assert (found.case, found.fit.model.name) == ("planar", name)
    assert np.abs(transform(found.fit.model.matrix, points) - true).mean() < 0.1


@seeded
def test_rotation_only_has_no_translation(seed):
    matches, _, R, _ = two_views(seed, baseline=0)
    found = estimate(matches, Problem("essential", SIZE, SIZE, PINHOLE, PINHOLE))
    assert (found.case, found.fit.model.name) == ("rotation", "rotation")
    assert np.abs(found.plane.core - R).max() < 1e-3


@seeded
def test_a_plane_gives_no_fundamental_matrix(seed):
    found = estimate(two_views(seed, relief=0)[0], Problem("fundamental", SIZE, SIZE))
    assert (found.case, found.fit.model.name) == ("planar", "homography")


@pytest.mark.parametrize("model", ["auto", "similarity", "affine", "homography", "essential"])
def test_coincident_points_give_no_geometry(model):
    same = matches_of(np.full((30, 2), 5), np.full((30, 2), 9))
    assert estimate(same, Problem(model, SIZE, SIZE, PINHOLE, PINHOLE)) is None


@pytest.mark.parametrize("camera", LENSES)
def test_undistort_inverts_distort(camera):
    points = np.random.default_rng(0).random((100, 2)) * SIZE
    assert np.abs(camera.undistort(camera.distort(points)) - points).max() < 1e-3
