"""Published matchers. Real weights are read from the folder PEER_WEIGHTS, where there is one."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scenes import about_centre, grey, transfer_error, warped

import tiepoint
from tiepoint.core.transforms import affine, transform
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.matchers import checkpoints
from tiepoint.matchers.base import Request
from tiepoint.matchers.methods import METHODS
from tiepoint.matchers.registry import resolve

torch, kornia = pytest.importorskip("torch"), pytest.importorskip("kornia.feature")
safetensors = pytest.importorskip("safetensors.torch")
REAL = Path(os.environ.get("PEER_WEIGHTS", Path.home() / ".cache" / "peer-weights"))
IMAGE = grey("astronaut")[:224, 112:368].copy()


def generate(folder, method):
    """Random weights, in the files that the hub has."""
    torch.manual_seed(0)
    for name in METHODS[method].checkpoints:
        wanted = checkpoints.CHECKPOINTS[name]
        network = wanted.build(kornia)
        for kernel in (p for p in network.parameters() if p.ndim == 4):
            torch.nn.init.kaiming_normal_(kernel, nonlinearity="conv2d")
            kernel.data -= kernel.mean((1, 2, 3), keepdim=True)  # so that detail outweighs tone
        for key, bias in network.named_parameters():
            bias.data *= not key.endswith("bias")
        state = {
            key: value.clone()
            for key, value in getattr(network, "net", network).state_dict().items()
        }
        if wanted.file.endswith(".safetensors"):
            safetensors.save_file(state, folder / wanted.file)
        else:
            torch.save(
                {"state_dict": {f"matcher.{k}": v for k, v in state.items()}}, folder / wanted.file
            )
    return resolve(method, Weights(folder))[0].matcher


@pytest.mark.skipif(not REAL.is_dir(), reason="the published weights are absent")
@pytest.mark.parametrize(
    "method", ["xfeat", "xfeat-lighterglue", "aliked-lightglue", "disk-lightglue"]
)
def test_real_weights_match_under_a_turn(method):
    H = about_centre(IMAGE[:160, :160], 100)
    small = IMAGE[:160, :160]
    assert (
        transfer_error(
            tiepoint.match(small, warped(small, H), method=method, weights=REAL, preset="fast"), H
        )
        < 0.2
    )


@pytest.mark.parametrize("method", ["keynet-affnet-hardnet", "sosnet", "hardnet"])
def test_generated_weights_give_keypoints_in_the_images_pixels(tmp_path, method):
    matcher, to_image = generate(tmp_path, method), affine(2 * np.eye(2), np.array([30, 70]))
    views = (
        View(IMAGE[:128, :160].copy(), None, np.eye(3)),
        View(IMAGE[:128, :160].copy(), None, to_image),
    )
    found = matcher.propose(*map(matcher.describe, views), Request())
    matches = found.matches[found.distinct]
    assert len(matches) > 20
    assert np.median(np.abs(transform(to_image, matches.points0) - matches.points1)) < 0.01


@pytest.mark.parametrize("method", ["loftr", "efficient-loftr"])
def test_generated_dense_weights_give_matches_in_the_images_pixels(tmp_path, method, monkeypatch):
    monkeypatch.setattr("tiepoint.matchers.pretrained.DENSE_AREA", 112 * 128)
    matcher = generate(tmp_path, method)
    matcher.function.network.module.coarse_matching.thr = 0  # an untrained network is never sure
    view = View(IMAGE, None, np.eye(3))
    turned = View(np.rot90(IMAGE, -1).copy(), None, affine(np.eye(2), np.array([500, 0])))
    matches = matcher.propose(view, turned, Request(turns=1)).matches
    expected = np.column_stack([500 + 223 - matches.points0[:, 1], matches.points0[:, 0]])
    assert len(matches) > 5
    assert np.ptp(matches.points0, axis=0).max() > 128
    assert np.median(np.abs(matches.points1 - expected)) < 8


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("fault", ["pickle", "cut", "other"])
def test_weights_that_cannot_load_are_an_error_and_never_run(run, fault):
    torch.save({"weight": Payload() if fault == "pickle" else torch.ones(999)}, "xfeat.pt")
    if fault == "cut":
        os.truncate("xfeat.pt", 500)
    with pytest.raises(tiepoint.InputError, match=r"xfeat\.pt"):
        tiepoint.match(IMAGE, IMAGE, method="net+xfeat", weights=".")
    assert not Path("ran").exists()


def test_the_hub_serves_what_no_folder_has(tmp_path, monkeypatch):
    generate(tmp_path, "sosnet")

    def download(repository, file):
        if repository != "kornia/sosnet":
            raise OSError
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(checkpoints, "_download", checkpoints._download.__wrapped__)
    assert resolve("sosnet")[0].matcher.extract.describer.network.path.parent == tmp_path
    with pytest.raises(tiepoint.InputError, match="model hub"):
        resolve("net+loftr")


def test_a_device_is_used_or_refused(tmp_path):
    generate(tmp_path, "hardnet")
    if torch.cuda.is_available():
        assert tiepoint.match(IMAGE, IMAGE, method="hardnet", weights=tmp_path, device="cuda")
    with pytest.raises(tiepoint.InputError, match="no such GPU"):
        tiepoint.match(IMAGE, IMAGE, method="hardnet", weights=tmp_path, device="cuda:99")


def test_loftr_counts_pixels_from_their_corner_and_we_from_their_centre():
    from tiepoint.matchers.pretrained import Dense

    corner = torch.tensor([[8.0, 16.0]])
    found = {"keypoints0": corner, "keypoints1": corner, "confidence": torch.ones(1)}
    network = SimpleNamespace(tensor=torch.tensor, module=lambda _: found)
    points0, points1, _ = Dense(network)(IMAGE[:64, :64], IMAGE[:64, :64])
    assert points0.tolist() == points1.tolist() == [[7.5, 15.5]]
