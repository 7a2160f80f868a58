"""Models from `batch`: density, cameras, GPS, growth, videos, and the files made from them."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import GPS, IFD
from scenes import SHARED, STORED, picture
from views import CAMERA, SIDE, photograph

import tiepoint
from tiepoint import Camera, InputError
from tiepoint.core.transforms import transform
from tiepoint.io.video import Frame, keyframes

pycolmap = pytest.importorskip("pycolmap")
NAMES = ["<!--<script>.jpg", *(f"v{n}.jpg" for n in range(1, 7))]
QUICK = {"workers": 1, "max_points": 1000, "reconstruct": True}
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
METRE = 10  # units of the scene


def centre(pose):
    return -pose[0].T @ pose[1]


def misses(found, true):
    """Between (N, 3) positions, after a similarity fit."""
    found, true = np.array(found), np.array(true)
    return np.linalg.norm(pycolmap.estimate_sim3d(found, true) * found - true, axis=1)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Photos with GPS, of which one fix is 40 m off; their true places; and a finished run."""
    root = tmp_path_factory.mktemp("survey")
    poses = photograph(root / "in", NAMES)
    places = {name: centre(pose) * [1, -1, -1] / METRE for name, pose in poses.items()}
    for name, place in places.items():
        fix = place + [40, 0, 0] * np.array(name == "v2.jpg")
        [(south, west, up)] = pycolmap.GPSTransform().enu_to_ellipsoid([fix], -33, -70, 500)
        exif = PIL.Image.Exif()
        exif[IFD.GPSInfo] = {
            GPS.GPSLatitudeRef: "S",
            GPS.GPSLatitude: (32, 59, (-south - 33) * 3600 + 60),
            GPS.GPSLongitudeRef: "W",
            GPS.GPSLongitude: (69, 59, (-west - 70) * 3600 + 60),
            GPS.GPSAltitude: up,
        }
        PIL.Image.open(root / "in" / name).copy().save(root / "in" / name, exif=exif, quality=95)
    return root, places, tiepoint.batch(root / "in", root / "out", camera=CAMERA, **QUICK)


@pytest.fixture
def copied(survey, tmp_path):
    shutil.copytree(survey[0], tmp_path / "copy")
    return tmp_path / "copy" / "in", tmp_path / "copy" / "out"


def test_gps_puts_the_model_in_metres_despite_a_bad_fix(survey):
    root, places, summary = survey
    place, earth = summary.georeference, pycolmap.GPSTransform()
    assert place.outliers == ["v2.jpg"]
    assert np.allclose(place.residuals["v2.jpg"], [-40, 0, 0], atol=0.1)
    for image in pycolmap.Reconstruction(root / "out" / "sparse" / "0").images.values():
        fix = earth.enu_to_ellipsoid([image.projection_center()], *place.origin)
        assert np.allclose(
            earth.ellipsoid_to_enu(fix, -33, -70, 500), places[image.name], atol=0.05
        )
    with pycolmap.Database.open(root / "out" / "database.db") as database:
        priors = database.read_all_pose_priors()
    assert len(priors) == 7
    assert np.allclose(priors[0].position, [-33, -70, 500 + places[NAMES[0]][2]], atol=0.01)
    warp = pytest.importorskip("rasterio.warp")
    [[latitude, longitude, _]] = earth.enu_to_ellipsoid([[300, 200, 0]], *place.origin)
    east_north = warp.transform("EPSG:4326", place.crs, [longitude], [latitude])
    assert np.allclose(np.ravel(east_north), [300, 200], atol=0.05)


@pytest.mark.parametrize("spread", [0, 1])
def test_fixes_in_one_place_give_no_scale_and_fixes_along_a_line_no_tilt(spread):
    from tiepoint.collection.gps import georeference

    model, facts = pycolmap.Reconstruction(), []
    model.add_camera_with_trivial_rig(pycolmap.Camera.create_from_model_name(1, "PINHOLE", 1, 9, 9))
    for n in range(6):  # a drive north
        pose = pycolmap.Rigid3d(pycolmap.Rotation3d(), [n % 2 / 99, 5, -n])
        model.add_image_with_trivial_frame(
            pycolmap.Image(str(n), camera_id=1, image_id=n + 1), pose
        )
        position = 50 + spread * n / 1e4, 8 + spread * (n % 3) / 1e6
        facts.append({"position": position, "altitude": None, "size": (9, 9), "orientation": 1})
    place = georeference(model, facts, None, 0)
    if spread:
        R = model.images[1].cam_from_world().rotation.matrix()
        assert place.levelled
        assert np.allclose(R, [[1, 0, 0], [0, 0, -1], [0, 1, 0]], atol=0.01)
    else:
        assert "too close" in place


