"""Direct alignment: the global map under which the pixels of a whole overlap agree best.

The overlap is cut into blocks, each with a gain, offset and tilt of its own, so that vignetting and
bleaching do not pull. Each block counts by how well it agrees, so that dust and things that moved
do not either.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import affine, corners, homogeneous, inverses, jacobians, transform
from tiepoint.registration.blocks import GXR, GXX, GYY, block_sums
from tiepoint.registration.warp import GENERATORS

BLOCK = 24  # samples a side
MAX_STEPS = 15
MAX_STEP = 1.5  # samples: the linearisation holds no further
CONVERGED = 0.03  # samples: after a step this short, the next would be ten times shorter
MIN_RESIDUAL = 0.004  # of a block's variance: interpolation and aliasing leave this much
AGREEING = 0.3  # the correlation of a block's gradients, which chance does not reach
MIN_BLOCKS = 3


def smoothed(values: np.ndarray, sigma: float) -> np.ndarray:
    """(H, W) float32 `values` blurred, and NaN wherever the blur met the edge or a NaN."""
    radius = int(np.ceil(2.5 * sigma))
    blurred = cv2.GaussianBlur(values, (2 * radius + 1,) * 2, sigma)
    edge = round(1.5 * sigma)
    blurred[:edge] = blurred[-edge:] = blurred[:, :edge] = blurred[:, -edge:] = np.nan
    return blurred


@dataclass(frozen=True, eq=False)
class Overlap:
    """`smoothed` parts of two images, with the affine 3×3 maps to those images' pixels.

    `sigma` is the blur, in samples of `first`.
    """

    first: np.ndarray
    second: np.ndarray
    to_first: np.ndarray
    to_second: np.ndarray
    sigma: float

    def local(self, H: np.ndarray) -> np.ndarray:
        """A map between the images, as one between these parts."""
        return np.linalg.solve(self.to_second, H @ self.to_first)

    def blocks(self, H: np.ndarray, side: int, most: float) -> tuple[np.ndarray, int, int]:
        """The (B, 2) corners, width and height of blocks that cover the overlap under `H`: all of
        it, or an even selection of about `most` samples."""
        edge, back = round(1.5 * self.sigma), np.linalg.inv(self.local(H))
        low, high = np.full(2, edge + 1.0), np.subtract(self.first.shape[::-1], edge + 1.0)
        rows, columns = (side - 2 * edge - 4 for side in self.second.shape)
        outline = corners((columns, rows)) + edge + 2.5
        if (homogeneous(outline) @ back[2] > 0).all():
            seen = transform(back, outline)
            low, high = np.maximum(low, np.ceil(seen.min(0))), np.minimum(high, seen.max(0) // 1)
        span = (high - low).astype(int)
        if span.min() < 3:
            return np.zeros((0, 2), int), side, side
        counts = np.maximum(np.rint(span / side), 1)
        width, height = (span // counts).astype(int).tolist()
        counts = np.ceil(counts * min(1, np.sqrt(most / span.prod()))).astype(int)
        xs, ys = (
            start + np.arange(count) * (room / max(count - 1, 1))
            for start, room, count in zip(low, span - (width, height), counts, strict=True)
        )
        return (
            np.column_stack([np.tile(xs, len(ys)), ys.repeat(len(xs))]).astype(int),
            width,
            height,
        )


@dataclass(frozen=True, eq=False)
class Direct:
    """The 3×3 map `H` from the first image to the second, and what the blocks say of it.

    For each block, in pixels of the first image: `centres` (B, 2); the `shifts` (B, 2) that it
    would take alone; and `information` (B, 2, 2), the inverse of their covariance. `likeness` (B,)
    is the correlation of its gradients in the two images.
    """

    H: np.ndarray
    centres: np.ndarray
    shifts: np.ndarray
    information: np.ndarray
    likeness: np.ndarray

    @property
    def agreeing(self) -> np.ndarray:
        """(B,): whether each block shows the same detail in both images."""
        return self.likeness > AGREEING

    @property
    def sigma(self) -> float:
        """The standard error of the whole overlap's shift, in px."""
        return float(np.sqrt(np.trace(np.linalg.inv(self.information.sum(0))) / 2))

    @property
    def convincing(self) -> bool:
        """Whether a few blocks agree well, or many agree faintly."""
        faint = self.likeness.mean() * np.sqrt(len(self.likeness))
        return bool(self.agreeing.sum() >= MIN_BLOCKS or faint > 2 * AGREEING)

    def matches(self) -> Matches:
        """The agreeing blocks as tie points."""
        rows = self.agreeing
        points, likeness = self.centres[rows], self.likeness[rows].clip(0, 1)
        slopes = jacobians(self.H, points)
        covariances = inverses(self.information[rows]) + 0.05**2 * np.eye(2)
        there = transform(self.H, points + self.shifts[rows])
        covariances = slopes @ covariances @ slopes.swapaxes(1, 2)
        return Matches(points, there, likeness, slopes, covariances, likeness)


