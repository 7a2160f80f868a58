from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import DATA, LEFT, RIGHT, matches_of, picture

import tiepoint
from tiepoint.geometry.depth import find_depth, triangulate
from tiepoint.geometry.estimate import Problem, estimate
from tiepoint.geometry.models import Essential

WORLD = np.random.default_rng(0).uniform([-2, -1.5, 5], [2, 1.5, 9], (300, 3))
R, T = cv2.Rodrigues(np.array([0.25, -0.3, 0.1]))[0], np.array([0.8, 0.0, 0.6])


def seen(focals, R=R, t=T):
    cameras = [tiepoint.Camera(f, f, 319.5, 239.5) for f in focals]
    views = (WORLD, WORLD @ R.T + t)
    return cameras, [(x @ c.K.T)[:, :2] / x[:, 2:] for x, c in zip(views, cameras, strict=True)]


def test_triangulation_of_exact_and_impossible_matches():
    model = Essential.from_pose(np.eye(3), np.array([-1.0, 0, 0]), np.eye(3), np.eye(3))
    points0, points1 = (
        np.array([[0, 0], [0, 0], [0, 0.0]]),
        np.array([[-1, 0], [1, 0], [-0.5, 0.02]]),
    )
    points, errors, parallax = triangulate(model, points0, points1)
    assert np.allclose([*points[0], errors[0], parallax[0]], [0, 0, 1, 0, 45])
    assert np.isnan([*points[1], errors[1]]).all()
    assert np.allclose([points[2, 2], errors[2]], [2, 0.01])


@pytest.mark.parametrize(
    ("focals", "exif", "sources"),
    [
        ((600, 600), "", "F F"),
        ((500, 900), "", "F F"),
        ((500, 900), "0", "exif F"),
        ((500, 900), "01", "exif exif"),
    ],
)
def test_focal_lengths_come_from_exif_or_f(focals, exif, sources):
    cameras, ends = seen(focals)
    matches, problem = matches_of(*ends), Problem("fundamental", (640, 480), (640, 480))
    tagged = tuple(
        camera if side in exif else None for side, camera in zip("01", cameras, strict=True)
    )
    depth = find_depth(estimate(matches, problem).fit, matches, problem, tagged)
    assert f"{depth.focal0} {depth.focal1}" == sources
    assert np.allclose([depth.K0[0, 0], depth.K1[0, 0]], focals, rtol=0.01)
    assert np.allclose(depth.points, WORLD, rtol=0.02, atol=0.02)


def test_a_sideways_step_does_not_tell_the_focal_length():
    matches, problem = (
        matches_of(*seen((600, 600), np.eye(3), np.array([1, 0, 0]))[1]),
        Problem("fundamental", (640, 480), (640, 480)),
    )
    depth = find_depth(estimate(matches, problem).fit, matches, problem, (None, None))
    assert (depth.focal0, depth.focal1) == ("assumed", "assumed")
    assert np.ptp(depth.points[:, 2] / WORLD[:, 2]) < 0.01


def test_the_motorcycles_depth(stereo):
    x, y = np.rint(stereo.points0).astype(int).T
    disparity = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"))[y, x] / 32
    ratios = (stereo.depth.points[:, 2] * (disparity + 342.279 - 311.193))[disparity > 0]
    assert np.nanmedian(np.abs(ratios / np.nanmedian(ratios) - 1)) < 0.02
    assert np.nanmedian(stereo.depth.errors) < 0.2
    assert stereo.depth.focal0 == "camera"


def test_the_cloud_has_the_points_and_their_colours(run, stereo):
    tiepoint.save_cloud("a.ply", stereo, LEFT)
    header, _, body = Path("a.ply").read_bytes().partition(b"end_header\n")
    vertices = np.frombuffer(body, [("place", "<f4", 3), ("colour", "u1", 3), ("rest", "<f4", 2)])
    x, y = np.rint(stereo.points0).astype(int).T
    assert f"element vertex {len(x)}\n".encode() in header
    assert np.allclose(vertices["place"], stereo.depth.points)
    assert np.array_equal(vertices["colour"], picture("left")[y, x])
    status, out, _ = run("match", LEFT, RIGHT, "--cloud=b.ply")
    assert status == 0
    assert "assumed" in out
    assert b"assumed" in Path("b.ply").read_bytes()


def test_a_flat_pair_has_no_cloud(run):
    status, _, err = run("match", LEFT, LEFT, "--cloud=a.ply")
    assert (status, "no depth" in err, Path("a.ply").exists()) == (2, True, False)


def test_a_result_of_the_first_release_opens():
    result = tiepoint.load(DATA / "result_0.1.0.npz")
    with np.load(DATA / "result_0.1.0.npz") as stored:
        assert np.array_equal(result.points1, stored["points1"])
        assert np.array_equal(result.F, stored["F"])
    assert (result.ok, result.depth, result.members, result.found_by) == (True, None, (), None)
