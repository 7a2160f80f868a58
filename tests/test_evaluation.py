"""`eval` and `submit`, on small datasets in each layout."""

import csv
import importlib.util
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from scenes import DATA, SHARED, about_centre, grey, warped
from views import CAMERA, photograph, quaternion, write_tum

import tiepoint
from tiepoint.core.locks import locked
from tiepoint.evaluation import entrants, metrics
from tiepoint.evaluation.conditions import NOISES, add_noise, read_conditions
from tiepoint.evaluation.datasets import read_dataset
from tiepoint.evaluation.trial import Trial

SMALL = grey("astronaut")[:200, 128:368]
H = about_centre(SMALL, 15, 1.1)


def spaced(*values):
    return " ".join(f"{value:.12g}" for part in values for value in np.ravel(part))


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    """One pair in every layout that has poses, with its true motion."""
    root = tmp_path_factory.mktemp("posed")
    scene = root / "imc" / "train" / "relief"
    poses = photograph(scene / "images", ["a.jpg", "b.jpg"])
    (R0, t0), (R1, t1) = poses.values()
    R, t, K = R1 @ R0.T, t1 - R1 @ R0.T @ t0, CAMERA.K
    rows = [
        f"{name[0]},{spaced(K)},{spaced(pose[0])},{spaced(pose[1])}" for name, pose in poses.items()
    ]
    (scene / "calibration.csv").write_text(
        "\n".join(["image_id,camera_intrinsics,rotation_matrix,translation_vector", *rows])
    )
    (scene / "pair_covisibility.csv").write_text(
        "pair,covisibility,fundamental_matrix\na-b,0.7,0\nb-a,0.09,0\n"
    )
    (scene.parent / "scaling_factors.csv").write_text(",scene,scaling_factor\n0,relief,0.01\n")
    for layout in ("list", "jsonl", "colmap"):
        shutil.copytree(scene / "images", root / layout / "images")
    motion = np.vstack([np.column_stack([R, t]), [0, 0, 0, 1]])
    (root / "list" / "pairs_with_gt.txt").write_text(
        f"images/a.jpg images/b.jpg 1 3 {spaced(K, K, motion)}\n"
    )
    row = {"image0": "images/a.jpg", "image1": "images/b.jpg", "K0": K, "K1": K, "R": R, "t": t}
    (root / "jsonl" / "pairs.jsonl").write_text(json.dumps(row, default=np.ndarray.tolist))
    write_tum(root / "tum", 2)
    model = root / "colmap" / "sparse" / "0"
    model.mkdir(parents=True)
    (model / "cameras.txt").write_text("1 PINHOLE 480 480 600 600 240 240\n")
    lines = []
    for number, (name, (rotation, shift)) in enumerate(poses.items(), 1):
        lines += [
            f"{spaced(number, quaternion(rotation), shift)} 1 {name}",
            spaced([[9, 9, k + 1] for k in range(30)]),
        ]
    (model / "images.txt").write_text("\n".join(lines) + "\n")
    (model / "points3D.txt").write_text(
        "".join(f"{k + 1} 0 0 0 0 0 0 0 1 {k} 2 {k}\n" for k in range(30))
    )
    return root


