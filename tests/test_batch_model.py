"""The models that `batch` builds, against the cameras that the photos were rendered with."""

import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import GPS, IFD
from scenes import picture
from views import CAMERA, SIDE, photograph, view

import tiepoint
from tiepoint import Camera, InputError

pycolmap = pytest.importorskip("pycolmap")
QUICK = {"workers": 1, "max_points": 1000, "reconstruct": True}
NAMES = [f"{n}.jpg" for n in range(6)]
ORIGIN, METRES = (-33.9, 18.4, 80.0), 0.1  # of the relief, and in one of its units


def turned(*vector):
    return cv2.Rodrigues(np.array(vector, float))[0]


def write(folder, pictures):
    folder.mkdir()
    for name, pixels in zip(NAMES, pictures, strict=False):
        PIL.Image.fromarray(pixels).save(folder / name, quality=95)
    return folder


def model_in(out):
    return pycolmap.Reconstruction(out / "sparse" / "0")


def centres(model, names=NAMES):
    return np.array([model.find_image_with_name(name).projection_center() for name in names])


def misfit(found, true):
    """The farthest of (N, 3) camera centres from the truth after a similarity fit, in its units."""
    return np.linalg.norm(pycolmap.estimate_sim3d(found, true) * found - true, axis=1).max()


@pytest.fixture(scope="module")
def arc(tmp_path_factory):
    """Six photos, their true centres, and their finished run."""
    root = tmp_path_factory.mktemp("arc")
    eyes = np.array([-R.T @ t for R, t in photograph(root / "in", NAMES).values()])
    tiepoint.batch(root / "in", root / "out", **QUICK)
    return root / "in", eyes, root / "out"


@pytest.fixture
def copied(arc, tmp_path):
    return (Path(shutil.copytree(path, tmp_path / path.name)) for path in arc[::2])


def test_the_points_lie_on_the_scene_and_max_points_sets_their_number(arc, copied):
    photos, out = copied
    few = model_in(out)
    summary = tiepoint.batch(photos, out, **QUICK | {"max_points": 3000})
    model = model_in(out)
    assert summary.points == model.num_points3D() > 2 * few.num_points3D() > 1200
    assert max(image.num_points2D() for image in few.images.values()) <= 1000
    assert summary.error_px < 0.15
    assert misfit(centres(model), arc[1]) < 0.5
    seen = model.find_image_with_name("0.jpg")
    points = seen.get_observation_points2D()
    pixels = np.array([point.xy for point in points], np.float32) - 0.5
    R = turned(0.12 * np.cos(6), -0.3, -0.1)
    true = cv2.remap(view(R, arc[1][0])[1], pixels[None], None, cv2.INTER_LINEAR)[0] * [1, 1, -1]
    found = np.array([model.points3D[point.point3D_id].xyz for point in points])
    misses = np.linalg.norm(pycolmap.estimate_sim3d(found, true) * found - true, axis=1)
    assert np.quantile(misses, 0.95) < 2  # of 560 to the camera


def test_the_products_agree_with_the_model(arc):
    photos, _, out = arc
    model, cloud = model_in(out), pycolmap.Reconstruction()
    cloud.import_PLY(out / "points.ply")
    ours, theirs = (np.array([p.xyz for p in m.points3D.values()]) for m in (model, cloud))
    assert np.allclose(np.sort(ours, 0), np.sort(theirs, 0), atol=1e-4)
    rows, nerf = (
        np.loadtxt(out / "trajectory.txt"),
        json.loads((out / "transforms.json").read_text()),
    )
    assert rows[:, 0].tolist() == list(range(6))
    for name, row, frame in zip(NAMES, rows, nerf["frames"], strict=True):
        seen = model.find_image_with_name(name).get_observation_points2D()[0]
        point, lens = model.points3D[seen.point3D_id].xyz, nerf | frame
        tum = pycolmap.Rotation3d(row[4:]).inverse() * (point - row[1:4])
        opengl = np.linalg.solve(frame["transform_matrix"], [*point, 1])[:3]
        assert np.allclose(tum, opengl * [1, -1, -1], atol=1e-5)
        flat = tum[:2] / tum[2]
        pixel = flat * (1 + lens["k1"] * flat @ flat) * lens["fl_x"] + [lens["cx"], lens["cy"]]
        assert np.abs(pixel - seen.xy).max() < 1
        assert (out / frame["file_path"]).samefile(photos / name)


def test_the_page_names_weak_images_as_text_and_the_last_line_sums_up(run, copied):
    photos, out = copied
    odd = "<!--<script>.png"
    cv2.imwrite(photos / odd, picture("hubble")[:200, :200])
    options = "--reconstruct", "--workers=1", "--max-points=1000", "--preset=fast"
    status, text, _ = run("batch", photos, "-o", out, *options)
    assert status == 0
    assert re.fullmatch(
        r"Model: 6 of 7 images, \d+ points, track length \d\.\d, reprojection error 0\.\d\d px\.",
        text.splitlines()[-1],
    )
    page = (out / "model.html").read_text("utf-8")
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert odd not in page
    assert [image["name"] for image in data["images"] if image["weak"]] == [odd]


