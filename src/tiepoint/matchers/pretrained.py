"""Published matchers, through kornia. They see our grey views, and our network picks those."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import kornia.feature
import numpy as np
import torch

from tiepoint.core.features import Features, Matches
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.multiscale import PATCH_SIZES, patches_at, whole
from tiepoint.features.network import MASK_MARGIN_PX
from tiepoint.matchers import checkpoints
from tiepoint.matchers.base import Matcher, Proposals, Request, located, neighbour_proposals

KEYPOINTS = 2048
RATIO = 0.85
SCORE_GAIN = 0.3  # to the range of one less Lowe's ratio, which filters and the verdict expect
DENSE_AREA = 500_000  # px² of a view for LoFTR, whose memory grows with the square of it
DENSE_MULTIPLE = 32


@dataclass(frozen=True)
class Network:
    """One of `checkpoints.CHECKPOINTS`. It is loaded at once, so that a fault shows at once."""

    name: str
    path: Path
    device: str

    def __post_init__(self) -> None:
        _ = self.module

    @property
    def module(self) -> Any:
        return checkpoints.load(self.name, self.path, self.device)

    def tensor(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 (..., H, W) to 0-1 floats (N, 1, H, W), on the network's device."""
        return (
            torch.from_numpy(pixels / np.float32(255))
            .reshape(-1, 1, *pixels.shape[-2:])
            .to(self.device)
        )


def _array(values: torch.Tensor) -> np.ndarray:
    return values.float().cpu().numpy()


@dataclass(frozen=True, eq=False)
class _Seen:
    """A view, and its keypoints under each number of quarter turns that has been asked for."""

    view: View
    found: dict[int, tuple[View, np.ndarray, np.ndarray]] = field(default_factory=dict)


@dataclass(frozen=True)
class SparseMatcher:
    """A `detector`'s keypoints and descriptors, matched by `glue` or else as nearest neighbours."""

    view_selector: Matcher
    detector: Network
    glue: Network | None = None
    invariant = False
    thread_safe = True

    def describe(self, view: View) -> _Seen:
        return _Seen(view)

    @torch.inference_mode()
    def _detect(self, seen: _Seen, turns: int) -> tuple[View, np.ndarray, np.ndarray]:
        if turns not in seen.found:
            view, network = seen.view.turned(turns), self.detector.module
            image = self.detector.tensor(view.pixels).expand(-1, 3, -1, -1)
            if self.detector.name == "xfeat":
                found = network.detectAndCompute(image, KEYPOINTS * (1 if self.glue else 2))[0]
            else:
                found = vars(
                    (network(image, KEYPOINTS) if self.detector.name == "disk" else network(image))[
                        0
                    ]
                )
            points, descriptors = _array(found["keypoints"]), _array(found["descriptors"])
            kept = view.clear(points, MASK_MARGIN_PX)
            seen.found[turns] = view, points[kept], descriptors[kept]
        return seen.found[turns]

    @torch.inference_mode()
    def propose(self, first: _Seen, second: _Seen, request: Request) -> Proposals:
        sides = self._detect(first, 0), self._detect(second, request.turns)
        ours, theirs = (
            located(view, points, None, whole(descriptors)) for view, points, descriptors in sides
        )
        if self.glue is None or min(len(ours), len(theirs)) < 2:
            return neighbour_proposals(ours, theirs, RATIO, lambda: (ours, theirs))
        inputs = {
            f"image{side}": {
                name: torch.tensor(values, device=self.glue.device)[None]
                for name, values in (
                    ("keypoints", points),
                    ("descriptors", descriptors),
                    ("image_size", view.size),
                )
            }
            for side, (view, points, descriptors) in enumerate(sides)
        }
        found = self.glue.module(inputs)
        rows0, rows1 = found["matches"][0].cpu().numpy().T
        scores = SCORE_GAIN * _array(found["scores"][0]).astype(float)
        return Proposals.vouched(
            Matches.between(ours[rows0], theirs[rows1], scores), lambda: (ours, theirs)
        )


@dataclass(frozen=True)
class Dense:
    """LoFTR or EfficientLoFTR, as a function of two grey views."""

    network: Network

    @torch.inference_mode()
    def __call__(self, *greys: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs, gains = {}, []
        for side, grey in enumerate(greys):
            size = np.array(grey.shape[::-1])
            small = np.maximum(size * min(1, np.sqrt(DENSE_AREA / grey.size)), 1).astype(int)
            right, below = (-small % DENSE_MULTIPLE).tolist()
            resized = cv2.resize(grey, small.tolist(), interpolation=cv2.INTER_AREA)
            inputs[f"image{side}"] = self.network.tensor(
                cv2.copyMakeBorder(resized, 0, below, 0, right, cv2.BORDER_REPLICATE)
            )
            gains.append(size / small)
        found = self.network.module(inputs)
        # These networks count from the corner of the first pixel, and we from its centre.
        points = [_array(found[f"keypoints{side}"]) * gains[side] - 0.5 for side in (0, 1)]
        return *points, _array(found["confidence"])


@dataclass(frozen=True)
class PatchNetwork:
    """HardNet or SOSNet, as a `Describer`."""

    network: Network

    @torch.inference_mode()
    def __call__(
        self, view: View, points: np.ndarray, sizes: np.ndarray, angles: np.ndarray
    ) -> np.ndarray:
        patches = self.network.tensor(patches_at(view, points, sizes, angles))
        return whole(_array(torch.cat([self.network.module(part) for part in patches.split(256)])))


@dataclass(frozen=True)
class KeyNetAffNetHardNet:
    """An extractor. Orientation is that of the dominant gradient."""

    keynet: Network
    affnet: Network
    hardnet: Network

    @torch.inference_mode()
    def __call__(self, view: View, limit: int) -> Features:
        detector = kornia.feature.KeyNetDetector(
            False, limit, None, kornia.feature.LAFOrienter(19), self.affnet.module
        )
        detector.model = self.keynet.module
        image = self.keynet.tensor(view.pixels)
        frames, responses = detector.to(self.keynet.device).eval()(image)
        frames = frames[:, responses.flatten() > 0]
        if not frames.shape[1]:
            return located(view, np.zeros((0, 2)))
        patches = kornia.feature.extract_patches_from_pyramid(image, frames, 32)[0]
        descriptors = whole(
            _array(torch.cat([self.hardnet.module(part) for part in patches.split(256)]))
        )
        plain = _array(frames[0]).astype(float)
        # A frame is half a patch wide; ours has units of a third of a keypoint's size.
        features = located(view, plain[:, :, 2], plain[:, :, :2] / (1.5 * PATCH_SIZES), descriptors)
        return features[view.clear(plain[:, :, 2], MASK_MARGIN_PX)]


def load(name: str, weights: Weights) -> Network:
    """One of the checkpoints, from the folder of `weights` or else from the hub."""
    return Network(name, checkpoints.locate(name, weights.folder), weights.device)