@pytest.fixture
def planar(tmp_path):
    for folder, names in (
        ("hpatches/v_a", ("1.ppm", "2.ppm", "H_1_2")),
        ("oxford/a", ("img1.pgm", "img2.pgm", "H1to2p")),
    ):
        (tmp_path / folder).mkdir(parents=True)
        for name, pixels in zip(names, (SMALL, warped(SMALL, H)), strict=False):
            PIL.Image.fromarray(pixels).save(tmp_path / folder / name)
        np.savetxt(tmp_path / folder / names[2], H)
    for folder in ("webcam/a/test/image_color", "pictures"):
        (tmp_path / folder).mkdir(parents=True)
        PIL.Image.fromarray(SMALL).save(tmp_path / folder / "=1.png")
    PIL.Image.fromarray(SMALL // 2).save(tmp_path / "webcam/a/test/image_color/2.png")
    return tmp_path


@pytest.mark.parametrize("layout", ["imc", "list", "jsonl", "tum", "colmap"])
def test_posed_layouts_are_recognised(posed, layout):
    if layout == "colmap":
        pytest.importorskip("pycolmap")
    [row] = tiepoint.evaluate(posed / layout, methods="fast", step=1).rows
    assert (row["pairs"], row["model"], "maa" in row) == (1, "essential", layout in ("imc", "tum"))
    assert row["median_error"] < 1
    assert row["precision"] > 90


@pytest.mark.parametrize(
    ("layout", "pairs"), [("hpatches", 1), ("oxford", 1), ("webcam", 1), ("pictures", 3)]
)
def test_planar_layouts_are_recognised(planar, layout, pairs):
    [row] = tiepoint.evaluate(planar / layout, methods="fast").rows
    assert (row["pairs"], row["model"]) == (pairs, "homography")
    assert row["score"] > 90


def test_flow_is_scored_against_true_disparity(run):
    Path("set/motorcycle").mkdir(parents=True)
    window = np.s_[100:340, 200:560]
    for k, side in enumerate(("left", "right")):
        PIL.Image.fromarray(grey(side)[window]).save(f"set/motorcycle/im{k}.png")
    true = np.array(PIL.Image.open(DATA / "motorcycle_disparity.png"))[window] / np.float32(32)
    cv2.imwrite("set/motorcycle/disp0GT.pfm", np.where(true > 0, true, np.inf))
    flow = tiepoint.match("set/motorcycle/im0.png", "set/motorcycle/im1.png", dense=True).flow
    errors = np.hypot(flow[..., 0] + true, flow[..., 1])[
        (true > 0) & (true <= np.arange(360) + 0.5)
    ]

    clean, turned = tiepoint.evaluate("set", conditions="clean,rotate:40").rows
    shares = [100 * np.mean(errors < limit) for limit in (0.5, 1, 3)]
    assert list(clean["within"].values()) == pytest.approx(shares, abs=0.01)
    assert clean["score"] == pytest.approx(np.mean(shares), abs=0.01)
    assert min(clean["score"], turned["score"], clean["certain_right"]) > 60
    status, out, _ = run("eval", "set", "--max-shift=0.01", "-o", "out")
    assert (status, "0.0 / 0.0 / 0.0" in out) == (0, True)


def test_the_truth_follows_every_condition(posed, planar):
    for dataset in (posed / "jsonl", planar / "oxford"):
        rows = tiepoint.evaluate(
            dataset, methods="fast", conditions="rotate,scale:2,gaussian:0.05"
        ).rows
        assert [row["median_error"] < 1.5 for row in rows] == [True] * 3


def test_the_published_protocol_and_unknown_cameras(posed, planar):
    for dataset in (posed / "imc", planar / "hpatches"):
        assert tiepoint.evaluate(dataset, protocol="published").rows[0]["median_error"] < 2
    [row] = tiepoint.evaluate(
        posed / "imc", methods="fast:model=fundamental", consistency="flip"
    ).rows
    assert row["maa"] >= 80
    assert row["consistency"]["max"] < 0.1


def test_a_grid_writes_its_files_and_resumes(run, planar, monkeypatch):
    command = (
        "eval",
        "pictures",
        "--methods=fast,orb",
        "--filters=ratio,adalam",
        "--limit=1",
        "--detail",
        "--out=out",
    )
    calls, trial = [], Trial.__call__

    def dying(self, case):
        calls.append(self)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return trial(self, case)

    monkeypatch.setattr(Trial, "__call__", dying)
    assert run(*command)[0] != 0
    status, out, _ = run(*command, "--json")
    rows = json.loads(out)
    assert (status, len(calls)) == (0, 9)  # each of four once to warm up, and once to count
    assert [(row["method"], row["filter"]) for row in rows] == [
        ("fast", "ratio"),
        ("fast", "adalam"),
        ("orb", "ratio"),
        ("orb", "adalam"),
    ]
    assert rows == json.loads(Path("out/results.json").read_text())
    for row in rows:
        assert row["map"] > 5
        assert row["confusion"][0][0] > row["confusion"][1][0]
    assert sum(rows[0]["stage_ms"].values()) == pytest.approx(rows[0]["ms"])
    with open("out/pairs.csv") as file:
        assert {row["id"] for row in csv.DictReader(file)} == {"./=1.png/warp1"}
    assert len(list(Path("out/plots").glob("*.png"))) == 4 * bool(
        importlib.util.find_spec("matplotlib")
    )
    assert "mAP" in run(*command)[1]
    assert len(calls) == 9


def test_other_files_are_not_overwritten(run, planar):
    Path("results.csv").write_text("mine")
    Path("store/trials").mkdir(parents=True)
    assert run("eval", "oxford", "-o", ".")[0] == 2
    assert Path("results.csv").read_text() == "mine"


def test_plots_are_never_scored_and_the_store_may_be_deleted(planar):
    pytest.importorskip("matplotlib")
    folder = planar / "pictures"
    for out in (folder / "scores", folder, folder):
        assert tiepoint.evaluate(folder, methods="fast", out=out).rows[0]["pairs"] == 3
        shutil.rmtree(out / "store")


def test_a_folder_serves_one_run_at_a_time(planar):
    with locked(planar / "out"), pytest.raises(tiepoint.InputError, match="another run"):
        tiepoint.evaluate(planar / "oxford", out=planar / "out")


def test_changed_code_or_options_are_measured_again(planar, monkeypatch):
    def stored(**options):
        tiepoint.evaluate(planar / "oxford", methods="fast", out=planar / "out", **options)
        return len(list(planar.glob("out/store/trials/*/*")))

    monkeypatch.setattr("tiepoint.evaluation.outputs.available", lambda _: False)
    assert [stored(), stored(), stored(min_confidence=0.6)] == [1, 1, 2]
    monkeypatch.setattr(entrants, "_code_digest", lambda: "edited")
    assert stored() == 3


def test_the_options_of_match_reach_every_method(run, planar):
    def rows(*options):
        return json.loads(run("eval", "oxford", "--json", *options)[1])

    near, far = rows("--methods=fast,fast:max_shift=500.0", "--max-shift=1")
    assert (near["failed"], far["failed"]) == (1, 0)
    [row] = rows("--preset=fast", "--max-points=20")
    assert (row["method"], row["tie_points"]) == ("fast", 20)
    first, second = rows("--method=fast:augment=flip,turn:30,orb", "--model=similarity")
    assert (first["method"], second["method"]) == ("fast:augment=flip,turn:30", "orb")
    assert first["median_error"] < 0.5


@pytest.mark.parametrize(
    ("layout", "option", "cause"),
    [
        ("tum", {"camera": "absent.json"}, "No such file"),
        ("jsonl", {"camera": "absent.json"}, "serves only"),
        ("jsonl", {"images": "absent"}, "no folder"),
        ("jsonl", {"images": "."}, "serves only"),
    ],
)
def test_a_camera_or_folder_is_used_or_refused(posed, layout, option, cause):
    with pytest.raises(tiepoint.InputError, match=cause):
        tiepoint.evaluate(posed / layout, **option)


def test_quarter_turns_go_as_in_superglue(posed):
    [pair] = read_dataset(posed / "list")
    for image, path, turns in zip(pair.load().images, "ab", (1, 3), strict=True):
        true = np.rot90(PIL.Image.open(posed / f"list/images/{path}.jpg"), turns)
        assert np.abs(image.pixels.astype(int) - true).mean() < 1


@pytest.mark.parametrize("kind", ["calibrated", "views", "npz", "pickle"])
def test_megadepth_as_glue_factory_and_loftr_hold_it(posed, tmp_path, kind):
    [pair] = read_dataset(posed / "jsonl")
    R, t, K = pair.truth.R, pair.truth.t, CAMERA.K
    within = "Undistorted_SfM/0015/images"
    a, b = f"{within}/a.jpg", f"{within}/b.jpg"
    images = tmp_path / ("images" if kind in ("calibrated", "views") else "")
    shutil.copytree(posed / "jsonl/images", images / within)
    with pytest.raises(tiepoint.InputError, match="no list of pairs"):
        read_dataset(tmp_path)

    if kind == "calibrated":
        (tmp_path / "pairs_calibrated.txt").write_text(f"{a} {b} {spaced(K, K, R, t)}")
    elif kind == "views":
        lens = "PINHOLE 480 480 600 600 240 240"
        views = f"{a} {spaced(np.eye(3), [0, 0, 0])} {lens}\n{b} {spaced(R, t)} {lens}"
        (tmp_path / "views.txt").write_text(views)
        (tmp_path / "pairs.txt").write_text(f"{a} {b}")
    else:
        motion = np.vstack([np.column_stack([R, t]), [0, 0, 0, 1]])
        scene = {
            "image_paths": np.array([None, a, b]),
            "intrinsics": np.array([None, K, K], object),
            "poses": np.array([None, np.eye(4), np.asfortranarray(motion)], object),
            "pair_infos": np.array([((np.int64(1), 2), np.float64(0.2), np.zeros(4))], object),
        }
        (path := tmp_path / "scene_info/0015_0.1_0.3.npz").parent.mkdir()
        np.savez(path, **scene) if kind == "npz" else path.write_bytes(pickle.dumps(scene, 5))
    [found] = read_dataset(tmp_path)
    assert (found.image0, found.image1) == (images / a, images / b)
    assert np.allclose(found.truth.F, pair.truth.F)


def test_a_scene_file_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "0015_0.1_0.3.npz").write_bytes(pickle.dumps({"image_paths": Call()}))
    with pytest.raises(tiepoint.InputError, match="mkdir"):
        read_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_pair_that_fails_is_counted(run, planar):
    for k in (3, 4):
        np.savetxt(f"oxford/a/H1to{k}p", H)
    PIL.Image.fromarray(0 * SMALL).save("oxford/a/img3.pgm")
    status, out, err = run("eval", "oxford", "--json")
    [row] = json.loads(out)
    assert (status, row["pairs"], row["failed"], row["unreadable"], row["median_error"]) == (
        0,
        3,
        2,
        1,
        None,
    )
    assert 30 < row["score"] < 100 / 3
    assert "img4" in err