def test_the_files_to_take_away_agree_with_the_model(survey):
    out, summary = survey[0] / "out", survey[2]
    model, cloud = pycolmap.Reconstruction(out / "sparse" / "0"), pycolmap.Reconstruction()
    cloud.import_PLY(out / "points.ply")
    assert cloud.num_points3D() == model.num_points3D() == summary.points
    assert np.allclose(cloud.compute_centroid(), model.compute_centroid(), atol=1e-3)
    rows, whole = (
        np.loadtxt(out / "trajectory.txt"),
        json.loads((out / "transforms.json").read_text()),
    )
    assert (rows[:, 0].tolist(), len(whole["frames"])) == (list(range(7)), 7)
    for frame in whole["frames"]:
        image = model.find_image_with_name(Path(frame["file_path"]).name)
        assert (out / frame["file_path"]).is_file()
        seen = image.get_observation_points2D()[0]
        point = model.points3D[seen.point3D_id].xyz
        x, y, z, _ = np.linalg.solve(frame["transform_matrix"], [*point, 1])
        pixel = whole["cx"] - whole["fl_x"] * x / z, whole["cy"] + whole["fl_y"] * y / z
        assert z < 0
        assert np.allclose(pixel, seen.xy, atol=1)
        [row] = rows[np.abs(rows[:, 1:4] - image.projection_center()).max(1) < 1e-5]
        ray = pycolmap.Rotation3d(row[4:]).matrix().T @ (point - row[1:4])
        assert np.allclose(ray, [x, -y, -z], atol=1e-4)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_draws_the_model_and_keeps_names_as_text(survey):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.goto((survey[0] / "out" / "model.html").as_uri())
        assert sorted(page.locator("td:first-child").all_text_contents()) == NAMES
        assert "v2.jpg has a bad GPS fix" in page.inner_text("#weak")
        count = "pen.getImageData(0, 0, canvas.width, canvas.height).data.filter(v => v).length"
        painted = page.evaluate(count)
        page.uncheck("#points")
        assert painted > page.evaluate(f"draw(), {count}") + 5000 > 6000


def test_max_points_sets_the_density_and_tracks_are_one_point_of_the_scene(survey, copied):
    dense = tiepoint.batch(*copied, camera=CAMERA, **QUICK | {"max_points": 4000})
    assert dense.points > 2.5 * survey[2].points > 1500
    assert (dense.error_px < 0.15, dense.track_length > 4.5) == (True, True)
    model = pycolmap.Reconstruction(copied[1] / "sparse" / "0")
    assert 3000 < max(image.num_points2D() for image in model.images.values()) <= 4000


def test_colmap_can_continue_a_model_after_photos_are_added(copied, tmp_path):
    photos, out = copied
    for name in ("v1.jpg", "v4.jpg"):
        (photos / name).rename(tmp_path / name)
    for name in NAMES:  # without GPS, only the old model can give the frame
        path = photos / name if (photos / name).exists() else tmp_path / name
        PIL.Image.open(path).copy().save(path, quality=95, exif=b"")
    tiepoint.batch(photos, out, cameras="one", **QUICK)
    before = pycolmap.Reconstruction(out / "sparse" / "0")
    before.transform(pycolmap.Sim3d(7, pycolmap.Rotation3d(), [100, 0, 0]))
    before.write(out / "sparse" / "0")
    for name in ("v1.jpg", "v4.jpg"):
        (tmp_path / name).rename(photos / name)
    tiepoint.batch(photos, out, cameras="one", **QUICK | {"reconstruct": False})
    [theirs] = pycolmap.incremental_mapping(
        out / "database.db", photos, tmp_path / "more", input_path=out / "sparse" / "0"
    ).values()
    assert (theirs.num_reg_images(), theirs.compute_mean_reprojection_error() < 0.2) == (7, True)
    assert tiepoint.batch(photos, out, cameras="one", **QUICK).models == [7]
    ours = pycolmap.Reconstruction(out / "sparse" / "0")
    for number, image in before.images.items():
        assert np.allclose(
            ours.images[number].projection_center(), image.projection_center(), atol=0.5
        )


