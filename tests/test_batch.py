"""Collections. Skipped without the `sfm` extra."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import GPS, IFD, Base
from scenes import DATA, STORED, about_centre, disk_limit, picture, warped
from views import photograph

import tiepoint
from tiepoint import InputError
from tiepoint.collection import tasks
from tiepoint.core.transforms import homogeneous

pycolmap, h5py = pytest.importorskip("pycolmap"), pytest.importorskip("h5py")
NAMES = ["=1+1.jpg", "a b.jpg", "sub/é.jpg", "v10.jpg", "图像.jpg"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The photos, their poses, and a finished run."""
    root = tmp_path_factory.mktemp("collection")
    poses = photograph(root / "in", NAMES)
    return root, poses, tiepoint.batch(root / "in", root / "out", workers=1, reconstruct=True)


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[0] / "in", tmp_path / "in"))


def contents(out):
    """Everything that the mapper reads."""
    with pycolmap.Database.open(out / "database.db") as database:
        images = [
            (i.name, database.read_keypoints(i.image_id).tolist())
            for i in database.read_all_images()
        ]
        ids, geometries = database.read_two_view_geometries()
    return images, sorted(zip(ids, (g.inlier_matches.tolist() for g in geometries), strict=True))


def table(out):
    with (out / "pairs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def searches(monkeypatch):
    """A list that grows with each pair that is searched."""
    calls, search = [], tasks.search_pair
    monkeypatch.setattr(tasks, "search_pair", lambda *given: calls.append(given) or search(*given))
    return calls


def test_the_mapper_finds_the_true_poses_from_long_tracks(original):
    root, poses, summary = original
    assert (summary.matched, summary.components, summary.models) == (10, [NAMES], [5])
    model = pycolmap.Reconstruction(root / "out" / "sparse" / "0")
    assert model.compute_mean_track_length() > 3.5
    assert model.compute_mean_reprojection_error() < 0.3
    first, last = (
        model.find_image_with_name(NAMES[i]).cam_from_world().rotation.matrix() for i in (0, -1)
    )
    assert np.abs(last @ first.T - poses[NAMES[-1]][0] @ poses[NAMES[0]][0].T).max() < 0.03


def test_hloc_files_hold_the_same_matches(original):
    out = original[0] / "out"
    with (
        h5py.File(out / "features.h5") as features,
        h5py.File(out / "matches.h5") as matches,
        pycolmap.Database.open(out / "database.db") as database,
    ):
        assert np.allclose(
            features["sub/é.jpg/keypoints"], database.read_keypoints(3) - 0.5, atol=1e-3
        )
        i, j = (3, 4) if "sub-é.jpg/v10.jpg" in matches else (4, 3)
        partners = matches["/".join(NAMES[n - 1].replace("/", "-") for n in (i, j))]["matches0"][:]
        assert len(partners) == len(database.read_keypoints(i))
        assert {(k, m) for k, m in enumerate(partners) if m >= 0} == set(
            map(tuple, database.read_matches(i, j))
        )


def test_names_never_open_as_formulas(original):
    names = {row[f"image{side}"] for row in table(original[0] / "out") for side in "01"}
    assert names == {"./=1+1.jpg", *NAMES[1:]}


def test_workers_and_the_order_of_pairs_change_nothing(original, folder, tmp_path):
    lines = [f"{b} {a}" for i, a in enumerate(NAMES) for b in NAMES[i + 1 :]]
    (tmp_path / "list.txt").write_text(
        "\n".join(np.random.default_rng(0).permutation(lines)), "utf-8"
    )
    tiepoint.batch(folder, tmp_path / "out", pairs=tmp_path / "list.txt", workers=4)
    assert contents(tmp_path / "out") == contents(original[0] / "out")


def test_only_new_work_is_done(original, folder, tmp_path, monkeypatch):
    out, calls = Path(shutil.copytree(original[0] / "out", tmp_path / "out")), searches(monkeypatch)
    (folder / "v10.jpg").rename(folder / "renamed.jpg")
    assert (tiepoint.batch(folder, out, workers=1).matched, len(calls)) == (10, 0)
    cv2.imwrite(folder / "renamed.jpg", cv2.imread(folder / "renamed.jpg") // 2)
    assert (tiepoint.batch(folder, out, workers=1).matched, len(calls)) == (10, 4)


def test_a_killed_run_goes_on_where_it_stopped(original, folder, tmp_path, monkeypatch):
    code = """if True:
        import os, sys, tiepoint
        def progress(stage, done, total):
            if stage == "matching" and done == 6:
                os.kill(os.getpid(), 9)
        tiepoint.batch(*sys.argv[1:], workers=1, progress=progress)"""
    assert subprocess.run([sys.executable, "-c", code, folder, tmp_path / "out"]).returncode == -9
    calls = searches(monkeypatch)
    tiepoint.batch(folder, tmp_path / "out", workers=1)
    assert len(calls) == 4
    assert contents(tmp_path / "out") == contents(original[0] / "out")


def test_a_dask_cluster_survives_the_loss_of_a_worker(original, folder, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster:
        victims = [next(iter(cluster.workers.values())).pid]

        def progress(stage, done, total):
            if stage == "matching" and victims:
                os.kill(victims.pop(), 9)

        tiepoint.batch(
            folder, tmp_path / "out", scheduler=cluster.scheduler_address, progress=progress
        )
    assert not victims
    assert contents(tmp_path / "out") == contents(original[0] / "out")


def test_a_second_run_is_refused_while_the_first_lives(folder, tmp_path):
    others = []

    def progress(*_):
        command = [sys.executable, "-m", "tiepoint", "batch", folder, "-o", tmp_path / "out"]
        others or others.append(subprocess.run(command, capture_output=True, text=True))

    assert tiepoint.batch(
        folder, tmp_path / "out", workers=1, pairs="sequential", neighbours=1, progress=progress
    )
    assert (others[0].returncode, "another run" in others[0].stderr) == (2, True)


@pytest.mark.parametrize("limit", [1000, 60_000, 150_000])
def test_a_full_disk_is_an_error_and_loses_nothing(original, folder, tmp_path, limit):
    out = Path(shutil.copytree(original[0] / "out", tmp_path / "out"))
    if limit == 1000:
        shutil.copy(DATA / "camera.jpg", folder)
    with disk_limit(limit), pytest.raises(InputError, match="cannot write"):
        tiepoint.batch(folder, out, workers=1)
    assert contents(out) == contents(original[0] / "out")
    assert not list(out.rglob(".partial*"))


def test_another_programs_database_is_left_alone(folder):
    (folder / "database.db").write_text("theirs")
    with pytest.raises(InputError, match="not from Tiepoint"):
        tiepoint.batch(folder, folder)


def test_unreadable_files_are_skipped_and_strangers_stand_alone(run, folder):
    (folder / "cut.jpg").write_bytes((folder / "v10.jpg").read_bytes()[:5000])
    shutil.copy(DATA / "hubble.jpg", folder)
    status, out, err = run("batch", folder, "-o", "out", "--workers=1", "--json", "--preset=fast")
    assert (status, json.loads(out)["components"]) == (0, [NAMES, ["hubble.jpg"]])
    assert "cut.jpg" in err
    assert "truncated" in err


def test_the_full_search_joins_a_close_up(folder, tmp_path):
    whole = cv2.imread(folder / "v10.jpg")
    cv2.imwrite(folder / "zoom.jpg", warped(whole, about_centre(whole, 0, 5)))
    assert len(tiepoint.batch(folder, tmp_path / "out", workers=1).components) == 1
    assert 0 < sum(row["search"] == "full" for row in table(tmp_path / "out")) <= 3


def test_masks(folder, tmp_path):
    (tmp_path / "masks").mkdir()
    cv2.imwrite(
        tmp_path / "masks" / "v10.jpg.png", np.tile(np.arange(480) >= 240, (480, 1)).astype("u1")
    )
    tiepoint.batch(folder, tmp_path / "out", masks=tmp_path / "masks", workers=1)
    points = {name: np.array(points) for name, points in contents(tmp_path / "out")[0]}
    assert points["v10.jpg"][:, 0].min() > 240 > points["a b.jpg"][:, 0].min()


@pytest.mark.parametrize("orientation", STORED)
def test_colmap_gets_the_pixels_as_stored(tmp_path, orientation):
    (tmp_path / "in").mkdir()
    exif, upright = PIL.Image.Exif(), PIL.Image.fromarray(picture("left")[:300, 200:600])
    exif[Base.Orientation] = orientation
    upright.transpose(STORED[orientation]).save(tmp_path / "in" / "a.png", exif=exif)
    upright.save(tmp_path / "in" / "b.png")
    tiepoint.batch(tmp_path / "in", tmp_path / "out", workers=1)
    with pycolmap.Database.open(tmp_path / "out" / "database.db") as database:
        geometry, camera = database.read_two_view_geometry(1, 2), database.read_camera(1)
        a, b = (database.read_keypoints(i + 1)[geometry.inlier_matches[:, i]] for i in (0, 1))
    # Pictures of each pixel's own COLMAP coordinates, stored in the same way.
    ramps = [
        PIL.Image.fromarray(r + np.float32(0.5)) for r in np.mgrid[:300, :400][::-1].astype("f4")
    ]
    stored = np.dstack([ramp.transpose(STORED[orientation]) for ramp in ramps])
    assert (camera.height, camera.width) == stored.shape[:2]
    assert np.median(np.abs(cv2.remap(stored, a[None] - 0.5, None, cv2.INTER_LINEAR)[0] - b)) < 0.05
    mapped = homogeneous(a) @ geometry.H.T
    assert np.median(np.abs(mapped[:, :2] / mapped[:, 2:] - b)) < 0.05


def test_exif_gives_cameras_and_neighbours(folder, tmp_path):
    for name, seconds in zip(NAMES, (0, 1, 30, 31.5, 33), strict=True):
        exif = PIL.Image.Exif()
        exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 38
        exif[IFD.GPSInfo] = {
            GPS.GPSLatitudeRef: "S",
            GPS.GPSLatitude: (33, 2, seconds),
            GPS.GPSLongitude: (18, 0, 0),
        }
        PIL.Image.open(folder / name).copy().save(folder / name, exif=exif)
    summary = tiepoint.batch(folder, tmp_path / "out", pairs="gps", neighbours=1, workers=1)
    assert summary.components == [NAMES[2:], NAMES[:2]]
    with pycolmap.Database.open(tmp_path / "out" / "database.db") as database:
        [camera] = database.read_all_cameras()
    assert (camera.has_prior_focal_length, round(camera.focal_length)) == (True, 596)


def test_retrieval_pairs_each_scene_with_itself(tmp_path):
    for name in ("left", "astronaut", "camera", "hubble", "page"):
        cv2.imwrite(tmp_path / f"{name}0.png", picture(name))
        cv2.imwrite(
            tmp_path / f"{name}1.png",
            np.rot90(warped(picture(name), about_centre(picture(name), 10, 1.2))),
        )
    summary = tiepoint.batch(tmp_path, tmp_path / "out", pairs="retrieval", neighbours=1, workers=1)
    assert (summary.pairs, summary.matched) == (5, 5)


@pytest.mark.parametrize("method", ["spot", None])
def test_a_detector_free_matcher_gives_long_tracks(folder, tmp_path, method):
    def dense(first, second):
        second = cv2.resize(second, first.shape[::-1])
        flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(
            first, second, None
        )
        # Its points differ from pair to pair.
        points = np.random.default_rng(int(second.sum())).integers(
            first.shape[::-1], size=(1500, 2)
        )
        return points, points + flow[points[:, 1], points[:, 0]]

    assert tiepoint.batch(
        folder, tmp_path / "out", method=method or dense, workers=2, reconstruct=True
    ).models == [5]
    model = pycolmap.Reconstruction(tmp_path / "out" / "sparse" / "0")
    assert sum(point.track.length() > 2 for point in model.points3D.values()) > 200
    assert model.compute_mean_reprojection_error() < 0.5


def test_a_left_out_photo_is_localized(run, original, folder):
    poses, query = original[1], Path("query é.jpg")
    (folder / "sub" / "é.jpg").rename(query)
    assert (
        run("batch", folder, "-o", "out", "--workers=1", "--reconstruct", "--cameras=one")[0] == 0
    )
    # In the true frame, with 100 scene pixels to the metre.
    model, others = pycolmap.Reconstruction("out/sparse/0"), [n for n in NAMES if n != "sub/é.jpg"]
    found, true = model.find_image_with_name(others[0]).cam_from_world(), poses[others[0]]
    centres = [
        (model.find_image_with_name(n).projection_center(), -poses[n][0].T @ poses[n][1])
        for n in others
    ]
    scale = (
        np.linalg.norm(centres[0][1] - centres[3][1])
        / np.linalg.norm(centres[0][0] - centres[3][0])
        / 100
    )
    model.transform(
        pycolmap.Sim3d(
            scale,
            pycolmap.Rotation3d(true[0].T @ found.rotation.matrix()),
            true[0].T @ (scale * found.translation - true[1] / 100),
        )
    )
    model.write("out/sparse/0")
    R, t = poses["sub/é.jpg"]
    x, y, z, w = pycolmap.Rotation3d(R).quat
    pose = " ".join(map(str, [w, x, y, z, *t / 100]))
    Path("truth.txt").write_text(f"day/{query} {pose}\r\nhubble.jpg {pose}\r\n", "utf-8-sig")
    options = (
        "--truth=truth.txt",
        "-o",
        "poses.txt",
        "--workers=1",
        "--cache=out/store",
        "--preset=fast",
    )
    status, out, err = run("localize", "out/sparse", folder, query, DATA / "hubble.jpg", *options)
    assert (status, out.splitlines()[0]) == (1, "Within 0.25 m and 2 degrees: 50.0%")
    assert "hubble.jpg is not placed" in err
    assert Path("poses.txt").read_text("utf-8").rsplit(" ", 7)[0] == query.name