TABLES = {
    "imc": ["train/relief/calibration.csv", "train/scaling_factors.csv"],
    "list": ["pairs_with_gt.txt"],
    "tum": ["rgb.txt", "groundtruth.txt"],
}


@pytest.mark.parametrize("layout", TABLES)
@pytest.mark.parametrize("separator", ["\t", ",", None])
def test_tables_read_the_same_however_they_were_saved(posed, tmp_path, layout, separator):
    shutil.copytree(posed / layout, tmp_path / layout)
    for name in TABLES[layout]:
        text, usual = (posed / layout / name).read_text(), "," if layout == "imc" else " "
        (tmp_path / layout / name).write_bytes(
            ("\ufeff\n" + text.replace(usual, separator or usual))
            .replace("\n", "\r\n\r\n")
            .encode()
        )
    [clean], [messy] = (read_dataset(root / layout, step=1) for root in (posed, tmp_path))
    assert np.array_equal(clean.truth.F, messy.truth.F)
    assert (clean.id, clean.image1.name) == (messy.id, messy.image1.name)


@pytest.mark.parametrize(
    ("layout", "name"),
    [*((layout, name) for layout in TABLES for name in TABLES[layout]), ("jsonl", "pairs.jsonl")],
)
def test_a_malformed_table_names_its_file_and_line(posed, tmp_path, layout, name):
    shutil.copytree(posed / layout, tmp_path / layout)
    lines = (posed / layout / name).read_text().splitlines()
    (tmp_path / layout / name).write_text("\n".join([*lines, "", "soon,x,y"]))
    with pytest.raises(tiepoint.InputError, match=f"{Path(name).name}, line {len(lines) + 2}"):
        read_dataset(tmp_path / layout, step=1)


