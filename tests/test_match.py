"""The public call, on pictures whose truth is known."""

import socket

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import (
    DATA,
    LEFT,
    RIGHT,
    STEREO,
    about_centre,
    grey,
    picture,
    resized,
    size_of,
    stereo_error,
    transfer_error,
    warped,
)

import tiepoint
from tiepoint.core.transforms import affine, transform
from tiepoint.core.weights import SHIPPED_WEIGHTS


def test_stereo_pose_and_true_disparity(stereo):
    assert (stereo.model, stereo.case) == ("essential", "general")
    assert stereo_error(stereo) < 1
    x, y = np.rint(stereo.points0).astype(int).T
    true = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"))[y, x] / 32
    errors = np.abs(stereo.points0[:, 0] - stereo.points1[:, 0] - true)[true > 0]
    assert len(errors) > 300
    assert np.median(errors) < 0.3


def test_swapping_the_images_inverts_the_pose(stereo):
    swapped = tiepoint.match(RIGHT, LEFT, camera0=STEREO["camera1"], camera1=STEREO["camera0"])
    assert np.abs(swapped.R @ stereo.R - np.eye(3)).max() < 0.003
    assert swapped.t @ stereo.t < -0.999


def test_without_cameras_a_3d_scene_gives_f():
    result = tiepoint.match(LEFT, RIGHT)
    assert (result.model, result.H, result.R, result.t) == ("fundamental", None, None, None)
    assert np.median(np.abs(result.points0[:, 1] - result.points1[:, 1])) < 0.2


@pytest.mark.parametrize("threads", [1, 4])
def test_the_thread_count_changes_nothing(stereo, threads):
    before = cv2.getNumThreads()
    cv2.setNumThreads(threads)
    try:
        assert tiepoint.match(LEFT, RIGHT, **STEREO).to_json() == stereo.to_json()
    finally:
        cv2.setNumThreads(before)


def test_extracted_images_give_the_same_result_again_and_again(stereo):
    keys = tiepoint.extract(LEFT), tiepoint.extract(picture("right"))
    for _ in range(2):
        assert tiepoint.match(*keys, **STEREO).to_json() == stereo.to_json()


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in ("sift", "rootsift", "orb", "sift+net")]
    + [{"filter": name} for name in ("none", "ratio", "adalam", "learned")]
    + [{"preset": name} for name in ("fast", "best")],
    ids=str,
)
def test_every_option_finds_the_pose(options):
    assert stereo_error(tiepoint.match(LEFT, RIGHT, **STEREO, **options)) < 1.5


def test_a_function_is_a_method():
    def flow(first, second):
        points = cv2.goodFeaturesToTrack(first, 300, 0.02, 8)
        moved, found, _ = cv2.calcOpticalFlowPyrLK(
            first, cv2.resize(second, size_of(first)), points, None
        )
        return points[found == 1], moved[found == 1]

    H = about_centre(grey("left"), 2, shift=(4, 3))
    result = tiepoint.match(grey("left"), warped(grey("left"), H), method=flow)
    assert transfer_error(result, H) < 0.1


@pytest.mark.parametrize("method", ["net", "spot", "sift", "rootsift", "orb"])
@pytest.mark.parametrize("change", ["odd size", "half turn", "zoom"])
def test_points_are_in_original_pixels_without_bias(method, change):
    first = picture("left")[:479, :641]
    if change == "half turn":
        second, H = first[::-1, ::-1], about_centre(first, 180)
    else:
        second, H = resized(first, (1282, 958) if change == "zoom" else (533, 411))
    result = tiepoint.match(first, second, method=method)
    assert result.ok
    assert np.abs((result.points1 - transform(H, result.points0)).mean(0)).max() < 0.05


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (17, 2000), (2000, 17), (40, 40), (641, 479)])
def test_any_size_gives_a_result_or_a_reason(size):
    image = resized(picture("left"), size)[0]
    for other in (image, picture("camera")):
        result = tiepoint.match(image, other)
        assert result.reason
        assert not result.ok or (other is image and np.allclose(result.H, np.eye(3), atol=0.01))


def blanks():
    dot = np.zeros((300, 400), np.uint8)
    dot[149:152, 199:202] = 255
    noise = np.random.default_rng(0).integers(256, size=(2, 300, 400), dtype=np.uint8)
    return [(dot * 0, dot * 0), (dot * 0 + 128,) * 2, (dot, dot), noise, (dot * 0, grey("left"))]


@pytest.mark.parametrize("pair", blanks(), ids=["black", "grey", "dot", "noise", "one blank"])
def test_empty_pictures_do_not_match(pair):
    result = tiepoint.match(*pair)
    assert not result
    assert result.reason
    assert result.H is result.F is result.model is None
    assert result.points0.shape == result.points1.shape == (0, 2)