def with_fixes(source, folder, places):
    """Copy the photos, with GPS tags for (N, 3) metres east, north and up from ORIGIN."""
    folder.mkdir()
    fixes = pycolmap.GPSTransform().enu_to_ellipsoid(places, *ORIGIN)
    for name, (latitude, longitude, altitude) in zip(NAMES, fixes, strict=True):
        exif = PIL.Image.Exif()
        exif[IFD.GPSInfo] = {
            GPS.GPSLatitudeRef: "S",
            GPS.GPSLatitude: (33, *divmod((-latitude - 33) * 3600, 60)),
            GPS.GPSLongitudeRef: "E",
            GPS.GPSLongitude: (18, *divmod((longitude - 18) * 3600, 60)),
            GPS.GPSAltitude: altitude,
        }
        PIL.Image.open(source / name).save(folder / name, exif=exif, quality="keep")
    return np.array(fixes)


def test_gps_puts_the_model_in_metres_and_one_bad_fix_does_not_bend_it(arc, tmp_path):
    true = arc[1] * [METRES, -METRES, -METRES]
    given = true + np.random.default_rng(0).normal(0, 0.05, true.shape)
    given[2, 0] += 60
    fixes = with_fixes(arc[0], tmp_path / "in", given)
    place = tiepoint.batch(tmp_path / "in", tmp_path / "out", **QUICK).georeference
    with pycolmap.Database.open(tmp_path / "out" / "database.db") as database:
        priors = [prior.position for prior in database.read_all_pose_priors()]
    assert np.allclose(priors, fixes, rtol=0, atol=1e-5)
    [shift] = pycolmap.GPSTransform().ellipsoid_to_enu([place.origin], *ORIGIN)
    assert np.abs(centres(model_in(tmp_path / "out")) + shift - true).max() < 0.2
    assert place.outliers == ["2.jpg"]
    assert np.allclose(place.residuals["2.jpg"], [-60, 0, 0], atol=0.3)
    assert f"+lat_0={place.origin[0]} +lon_0={place.origin[1]}" in place.crs


def test_fixes_that_give_no_scale_are_not_used(arc, tmp_path):
    with_fixes(arc[0], tmp_path / "in", np.zeros((6, 3)))
    summary = tiepoint.batch(tmp_path / "in", tmp_path / "out", **QUICK)
    assert (summary.models, summary.georeference) == ([6], None)
    assert "not in metres" in summary.notes[0]


def through(lens, source, folder):
    grid = np.mgrid[:SIDE, :SIDE][::-1].reshape(2, -1).T.astype(float)
    ideal = (lens.undistort(grid) - [lens.cx, lens.cy]) * CAMERA.fx / lens.fx + CAMERA.cx
    ideal = ideal.reshape(SIDE, SIDE, 2).astype(np.float32)
    plain = (np.asarray(PIL.Image.open(source / name)) for name in NAMES)
    return write(folder, (cv2.remap(pixels, ideal, None, cv2.INTER_CUBIC) for pixels in plain))


@pytest.mark.parametrize(
    ("lens", "name"),
    [
        (Camera(680, 680, 230, 250, (-0.25, 0.05, 0.002, -0.001)), "OPENCV"),
        (Camera(680, 680, 230, 250, (0.02, 0.01, 0.003, 0.001), model="fisheye"), "OPENCV_FISHEYE"),
    ],
)
def test_a_given_camera_is_kept_in_colmaps_model_of_its_lens(arc, tmp_path, lens, name):
    photos = through(lens, arc[0], tmp_path / "in")
    summary = tiepoint.batch(photos, tmp_path / "out", camera=lens, **QUICK)
    model = model_in(tmp_path / "out")
    [camera] = model.cameras.values()
    assert camera.model_name == name
    assert np.allclose(camera.params, [680, 680, 230.5, 250.5, *lens.distortion[:4]])
    assert summary.error_px < 0.15
    assert misfit(centres(model), arc[1]) < 0.5


def test_a_strong_lens_is_found_when_none_is_given(arc, tmp_path):
    photos = through(Camera(680, 680, 239.5, 239.5, (-0.3, 0, 0, 0)), arc[0], tmp_path / "in")
    assert (
        tiepoint.batch(photos, tmp_path / "out", **QUICK).points
        > 0.85 * model_in(arc[2]).num_points3D()
    )
    focal, _, _, k = model_in(tmp_path / "out").cameras[1].params
    assert (focal, k) == pytest.approx((680, -0.3), rel=0.03)


def test_a_camera_that_the_photos_contradict_gives_no_model(arc, tmp_path):
    summary = tiepoint.batch(arc[0], tmp_path / "out", camera="300,300,239.5,239.5", **QUICK)
    assert summary.models == []
    assert "camera" in summary.reason