def test_conditions_are_read_and_noise_has_its_level():
    assert list(map(str, read_conditions(["clean", "speckle:.1", "0.20", "rotate"]))) == [
        "clean",
        "speckle:0.1",
        "speckle:0.2",
        "rotate",
    ]
    for kind, deviation in zip(NOISES, (0.1, 0.05, 0.5 * 0.1**0.5, 0.1, 0.1), strict=True):
        found = add_noise(np.full((50, 900, 3), 128, np.uint8), kind, 0.1, np.random.default_rng(0))
        assert found.std() / 255 == pytest.approx(deviation, rel=0.1)
    for bad in ("fog", "gaussian:20", "scale", "rotate:x"):
        with pytest.raises(tiepoint.InputError, match=bad):
            read_conditions([bad])


def test_a_submission_has_a_row_for_every_sample(run, posed):
    Path("test_images/one").mkdir(parents=True)
    for name in "ab":
        PIL.Image.open(posed / "list" / "images" / f"{name}.jpg").save(
            f"test_images/one/{name}.png"
        )
    Path("test.csv").write_text(
        "sample_id,batch_id,image_1_id,image_2_id\nx;one;a-b,one,a,b\nx;one;a-c,one,a,c\n"
    )
    assert run("submit", ".")[0] == 0
    with open("submission.csv") as file:
        rows = {
            row["sample_id"]: np.array(row["fundamental_matrix"].split(), float)
            for row in csv.DictReader(file)
        }
    [pair] = read_dataset(posed / "imc")
    assert metrics.imc_accuracy(rows["x;one;a-b"].reshape(3, 3), pair.truth) >= 0.8
    assert rows["x;one;a-c"].tolist() == [0] * 9


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "pairs", "limit"), [("hpatches", 5, 3), ("oxford", 5, 1), ("tum_fr1_xyz", 29, 10)]
)
def test_published_samples_load_unchanged(name, pairs, limit):
    assert len(read_dataset(SHARED / "native" / name, step=1)) == pairs
    assert (
        tiepoint.evaluate(SHARED / "native" / name, step=1, limit=1).rows[0]["median_error"] < limit
    )


@pytest.mark.shared
def test_scores_agree_with_the_independent_scorer(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(SHARED.parent / "yardstick"), *sys.path])
    scorer, folder = importlib.import_module("run"), SHARED / "pose" / "desk"
    theirs = list(
        scorer.measure(
            scorer.sample([folder], 4),
            {"": scorer.method("tiepoint")},
            ["clean"],
            list((SHARED / "strangers").glob("*.jpg")),
        )
    )
    assert tiepoint.evaluate(folder, limit=4).rows[0]["score"] == pytest.approx(
        scorer.score(theirs), abs=0.1
    )
