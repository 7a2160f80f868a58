"""Noise, rotation, scale, tilt, size and overlays, all under default settings."""

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
from scenes import (
    STEREO,
    about_centre,
    grey,
    noisy,
    picture,
    resized,
    stereo_error,
    transfer_error,
    warped,
)

import tiepoint
from tiepoint.core.transforms import affine
from tiepoint.pipeline.views import standard_view

NOISES = [
    ("gaussian", 0.15),
    ("saltpepper", 0.1),
    ("speckle", 0.25),
    ("photon", 0.1),
    ("correlated", 0.08),
    ("stripes", 0.08),
]


@pytest.fixture(scope="module")
def astronaut():
    return tiepoint.extract(picture("astronaut"))


@pytest.mark.parametrize("degrees", range(0, 360, 15))
def test_any_rotation(astronaut, degrees):
    H = about_centre(picture("astronaut"), degrees)
    assert transfer_error(tiepoint.match(astronaut, warped(picture("astronaut"), H)), H) < 0.1


@pytest.mark.parametrize("zoom", [2, 4, 8])
@pytest.mark.parametrize("degrees", [0, 130])
def test_an_enlarged_crop_is_found_in_either_order(zoom, degrees):
    whole = picture("left")
    H = about_centre(whole, degrees, zoom, (20 * zoom, 15 * zoom))
    crop = warped(whole, H)
    assert transfer_error(tiepoint.match(whole, crop), H) < 0.3 * zoom
    assert transfer_error(tiepoint.match(crop, whole), np.linalg.inv(H)) < 0.3


def test_a_strong_tilt():
    first = picture("left")
    H = (
        about_centre(first, 70)
        @ affine(np.diag([1, 0.25]), np.array([0, 190]))
        @ about_centre(first, 30)
    )
    second = warped(cv2.GaussianBlur(first, (0, 0), 1), H)
    assert transfer_error(tiepoint.match(first, second, preset="best"), H) < 0.5


def test_reversed_contrast():
    H = about_centre(grey("left"), 20, 1.1)
    assert transfer_error(tiepoint.match(grey("left"), 255 - warped(grey("left"), H)), H) < 0.2


@pytest.mark.parametrize(("kind", "level"), NOISES)
def test_noise_is_named_measured_and_survived(kind, level):
    H = about_centre(grey("left"), 25, 1.15)
    pair = noisy(grey("left"), kind, level), noisy(warped(grey("left"), H), kind, level, 1)
    result = tiepoint.match(*pair)
    assert transfer_error(result, H) < 0.4
    assert result.noise0.kind == kind
    assert result.noise0.level == pytest.approx(level, rel=0.35)


@pytest.mark.parametrize("name", ["left", "astronaut", "camera", "hubble", "page"])
def test_clean_pictures_have_no_noise(name):
    assert tiepoint.extract(picture(name)).noise.kind == "none"


def test_pose_under_heavy_noise():
    pair = noisy(picture("left"), "gaussian", 0.3), noisy(picture("right"), "gaussian", 0.3, 1)
    assert stereo_error(tiepoint.match(*pair, **STEREO)) < 5


def test_large_images_keep_the_accuracy_of_their_pixels():
    grain = np.random.default_rng(0).integers(40, size=(3000, 4000), dtype=np.uint8)
    first = cv2.add(resized(grey("left"), (8000, 6000))[0], resized(grain, (8000, 6000))[0])
    H = affine(np.eye(2), np.array([10.375, -4.625]))
    second = cv2.warpAffine(first, H[:2], (8000, 6000))
    assert transfer_error(tiepoint.match(first, second), H) < 0.05


def stamped(image):
    image = cv2.resize(image, (741, 500), interpolation=cv2.INTER_AREA)
    image[15:105, 630:720] = cv2.resize(grey("camera"), (90, 90), interpolation=cv2.INTER_AREA)
    cv2.rectangle(image, (10, 445), (440, 490), 0, -1)
    cv2.putText(image, "2026-03-14 09:26:53 CAM 5", (20, 478), 0, 0.9, 255, 2, cv2.LINE_AA)
    return cv2.rectangle(image, (0, 0), (740, 499), 255, 9)


@pytest.mark.parametrize("names", [("left", "astronaut"), ("hubble", "right")])
def test_a_shared_logo_and_timestamp_are_no_match(names):
    result = tiepoint.match(*(stamped(grey(name)) for name in names))
    assert not result.ok
    assert "logo" in result.reason


def test_the_scene_moves_under_a_logo():
    H = about_centre(grey("left"), 15, 1.2)
    result = tiepoint.match(stamped(grey("left")), stamped(warped(grey("left"), H)))
    assert transfer_error(result, H) < 0.2


def test_a_fixed_camera_is_accepted():
    first, second = (noisy(grey("left"), "gaussian", 0.01, seed) for seed in (0, 1))
    second[150:350, 100:300] = grey("astronaut")[:200, 100:300]
    assert transfer_error(tiepoint.match(stamped(first), stamped(second)), np.eye(3)) < 0.1


def test_a_logo_in_another_place_is_no_match():
    first, second = grey("left").copy(), grey("astronaut").copy()
    first[20:120, 20:120] = second[300:400, 250:350] = resized(grey("camera"), (100, 100))[0]
    assert not tiepoint.match(first, second)


def test_gaps_in_the_clouds_are_a_match():
    H, clear = about_centre(grey("left"), 5, shift=(20, 9)), np.zeros((500, 741), np.uint8)
    for centre in ((130, 130), (600, 150), (380, 370)):
        cv2.circle(clear, centre, 75, 1, -1)
    cloudy = np.where(clear, warped(grey("left"), H), resized(grey("hubble"), (741, 500))[0])
    assert transfer_error(tiepoint.match(grey("left"), cloudy), H) < 0.2


def test_empty_canvas_costs_no_resolution():
    H = about_centre(grey("left"), 45, shift=(70, 190))
    plain, turned = (
        standard_view(tiepoint.extract(image)).linear[0, 0]
        for image in (grey("left"), warped(grey("left"), H, (880, 880)))
    )
    assert turned == pytest.approx(plain, rel=0.1)


@pytest.mark.parametrize("size", [8, 10])
def test_small_print_is_not_noise(size):
    rng, sheet = np.random.default_rng(size), PIL.Image.new("L", (768, 768), 235)
    for top in range(0, 768, round(2.6 * size)):
        words = "".join(rng.choice(list("etaoinshrdlu  "), 130))
        PIL.ImageDraw.Draw(sheet).text((0, top), words, 30, font_size=2 * size)
    page = np.asarray(sheet.reduce(2))
    H = about_centre(page, 20, 1.2)
    result = tiepoint.match(page, warped(page, H))
    assert transfer_error(result, H) < 0.2
    assert not {result.noise0.kind, result.noise1.kind} & {"saltpepper", "stripes"}


def test_a_scene_that_looks_like_impulses_is_matched():
    dots = (np.random.default_rng(0).random((400, 400)) < 0.02) * np.uint8(255)
    result = tiepoint.match(dots[:360, :360], dots[24:384, 10:370])
    assert result.noise0.kind == "saltpepper"
    assert transfer_error(result, affine(np.eye(2), np.array([-10, -24]))) < 0.1