def test_added_photos_continue_the_model_and_are_localized_with_its_camera(arc, tmp_path):
    photos, out = Path(shutil.copytree(arc[0], tmp_path / "in")), tmp_path / "out"
    query = (photos / "0.jpg").rename(tmp_path / "0.jpg")
    tiepoint.batch(photos, out, cameras="one", **QUICK)
    before = model_in(out)
    [pose] = tiepoint.localize(out / "sparse", photos, [query], cache=out / "store", workers=1)
    assert pose.focal == before.cameras[1].focal_length
    assert misfit(np.vstack([-pose.R.T @ pose.t, centres(before, NAMES[1:])]), arc[1]) < 0.5

    query.rename(photos / "0.jpg")
    assert not tiepoint.batch(photos, out, cameras="one", workers=1, max_points=1000).notes
    (tmp_path / "theirs").mkdir()
    theirs = pycolmap.incremental_mapping(
        shutil.copy(out / "database.db", tmp_path),
        photos,
        tmp_path / "theirs",
        input_path=out / "sparse" / "0",
    )
    assert theirs[0].num_reg_images() == 6
    assert tiepoint.batch(photos, out, cameras="one", **QUICK).models == [6]
    old, new = (centres(model, NAMES[1:]) for model in (before, model_in(out)))
    assert np.abs(new - old).max() < 0.01 * np.ptp(old, axis=0).max()


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_mirror_image_is_left_out_and_is_not_localized(tmp_path, symmetric):
    photos, out = tmp_path / "in", tmp_path / "out"
    photograph(photos, NAMES[:5], symmetric=symmetric)
    cv2.imwrite(photos / "1.jpg", cv2.imread(photos / "1.jpg")[:, ::-1])
    summary = tiepoint.batch(photos, out, **QUICK)
    assert (summary.images, summary.models) == (4, [4])
    assert "mirror image" in summary.skipped["1.jpg"]
    queries = [photos / "1.jpg", photos / "3.jpg"]
    flipped, plain = tiepoint.localize(
        out / "sparse", photos, queries, cache=out / "store", workers=1
    )
    assert (flipped.ok, "mirror image" in flipped.reason, plain.ok) == (False, True, True)


def test_a_camera_that_moves_straight_ahead_gets_a_model(tmp_path):
    eyes = np.array([[400 + n % 2, 400 + n % 3, -600 + 30 * n] for n in range(6)], float)
    photos = write(tmp_path / "in", (view(np.eye(3), eye)[0] for eye in eyes))
    assert tiepoint.batch(photos, tmp_path / "out", **QUICK).models == [6]
    assert misfit(centres(model_in(tmp_path / "out")), eyes) < 3


def test_a_camera_that_only_turns_is_told_why_there_is_no_model(run, tmp_path):
    eye = np.array([400, 400, -450.0])
    photos = write(
        tmp_path / "in", (view(turned(0.02 * n, 0.08 * n, 0), eye)[0] for n in (-1, 0, 1))
    )
    status, text, _ = run("batch", photos, "-o", "out", "--reconstruct", "--workers=1")
    assert (status, "no parallax" in text, "Move sideways" in text) == (1, True, True)


def test_an_object_that_turns_before_a_still_camera_is_modelled(arc, tmp_path):
    room = cv2.resize(picture("astronaut"), (SIDE, SIDE))
    inside = cv2.circle(np.zeros((SIDE, SIDE), np.uint8), (240, 240), 150, 1, -1)[..., None]
    shots = (np.where(inside, PIL.Image.open(arc[0] / name), room) for name in NAMES)
    summary = tiepoint.batch(write(tmp_path / "in", shots), tmp_path / "out", **QUICK)
    assert "stood still" in summary.notes[0]
    assert misfit(centres(model_in(tmp_path / "out")), arc[1]) < 3


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """A video at 10 frames a second in which every third frame is blurred, and its true centres."""
    path, eyes = tmp_path_factory.mktemp("walk") / "walk.mp4", []
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 10, (SIDE, SIDE))
    for n, angle in enumerate(np.linspace(-0.25, 0.25, 36)):
        R = turned(0.1 * np.cos(8 * angle), angle, 0)
        eyes.append([400 + 200 * angle, 400, 0] - 520 * R[2])
        pixels = view(R, eyes[-1])[0]
        writer.write(cv2.blur(pixels, (9, 1)) if n % 3 == 1 else pixels)
    writer.release()
    return path, np.array(eyes)


def test_a_video_gives_its_path_from_sharp_keyframes(walk, tmp_path):
    summary = tiepoint.batch(walk[0], tmp_path, **QUICK)
    rows = np.loadtxt(tmp_path / "trajectory.txt")
    numbers = np.rint(rows[:, 0] * 10).astype(int)
    assert 4 <= len(rows) == summary.images < 18
    assert 1 not in numbers % 3
    assert misfit(rows[:, 1:4], walk[1][numbers]) < 2
    assert len(list((tmp_path / "images").iterdir())) == len(rows)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"#EXTM3U\nwalk.mp4\n", "nor a video"),
    ],
)
def test_a_broken_video_is_an_error(walk, tmp_path, damage, cause):
    (tmp_path / "bad.mp4").write_bytes(damage(walk[0].read_bytes()))
    with pytest.raises(InputError, match=cause):
        tiepoint.batch(tmp_path / "bad.mp4", tmp_path / "out")
