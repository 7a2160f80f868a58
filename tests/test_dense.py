"""Dense matching against true flow and depth, and its kernels against slow references."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import DATA, LEFT, RIGHT, STEREO, about_centre, grey, noisy, picture, warped

import tiepoint
from tiepoint.core.result import load
from tiepoint.dense import field, planes, sweep
from tiepoint.dense.guide import Window
from tiepoint.training.layers import layered

PHOTOS = [picture("left"), picture("astronaut"), picture("right")[::-1].copy()]
SIDEWAYS, FORWARD = (0.08, 0.01, 0), (0.01, 0, -0.15)


def scene_of(t, layers=8):
    return layered(PHOTOS, np.random.default_rng(1), t, (320, 240), layers)


def pixels_of(image):
    return Window(0, image.shape[:2]).pixels


def right_within(result, flow, limit=1):
    assert result.ok, result.reason
    assert result.flow.dtype == result.certainty.dtype == np.float32
    assert np.isfinite(result.flow).all()
    assert 0 <= result.certainty.min() <= result.certainty.max() <= 1
    return np.linalg.norm(result.flow - flow, axis=2) < limit


@pytest.fixture(scope="module")
def motorcycle():
    return tiepoint.match(LEFT, RIGHT, dense=True, **STEREO)


@pytest.fixture(scope="module")
def disparity():
    stored = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"))
    return np.where(stored, stored / 32, np.nan)


def test_a_stereo_pair_gives_its_disparity_and_depth(motorcycle, disparity):
    known = np.isfinite(disparity)
    right = right_within(motorcycle, np.dstack([-disparity, 0 * disparity]))[known]
    sure = motorcycle.certainty[known] > 0.8
    assert right.mean() > 0.86
    assert sure.mean() > 0.6
    assert right[sure].mean() > 0.96
    errors = motorcycle.depth_map * (disparity + 342.279 - 311.193) / 994.978 - 1
    assert np.isfinite(errors).mean() > 0.7
    assert np.nanmedian(np.abs(errors)) < 0.05
    assert np.isnan(motorcycle.depth_map[motorcycle.certainty < 0.5]).all()


@pytest.mark.parametrize("t", [SIDEWAYS, FORWARD, (0, 0.06, 0.1)])
def test_any_motion_gives_flow_depth_and_occlusions(t):
    scene = scene_of(t, 24)  # with fewer, nearly all tie points lie on the background
    result = tiepoint.match(*scene.images, dense=True, camera0=scene.K, camera1=scene.K)
    right = right_within(result, scene.flow)
    assert right[scene.visible].mean() > 0.9
    assert (right & scene.visible)[result.certainty > 0.8].mean() > 0.97
    assert result.certainty[~scene.visible].mean() < 0.3
    errors = result.depth_map * np.linalg.norm(t) / scene.depths - 1
    assert np.isfinite(errors[scene.visible]).mean() > 0.7
    assert np.nanmedian(np.abs(errors)) < 0.04


@pytest.mark.parametrize(("degrees", "zoom"), [(130, 1), (-70, 0.5), (20, 1.8)])
def test_the_second_view_may_be_turned_and_zoomed(degrees, zoom):
    scene = scene_of(SIDEWAYS)
    H, grid = about_centre(scene.visible, degrees, zoom), pixels_of(scene.visible)
    there = cv2.perspectiveTransform(grid + scene.flow, H)
    inside = ((there > 0) & (there < (319, 239))).all(2)
    second = cv2.GaussianBlur(scene.images[1], (0, 0), 0.7) if zoom < 1 else scene.images[1]
    result = tiepoint.match(scene.images[0], warped(second, H), dense=True)
    assert right_within(result, there - grid)[scene.visible & inside].mean() > 0.8
    assert (result.certainty[~inside] > 0.5).sum() < 0.01 * inside.size


def test_a_bent_sheet_needs_no_epipolar_geometry():
    sheet, rng = picture("astronaut")[:320, 100:420], np.random.default_rng(0)
    knots = rng.normal(0, 5, (4, 4, 2)).astype(np.float32)
    flow = cv2.resize(knots, (320, 320), interpolation=cv2.INTER_CUBIC)
    bent = cv2.remap(sheet, pixels_of(sheet) + flow, None, cv2.INTER_CUBIC)
    right = right_within(tiepoint.match(bent, sheet, dense=True), flow)
    assert right[20:-20, 20:-20].mean() > 0.9


@pytest.mark.parametrize("change", ["noise", "light", "negative", "grey"])
def test_the_views_may_differ_in_tone(change):
    scene = scene_of(SIDEWAYS)
    first, second = scene.images
    if change == "noise":
        first, second = (noisy(view, "gaussian", 0.08, k) for k, view in enumerate(scene.images))
    second = {
        "light": np.uint8(255 * (second / 255) ** 1.8 * np.linspace(0.4, 1, 320)[:, None]),
        "negative": ~second,
        "grey": cv2.cvtColor(second, cv2.COLOR_RGB2GRAY),
    }.get(change, second)
    result = tiepoint.match(first, second, dense=True)
    right = right_within(result, scene.flow) & scene.visible
    assert right[scene.visible].mean() > 0.8
    assert right[result.certainty > 0.8].mean() > 0.95


def test_a_large_pair_is_swept_coarsely_and_polished_in_tiles(monkeypatch):
    scene, shares = scene_of(SIDEWAYS), []
    monkeypatch.setattr(field, "MAX_SWEPT", 160 * 120)
    whole = tiepoint.match(*scene.images, dense=True)
    monkeypatch.setattr(field, "TILE", 90)
    tiled = tiepoint.match(*scene.images, dense=True, progress=shares.append)
    assert right_within(tiled, scene.flow)[scene.visible].mean() > 0.85
    assert right_within(tiled, whole.flow, 0.1).mean() > 0.98
    assert (shares[0], shares[-1], shares) == (0, 1, sorted(shares))
    assert len(set(shares)) > 3


def test_the_flow_does_not_depend_on_the_number_of_threads():
    images, before, found = scene_of(SIDEWAYS).images, cv2.getNumThreads(), []
    for count in (1, 2):
        cv2.setNumThreads(count)
        found.append(tiepoint.match(*images, dense=True))
    cv2.setNumThreads(before)
    assert np.array_equal(found[0].flow, found[1].flow)
    assert np.array_equal(found[0].certainty, found[1].certainty)


def test_masked_pixels_have_no_certainty():
    scene, (mask0, mask1) = scene_of(SIDEWAYS), np.ones((2, 240, 320), bool)
    mask0[:60], mask1[170:] = False, False
    found = tiepoint.match(*scene.images, dense=True, mask0=mask0, mask1=mask1).certainty
    assert not found[:60].any()
    assert found[175:].mean() < 0.03
    assert found[65:160].mean() > 0.6


@pytest.mark.parametrize("shift", [(0, 0), (7.3, -4.6)])
def test_a_flat_pair_has_flow_and_no_depth(shift, tmp_path):
    first = grey("camera")[60:300, 120:400]
    result = tiepoint.match(first, warped(first, about_centre(first, shift=shift)), dense=True)
    assert right_within(result, np.array(shift), 0.5)[10:-10, 10:-10].mean() > 0.95
    assert result.depth_map is None
    with pytest.raises(tiepoint.InputError, match="no depth"):
        result.save(tmp_path / "depth.tif")


def test_no_match_has_no_flow(run):
    pair = DATA / "astronaut.jpg", DATA / "camera.jpg"
    files = "--flow", "f.flo", "--depth", "d.tif", "--cloud", "c.ply", "-o", "r.npz"
    assert run("match", *pair, "--preset", "fast", *files)[0] == 1
    result = load("r.npz")
    assert (result.flow, result.certainty, result.depth_map) == (None, None, None)
    assert [path.name for path in Path().iterdir()] == ["r.npz"]


def test_a_sparse_result_says_how_to_get_a_flow(stereo, tmp_path):
    with pytest.raises(tiepoint.InputError, match="dense=True"):
        stereo.save(tmp_path / "flow.flo")


def test_an_image_over_the_limit_is_refused():
    strip = np.zeros((40, field.MAX_SIDE + 1), np.uint8)
    with pytest.raises(tiepoint.InputError, match="limit of dense matching"):
        tiepoint.match(strip, strip, dense=True)


def test_the_command_writes_what_the_call_returns(run, motorcycle):
    cameras = [f"--{k}={c.fx},{c.fy},{c.cx},{c.cy}" for k, c in STEREO.items()]
    files = "--flow=f.flo", "--depth=d.tif", "--cloud=c.ply", "--plot=p.png", "--out=r.npz"
    assert run("match", LEFT, RIGHT, *cameras, *files)[0] == 0
    assert np.array_equal(cv2.readOpticalFlow("f.flo"), motorcycle.flow)
    assert np.array_equal(PIL.Image.open("d.tif"), motorcycle.depth_map, equal_nan=True)
    stored = load("r.npz")
    for name in ("flow", "certainty", "depth_map"):
        assert np.array_equal(getattr(stored, name), getattr(motorcycle, name), equal_nan=True)
    assert stored.lens0 == motorcycle.lens0

    layout = [("place", "<f4", 3), ("colour", "u1", 3), ("certainty", "<f4")]
    cloud = np.frombuffer(Path("c.ply").read_bytes().partition(b"end_header\n")[2], layout)
    known, projected = np.isfinite(stored.depth_map), cloud["place"] @ STEREO["camera0"].K.T
    assert np.allclose(projected[:, :2] / projected[:, 2:], pixels_of(known)[known], atol=0.01)
    assert np.allclose(projected[:, 2], stored.depth_map[known])
    assert np.array_equal(cloud["colour"], picture("left")[known])
    assert PIL.Image.open("p.png").height > 1000


def test_depth_and_cloud_are_found_through_a_lens(tmp_path):
    scene = scene_of((0.08, 0.02, -0.05), 24)
    camera = replace(tiepoint.Camera(320, 320, 159.5, 119.5), distortion=(0.25,), model="radial")
    ideal = camera.undistort(pixels_of(scene.visible).reshape(-1, 2).astype(float))
    ideal = ideal.reshape(240, 320, 2).astype(np.float32)
    *images, depths = (
        cv2.remap(values, ideal, None, cv2.INTER_CUBIC) for values in (*scene.images, scene.depths)
    )
    result = tiepoint.match(*images, dense=True, camera0=camera, camera1=camera)
    errors = result.depth_map * np.linalg.norm(scene.t) / depths - 1
    assert np.isfinite(errors).mean() > 0.7
    assert np.nanmedian(np.abs(errors)) < 0.04
    tiepoint.save_cloud(tmp_path / "c.ply", result, images[0])
    body = (tmp_path / "c.ply").read_bytes().partition(b"end_header\n")[2]
    projected = np.frombuffer(body, "(3,)<f4,V7")["f0"] @ scene.K.T
    assert np.allclose(projected[:, :2] / projected[:, 2:], ideal[np.isfinite(errors)], atol=0.1)


def test_costs_equal_the_plain_sum():
    rng = np.random.default_rng(0)
    ours, theirs = (rng.integers(100, 160, (n, 30, sweep.LANES), np.uint8) for n in (3, 5))
    valid, curves = rng.random((5, 30)) < 0.8, np.tile(np.float32([1, 0, 0, 0]), (3, 30, 1))
    costs = sweep._costs(ours, theirs, valid, np.array([2, 1]), curves, -5, 16, sweep.UNSEEN)
    for y, x, k in np.ndindex(costs.shape):
        there = y + 1, np.clip(x + 2 - 5 + k, 0, 29)
        gaps = np.abs(ours[y, x].astype(int) - theirs[there]).clip(0, sweep.CAP)
        assert costs[y, x, k] == (gaps.sum() // 8 if valid[there] else sweep.UNSEEN)


def test_aggregation_equals_the_plain_recursion():
    rng = np.random.default_rng(0)
    costs, jumps = rng.integers(0, 97, (5, 6, 32), np.uint8), rng.integers(20, 128, (2, 6, 7))

    def passed_on(path, jump):
        padded = np.pad(path, 1, constant_values=10**4)
        return np.minimum(path, np.minimum(padded[2:], padded[:-2]) + 12).clip(0, jump)

    totals = costs.astype(int)
    for dy, dx in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        paths, nothing = {}, np.zeros(32, int)
        for y in range(5)[::dy]:
            for x in range(6)[::dx]:
                across = passed_on(paths.get((y, x - dx), nothing), jumps[0, y, x + (dx < 0)])
                down = passed_on(paths.get((y - dy, x), nothing), jumps[1, y + (dy < 0), x])
                totals[y, x] += (message := (across + down + 1) // 2)
                paths[y, x] = message + costs[y, x] - (message + costs[y, x]).min()
    assert np.array_equal(sweep.aggregate(costs, jumps.astype(np.uint16), 12), totals)


def test_planes_equal_weighted_least_squares():
    rng = np.random.default_rng(0)
    values, weights = rng.random((2, 6, 7), np.float32)
    links = 0.5 + 0.5 * rng.random((2, 7, 8), np.float32)
    found = planes.fit_planes(values, weights, links, np.float32(1))
    for y, x in np.ndindex(values.shape):
        rows, ways = [], []
        for v, u in np.ndindex(values.shape):
            along = links[0, v, min(u, x) + 1 : max(u, x) + 1].prod()
            ways.append(weights[v, u] * along * links[1, min(v, y) + 1 : max(v, y) + 1, x].prod())
            rows.append([1, u - x, v - y])
        weighted = np.transpose(rows) * ways
        ridge = np.diag([0, 1, 1]) * sum(ways)
        plane = np.linalg.solve(weighted @ rows + ridge, weighted @ values.ravel())
        assert np.allclose(found[:, y, x], [plane[0], sum(ways)], atol=1e-4)


def test_the_median_keeps_to_one_colour():
    tones = np.zeros((20, 20, 3), np.float32)
    tones[:, 9:11] = 200  # a thin bar, which a plain median would erase
    true = np.where(tones[..., 0], np.float32(8), np.float32(1))
    values, everywhere = true.copy(), np.ones((20, 20), bool)
    values[::3, 11] = 8
    found = planes.weighted_median(values, np.ones_like(true), tones, everywhere, 1)
    assert np.abs(found - true).max() < 0.1