def align_pixels(
    overlaps: Sequence[Overlap], H: np.ndarray, model: str, samples: int
) -> Direct | None:
    """Improve `H`, which is good to a sample or two, by Gauss-Newton steps within a global `model`.

    The overlaps have one sample size and one blur, and about so many `samples` of them are used.
    Returns None if the steps do not settle.
    """
    side = round(BLOCK * max(1, overlaps[0].sigma / 1.3))
    layouts = [part.blocks(H, side, samples / len(overlaps)) for part in overlaps]
    centres = np.concatenate(
        [
            transform(part.to_first, starts + (np.array(size) - 1) / 2)
            for part, (starts, *size) in zip(overlaps, layouts, strict=True)
        ]
    )
    needed = len(GENERATORS[model]) / 2
    if len(centres) < needed:
        return None
    sample, middle = overlaps[0].to_first[0, 0], centres.mean(0)
    area = 2 * np.pi * overlaps[0].sigma ** 2  # samples that share their noise
    generators = conditioned(GENERATORS[model], middle, np.ptp(centres, axis=0).max() / 2 + sample)
    slopes = motions(generators, centres) / sample
    for _ in range(MAX_STEPS):
        sums = np.concatenate(
            [
                block_sums(part.first, part.second, part.local(H), *layout)
                for part, layout in zip(overlaps, layouts, strict=True)
            ]
        )
        rows = sums[:, GXX] + sums[:, GYY] > 1e-3
        if rows.sum() < needed:
            return None
        hessians, pulls, weights, likeness = _weighed(sums[rows], area)
        J = slopes[rows]
        weighted = (J * weights[:, None, None]).reshape(-1, len(generators)).T
        normal = weighted @ (hessians @ J).reshape(-1, len(generators))
        if not normal.trace() > 0:
            return None
        ridge = 1e-9 * normal.trace() * np.eye(len(normal))
        step = -np.linalg.solve(normal + ridge, weighted @ pulls.ravel())
        length = np.abs(J @ step).max()
        step *= MAX_STEP / max(length, MAX_STEP)
        H = H @ exponential((generators.T @ step).T)
        if length < CONVERGED:
            alone = -(inverses(hessians) @ pulls[..., None])[..., 0] - J @ step
            information = hessians * (weights / (area * sample**2))[:, None, None]
            return Direct(H, centres[rows], alone * sample, information, likeness)
    return None


def _weighed(sums: np.ndarray, area: float) -> tuple[np.ndarray, ...]:
    """Each block's (2, 2) Hessian, (2,) gradient, weight and likeness, from its `block_sums`."""
    _, correlation, xx, xy, yy, dd, xr, yr = sums.T
    trace = xx + yy
    likeness = (trace - dd) / (trace + dd)
    # What the two images' gradients do not share is noise, which tells nothing of the place.
    least = trace / 2 - np.hypot((xx - yy) / 2, xy)
    lift = 1e-4 * trace - 0.9 * np.minimum(dd / 2, least)
    hessians = np.stack([xx + lift, xy, xy, yy + lift], 1).reshape(-1, 2, 2)
    variance = 2 * (1 - correlation) + MIN_RESIDUAL
    weights = np.maximum(1 - dd / trace, 0) / variance
    # A block that wants to go elsewhere, by more than its noise and the others' scatter, lets go.
    dissent = yy * xr**2 - 2 * xy * xr * yr + xx * yr**2
    dissent /= (xx * yy - xy**2 + 1e-4 * trace**2) * variance * area
    usual = max(float(np.average(np.sqrt(dissent), weights=weights + 1e-9)) ** 2, 2)
    weights /= (1 + dissent / (8 * usual)) ** 2
    return hessians, sums[:, GXR:], weights + 1e-9, likeness


def conditioned(generators: np.ndarray, centre: np.ndarray, reach: float) -> np.ndarray:
    """(P, 3, 3) generators about `centre`, scaled to move a point `reach` away by about 1."""
    to_pixels = affine(reach * np.eye(2), centre)
    return to_pixels @ generators @ np.linalg.inv(to_pixels) / reach


def motions(generators: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N, 2, P): how each of (P, 3, 3) generators moves each of (N, 2) points."""
    moved = (generators @ homogeneous(points).T).T
    return moved[:, :2] - points[:, :, None] * moved[:, 2:]


def exponential(matrices: np.ndarray) -> np.ndarray:
    """The matrix exponential of (..., 3, 3) sums of generators, which keeps a model's form."""
    small, identity = matrices / 16, np.eye(3)
    result = identity + small @ (
        identity + small @ (identity + small @ (identity + small / 4) / 3) / 2
    )
    return np.linalg.matrix_power(result, 16)
