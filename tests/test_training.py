"""The networks and their training. Skipped without the `train` extra."""

import fnmatch
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scenes import DATA, LEFT, RIGHT, STEREO, grey, picture
from views import write_tum

import tiepoint
from tiepoint.core.transforms import cross_matrix, homogeneous
from tiepoint.core.view import View
from tiepoint.core.weights import SHIPPED_WEIGHTS, Weights
from tiepoint.features.aslfeat import AslFeat
from tiepoint.features.contrast import normalize_contrast
from tiepoint.features.grid import grid_of
from tiepoint.features.network import DESCRIPTOR_LENGTH, network_maps, quarter_turned
from tiepoint.matchers import cells
from tiepoint.matchers.registry import resolve
from tiepoint.training.multiview import RenderedScenes
from tiepoint.training.pairs import make_sample, transfer
from tiepoint.training.pictures import Pictures
from tiepoint.training.posed import posed_pair

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
batches, export, loop, model, recipe, spot_cells, spot_losses = (
    pytest.importorskip(f"tiepoint.training.{name}")
    for name in "batches export loop model recipe spot_cells spot_losses".split()  # noqa: SIM905
)
PICTURES = Pictures([picture("left"), picture("astronaut")])
IMAGE = normalize_contrast(grey("camera")[:256, 128:320] / np.float32(255))[None, None]


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr(recipe, "CALIBRATION_PAIRS", 4)
    monkeypatch.setattr(recipe, "VALIDATION_PAIRS", 2)