LENSES = [
    ((), "", "PINHOLE"),
    ((0.1,), "", "OPENCV"),
    ((0.1, -0.05, 0.01, -0.02), "", "OPENCV"),
    ((0.1, -0.05, 0.01, -0.02, 0.02, 0.03, 0, 0), "", "FULL_OPENCV"),
    ((0.05, 0.01, 0, 0), "fisheye", "OPENCV_FISHEYE"),
    ((0.5,), "fov", "FOV"),
]


@pytest.mark.parametrize(("distortion", "model", "name"), LENSES)
def test_colmaps_lens_is_ours_however_the_photo_is_stored(distortion, model, name):
    from tiepoint.collection.lenses import colmap_camera, to_colmap

    camera = Camera(500, 510, 310, 250, distortion, model)
    rays = np.random.default_rng(0).uniform(-0.4, 0.4, (20, 2))
    pixels = camera.distort(transform(camera.K, rays))
    for orientation in STORED:
        facts = {"size": (640, 480), "orientation": orientation, "focal": None}
        theirs, change = colmap_camera(facts, camera), to_colmap(facts)
        assert theirs.model_name == name
        assert np.allclose(
            theirs.cam_from_img(transform(change, pixels)), rays @ change[:2, :2].T, atol=1e-6
        )


def test_a_given_lens_is_used_and_a_wrong_camera_gives_no_model(run, tmp_path):
    poses, lens = photograph(tmp_path / "in", NAMES[1:5]), Camera(600, 600, 239.5, 239.5, (0.4, 0))
    ideal = lens.undistort(np.mgrid[:SIDE, :SIDE][::-1].reshape(2, -1).T.astype(float))
    ideal = np.float32(ideal.reshape(SIDE, SIDE, 2))
    for path in (tmp_path / "in").iterdir():
        cv2.imwrite(path, cv2.remap(cv2.imread(path), ideal, None, cv2.INTER_CUBIC))
    options = "in", "-o", "out", "--reconstruct", "--workers=1", "--max-points=1000"
    status, out, _ = run("batch", *options, "--camera=600,600,239.5,239.5,0.4,0")
    assert (status, out.splitlines()[-1][:20]) == (0, "Model: 4 of 4 images")
    model = pycolmap.Reconstruction("out/sparse/0")
    assert model.cameras[1].model.name == "SIMPLE_RADIAL"
    assert model.cameras[1].params.tolist() == [600, 240, 240, 0.4]
    found = [model.find_image_with_name(name).projection_center() for name in poses]
    assert misses(found, list(map(centre, poses.values()))).max() < 0.5
    status, out, _ = run("batch", *options, "--camera=1200,1200,479.5,479.5,0.4,0")
    assert (status, "contradict the camera" in out, Path("out/sparse").exists()) == (1, True, False)


def test_localize_uses_the_models_camera_only_for_a_photo_from_it(survey, tmp_path):
    photos, out = survey[0] / "in", survey[0] / "out"
    zoom = cv2.getRotationMatrix2D((239.5, 239.5), 0, 1.3)
    cv2.imwrite(
        tmp_path / "zoom.png", cv2.warpAffine(cv2.imread(photos / "v3.jpg"), zoom, (SIDE, SIDE))
    )
    queries, options = (
        [photos / "v3.jpg", tmp_path / "zoom.png"],
        {"cache": out / "store", "workers": 1},
    )
    own, zoomed = tiepoint.localize(out / "sparse", photos, queries, **options)
    assert (own.focal, zoomed.focal) == (600, pytest.approx(780, 0.02))
    given = "781,781,239.5,239.5"
    assert (
        tiepoint.localize(out / "sparse", photos, queries[1:], camera=given, **options)[0].focal
        == 781
    )


