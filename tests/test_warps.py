"""Direct alignment, honest quality, and transforms that travel."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio
import rasterio.warp
from scenes import DATA, LEFT, RIGHT, about_centre, grey, noisy, warped
from test_files import RPCS, UTM, save
from test_register import error

import tiepoint
from tiepoint import InputError, Registration
from tiepoint.core.transforms import affine, transform
from tiepoint.io.images import open_raster
from tiepoint.registration.blocks import block_sums
from tiepoint.registration.edges import edge_matches
from tiepoint.registration.grid import lattice
from tiepoint.registration.quality import Scenery
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Source

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
SCENE = grey("left")
TURN = about_centre(SCENE, 12, 1.1, (30, -8))
POINTS = 100 + lattice((500, 300), 5)


def bend(points):
    return points + 5 * np.sin(points[..., ::-1] / 70)


def bent(image):
    places = bend(np.stack(np.meshgrid(np.arange(741), np.arange(500)), 2)).astype("f4")
    return cv2.remap(image, places, None, cv2.INTER_CUBIC)


@pytest.fixture(scope="module")
def local():
    return tiepoint.register(bent(SCENE), SCENE, model="local")


@pytest.fixture(scope="module")
def turned():
    return tiepoint.register(SCENE, warped(SCENE, TURN))


@pytest.mark.parametrize(
    "H", [affine(np.eye(2), np.array([3.0, -2])), affine(np.rot90(np.eye(2)), 0)]
)
def test_block_sums_against_plain_arithmetic(H):
    a, b = (np.random.default_rng(k).random((40, 40), "f4") for k in (0, 1))
    y, x = np.mgrid[9:23, 7:27]
    u, v = np.rint(transform(H, np.column_stack([x.flat, y.flat]))).astype(int).T
    plane = np.column_stack([x.ravel(), y.ravel(), np.ones(x.size)])
    inner = np.pad(np.ones((12, 18), bool), 1).ravel()
    blocks = [
        p - plane @ np.linalg.lstsq(plane[inner], p[inner])[0] for p in (a[y, x].ravel(), b[v, u])
    ]
    p, q = (block / block[inner].std() for block in blocks)
    (py, px), (qy, qx) = (
        [g.ravel()[inner] for g in np.gradient(w.reshape(x.shape))] for w in (p, q)
    )
    gx, gy, r = (px + qx) / 2, (py + qy) / 2, (q - p)[inner]
    free, g = np.column_stack([plane, p + q])[inner], np.column_stack([gx, gy])
    spread = g.T @ (g - free @ np.linalg.lstsq(free, g)[0])
    dd = (np.square(px - qx) + np.square(py - qy)).sum() / 4
    expected = [len(r), (p * q)[inner].mean(), *spread.flat[[0, 1, 3]], dd, gx @ r, gy @ r]
    assert np.allclose(block_sums(a, b, H, np.array([[8, 10]]), 18, 12)[0], expected, atol=1e-3)


def test_rigid_keeps_the_scale():
    found = tiepoint.register(SCENE, warped(SCENE, about_centre(SCENE, 40, 1.001)), model="rigid")
    assert np.allclose(found.H[:2, :2] @ found.H[:2, :2].T, np.eye(2), atol=1e-7)
    assert error(found, about_centre(SCENE, 40)) < 0.15


@pytest.mark.parametrize(("model", "degrees"), [("translation", 0), ("rigid", 0.7)])
def test_a_prior_and_a_simple_model_need_no_network(monkeypatch, model, degrees):
    monkeypatch.setattr("tiepoint.pipeline.plan.Plan.search", None)
    H = affine(np.eye(2), np.array([-362.4, 5.3])) @ about_centre(SCENE, degrees)
    prior = affine(np.eye(2), np.array([-355, 0]))
    pair = SCENE[:, :400], noisy(warped(SCENE, H, (370, 500)), "gaussian", 0.02)
    assert error(tiepoint.register(*pair, model=model, prior=prior, max_shift=20), H) < 0.1


def test_georeferencing_is_a_prior_where_the_search_finds_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("tiepoint.registration.register._by_search", lambda *_: ())
    fixed = save(tmp_path / "a.tif", SCENE, **UTM)
    found = tiepoint.register(fixed, save(tmp_path / "b.tif", SCENE[3:, 11:], **UTM))
    assert found.shift_m == pytest.approx((110, -30), abs=0.5)
    framed = [grey(name)[:400, :400].copy() for name in ("left", "astronaut")]
    for image in framed:
        image[:30] = image[:, :40] = 0
        cv2.putText(image, "Scene 0042", (60, 380), 0, 1.5, 255, 4)
    assert not tiepoint.register(*(save(tmp_path / f"{k}.tif", framed[k], **UTM) for k in (0, 1)))


def test_a_prior_does_not_make_strangers_match():
    strangers = SCENE[:400, :400], grey("astronaut")[:400, :400]
    assert not tiepoint.register(*strangers, model="translation", max_shift=30)


def test_as_precise_as_ecc():
    ours, theirs = [], []
    for seed in range(5):
        first = noisy(SCENE[100:360, 200:460], "gaussian", 0.1, seed)
        second = noisy(SCENE[103:363, 195:455], "gaussian", 0.1, seed + 9)
        start = np.float32([[1, 0, 5], [0, 1, -3]])
        ours.append(tiepoint.register(first, second, model="translation").H[:2, 2] - (5, -3))
        theirs.append(
            cv2.findTransformECC(first, second, start, cv2.MOTION_TRANSLATION)[1][:, 2] - (5, -3)
        )
    assert np.linalg.norm(ours) < 1.1 * np.linalg.norm(theirs)


def test_empty_background_gives_no_tie_points():
    slide = np.uint8(240 + np.random.default_rng(0).integers(2, size=(600, 900)))
    slide[150:450, 200:600] = SCENE[100:400, 200:600]
    found = tiepoint.register(slide[:-7, :-9], slide[7:, 9:])
    assert (np.abs(found.points0 - (400, 300)) < (225, 175)).all()
    assert (found.unsupported < 0.05, found.coverage < 0.5) == (True, True)


def test_parts_without_tie_points_are_named_and_count(local):
    moving = SCENE.copy()
    moving[60:440, 420:700] = grey("astronaut")[:380, :280]
    found = tiepoint.register(bent(SCENE), moving, model="local")
    centres = (found.cells[:, :2] + found.cells[:, 2:]) / 2
    changed = (np.abs(centres - (560, 250)) < (90, 140)).all(1)
    assert not found.supported[changed].any()
    assert found.supported[centres[:, 0] < 380].mean() > 0.9
    true = np.sqrt(np.square(found.warp(centres) - bend(centres)).sum(1).mean())
    assert true / 2 < found.rmse_px < true * 3
    assert found.rmse_px > 3 * local.rmse_px


def test_edges_give_tie_points_whatever_the_tones():
    folded = np.uint8(2 * np.abs(SCENE - 110.0).clip(0, 127))  # contrast is reversed in the dark
    images = [Source(open_raster(x, "image"), None, None) for x in (bent(SCENE), folded)]
    everywhere = Scenery((np.ones((1, 1), bool),) * 2, (np.eye(3),) * 2)
    rough = Warp("affine", np.eye(3), (741, 500))
    found = edge_matches(*images, rough, lattice(rough.size, 20), everywhere)
    misses = np.hypot(*(found.points1 - bend(found.points0)).T)
    assert (len(found) > 300, np.median(misses) < 0.8, np.quantile(misses, 0.9) < 2) == (True,) * 3


def stereo_misses(found, mirrored=False):
    """px from the true disparity, at pixels that both views show."""
    disparity = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"))[::5, ::5] / 32
    rows, columns = np.nonzero((disparity > 0) & (disparity < np.arange(0, 741, 5)))
    points = 5.0 * np.column_stack([columns, rows])
    true = points - np.outer(disparity[rows, columns], (1, 0))
    return np.hypot(*(found.warp(points) - (true * (-1, 1) + (740, 0) if mirrored else true)).T)


@pytest.fixture(scope="module")
def dense():
    return tiepoint.register(LEFT, RIGHT)


def test_steps_in_depth_get_a_dense_warp(dense, tmp_path):
    assert (dense.model, dense.H) == ("dense", None)
    assert (stereo_misses(dense) < 1).mean() > 0.8  # the local model has half of them
    assert np.ma.median(np.abs(dense.resample(grey("right")).astype(int) - SCENE)) <= 3
    xs, ys = np.array([-9, 3.3, 400, 800]), np.array([70.6, 499])
    points = np.dstack(np.meshgrid(xs, ys)).reshape(-1, 2)
    assert np.allclose(dense.warp.on_grid(xs, ys).reshape(2, -1).T, dense.warp(points))
    assert np.nanmedian(np.abs(dense.warp.inverse(dense.warp(POINTS)) - POINTS)) < 1e-3
    dense.save(tmp_path / "t.npz")
    assert np.array_equal(Registration.load(tmp_path / "t.npz").warp(POINTS), dense.warp(POINTS))


def test_a_dense_warp_of_a_reduced_mirror_image(monkeypatch):
    monkeypatch.setattr("tiepoint.registration.fit.DENSE_AREA", 100_000)
    found = tiepoint.register(SCENE, grey("right")[:, ::-1], model="dense")
    assert (found.model, found.mirrored, found.warp.flow_frame[2]) == ("dense", True, 2)
    assert np.median(stereo_misses(found, mirrored=True)) < 0.5


@pytest.mark.parametrize(("degrees", "model"), [(0, "translation"), (100, "similarity")])
def test_a_mirror_image_is_flipped_back(degrees, model):
    H = about_centre(SCENE, degrees) @ affine(np.diag([-1, 1]), np.array([735, 4]))
    found = tiepoint.register(SCENE, warped(SCENE, H))
    assert (found.model, found.mirrored) == (model, True)
    assert error(found, H) < 0.06


def test_the_inverse_warp(local):
    assert np.allclose(local.warp.inverse(local.warp(POINTS)), POINTS, atol=1e-4)
    back = local.resample(bent(SCENE), inverse=True, resampling="cubic")
    assert np.ma.median(np.abs(back.astype(int) - SCENE)) <= 1


def test_output_on_the_union_and_at_the_moving_resolution(tmp_path):
    coarse = cv2.resize(SCENE[:400, :500], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    fixed, options = (
        save(tmp_path / "a.tif", coarse, **UTM),
        {"extent": "union", "resolution": "moving"},
    )
    tiepoint.register(
        fixed, SCENE[100:, 200:], tmp_path / "out.tif", resampling="nearest", **options
    )
    with rasterio.open(tmp_path / "out.tif") as out:
        assert np.allclose(out.transform, UTM["transform"] @ rasterio.Affine.scale(0.5), atol=0.01)
        assert np.array_equal(out.read(1)[100:, 200:], SCENE[100:, 200:])


def test_points_follow_their_image(run, local):
    local.save("t.npz")
    rows = (f'"cell, {k}",{y},{x},007' for k, (x, y) in enumerate(bend(POINTS)))
    Path("a.csv").write_text("\n".join(["label,Y,X,id", *rows]))
    assert run("apply", "t.npz", "a.csv", "-o", "b.csv")[0] == 0
    assert run("apply", "t.npz", "b.csv", "-o", "c.csv", "--inverse")[0] == 0
    for name, expected, miss in (("b.csv", POINTS, 0.3), ("c.csv", bend(POINTS), 1e-3)):
        rows = list(csv.DictReader(Path(name).read_text().splitlines()))
        assert (rows[3]["label"], rows[3]["id"]) == ("cell, 3", "007")
        assert np.allclose(
            [(float(row["X"]), float(row["Y"])) for row in rows], expected, atol=miss
        )


def feature(kind, coordinates):
    return {
        "type": "Feature",
        "properties": {"name": "é"},
        "geometry": {"type": kind, "coordinates": coordinates},
    }


def carried(found, folder, *features):
    (folder / "a.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    found.apply(folder / "a.geojson", folder / "b.geojson")
    return json.loads((folder / "b.geojson").read_text())["features"]


def test_shapes_follow_their_image_and_bend_with_it(local, tmp_path):
    ring = [[100, 100], [600, 100], [600, 400], [100, 100]]
    point, shape = carried(
        local, tmp_path, feature("Point", [*bend(POINTS[7]) + 0.5, 9]), feature("Polygon", [ring])
    )
    assert np.allclose(point["geometry"]["coordinates"], [*POINTS[7] + 0.5, 9], atol=0.2)
    [outline] = np.array(shape["geometry"]["coordinates"])
    assert (shape["properties"], outline[0].tolist()) == ({"name": "é"}, outline[-1].tolist())
    assert np.allclose(bend((outline[:30] + outline[1:31]) / 2 - 0.5)[:, 1], 99.5, atol=0.4)


def test_the_shift_in_metres_and_shapes_in_degrees(tmp_path):
    wrong = rasterio.Affine.translation(-30, 20) @ UTM["transform"]
    moving = save(tmp_path / "b.tif", SCENE, crs=UTM["crs"], transform=wrong)
    found = tiepoint.register(save(tmp_path / "a.tif", SCENE, **UTM), moving)
    assert found.shift_m == pytest.approx((30, -20), abs=0.1)
    start, end = np.transpose(
        rasterio.warp.transform(UTM["crs"], "EPSG:4326", [501_000, 501_030], [6_499_000, 6_498_980])
    )
    [point] = carried(found, tmp_path, feature("Point", start.tolist()))
    assert np.allclose(point["geometry"]["coordinates"], end, rtol=0, atol=1e-6)


def test_rpcs_are_a_first_guess(tmp_path):
    grid = rasterio.Affine(1e-4, 0, 10.965, 0, -1e-4, 48.022)
    source = {"rpcs": RPCS, "src_crs": "EPSG:4326", "RPC_HEIGHT": 100, "resampling": 2}
    ortho = rasterio.warp.reproject(
        SCENE, np.zeros((440, 700), "u1"), dst_crs="EPSG:4326", dst_transform=grid, **source
    )[0]
    fixed = save(
        tmp_path / "a.tif",
        ortho,
        crs="EPSG:4326",
        transform=rasterio.Affine.translation(0, 2e-4) @ grid,
        nodata=0,
    )
    found = tiepoint.register(fixed, save(tmp_path / "b.tif", SCENE, rpcs=RPCS))
    assert found.model == "translation"  # their shear and their oblong pixels go without saying
    assert found.shift_m == pytest.approx((0, 22.2), abs=0.7)


@pytest.mark.parametrize(("which", "name"), [("turned", "t.tfm"), ("local", "t.mha")])
def test_simpleitk_loads_the_export(request, tmp_path, which, name):
    sitk, found = pytest.importorskip("SimpleITK"), request.getfixturevalue(which)
    found.save(path := tmp_path / name)
    loaded = (
        sitk.ReadTransform(path)
        if which == "turned"
        else sitk.DisplacementFieldTransform(sitk.ReadImage(path))
    )
    assert np.allclose(
        [loaded.TransformPoint(p) for p in POINTS.tolist()], found.warp(POINTS), atol=0.01
    )
    image = sitk.GetImageFromArray(SCENE.astype("f4"))
    theirs = sitk.GetArrayFromImage(sitk.Resample(image, image, loaded))
    assert np.ma.median(np.abs(found.resample(SCENE.astype("f4")) - theirs)) < 0.2


def test_a_field_does_not_fit_an_affine_file(local, tmp_path):
    with pytest.raises(InputError, match=r"name it \.mha"):
        local.save(tmp_path / "t.tfm")


def test_cells_survive_saving(local, tmp_path):
    local.save(tmp_path / "t.npz")
    assert Registration.load(tmp_path / "t.npz").to_json() == local.to_json()
