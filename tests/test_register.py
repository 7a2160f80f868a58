import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio
import rasterio.warp
from scenes import (
    DATA,
    LEFT,
    SHARED,
    about_centre,
    disk_limit,
    grey,
    noisy,
    picture,
    resized,
    warped,
)

import tiepoint
from tiepoint import InputError, Registration
from tiepoint.core.transforms import affine, transform
from tiepoint.registration.grid import lattice, within

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
UTM = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 6_500_000)}
SCENE = grey("left")
MAPS = {
    "translation": affine(np.eye(2), np.array([12.3, -7.6])),
    "similarity": about_centre(SCENE, 33, 1.1),
    "affine": about_centre(SCENE, 10) @ affine(np.array([[1.05, 0.04], [0, 0.95]])),
    "homography": np.array([[1, 0.05, 5], [-0.03, 1, 12], [1e-4, -6e-5, 1]]),
}


def error(found, truth):
    """Mean moving px by which the warp misses a matrix or a function, over the overlap."""
    assert found.ok, found.reason
    points = lattice(found.fixed.size, 40)
    true = truth(points) if callable(truth) else transform(truth, points)
    return np.linalg.norm(found.warp(points) - true, axis=1)[within(true, found.moving.size)].mean()


def save(path, bands, **options):
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options
    ) as file:
        file.write(bands)
    return path


def moved(bands, H, fill):
    """Bands under `H`, with `fill` wherever interpolation would touch a hole or the outside."""
    size, holes = bands.shape[:0:-1], (bands == fill) | np.isnan(bands)
    result = np.empty_like(bands)
    for band, hole, out in zip(bands, holes, result, strict=True):
        values = cv2.warpPerspective(
            np.where(hole, np.nan, band).astype("f4"), H, size, borderValue=np.nan
        )
        out[:] = np.where(
            np.isnan(values), fill, values if band.dtype.kind == "f" else np.rint(values)
        )
    return result


@pytest.fixture
def pair(tmp_path):
    """Two uint16 GeoTIFFs whose georeferencing agrees, though the second's content is turned."""
    bands = picture("left").transpose(2, 0, 1).astype("u2") * 3 + 7000
    moving = save(tmp_path / "moving.tif", moved(bands, MAPS["similarity"], 1), nodata=1, **UTM)
    with rasterio.open(moving, "r+") as file:
        file.descriptions, file.scales, file.units = ("B4", "B3", "B2"), (0.1,) * 3, ("K",) * 3
        file.update_tags(SENSOR="test")
    return save(tmp_path / "fixed.tif", bands, **UTM), moving


@pytest.mark.parametrize("name", MAPS)
def test_the_simplest_true_model_is_chosen(name):
    found = tiepoint.register(SCENE, noisy(warped(SCENE, MAPS[name]), "gaussian", 0.02))
    assert found.model == name
    assert error(found, MAPS[name]) < 0.06  # cubic interpolation itself shifts by up to 0.05
    assert found.coverage > 0.8
    assert found.rmse_px < 0.3


def test_relief_gets_a_local_warp():
    def truth(points):
        return points + 5 * np.sin(points[..., ::-1] / 70)

    places = truth(np.stack(np.meshgrid(np.arange(741), np.arange(500)), 2)).astype("f4")
    found = tiepoint.register(cv2.remap(SCENE, places, None, cv2.INTER_CUBIC), SCENE)
    assert (found.model, found.H) == ("local", None)
    assert error(found, truth) < 0.15
    xs, ys = np.array([3.0, 400]), np.array([70.0])
    assert np.allclose(
        found.warp.on_grid(xs, ys)[:, 0].T, found.warp(np.array([[3.0, 70], [400, 70]]))
    )


def test_a_model_that_cannot_fit_is_no_match():
    assert not tiepoint.register(SCENE, warped(SCENE, MAPS["similarity"]), model="translation")