def test_a_still_camera_models_the_object_that_turns(tmp_path):
    poses = photograph(tmp_path / "in", NAMES[1:6])
    room = cv2.resize(cv2.cvtColor(picture("astronaut"), cv2.COLOR_RGB2BGR), (SIDE, SIDE))
    disc = np.hypot(*(np.mgrid[:SIDE, :SIDE] - SIDE / 2))[..., None] < 140
    for path in (tmp_path / "in").iterdir():
        cv2.imwrite(path, np.where(disc, cv2.imread(path), room))
    summary = tiepoint.batch(tmp_path / "in", tmp_path / "out", camera=CAMERA, **QUICK)
    assert (summary.models, "stood still" in summary.notes[0]) == ([5], True)
    model = pycolmap.Reconstruction(tmp_path / "out" / "sparse" / "0")
    found = [model.find_image_with_name(name).projection_center() for name in poses]
    assert misses(found, list(map(centre, poses.values()))).max() < 3


@pytest.mark.parametrize("camera", [CAMERA, None])
def test_a_camera_that_only_turns_is_told_to_move(tmp_path, camera):
    wide = cv2.resize(picture("left"), (800, 800))
    for n in range(4):
        R = cv2.Rodrigues(np.array([0.02 * n, 0.1 * n - 0.15, 0]))[0]
        H = CAMERA.K @ R @ np.linalg.inv([[600, 0, 400], [0, 600, 400], [0, 0, 1]])
        cv2.imwrite(tmp_path / f"{n}.png", cv2.warpPerspective(wide, H, (SIDE, SIDE)))
    summary = tiepoint.batch(tmp_path, tmp_path / "out", camera=camera, **QUICK)
    assert (summary.matched, summary.models, "no parallax" in summary.reason) == (6, [], True)


@pytest.mark.shared
def test_a_drive_straight_ahead_gets_every_frame(tmp_path):
    for path in sorted((SHARED / "traps" / "street" / "straight").iterdir())[:6]:
        shutil.copy(path, tmp_path)
    assert tiepoint.batch(tmp_path, tmp_path / "out", **QUICK).models == [6]


def write_video(path, frames):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()


def test_a_video_gives_its_true_path(survey, tmp_path):
    frames = [cv2.imread(survey[0] / "in" / name) for name in NAMES for _ in range(3)]
    write_video(tmp_path / "walk 100%d.avi", [0 * frames[0], *frames])
    summary = tiepoint.batch(tmp_path / "walk 100%d.avi", tmp_path / "out", **QUICK)
    shutil.rmtree(tmp_path / "out" / "store")
    assert summary.models == [len(list((tmp_path / "out" / "images").iterdir()))] >= [5]
    rows = np.loadtxt(tmp_path / "out" / "trajectory.txt")
    true = [survey[1][NAMES[(round(10 * seconds) - 1) // 3]] for seconds in rows[:, 0]]
    assert misses(rows[:, 1:4], true).max() < 0.1


def test_keyframes_are_sharp_and_follow_the_motion_not_the_clock():
    ground = cv2.cvtColor(picture("left"), cv2.COLOR_RGB2BGR)
    lefts = [0] * 40 + list(range(0, 400, 4))

    def frame(n):
        pixels = ground[100:340, lefts[n] :][:, :320]
        return Frame(n, n / 30, cv2.GaussianBlur(pixels, (0, 0), 1.2) if n % 4 else pixels)

    numbers = [key.number for key in keyframes(map(frame, range(len(lefts))))]
    assert all(n % 4 == 0 for n in numbers[:-1])
    steps = np.diff([lefts[n] for n in numbers])
    assert (steps[:-1].min() > 25, steps.max() < 80, lefts[numbers[-1]] > 370) == (True,) * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\0\0\0\x18ftypmp42" + bytes(500), "damaged"),
        (b"ffconcat version 1.0\nfile still.avi\n", "nor a video"),
        (None, "nothing moves"),
    ],
)
def test_a_broken_video_is_named(run, content, cause):
    write_video("still.avi", [np.ascontiguousarray(picture("left")[:240, :320])] * 5)
    Path("a.mp4").write_bytes(Path("still.avi").read_bytes() if content is None else content)
    status, _, err = run("batch", "a.mp4", "-o", "out")
    assert (status, cause in err.splitlines()[-1]) == (2, True)


def test_a_camera_of_another_size_is_refused(copied):
    with pytest.raises(InputError, match="camera"):
        tiepoint.batch(*copied, camera=Camera(600, 600, 320, 240, size=(640, 480)), **QUICK)
