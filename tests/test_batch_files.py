"""What `batch` does to the files around it, and whether other tools can use what it writes."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import DATA, disk_limit
from views import photograph

import tiepoint
from tiepoint import InputError
from tiepoint.collection import workers
from tiepoint.collection.store import Store
from tiepoint.core.weights import write_manifest

pycolmap, h5py = pytest.importorskip("pycolmap"), pytest.importorskip("h5py")
OUTPUTS = ["database.db", "features.h5", "matches.h5", "pairs.txt", "pairs.csv", "summary.json"]
QUICK = {"workers": 1, "max_points": 600}


@pytest.fixture
def old(request, tmp_path):
    """Two small photos, and the output of an earlier release: by default 0.2.0."""
    shutil.unpack_archive(DATA / f"batch_{getattr(request, 'param', '0.2.0')}.zip", tmp_path)
    return tmp_path / "photos", tmp_path / "out"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    photograph(root / "in", ["a b.jpg", "b.webp", "c.jpg", "d.jpg"])
    tiepoint.batch(root / "in", root / "out", reconstruct=True, **QUICK)
    return root


@pytest.fixture
def modelled(built, tmp_path):
    """A copy of four photos and their finished run."""
    shutil.copytree(built, tmp_path / "copy", symlinks=True)
    return tmp_path / "copy" / "in", tmp_path / "copy" / "out"


@pytest.mark.parametrize("old", ["0.1.0", "0.2.0"], indirect=True)
def test_an_earlier_releases_store_opens_whole_and_its_folder_is_still_ours(old):
    photos, out = old
    pieces = {}
    for path in out.glob("store/*/*/*.npz"):
        with Store(out / "store").read(kind := path.parts[-3][:-1], path.stem) as stored:
            pieces.setdefault(kind, []).append(stored)
    assert {kind: len(all_) for kind, all_ in pieces.items()} == {
        "feature": 2,
        "photo": 2,
        "pair": 1,
    }
    assert [photo["size"] for photo in pieces["photo"]] == [[128, 96]] * 2
    assert all(len(f["points0"]) == len(f["descriptors0"]) > 50 for f in pieces["feature"])
    table = pieces["pair"][0]["table"]
    assert np.abs(np.abs(table[:, :2] - table[:, 2:4]) - [9, 6]).mean() < 0.2
    before = {path: path.read_bytes() for path in out.glob("store/*/*/*")}
    assert tiepoint.batch(photos, out, workers=1).matched == 1
    # Its pieces came from other networks, so they stay as they are beside the new ones.
    assert len(list(out.glob("store/pairs/*/*"))) > 1
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("earlier", ["nothing", "0.2.0", "this version"])
def test_a_users_file_is_never_overwritten(old, name, earlier):
    photos, out = old
    if earlier == "nothing":
        for output in OUTPUTS:
            (out / output).unlink()
    elif earlier == "this version":
        tiepoint.batch(photos, out, workers=1)
    (out / name).write_text("my own\nfile\n")
    with pytest.raises(InputError, match="not from Tiepoint"):
        tiepoint.batch(photos, out, workers=1)
    assert (out / name).read_text() == "my own\nfile\n"


def test_our_files_are_known_without_the_store_and_after_colmap_has_opened_them(old):
    photos, out = old
    for _ in range(2):
        shutil.rmtree(out / "store")
        assert tiepoint.batch(photos, out, workers=1).matched == 1
        with pycolmap.Database.open(out / "database.db") as database:
            database.update_camera(camera := database.read_camera(1))
    with pycolmap.Database.open(out / "database.db") as database:
        camera.focal_length = 77
        database.update_camera(camera)
    with pytest.raises(InputError, match="edited"):
        tiepoint.batch(photos, out, workers=1)


def test_a_model_is_never_left_beside_a_database_that_it_does_not_fit(modelled):
    photos, out = modelled
    (out / ".partial-killed" / "0").mkdir(parents=True)
    tiepoint.batch(photos, out, **QUICK)
    assert (out / "sparse" / "0").is_dir()
    assert not list(out.glob(".partial*"))
    (photos / "c.jpg").unlink()
    assert "sparse.1" in tiepoint.batch(photos, out, **QUICK).notes[0]
    assert not any((out / name).exists() for name in ("sparse", "points.ply"))
    assert pycolmap.Reconstruction(out / "sparse.1" / "0").num_reg_images() == 4
    assert (out / "sparse.1" / "points.ply").exists()


@pytest.mark.parametrize("name", ["images.bin", "points3D.bin", "cameras.bin", "frames.bin"])
def test_a_model_that_was_cut_short_is_not_published(modelled, monkeypatch, name):
    photos, out = modelled
    write, before = pycolmap.Reconstruction.write, (out / "sparse" / "0" / name).read_bytes()

    def short(model, folder):
        write(model, folder)
        os.truncate(folder / name, (folder / name).stat().st_size - 8)

    monkeypatch.setattr(pycolmap.Reconstruction, "write", short)
    with pytest.raises(InputError, match="cut short"):
        tiepoint.batch(photos, out, reconstruct=True, **QUICK)
    assert (out / "sparse" / "0" / name).read_bytes() == before


def test_a_disk_that_fills_while_mapping_is_an_error(modelled):
    photos, out = modelled
    full = ExitStack()

    def progress(stage, done, total):
        if (stage, done) == ("reconstructing", 3):
            full.enter_context(disk_limit(20_000))

    with pytest.raises(InputError, match="cannot write"), full:
        tiepoint.batch(photos, out, reconstruct=True, progress=progress, **QUICK)
    assert pycolmap.Reconstruction(out / "sparse" / "0").num_reg_images() == 4


def test_colmap_can_read_every_image_and_hloc_every_name(built):
    out = built / "out"
    model = pycolmap.Reconstruction(out / "sparse" / "0")
    for image in model.images.values():
        assert pycolmap.Bitmap.read(out / "images-colmap" / image.name, True).width == 480
    copy = model.find_image_with_name("b.webp.jpg")
    assert (
        np.mean([model.points3D[p.point3D_id].color for p in copy.get_observation_points2D()]) > 50
    )
    lines = [line.split() for line in (out / "pairs.txt").read_text().splitlines()]
    with h5py.File(out / "features.h5") as features, h5py.File(out / "matches.h5") as matches:
        assert len(lines) == 6
        for first, second in lines:
            assert len(matches[first][second]["matches0"]) == len(features[first]["keypoints"])
            assert (out / "images-hloc" / first).is_file()
    [pose] = tiepoint.localize(
        out / "sparse", built / "in", built / "in" / "b.webp", cache=out / "store", workers=1
    )
    assert np.allclose(pose.R, copy.cam_from_world().rotation.matrix(), atol=2e-3)


def test_hloc_finds_an_entry_for_every_pair_that_was_asked_for(old, tmp_path):
    photos, out = old
    cv2.imwrite(photos / "other.png", cv2.resize(cv2.imread(DATA / "hubble.jpg"), (128, 96)))
    (photos / "broken.png").write_text("no picture")
    (tmp_path / "list.txt").write_text("a.png b.png\na.png other.png\na.png broken.png\n")
    tiepoint.batch(photos, out, pairs=tmp_path / "list.txt", workers=1, preset="fast")
    with h5py.File(out / "matches.h5") as file:
        for other in ("other.png", "broken.png"):
            entry = file.get(f"a.png/{other}") or file[f"{other}/a.png"]
            assert set(entry["matches0"][:]) == {-1}
            assert not entry["matching_scores0"][:].any()


def test_a_mask_that_fits_no_image_is_reported(run, old):
    Path("masks").mkdir()
    for name in ("a.png.png", "b_mask.png"):
        cv2.imwrite(f"masks/{name}", np.full((96, 128), 255, np.uint8))
    status, _, err = run("batch", old[0], "-o", "work", "--masks=masks", "--workers=1")
    assert (status, err.count("fits no image"), "b_mask.png" in err) == (0, 1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such names")
def test_names_that_are_not_utf_8(run, modelled):
    photos, out = modelled
    odd = os.fsdecode(b"caf\xe9")
    query = shutil.copy(photos / "c.jpg", photos / f"{odd}.jpg")
    options = "-o", "poses.txt", "--workers=1", f"--cache={out}/store"
    assert run("localize", out / "sparse", photos, query, photos / "d.jpg", *options)[0] == 0
    assert [line.split()[0] for line in Path("poses.txt").read_bytes().splitlines()] == [
        b"caf\xe9.jpg",
        b"d.jpg",
    ]
    root = photos.parent.rename(photos.parent.with_name(odd))
    summary = tiepoint.batch(root / "in", root / "out", reconstruct=True, **QUICK)
    assert (summary.models, list(summary.skipped)) == ([4], [f"{odd}.jpg"])


def test_work_is_not_reused_across_weights_options_or_versions(old, tmp_path, monkeypatch):
    def redone(**options):
        before = set(old[1].glob("store/pairs/*/*"))
        tiepoint.batch(*old, workers=1, weights=weights, **options)
        return set(old[1].glob("store/pairs/*/*")) != before

    weights = shutil.copytree(Path(tiepoint.__file__).parent / "weights", tmp_path / "weights")
    redone()
    assert not redone()
    for path in sorted(weights.glob("spot*.onnx")):
        with path.open("ab") as file:
            file.write(b"\x32\x01x")  # another doc_string
        write_manifest(weights)
        assert redone()
    assert redone(filter="ratio")
    assert redone(min_confidence=0.6)
    monkeypatch.setattr("tiepoint.pipeline.plan.__version__", "99")
    assert redone()


def test_a_scheduler_without_workers_is_named_and_so_is_its_loss(old, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 1)
    cluster = distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address=None, processes=False, protocol="tcp"
    )
    said = []

    class Closer(logging.Handler):
        def emit(self, record):
            said.append(record.getMessage())
            threading.Timer(0.3, cluster.close).start()

    monkeypatch.setattr(logging.getLogger("tiepoint"), "handlers", [Closer()])
    with pytest.raises(InputError, match="lost the scheduler"):
        tiepoint.batch(*old, scheduler=cluster.scheduler_address)
    assert len(said) == 1
    assert "waiting for a worker" in said[0]


def test_nothing_is_left_in_the_home_but_our_own_cache(old, tmp_path):
    (home := tmp_path / "home").mkdir()
    code = """if True:
        import sys, tiepoint
        a, b = (f"{sys.argv[1]}/{name}.png" for name in "ab")
        assert tiepoint.match(a, b) and tiepoint.register(a, b).ok
        assert tiepoint.batch(*sys.argv[1:], workers=2)"""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "ORT_"))}
    places = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(home))
    subprocess.run([sys.executable, "-c", code, *old], env=plain | places, check=True)
    left = [path.relative_to(home) for path in home.rglob("*") if path.is_file()]
    assert [path for path in left if "tiepoint" not in path.parts] == []
