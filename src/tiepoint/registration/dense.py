"""The dense model: a smooth warp, plus what dense matching finds that each pixel adds to it."""

from dataclasses import replace

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import determinants
from tiepoint.geometry.estimate import estimate
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.flow import flow_of
from tiepoint.pipeline.plan import Plan
from tiepoint.pipeline.prepare import prepare
from tiepoint.registration.tiles import Look
from tiepoint.registration.warp import Warp
from tiepoint.registration.windows import Source

MARGIN = 0.1  # of the overlap's side: parallax may reach this far beyond where a smooth warp leads
SURE = 0.5  # the certainty from which a pixel's own flow counts in full
ROWS = 256


def dense_warp(
    smooth: Warp,
    images: tuple[Source, Source],
    matches: Matches,
    overlap: np.ndarray,
    look: Look,
    plan: Plan,
    area: float,
) -> Warp | None:
    """`smooth` with a flow over the `overlap`'s points, in at most `area` samples; or None.

    Dense matching starts from the `matches`, which may hold outliers.
    """

    def around(points: np.ndarray) -> np.ndarray:
        reach = MARGIN * np.ptp(points, axis=0)
        return np.array([points.min(0) - reach, points.max(0) + reach])

    first = images[0].overview(area, around(overlap))
    second = images[1].overview(area, around(smooth(overlap)))
    if first is None or second is None:
        return None
    if np.median(determinants(smooth.slopes(overlap))) < 0:
        second = second.mirrored()
    a, b = parallel_map(lambda cut: prepare(cut.image, look.clean), (first, second))
    context = replace(plan, prior=None).context(a.negative() if look.negative else a, b)
    ties = matches.transformed(np.linalg.inv(first.to_raster), np.linalg.inv(second.to_raster))
    ties = ties[context.usable(ties)]
    if (geometry := estimate(ties, context.problem)) is None:
        return None
    field = flow_of(Alignment(context, ties, geometry=geometry))
    (step, _, left), (_, _, top), _ = first.to_raster
    height, width = field.certainty.shape
    offsets, xs = np.empty((2, height, width), np.float32), np.arange(width)
    for start in range(0, height, ROWS):
        rows, ys = slice(start, start + ROWS), np.arange(start, min(start + ROWS, height))
        expected = smooth.on_grid(step * xs + left, step * ys + top)
        for k, own in enumerate((xs, ys[:, None])):
            scale, shift = second.to_raster[k, k], second.to_raster[k, 2]
            offsets[k, rows] = (field.flow[rows, :, k] + own) * scale + shift - expected[k]
    known = np.isfinite(offsets[0])
    weights = np.minimum(field.certainty / SURE, 1) ** 4 * known
    for values in offsets:
        values[:] = _filled(np.where(known, values, 0), weights)
    frame = float(left), float(top), float(step)
    return replace(smooth, model="dense", flow=offsets, flow_frame=frame)


def _filled(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(H, W) `values` where their 0-1 `weights` are 1, and elsewhere the mean of those nearby."""
    if max(values.shape) == 1:
        return values * (weights > 0)
    half = [(side + 1) // 2 for side in values.shape[::-1]]
    total, share = (
        cv2.resize(part, half, interpolation=cv2.INTER_AREA) for part in (values * weights, weights)
    )
    coarse = _filled(total / (share + np.float32(1e-30)), np.minimum(3 * share, 1))
    return weights * values + (1 - weights) * cv2.resize(coarse, values.shape[::-1])