@torch.no_grad()
def test_the_network_is_equivariant_to_quarter_turns():
    network, image = recipe.load_network(SHIPPED_WEIGHTS).eval(), torch.from_numpy(IMAGE)
    plain, turned = network(image), network(image.rot90(1, (2, 3)))
    for before, after in zip(plain, turned, strict=True):
        expected = before.rot90(1, (2, 3)).roll(before.shape[1] // 4, 1)
        assert torch.allclose(after, expected, atol=1e-3)
    expected = model.corner_map(plain[0]).rot90(1, (1, 2))
    assert torch.allclose(model.corner_map(turned[0]), expected, atol=1e-3)


@torch.no_grad()
def test_the_int8_network_follows_the_float_one():
    exact = export.Deployed(recipe.load_network(SHIPPED_WEIGHTS))(torch.from_numpy(IMAGE))
    rounded = Weights().network("network.onnx").run(None, {"image": IMAGE})
    for a, b in zip(exact, rounded, strict=True):
        assert np.corrcoef(a.numpy().ravel(), b.ravel())[0, 1] > 0.98


def test_int8_products_cannot_saturate_on_avx2():
    graph = onnx.load(SHIPPED_WEIGHTS / "network.onnx").graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    kernels = [values[node.input[3]] for node in graph.node if node.op_type == "QLinearConv"]
    assert kernels
    assert "Conv" not in {node.op_type for node in graph.node}
    assert 2 * 255 * max(np.abs(kernel.astype(int)).max() for kernel in kernels) < 2**15


@pytest.mark.parametrize("seed", range(3))
def test_samples_have_visible_correspondences(seed):
    sample = make_sample(PICTURES, np.random.default_rng(seed))
    points = sample["points"][:, np.flatnonzero(sample["valid"])]
    assert points.shape[1] > 50
    assert -3 < points.min() < points.max() < sample["images"].shape[-1] + 2  # with their jitter


@pytest.mark.parametrize("seed", range(3))
def test_rendered_scenes_obey_their_pose(seed):
    pair = posed_pair(PICTURES, np.random.default_rng(seed), 40)
    there, _, visible = transfer(pair.views[0].surface, pair.views[1])
    inverse = np.linalg.inv(pair.camera.K)
    F = inverse.T @ cross_matrix(pair.t) @ pair.R @ inverse
    lines = homogeneous(np.argwhere(visible)[:, ::-1]) @ F.T
    errors = (lines * homogeneous(there[visible])).sum(1) / np.hypot(*lines.T[:2])
    assert np.abs(errors).max() < 0.01


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tiepoint.training.loop.CHECKPOINT_SECONDS", 0)
    whole = list(recipe.train_network(PICTURES, tmp_path / "whole", loop.Effort(4), batch=1))
    for progress in recipe.train_network(PICTURES, tmp_path / "broken", loop.Effort(4), batch=1):
        if progress.step == 2:
            break
    resumed = list(recipe.train_network(PICTURES, tmp_path / "broken", loop.Effort(4), batch=1))
    assert [now.step for now in resumed] == [3, 4]
    assert resumed[-1].loss == pytest.approx(whole[-1].loss, rel=1e-3)
    for other in ({"batch": 2}, {"scratch": True}, {"start": tmp_path / "whole"}):
        with pytest.raises(tiepoint.InputError, match="another run"):
            list(
                recipe.train_network(
                    PICTURES, tmp_path / "broken", loop.Effort(4), **{"batch": 1} | other
                )
            )


@pytest.mark.parametrize("name", ["net", "filter"])
def test_the_command_fine_tunes_a_network(run, name):
    status, _, err = run("train", "--images", DATA, "--network", name, "--steps=2", "--batch=1")
    assert status == 0
    assert err.count("validation score") == 3
    options = {"method": "net", "filter": "learned", "preset": "fast"}
    tuned, shipped = (tiepoint.match(LEFT, RIGHT, weights=w, **options) for w in ("weights", None))
    assert tuned.ok
    assert not np.array_equal(tuned.F, shipped.F)
    assert recipe.load_network(Path("weights"), name)


def test_the_command_trains_on_frames_and_on_scenes(run):
    write_tum(Path("frames"), 3)
    assert run("train", "--rgbd=frames", "--steps=2", "--batch=1")[0] == 0
    Path("scenes/bike").mkdir(parents=True)
    for photo in (LEFT, RIGHT):
        shutil.copy(photo, "scenes/bike")
    assert run("train", "--scenes=scenes", "--steps=2", "--batch=1", "--out=tuned")[0] == 0
    assert len(list(Path("tuned/labels").iterdir())) == 1


@pytest.mark.parametrize(("name", "pattern"), [("net", "network.*"), ("spot", "*")])
def test_a_folder_of_an_earlier_version_matches_and_fine_tunes(tmp_path, stereo, name, pattern):
    old, new = tmp_path / "old", tmp_path / "new"
    with zipfile.ZipFile(DATA / "weights_0.2.0.zip") as archive:
        archive.extractall(old, fnmatch.filter(archive.namelist(), pattern))
    network = recipe.load_network(old, name).eval()
    exact = export.Deployed(getattr(network, "backbone", network))(torch.from_numpy(IMAGE))
    stored = Weights(old).network("network.onnx").run(None, {"image": IMAGE})
    assert np.corrcoef(exact[2].detach().numpy().ravel(), stored[2].ravel())[0, 1] > 0.98
    list(recipe.train_network(PICTURES, new, loop.Effort(2), 1, start=old, name=name))
    for folder in (old, new):
        found = tiepoint.match(LEFT, RIGHT, method=name, weights=folder, preset="fast", **STEREO)
        assert found.t @ stereo.t > 0.999


def test_aslfeat_describes_as_it_was_trained_to_and_turns_with_the_view():
    extract, pixels = AslFeat(Weights()), grey("camera")[:256, 128:320]
    plain, turned = (
        extract(View(np.rot90(pixels, k).copy(), None, np.eye(3)), 200) for k in (0, 1)
    )
    maps = network_maps(View(pixels.copy(), None, np.eye(3)), Weights())
    fine, coarse = (torch.tensor(m).permute(2, 0, 1)[None] for m in (maps.fine, maps.coarse))
    heads = recipe.load_network(SHIPPED_WEIGHTS, "aslfeat").eval()
    exact = heads.describe(fine, coarse, torch.tensor(plain.points).float()[None])[0].detach()
    assert (exact.numpy() * plain.descriptors).sum(1).min() > 0.99 * DESCRIPTOR_LENGTH
    nearest = (quarter_turned(plain, 1).descriptors @ turned.descriptors.T).argmax(1)
    truth = np.c_[plain.points[:, 1], 191 - plain.points[:, 0]]
    assert (np.linalg.norm(turned.points[nearest] - truth, axis=1) < 1).mean() > 0.8


def test_remake_trains_every_network_and_then_has_nothing_left_to_do(tmp_path, monkeypatch):
    """With a stand-in for the verdict's fit, which needs hundreds of searches."""
    remake, fits = pytest.importorskip("tiepoint.training.remake"), []

    def calibrate(pictures, folder, trials):
        fits.append(Weights(folder).manifest)
        yield recipe.copy_files(["verdict.json"], SHIPPED_WEIGHTS, folder)

    monkeypatch.setattr(remake.calibrate, "calibrate", calibrate)
    monkeypatch.setattr(remake, "RUNS", dict.fromkeys(remake.RUNS, (2, 1, 0.1)))
    monkeypatch.setattr(remake, "render", lambda *_: RenderedScenes())
    for name in ("photos/a.jpg", "aligned/x_a.jpg", "aligned/x_b.jpg", "views/bike/0.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(LEFT, tmp_path / name)
    shutil.copy(RIGHT, tmp_path / "views/bike/1.jpg")
    for _ in range(2):
        remake.remake(tmp_path, tmp_path / "work")
    (made,), shipped = fits, Weights().manifest
    assert made.keys() == shipped.keys() - {"verdict.json"} | {"spot-backbone.onnx"}
    assert not made.items() & shipped.items()
    assert tiepoint.match(LEFT, RIGHT, weights=tmp_path / "work/weights", method="aslfeat").ok


def test_held_out_pictures_are_not_trained_on():
    training, validation = Pictures(list(range(25)), [1, 2]).split()
    assert (validation.photos, validation.aligned) == ([9, 19], [1, 2])
    assert sorted(training.photos + validation.photos) == list(range(25))


def test_spots_steps_in_pytorch_equal_those_that_matching_runs():
    views = (View(grey(n)[200:344, 300:508].copy(), None, np.eye(3)) for n in ("left", "right"))
    pair = np.stack([network_maps(view, Weights()).coarse for view in views])
    pair /= np.linalg.norm(pair, axis=3, keepdims=True)
    exact = resolve("spot")[0].matcher._messages(list(pair), 10 * pair)
    found = spot_cells.messages(torch.tensor(pair), torch.tensor(10 * pair))
    # A near tie between two spots can fall either way, and changes a few cells.
    assert np.quantile(np.abs(found.numpy() - np.vstack(exact)), 0.9) < 2e-3
    coarse = cells.coarse_matches(*pair, 0.01)
    index, kept = np.zeros((1, 18 * 26), int), np.zeros((1, 18 * 26), bool)
    index[0, coarse.cells0], kept[0, coarse.cells0] = coarse.cells1, True
    inputs = map(torch.tensor, (index, kept, coarse.cells0[None]))
    assert np.allclose(spot_cells.local_affines(*inputs, (18, 26))[0], coarse.affines, atol=1e-3)


@pytest.mark.parametrize("name", [n for n, r in recipe.RECIPES.items() if r.static])
def test_a_static_loss_needs_no_values_on_the_host(name):
    chosen = recipe.RECIPES[name]
    given = [SHIPPED_WEIGHTS] * chosen.on_net + [PICTURES]
    batch = batches.Batches(lambda rng: chosen.sample(*given, rng), 1, 0)[0]
    networks = [model.Network().eval()] * chosen.frozen_net + [chosen.build()]
    chosen.loss(*networks, batch)  # as `fit` does, so that tables are cached before it records
    with torch.profiler.profile() as profile:
        chosen.loss(*networks, batch)[0].backward()
    used = {event.key.removeprefix("aten::") for event in profile.key_averages()}
    assert "convolution" in used
    assert not used & {"lift_fresh", "nonzero"}


def test_replayed_batches_hold_whole_pairs_and_take_in_new_ones():
    def sample(rng):
        return dict.fromkeys("ab", rng.random(2))

    feed = batches.replayed(batches.Batches(sample, 8, 0), 0, 0, torch.device("cpu"), 2**16)
    drawn = [next(feed) for _ in range(200)]
    feed.close()
    assert all(torch.equal(batch["a"], batch["b"]) and batch["a"].all() for batch in drawn)
    assert len(torch.cat([batch["a"] for batch in drawn]).unique(dim=0)) > 64


def test_a_run_ends_by_the_clock_and_exports_in_silence(tmp_path, caplog):
    *_, last = recipe.train_network(PICTURES, tmp_path, loop.Effort(10**6, 1e-3), batch=1)
    assert last.done == 1
    assert (tmp_path / "network-float.onnx").exists()
    assert not caplog.records


@torch.no_grad()
def test_the_onnx_transformer_follows_the_pytorch_one():
    views = (
        View(grey(name)[200:344, 300:508].copy(), None, np.eye(3)) for name in ("left", "right")
    )
    grids = [grid_of(network_maps(view, Weights())) for view in views]
    network, tokens = (
        recipe.load_network(SHIPPED_WEIGHTS, "spot").eval(),
        [grid.tokens for grid in grids],
    )
    exact = spot_losses.run_stages(network, torch.tensor(np.stack(tokens)))[-1].numpy()
    # A near tie between two spots can fall either way, and changes a few cells.
    assert np.quantile(np.abs(resolve("spot")[0].matcher.descriptors(tokens) - exact), 0.95) < 1e-3

    rng = np.random.default_rng(0)
    points = rng.uniform(0, 144, (50, 2))
    inputs = {
        "maps0": grids[0].fine,
        "maps1": grids[1].fine[:, 2:],
        "points0": points,
        "points1": points - 3,
        "affines": rng.normal(np.eye(2), 0.1, (50, 2, 2)),
        "evidence": -rng.random((50, 1)),
    }
    inputs = {name: values[None].astype(np.float32) for name, values in inputs.items()}
    exact = network.fine(*map(torch.tensor, inputs.values()))
    for a, b in zip(exact, Weights().network("spot-fine.onnx").run(None, inputs), strict=True):
        assert np.allclose(a, b, atol=1e-2)
