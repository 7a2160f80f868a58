"""Look-alikes, mirror images and doubtful cameras give the right answer or none."""

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import (
    DATA,
    STEREO,
    about_centre,
    grey,
    picture,
    pose_error,
    resized,
    transfer_error,
    warped,
)
from views import CAMERA, SIDE, photograph

import tiepoint
from tiepoint import Camera
from tiepoint.core.transforms import affine, transform
from tiepoint.training import lookalikes


def true_share(result, H):
    return np.mean(np.hypot(*(transform(H, result.points0) - result.points1).T) < 3)


@pytest.mark.parametrize("seed", range(9000, 9003))
def test_another_page_in_the_same_font_is_no_match(seed):
    page = lookalikes.page_maker(np.random.default_rng(seed))
    first = page()
    H = about_centre(first, 3, 0.97)
    assert not tiepoint.match(first, page())
    assert transfer_error(tiepoint.match(first, warped(first, H)), H) < 0.3


@pytest.mark.parametrize("seed", range(9000, 9004))
def test_a_repeating_pattern_is_right_or_refused(seed):
    pattern = lookalikes.grid(grey("astronaut"), np.random.default_rng(seed))
    H = about_centre(pattern, 10, 0.9, (7, 4))
    result = tiepoint.match(pattern, warped(pattern, H))
    assert not result.ok or true_share(result, H) > 0.95


def test_an_endless_pattern_is_refused_because_it_repeats():
    tiles = np.tile(resized(grey("camera"), (90, 90))[0], (7, 9))
    result = tiepoint.match(tiles[:480, :640], tiles[30:510, 50:690])
    assert not result.ok
    assert "repeats" in result.reason


@pytest.mark.parametrize("seed", range(9000, 9006))
def test_watermarks_axes_and_logos_make_no_match(seed):
    draw = lookalikes.overlay_maker(grey("camera"), np.random.default_rng(seed))
    assert not tiepoint.match(draw(grey("left")), draw(grey("astronaut")))


@pytest.mark.parametrize(("zoom", "cut"), [(1, 0), (1, 20), (0.25, 0), (0.5, 0)])
def test_a_copy_that_stays_in_place_is_the_scene_and_no_overlay(zoom, cut):
    image = resized(grey("left"), (1480, 1000))[0]
    small, H = resized(image, (round(1480 * zoom), round(1000 * zoom)))
    result = tiepoint.match(image, small[cut:, cut:])
    assert transfer_error(result, affine(np.eye(2), np.array([-cut, -cut])) @ H) < 0.1


@pytest.mark.parametrize("strip", [25, 45])
def test_tiles_that_share_a_narrow_strip_match(strip):
    image = resized(picture("left"), (1000, 675))[0]
    result = tiepoint.match(image[:500, :500], image[7:507, 500 - strip : 1000 - strip])
    assert transfer_error(result, affine(np.eye(2), np.array([strip - 500, -7]))) < 0.5


@pytest.mark.parametrize(("name", "degrees"), [("left", 0), ("astronaut", 70), ("camera", 200)])
def test_a_mirror_image_matches_as_one(name, degrees):
    image = picture(name)
    H = about_centre(image, degrees) @ affine(np.diag([-1, 1]), np.array([image.shape[1] - 1, 0]))
    result = tiepoint.match(image, warped(image, H))
    assert result.mirrored
    assert transfer_error(result, H) < 0.1
    assert np.linalg.det(result.H) < 0
    assert true_share(result, H) > 0.99


def test_a_mirrored_view_of_a_3d_scene_has_tie_points_and_no_pose():
    result = tiepoint.match(picture("left"), picture("right")[:, ::-1], **STEREO)
    assert result.ok
    assert result.mirrored
    assert (result.R, result.t, result.depth) == (None, None, None)
    assert np.mean(np.abs(result.points0[:, 1] - result.points1[:, 1]) < 1) > 0.97


def test_a_scene_that_has_bent_has_tie_points_and_no_geometry():
    image = grey("left")
    bends = np.random.default_rng(0).normal(0, 10, (4, 5, 2)).astype(np.float32)
    bends = cv2.resize(bends, image.shape[::-1], interpolation=cv2.INTER_CUBIC)
    source = bends + np.dstack(np.indices(image.shape, np.float32)[::-1])
    result = tiepoint.match(cv2.remap(image, source, None, cv2.INTER_CUBIC), image, max_points=3000)
    x, y = np.rint(result.points0).astype(int).T
    misses = np.hypot(*(result.points0 + bends[y, x] - result.points1).T)
    assert (result.ok, result.case, result.model, result.F) == (True, "deformed", None, None)
    assert 2500 < len(misses) <= 3000
    assert np.mean(misses < 1) > 0.98


@pytest.fixture(scope="module")
def arc(tmp_path_factory):
    """Two views of a relief, and the motion between them."""
    folder = tmp_path_factory.mktemp("arc")
    (R0, t0), (R1, t1) = photograph(folder, ["0.png", "1.png"]).values()
    images = [np.asarray(PIL.Image.open(folder / f"{k}.png")) for k in (0, 1)]
    return images, R1 @ R0.T, t1 - R1 @ R0.T @ t0


def test_true_cameras_are_believed_even_off_centre(arc):
    (first, second), R, t = arc
    cropped = Camera(600, 600, CAMERA.cx - 150, CAMERA.cy - 120)
    result = tiepoint.match(first, second[120:, 150:], camera0=CAMERA, camera1=cropped)
    assert pose_error(result, R, t) < 1


@pytest.mark.parametrize("factor", [0.3, 4])
def test_a_focal_length_in_exif_that_the_points_contradict_gives_no_pose(arc, tmp_path, factor):
    for k, image in enumerate(arc[0]):
        exif = PIL.Image.Exif()
        exif.get_ifd(0x8769)[0xA405] = round(factor * 600 * np.hypot(36, 24) / np.hypot(SIDE, SIDE))
        PIL.Image.fromarray(image).save(tmp_path / f"{k}.jpg", exif=exif, quality=95)
    result = tiepoint.match(tmp_path / "0.jpg", tmp_path / "1.jpg", model="essential")
    assert result.R is None
    assert "focal length" in result.reason
    assert len(result.points0) > 100


def test_a_tiny_baseline_gives_the_rotation_alone():
    """The stereo pair's baseline, shrunk until its parallax is under a pixel."""
    disparity = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"), np.float32) / 32
    y, x = np.indices(disparity.shape, np.float32)
    moved = cv2.remap(grey("left"), x + disparity / 40, y, cv2.INTER_CUBIC)
    camera, R = STEREO["camera0"], cv2.Rodrigues(np.array([0.01, 0.03, 0.02]))[0]
    second = warped(moved, camera.K @ R @ np.linalg.inv(camera.K))
    result = tiepoint.match(grey("left"), second, camera0=camera, camera1=camera)
    assert result.ok
    assert result.t is None
    assert np.degrees(np.linalg.norm(cv2.Rodrigues(result.R.T @ R)[0])) < 0.15