def test_texture_in_one_corner_gets_a_simple_model_and_low_coverage():
    scene = np.full((900, 900), 120, np.uint8)
    scene[20:220, 20:260] = SCENE[200:400, 300:540]
    H = about_centre(scene, 2, shift=(9, 25))
    second = cv2.warpPerspective(scene, H, (900, 900), borderValue=120)
    found = tiepoint.register(noisy(scene, "gaussian", 0.01), noisy(second, "gaussian", 0.01, 1))
    assert found.model == "similarity"
    assert found.coverage < 0.2
    assert error(found, H) < 0.25  # mostly extrapolated


def test_the_output_keeps_values_and_metadata(pair, tmp_path):
    found = tiepoint.register(*pair, tmp_path / "out.tif")
    assert (found.rmse_map, found.fixed.units) == (pytest.approx(10 * found.rmse_px), "metre")
    with rasterio.open(tmp_path / "out.tif") as out, rasterio.open(pair[0]) as fixed:
        assert (out.crs, out.transform, out.shape) == (fixed.crs, fixed.transform, fixed.shape)
        assert (out.dtypes, out.nodata, out.descriptions) == (fixed.dtypes, 1, ("B4", "B3", "B2"))
        assert (out.scales, out.units, out.tags()["SENSOR"]) == ((0.1,) * 3, ("K",) * 3, "test")
        values = out.read(masked=True)
        assert 0.1 < values.mask.mean() < 0.5
        assert values.min() >= 7000  # nodata has not bled in
        assert np.ma.median(np.abs(values.astype(int) - fixed.read())) < 8
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "fixed.tif",
        "moving.tif",
        "out.tif",
    ]


@pytest.mark.parametrize("write", ["geotransform", "gcps"])
def test_georeferencing_alone_leaves_the_pixels(pair, tmp_path, write):
    tiepoint.register(*pair, tmp_path / "out.tif", write=write)
    with rasterio.open(tmp_path / "out.tif") as out, rasterio.open(pair[1]) as moving:
        assert np.array_equal(out.read(), moving.read())
        gcps, crs = out.gcps
        assert (crs or out.crs) == UTM["crs"]
        placed = rasterio.transform.from_gcps(gcps) if write == "gcps" else out.transform
    for point in lattice((741, 500), 3):
        there = transform(MAPS["similarity"], point[None])[0]
        assert np.allclose(placed @ (there + 0.5), UTM["transform"] @ (point + 0.5), atol=0.5)


def test_another_crs_with_oblong_pixels_is_a_first_guess(tmp_path):
    fixed = save(tmp_path / "fixed.tif", SCENE[None], **UTM)
    with rasterio.open(fixed) as source:
        grid, width, height = rasterio.warp.calculate_default_transform(
            source.crs, "EPSG:4326", 741, 500, *source.bounds, resolution=(1.2e-4, 2e-4)
        )
        bands = np.zeros((1, height, width), "u1")
        rasterio.warp.reproject(
            rasterio.band(source, 1),
            bands,
            dst_transform=grid,
            dst_crs="EPSG:4326",
            resampling=1,
            tolerance=0,
        )
    wrong = grid @ rasterio.Affine.translation(20, -9)
    found = tiepoint.register(
        fixed, save(tmp_path / "b.tif", bands, crs="EPSG:4326", transform=wrong, nodata=0)
    )

    def truth(points):
        places = rasterio.warp.transform(
            UTM["crs"], "EPSG:4326", *(UTM["transform"] @ (points.T + 0.5))
        )
        return np.transpose(~grid @ np.array(places)) - 0.5

    assert error(found, truth) < 0.1


def test_a_south_up_grid_is_mirrored_back(tmp_path):
    flip = rasterio.Affine(1, 0, 0, 0, -1, 500)
    moving = save(
        tmp_path / "b.tif", SCENE[None, ::-1], crs=UTM["crs"], transform=UTM["transform"] @ flip
    )
    found = tiepoint.register(save(tmp_path / "a.tif", SCENE[None], **UTM), moving)
    assert error(found, affine(np.diag([1, -1]), np.array([0, 499]))) < 0.02


