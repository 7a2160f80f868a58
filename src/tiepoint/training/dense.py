"""The networks of dense matching, their training pairs and their loss.

The judge and the mender learn from the real sweep and polish, which run on small layered scenes.
"""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tiepoint.core.atomic import atomic_path
from tiepoint.core.features import Matches
from tiepoint.core.image import Image
from tiepoint.core.weights import Weights
from tiepoint.dense import judge, mend
from tiepoint.dense.field import first_state, polished_in
from tiepoint.dense.guide import Guide, Window
from tiepoint.dense.mend import CHOICES, LIMITS_PX, SOURCES
from tiepoint.dense.pair import Pair
from tiepoint.dense.sweep import sweep
from tiepoint.pipeline.flow import picture_of
from tiepoint.pipeline.prepare import prepare
from tiepoint.training import sensors
from tiepoint.training.export import Samples, to_onnx
from tiepoint.training.layers import layered
from tiepoint.training.losses import half_precision
from tiepoint.training.pictures import Pictures

SIDE = 160
NOISY = 0.35  # the share of the pairs
JUDGED = 1000  # pixels of a pair
ENTROPY = 0.015  # keeps the mender trying all its choices


def _conv(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Sequential:
    """With a ReLU. An even size halves the resolution."""
    conv = nn.Conv2d(inputs, outputs, size, 2 - size % 2, dilation * (size - 1) // 2, dilation)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return nn.Sequential(conv, nn.ReLU())


class Mender(nn.Module):
    """(B, SIGNS, H, W) to four pixels' outputs at (H/2, W/2), by way of strides 2, 4 and 8.

    Untrained, it leaves the flow as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.at2 = _conv(mend.SIGNS, 32, 2), _conv(32, 16, 1)
        self.at4 = nn.Sequential(_conv(16, 32, 4), _conv(32, 32))
        self.to8 = _conv(32, 32, 2)
        self.at8 = nn.ModuleList(_conv(32, 32, 3, dilation) for dilation in (1, 2))
        self.mix4, self.mix2 = _conv(32, 16), _conv(16, 32)
        self.head = nn.Conv2d(64, 4 * (CHOICES + 1 + len(LIMITS_PX)), 1)
        assert self.head.bias is not None
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        nn.init.constant_(self.head.bias[:4], 3)

    def forward(self, inputs: Tensor) -> Tensor:
        stem = self.stem(inputs)
        x2 = self.at2(stem)
        x4 = self.at4(x2)
        x8 = self.to8(x4)
        for block in self.at8:
            x8 = x8 + block(x8)
        x4 = self.mix4(x4 + F.interpolate(x8, scale_factor=2.0))
        x2 = self.mix2(x2 + F.interpolate(x4, scale_factor=2.0))
        return self.head(torch.cat([stem, x2], 1))


class DenseNetworks(nn.Module):
    """The judge of the sweep, and the mender."""

    def __init__(self) -> None:
        super().__init__()
        self.judge = nn.Sequential(_conv(judge.CUES, 16, 1), nn.Conv2d(16, 1, 1))
        self.mender = Mender()


def _recorded(
    images: tuple[np.ndarray, ...], noisy: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Two clean RGB views as a camera, at times a grey or a noisy one, would record them."""
    kind = str(rng.choice(["gaussian", "gaussian", "gaussian", "photon", "correlated", "speckle"]))
    sigma = rng.uniform(0.02, 0.14) if noisy else np.exp(rng.uniform(-6, -4.2))
    grey, relit, compressed = rng.random(3) < (0.2, 0.4, 0.4)
    softness, recorded = rng.choice([0.3, 0.5, 0.7, rng.uniform(0.5, 1.8)]), []
    for image in images:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if grey else image
        blur = softness * np.exp(rng.normal(0, 0.2))
        channels = cv2.split(cv2.GaussianBlur(image * np.float32(1 / 255), (0, 0), blur))
        if relit:
            seed, tints = rng.integers(2**32), np.exp(rng.normal(0, 0.05, 3)).tolist()
            lit = (sensors.expose(own, np.random.default_rng(seed)) for own in channels)
            channels = [own * tint for own, tint in zip(lit, tints, strict=False)]
        channels = [sensors.add_noise(own, kind, float(sigma), rng) for own in channels]
        image = cv2.convertScaleAbs(cv2.merge(channels), alpha=255)
        if compressed:
            data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.uniform(65, 99))])
            image = np.asarray(cv2.imdecode(data[1], cv2.IMREAD_UNCHANGED))
        recorded.append(image)
    return recorded


