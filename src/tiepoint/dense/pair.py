"""Two images as dense matching reads them: at like scales, and in like tones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import scales
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.dense.guide import Window
from tiepoint.geometry.refine import Levels

QUIET = 4.0  # grey levels of noise that change nothing
_CHROMA = np.array([[0, 0, 0], [0.5, 0, -0.5], [-0.25, 0.5, -0.25]], np.float32)


@dataclass(frozen=True, eq=False)
class Picture:
    """One image: its grey `pyramid`, the same as patch alignment reads it, and the 0-1 deviation of
    its noise. `colours`, (H, W, 3) uint8 RGB, help to tell surfaces apart."""

    pyramid: tuple[View, ...]
    levels: Levels
    noise_sigma: float = 0.0
    colours: np.ndarray | None = None

    @cached_property
    def _colours(self) -> list[np.ndarray]:
        found = [] if self.colours is None else [self.colours]
        for view in self.pyramid[1:] if found else ():
            even = found[-1][: 2 * view.size[1], : 2 * view.size[0]]
            found.append(cv2.resize(even, view.size, interpolation=cv2.INTER_AREA))
        return found

    def tones(self, level: int, part: tuple[slice, slice] = np.s_[:, :]) -> np.ndarray:
        """(H, W, 3) float32: brightness and chroma of a `part` of a level, in grey levels."""
        grey = self.pyramid[level].pixels[part]
        tones: np.ndarray
        if self.colours is None:
            tones = np.zeros((*grey.shape, 3), np.float32)
        else:
            tones = cv2.transform(self._colours[level][part].astype(np.float32), _CHROMA)
        tones[..., 0] = grey
        return tones

    def read(self, places: np.ndarray, level: int, chroma: bool) -> tuple[np.ndarray, np.ndarray]:
        """The tones, or only brightness, at (H, W, 2) full-size pixels; and which are valid."""
        view = self.pyramid[level]
        at = (places + np.float32(0.5)) / 2**level - np.float32(0.5) if level else places
        last = tuple(side - 0.5 for side in self.pyramid[0].size)
        valid: np.ndarray = cv2.inRange(places, (-0.5, -0.5), last)
        if view.valid is not None:
            valid &= cv2.remap(view.valid, at, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)
        # Only the part that is needed is turned into floats.
        low, high = (
            np.clip([end(at[..., 0]) + pad, end(at[..., 1]) + pad], 0, np.subtract(view.size, 1))
            for end, pad in ((np.min, -3), (np.max, 3))
        )
        (left, top), (right, bottom) = low.astype(int), high.astype(int) + 1
        part = np.s_[top:bottom, left:right]
        source = self.tones(level, part) if chroma else view.pixels[part].astype(np.float32)
        at = cv2.subtract(at, np.array([left, top, 0, 0], float))
        return cv2.remap(source, at, None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE), valid > 0


@dataclass(frozen=True, eq=False)
class Pair:
    """`zoom` is how much larger things usually are in `second`. The 3×4 map `tone` takes its tones
    to those of `first`, to within `tone_errors` (3,) grey levels. `weights` hold the networks."""

    first: Picture
    second: Picture
    weights: Weights
    zoom: float
    tone: np.ndarray
    tone_errors: np.ndarray

    @classmethod
    def of(cls, first: Picture, second: Picture, weights: Weights, ties: Matches) -> Pair:
        """As the tie points say."""
        zoom = float(np.median(scales(ties.affines)))
        rough = cls(first, second, weights, zoom, np.eye(3, 4), np.zeros(3))
        level, few = min(rough.finest + 2, len(first.pyramid) - 1), ties[:: 1 + len(ties) // 2000]
        ours = first.read(few.points0[None].astype(np.float32), level, True)[0][0]
        theirs = rough.read(few.points1[None].astype(np.float32), level, True)[0][0]
        gain = np.clip((ours[:, 0].std() + 2) / (theirs[:, 0].std() + 2), 1 / 8, 8)
        # The search can match a negative without turning it over.
        if np.var(ours[:, 0] - gain * theirs[:, 0]) > 2 * np.var(ours[:, 0] + gain * theirs[:, 0]):
            gain = -gain
        gaps = ours - gain * theirs
        offsets = np.median(gaps, axis=0)
        errors = 1.5 * np.median(np.abs(gaps - offsets), axis=0)
        return cls(
            first, second, weights, zoom, np.column_stack([gain * np.eye(3), offsets]), errors
        )

    @property
    def finest(self) -> int:
        """The finest level of `first` that shows nothing finer than `second` does."""
        return int(np.clip(0.3 - np.log2(self.zoom), 0, len(self.first.pyramid) - 1))

    def _level1(self, level: int) -> int:
        return int(np.clip(level + np.log2(self.zoom) + 0.4, 0, len(self.second.pyramid) - 1))

    def whole(self, level: int) -> Window:
        """All of a level of `first`."""
        return Window(level, self.first.pyramid[level].pixels.shape)

    def finest_level(self, allowed: Callable[[Window], bool | np.bool_]) -> int:
        """The finest useful level that is `allowed` whole, or else the coarsest."""
        last = len(self.first.pyramid) - 1
        return next((k for k in range(self.finest, last) if allowed(self.whole(k))), last)

    def noise(self, level: int) -> float:
        """The grey levels of noise at a level of `first`, or 0 where it is too weak to matter."""
        theirs = self.second.noise_sigma * abs(self.tone[0, 0]) / 2 ** self._level1(level)
        noise = 255 * float(max(self.first.noise_sigma / 2**level, theirs))
        return min(noise, 40.0) if noise > QUIET else 0.0

    def read(self, places: np.ndarray, level: int, chroma: bool) -> tuple[np.ndarray, np.ndarray]:
        """`second.read` at the scale of a level of `first`, and in its tones."""
        values, valid = self.second.read(places, self._level1(level), chroma)
        if chroma:
            return cv2.transform(values, self.tone), valid
        return values * float(self.tone[0, 0]) + float(self.tone[0, 3]), valid


def blurred(values: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur; a wide one is done at a lower resolution."""
    if sigma < 6:
        return cv2.GaussianBlur(values, (2 * int(2.5 * sigma + 0.5) + 1,) * 2, sigma)
    size = values.shape[1], values.shape[0]
    small = cv2.resize(values, [-(-side // 4) for side in size], interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(small, (0, 0), sigma / 4), size)


def calmed(tones: np.ndarray, noise: float) -> np.ndarray:
    """(H, W, 3) tones without their noise, to find the edges of surfaces in."""
    smooth = cv2.GaussianBlur(tones, (0, 0), 0.6 + 0.025 * noise)
    return cv2.bilateralFilter(smooth, 7, 2.5 * noise, 3) if noise else smooth


def steps(values: np.ndarray) -> np.ndarray:
    """(2, H + 1, W + 1): how much each pixel differs from that to its left, and from that above."""
    padded = cv2.copyMakeBorder(values, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    gaps = [cv2.absdiff(padded[1:, 1:], before) for before in (padded[1:, :-1], padded[:-1, 1:])]
    return np.stack(gaps if values.ndim == 2 else [cv2.transform(g, np.ones((1, 3))) for g in gaps])