@pytest.mark.parametrize("offset", [500, 90_000])
def test_wrong_georeferencing_is_ignored(tmp_path, offset):
    wrong = UTM["transform"] @ rasterio.Affine.translation(offset, 0)
    moving = save(tmp_path / "b.tif", SCENE[None], crs=UTM["crs"], transform=wrong)
    assert (
        error(tiepoint.register(save(tmp_path / "a.tif", SCENE[None], **UTM), moving), np.eye(3))
        < 0.02
    )


def test_large_rasters_are_refined_at_full_resolution():
    grain = np.random.default_rng(0).integers(40, size=(1500, 2000), dtype=np.uint8)
    first = cv2.add(resized(SCENE, (4000, 3000))[0], resized(grain, (4000, 3000))[0])
    H = about_centre(first, 5, 0.9, (30.3, 0))
    found = tiepoint.register(first, cv2.warpAffine(first, H[:2], (4000, 3000)))
    assert error(found, H) < 0.02
    assert found.coverage > 0.9


def test_a_finer_image_is_averaged_not_aliased():
    fine, H = resized(SCENE, (741 * 3, 1500))
    found = tiepoint.register(SCENE, fine)
    stripes = np.tile(np.array([0, 90, 180], "u1"), (1500, 741))
    assert error(found, H) < 0.1
    assert np.abs(found.resample(stripes) - 90.0).max() <= 1


@pytest.fixture(scope="module")
def turned():
    return tiepoint.register(SCENE, warped(SCENE, MAPS["similarity"]))


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i4", "u8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("resampling", ["nearest", "linear", "lanczos"])
def test_arrays_keep_their_dtype_and_values(turned, dtype, resampling):
    result = turned.resample(np.full((500, 741, 5), 77).astype(dtype), resampling=resampling)
    assert (result.dtype, result.shape) == (np.dtype(dtype), (500, 741, 5))
    assert np.allclose(result.compressed(), np.array(77).astype(dtype), atol=1e-4)


def test_labels_stay_labels(turned, tmp_path):
    labels = (SCENE // 64).astype("i8") * (2**60 + 1)
    assert set(turned.resample(labels, resampling="nearest").compressed()) == set(labels.flat)
    indexed = PIL.Image.fromarray(SCENE // 64 * 50)
    indexed.putpalette(np.random.default_rng(0).bytes(768))
    indexed.save(tmp_path / "labels.png")
    turned.apply(tmp_path / "labels.png", tmp_path / "out.png")
    with PIL.Image.open(tmp_path / "out.png") as out:
        assert out.getpalette() == indexed.getpalette()
        assert set(np.unique(out)) == {0, 50, 100, 150}


def test_nan_does_not_spread(turned):
    values = SCENE.astype("f4")
    values[200:220, 300:320] = np.nan
    hole = turned.resample(values).mask & ~turned.resample(SCENE).mask
    assert hole.sum() == pytest.approx(400 / 1.1**2, rel=0.05)


def test_a_saved_transform_applies_to_other_files(run, pair):
    status, out, _ = run("register", *pair, "-o", "a.tif", "--transform", "t.npz", "--json")
    assert (status, json.loads(out)) == (0, json.loads(Registration.load("t.npz").to_json()))
    assert run("apply", "t.npz", pair[1], "-o", "b.tif")[0] == 0
    assert Path("a.tif").read_bytes() == Path("b.tif").read_bytes()
    assert (
        "the transform is for 741×500" in run("apply", "t.npz", DATA / "page.png", "-o", "c.tif")[2]
    )


def test_several_images_and_no_match(run, pair):
    Path("out").mkdir()
    status, out, _ = run("register", *pair, DATA / "page.png", "-o", "out", "--report", "out")
    assert (status, out.count("No match"), out.count("Registered")) == (1, 1, 1)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "moving.html",
        "moving.tif",
        "page.html",
    ]


def test_nothing_is_overwritten_unasked(run, pair):
    Path("link.tif").symlink_to(pair[0])
    for target in (*pair, "link.tif"):
        assert "one of the inputs" in run("register", *pair, "-o", target, "--force")[2]
    Path("old.tif").write_text("old")
    assert run("register", *pair, "-o", "old.tif")[0] == 2
    assert Path("old.tif").read_text() == "old"
    assert run("register", *pair, "-o", "old.tif", "--force")[0] == 0


def test_formats_that_would_lose_something_are_refused(pair, tmp_path):
    with pytest.raises(InputError, match="georeferencing"):
        tiepoint.register(*pair, tmp_path / "out.png")
    with pytest.raises(InputError, match="uint16"):
        tiepoint.register(LEFT, pair[1], tmp_path / "out.jpg")


def test_a_kill_leaves_nothing_under_the_name(pair, tmp_path):
    code = (
        "import os, sys, tiepoint; tiepoint.register(*sys.argv[1:], progress=lambda _: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", code, *pair, tmp_path / "out.tif"]).returncode == 9
    assert not (tmp_path / "out.tif").exists()


