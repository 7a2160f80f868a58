"""What the networks learn from: rendered scenes, model-labelled photos and sensors."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import grey
from views import write_tum

from tiepoint import InputError
from tiepoint.core.transforms import affine, transform, turn
from tiepoint.training import sensors
from tiepoint.training.multiview import RenderedScenes, TiedScene, crop_pair
from tiepoint.training.pictures import Pictures
from tiepoint.training.posed import scene_pair

pytest.importorskip("scipy")
labelling, sequences = (
    pytest.importorskip(f"tiepoint.training.{name}") for name in ("labelling", "sequences")
)


def likeness(scene):
    """The median correlation of two crops through their warp."""
    found = []
    for seed in range(5):
        crops = crop_pair([scene], np.random.default_rng(seed), 160, stride=1)
        visible = crops.visible[0]
        moved = cv2.remap(crops.images[1], np.nan_to_num(crops.warps[0]), None, cv2.INTER_LINEAR)
        found.append(np.corrcoef(moved[visible], crops.images[0][visible])[0, 1])
    return np.median(found)


def test_rendered_views_agree_with_their_depth_and_pose(tmp_path):
    rendering = pytest.importorskip("tiepoint.training.rendering")
    rendering.render_scenes([grey("camera"), grey("astronaut")], [], tmp_path, 1)
    (scene,) = RenderedScenes.inside(tmp_path)
    assert likeness(scene) > 0.7
    pair = scene_pair(scene, np.random.default_rng(0))
    points = np.random.default_rng(0).uniform(0, 479, (2000, 2))
    there, visible = scene.transfer(*pair.views, points)
    back, _ = scene.transfer(*pair.views[::-1], there[visible])
    assert np.median(np.linalg.norm(back - points[visible], axis=1)) < 0.05
    rays = [np.c_[p, np.ones(len(p))] @ np.linalg.inv(pair.camera.K).T for p in (points, there)]
    assert np.abs((np.cross(pair.t, rays[0] @ pair.R.T) * rays[1]).sum(1)[visible]).max() < 1e-9


def test_depth_gives_true_correspondences_in_both_layouts(tmp_path):
    write_tum(tmp_path / "frames", 4)
    scene = sequences.load_frames(tmp_path / "frames")
    assert likeness(scene) > 0.9
    (folder := tmp_path / "scenes" / "room").mkdir(parents=True)
    cameras = {}
    for k, (K, pose) in enumerate(zip(scene.K, scene.poses, strict=True)):
        cv2.imwrite(str(folder / f"{k}.png"), scene.pixels[k])
        half = cv2.resize(scene.depths[k], None, fx=0.5, fy=0.5)
        cv2.imwrite(str(folder / f"{k}.depth.png"), np.rint(half * 1000).astype(np.uint16))
        cameras[f"{k}.png"] = {"K": K.tolist(), "R": pose[:3, :3].tolist(), "t": list(pose[:3, 3])}
    with pytest.raises(InputError, match="must give K, R and t"):
        sequences.load_scenes(folder.parent, tmp_path, print)
    (folder / "cameras.json").write_text(json.dumps(cameras))
    assert likeness(*sequences.load_scenes(folder.parent, tmp_path, print)) > 0.9


def tied_views(count):
    """Maps from a plane to each view, and exact tie points between neighbours."""
    maps = [affine(turn(0.2 * k) @ np.diag([1, 0.85**k]), 9.0 * k) for k in range(count)]
    points = np.random.default_rng(0).uniform(0, 400, (400, 2))
    seen = [transform(H, points) for H in maps]
    return maps, {(k, k + 1): np.c_[seen[k], seen[k + 1]] for k in range(count - 1)}


def misses(ties, maps, i, j):
    truth = transform(maps[j] @ np.linalg.inv(maps[i]), ties[i, j][:, :2])
    return np.linalg.norm(truth - ties[i, j][:, 2:4], axis=1)


def test_chains_reach_pairs_that_were_not_matched():
    maps, matched = tied_views(4)
    matched[1, 2][:20, 2:] += 40  # stray matches
    ties = labelling.chain_ties(matched, 4)
    assert len(ties[0, 3]) > 250
    assert misses(ties, maps, 0, 3).max() < 1
    assert np.median(ties[0, 3][:, 4:], axis=0) == pytest.approx(maps[3][:2, :2].ravel(), abs=0.01)


def test_a_match_that_closes_no_cycle_is_outvoted():
    maps, neighbours = tied_views(5)
    seen = [neighbours[0, 1][:, :2], *(points[:, 2:] for points in neighbours.values())]
    matched = {(i, j): np.c_[seen[i], seen[j]] for j in range(5) for i in range(j)}
    matched[0, 4][:, 2] += 30  # one window along
    assert misses(labelling.chain_ties(matched, 5), maps, 0, 4).max() < 1


def test_folders_of_photos_are_labelled_once(tmp_path, monkeypatch):
    root, said = tmp_path / "scenes", []
    for name in ("bike/left", "bike/right", "odd/camera"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(root / f"{name}.png"), grey(Path(name).name))
    (root / "bike" / "broken.jpg").write_text("no picture")
    (scene,) = sequences.load_scenes(root, tmp_path / "labels", said.append)
    assert likeness(scene) > 0.9
    assert "broken.jpg" in said[0]
    assert "no two photos" in said[1]
    monkeypatch.setattr(sequences, "match_views", None)
    (again,) = sequences.load_scenes(root, tmp_path / "labels", print)
    assert np.array_equal(again.ties[0, 1], scene.ties[0, 1])
    with pytest.raises(InputError, match="no folder of overlapping photos"):
        sequences.load_scenes(root / "odd", tmp_path / "labels", print)


def test_whole_sites_are_held_aside():
    scenes = [TiedScene(name, [], {}) for name in ("flat_a", "park", "flat_b")]
    parts = Pictures([], scenes=scenes, aside=("flat_*",)).split()
    assert [[s.name for s in part.scenes] for part in parts] == [["park"], ["flat_a", "flat_b"]]


def test_camera_noise_falls_with_the_root_of_the_light():
    flat = np.full((128, 128), 0.6, np.float32)
    dim, bright = (sensors.through_camera(flat, n, np.random.default_rng(0)) for n in (50, 5000))
    assert bright.mean() == pytest.approx(0.6, abs=0.005)
    assert dim.std() / bright.std() == pytest.approx(10, rel=0.25)
