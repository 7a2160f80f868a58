"""The networks and their training. Skipped without the `train` extra."""

import numpy as np
import pytest
from scenes import DATA, LEFT, RIGHT, grey, picture

import tiepoint
from tiepoint.core.transforms import cross_matrix, homogeneous
from tiepoint.features.contrast import normalize_contrast
from tiepoint.features.runtime import SHIPPED_WEIGHTS, load_network
from tiepoint.training.pairs import Pictures, make_sample, transfer
from tiepoint.training.posed import posed_pair

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
export, model, recipe = (
    pytest.importorskip(f"tiepoint.training.{name}") for name in ("export", "model", "recipe")
)
PICTURES = Pictures([picture("left"), picture("astronaut")])
IMAGE = normalize_contrast(grey("camera")[:256, 128:320] / np.float32(255))[None, None]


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
    rounded = load_network(SHIPPED_WEIGHTS / "network.onnx").run(None, {"image": IMAGE})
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
    points = sample["points"][:, sample["valid"]]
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
    monkeypatch.setattr("tiepoint.training.loop.CHECKPOINT_STEPS", 2)
    monkeypatch.setattr(recipe, "CALIBRATION_PAIRS", 2)
    whole = list(recipe.train_network(PICTURES, tmp_path / "whole", 4, batch=1))
    for progress in recipe.train_network(PICTURES, tmp_path / "broken", 4, batch=1):
        if progress.step == 3:
            break
    resumed = list(recipe.train_network(PICTURES, tmp_path / "broken", 4, batch=1))
    assert [now.step for now in resumed] == [3, 4]
    assert resumed[-1].loss == pytest.approx(whole[-1].loss, rel=1e-3)
    with pytest.raises(tiepoint.InputError, match="another run"):
        list(recipe.train_network(PICTURES, tmp_path / "broken", 4, batch=2))


def test_the_command_writes_weights_that_match(run):
    status, *_ = run(
        "train", "--images", DATA, "--weights", SHIPPED_WEIGHTS, "--steps=2", "-o", "w"
    )
    assert status == 0
    assert tiepoint.match(LEFT, RIGHT, weights="w").ok