@pytest.mark.parametrize(
    "names", [("left", "astronaut"), ("camera", "astronaut"), ("hubble", "right"), ("page", "left")]
)
@pytest.mark.parametrize("model", ["auto", "homography"])
def test_unrelated_photos_are_rejected(names, model):
    result = tiepoint.match(*map(picture, names), model=model)
    assert not result.ok
    assert result.confidence < 0.3


def test_a_mask_applies_before_the_best_points_are_chosen():
    first = picture("left")
    H, mask = about_centre(first, 10), np.zeros(first.shape[:2], bool)
    mask[150:310, 250:480] = True
    result = tiepoint.match(first, warped(first, H), mask0=mask, model="similarity")
    assert transfer_error(result, H) < 0.3
    assert len(result.points0) > 150
    points = result.candidates.points0
    assert (points > [253, 153]).all()
    assert (points < [476, 306]).all()


def test_a_shared_mask_is_nothing_to_match():
    mask = np.kron(np.random.default_rng(0).random((10, 10)) > 0.4, np.ones((50, 50)))
    first, second = (grey(name)[:500, :500] for name in ("astronaut", "camera"))
    assert not tiepoint.match(first, second, mask0=mask, mask1=mask)
    assert "masked" in tiepoint.match(first, first, mask0=0 * mask).reason


def test_identical_images_are_named():
    result = tiepoint.match(LEFT, LEFT, camera0=STEREO["camera0"], camera1=STEREO["camera0"])
    assert (result.case, result.F, result.E, result.t) == ("identical", None, None, None)
    assert np.allclose(result.H, np.eye(3), atol=1e-3)


def test_rotation_only_is_named():
    camera, R = STEREO["camera0"], cv2.Rodrigues(np.array([0.03, -0.1, 0.2]))[0]
    second = warped(picture("left"), camera.K @ R @ np.linalg.inv(camera.K))
    result = tiepoint.match(LEFT, second, model="essential", camera0=camera, camera1=camera)
    assert (result.case, result.F, result.t) == ("rotation", None, None)
    assert np.abs(result.R - R).max() < 3e-4


@pytest.mark.parametrize("model", ["auto", "fundamental"])
def test_one_plane_is_named(model):
    H = np.array([[0.9, 0.1, 10], [-0.05, 1, 20], [2e-4, -1e-4, 1]])
    result = tiepoint.match(LEFT, warped(picture("left"), H), model=model)
    assert (result.case, result.model, result.F) == ("planar", "homography", None)
    assert transfer_error(result, H) < 0.1


def test_deep_and_float_data_are_stretched_over_valid_pixels():
    narrow = grey("left").astype(np.uint16) + 30_000
    holed = grey("left")[20:, 30:] * 1e-7 - 3.0
    holed[100:200, 100:300] = np.nan
    result = tiepoint.match(narrow, holed)
    assert transfer_error(result, affine(np.eye(2), np.array([-30, -20]))) < 0.05
    assert not ((result.points1 > 99) & (result.points1 < [300, 200])).all(1).any()


def test_no_network_is_needed(monkeypatch):
    monkeypatch.delattr(socket, "socket")
    assert tiepoint.match(LEFT, RIGHT).ok


def test_damaged_weights_are_an_error(tmp_path):
    (tmp_path / "network.onnx").write_bytes((SHIPPED_WEIGHTS / "network.onnx").read_bytes()[:9999])
    with pytest.raises(tiepoint.InputError, match="damaged"):
        tiepoint.match(LEFT, RIGHT, weights=tmp_path)


@pytest.mark.parametrize("option", ["model", "preset", "method", "filter", "seed"])
def test_bad_options_are_named(option):
    with pytest.raises(tiepoint.InputError, match=option):
        tiepoint.match(LEFT, RIGHT, **{option: "nonsense"})


def test_only_the_order_of_a_functions_scores_matters():
    def scored(gain, offset):
        def method(first, second):
            found = [cv2.SIFT_create(400).detectAndCompute(view, None) for view in (first, second)]
            pairs = cv2.BFMatcher(crossCheck=True).match(found[0][1], found[1][1])
            return (
                [found[0][0][pair.queryIdx].pt for pair in pairs],
                [found[1][0][pair.trainIdx].pt for pair in pairs],
                [offset + gain / pair.distance for pair in pairs],
            )

        return tiepoint.match(LEFT, RIGHT, method=method, preset="fast")

    small, large = scored(2.0**-10, 0), scored(2.0**20, -1000)
    assert small.ok
    assert small.confidence == large.confidence
    assert np.array_equal(small.points1, large.points1)