def dense_sample(
    start: Path, pictures: Pictures, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """One layered scene, swept and polished along straight curves.

    cues (CUES, JUDGED, 1) and signs (SIGNS, S, S): the networks' inputs.
    found (JUDGED,): whether the sweep was right. The rest are (S, S). s and swept: the polished
    parallax, and the sweep's. truth: the true one. across: the error of t.
    """
    angle = rng.integers(4) * np.pi / 2 + rng.choice([0, rng.normal(0, 0.05), rng.uniform(-1, 1)])
    u, n = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], np.float32)
    t = np.append(u * rng.uniform(0.03, 0.24), 0)
    count, noisy = int(rng.integers(3, 15)), rng.random() < NOISY
    faint = rng.uniform(0, 0.4 if noisy else 0.8)
    scene = layered(pictures.photos, rng, t, (SIDE, SIDE), count, faint, wild=True)
    u, n = (u, n) if rng.random() < 0.5 else (-u, -n)  # s may grow towards the camera, or away

    grid, rigid = Window(0, (SIDE, SIDE)).pixels, rng.random() < 0.8
    nodes = Window(0, (5, 5)).pixels * SIDE / 4
    middle, drift = np.median(scene.flow @ u), rng.normal(0, 0.1 if rigid else 0.4)
    places = nodes + middle * u + drift * n
    truth, ends = scene.flow @ u - middle, np.tile([*u, 0, 0], (5, 5, 1))
    low, high = np.percentile(truth[::4, ::4], [0.2, 99.8]) + rng.uniform(1, 10, 2) * [-1, 1]
    guide = Guide(np.dstack([places, ends]).astype(np.float32), 0, SIDE / 4, (low, high), rigid)

    points0, shifts = (v[8::12, 8::12].reshape(-1, 2).astype(float) for v in (grid, scene.flow))
    eye, nothing = np.tile(np.eye(2), (len(points0), 1, 1)), np.zeros(len(points0))
    ties = Matches(points0, points0 + shifts, nothing, eye, eye, nothing)
    views = _recorded(scene.images, noisy, rng)
    first, second = (picture_of(prepare(Image(view))) for view in views)
    pair = Pair.of(first, second, Weights(start), ties)
    top = int(rng.choice(3, p=[0.8, 0.15, 0.05]))
    swept, pitch = sweep(pair, guide, top, low, high), 2**top
    y, x = rng.integers(SIDE // pitch, size=(2, JUDGED))
    there = y * pitch + pitch // 2, x * pitch + pitch // 2
    found = scene.visible[there] & (np.abs(swept.parallax[y, x] - truth[there] / pitch) < 1.5)
    state = first_state(pair, top, swept)
    for level in range(top, -1, -1):
        polished, state = polished_in(pair, guide, pair.whole(level), state, level < top)
    noise, (s, across, mutual, logits) = pair.noise(0), state
    return {
        "signs": np.array(mend.signs(polished, mutual, logits, top, noise), np.float16),
        "cues": judge.cues(swept, pair.noise(top))[:, y, x, None],
        "found": found.astype(np.float32),
        "s": s,
        "swept": polished.start,
        "truth": truth.astype(np.float32),
        "across": (across + drift).astype(np.float32),
        "visible": scene.visible,
    }


def dense_loss(networks: DenseNetworks, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The networks' losses, and the share of visible pixels that end within half a pixel."""
    loss, right = mender_loss(networks.mender, batch)
    said = networks.judge(batch["cues"]).flatten(1)
    return loss + F.binary_cross_entropy_with_logits(said, batch["found"]), right


def mender_loss(mender: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The error that is expected of its choices, and the cross-entropy of its certainty."""
    with half_precision(batch["s"].device):
        found = mender(batch["signs"].float().contiguous(memory_format=torch.channels_last))
    found, side = F.pixel_shuffle(found.contiguous(), 2).float(), batch["s"].shape[1]
    scores, step, logits = found.split([CHOICES, 1, len(LIMITS_PX)], 1)
    reach, visible = int(SOURCES.max()), batch["visible"][:, None]
    padded = F.pad(batch["s"][:, None] + step, [reach] * 4, "replicate")
    choices = [padded[..., y : y + side, x : x + side] for x, y in (SOURCES + reach).tolist()]
    gaps = torch.cat([*choices, batch["swept"][:, None]], 1) - batch["truth"][:, None]
    errors = (gaps.square() + 0.01).sqrt()
    # Beyond a few pixels, wrong is wrong. A pixel's own step is trained even if it is not chosen.
    costs, scores = errors / (errors + 1), scores.log_softmax(1)
    expected = (scores.exp() * (costs + ENTROPY * scores)).sum(1, True) + 0.3 * costs[:, :1]
    mending = (expected * (0.15 + 0.85 * visible)).mean()
    left = gaps.detach().gather(1, scores.argmax(1, keepdim=True)).hypot(batch["across"][:, None])
    right = torch.cat([(left < limit) & visible for limit in LIMITS_PX], 1)
    doubting = F.binary_cross_entropy_with_logits(logits, right.float())
    return 4 * mending + 0.5 * doubting, right[:, 0].sum() / visible.sum().clamp(min=1)


def export_dense(networks: DenseNetworks, _: Samples, folder: Path) -> None:
    """Write an ONNX model of each network."""
    axes = {name: {2: f"{name}_rows", 3: f"{name}_columns"} for name in ("inputs", "outputs")}
    for network, channels, file in (
        (networks.judge, judge.CUES, judge.JUDGE_FILE),
        (networks.mender, mend.SIGNS, mend.MENDER_FILE),
    ):
        with atomic_path(folder / file) as path:
            to_onnx(network, {"inputs": torch.zeros(1, channels, 16, 24)}, path, axes)