@pytest.mark.parametrize("share", [0.1, 0.6, 0.99])
def test_a_full_disk_is_an_error(turned, tmp_path, share):
    turned.apply(LEFT, tmp_path / "whole.tif")
    size = share * (tmp_path / "whole.tif").stat().st_size
    with disk_limit(size), pytest.raises(InputError, match="cannot write"):
        turned.apply(LEFT, tmp_path / "cut.tif")
    assert [path.name for path in tmp_path.iterdir()] == ["whole.tif"]


@pytest.mark.shared
@pytest.mark.parametrize("path", sorted((SHARED / "files").glob("geotiff*")), ids=lambda p: p.stem)
def test_real_geotiffs_come_back(path, tmp_path):
    with rasterio.open(path) as source:
        bands, profile, roles = source.read(), source.profile, source.colorinterp
        descriptions = source.descriptions
    H = about_centre(bands[0], 12, 1.04, (5.3, -3.4))
    with rasterio.open(tmp_path / "moving.tif", "w", **profile) as file:
        file.colorinterp, file.descriptions = roles, descriptions
        file.write(moved(bands, H, profile["nodata"] or 0))
    assert error(tiepoint.register(path, tmp_path / "moving.tif", tmp_path / "out.tif"), H) < 0.1
    with rasterio.open(tmp_path / "out.tif") as out:
        for key in ("crs", "transform", "width", "height", "count", "dtype"):
            assert out.profile[key] == profile[key]
        assert (str(out.nodata), out.colorinterp, out.descriptions) == (
            str(profile["nodata"]),
            roles,
            descriptions,
        )


@pytest.mark.shared
def test_radar_registers_to_optical():
    with rasterio.open(SHARED / "files" / "geotiff_sentinel1_float32.tif") as source:
        bands = source.read()
    H = about_centre(bands[0], 20, 1, (17, -26))
    optical = SHARED / "files" / "geotiff_sentinel2_13band.tif"
    assert error(tiepoint.register(optical, moved(bands, H, np.nan).transpose(1, 2, 0)), H) < 2


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
def test_transparency_is_kept_and_covers_the_margins(turned, tmp_path, suffix):
    alpha = np.full(SCENE.shape, 255, np.uint8)
    alpha[230:270, 350:390] = 0
    PIL.Image.fromarray(np.dstack([picture("left"), alpha])).save(tmp_path / f"a{suffix}")
    turned.apply(tmp_path / f"a{suffix}", tmp_path / "out.png")
    with PIL.Image.open(tmp_path / "out.png") as out:
        assert [out.getpixel(place)[3] for place in ((0, 0), (370, 250), (300, 250))] == [0, 0, 255]


def test_a_warp_that_misses_its_own_held_out_points_is_no_match():
    found = tiepoint.register(SCENE, warped(SCENE, about_centre(SCENE, 3)), model="translation")
    assert not found.ok
    assert "misses held-out tie points" in found.reason


def test_tiles_are_refined_on_the_images_that_won():
    """Stars are taken for impulses, and the cleaned images then show nothing."""
    rng = np.random.default_rng(0)
    sky = np.where(rng.random((420, 520)) < 0.02, 255, 100).astype("u1")
    found = tiepoint.register(sky[:400, :500], sky[13:413, 7:507])
    assert error(found, affine(np.eye(2), np.array([-7, -13]))) < 0.01
    assert len(found.points0) > 1500  # the search alone gives about 1,200
