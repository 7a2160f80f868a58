"""Which views of an image to match: the standard ones, and those that bring an overlap together."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from tiepoint.core.features import Matches
from tiepoint.core.transforms import (
    affine,
    angles,
    corners,
    determinants,
    jacobians,
    scales,
    transform,
    turn,
)
from tiepoint.core.view import SIDE_MULTIPLE, render
from tiepoint.matchers.base import Matcher
from tiepoint.pipeline.prepare import Prepared

BASE_AREA = 280_000  # px² of a standard view at zoom 1
MAX_BASE_ENLARGEMENT = 1.5
MAX_ENLARGEMENT = 2.5
MAX_VIEW_AREA = 3_000_000
OVERLAP_MARGIN = 0.15
INVARIANT_ZOOM = 1.5  # SIFT and ORB find their own scales, and need the finest


@dataclass(frozen=True, eq=False)
class ViewSpec:
    """A view yet to be rendered: the polygon `region` of `image` under the 2×2 map `linear`.

    What is computed from a `standard` spec is kept with the image, for its other pairs.
    """

    image: Prepared
    linear: np.ndarray
    region: np.ndarray
    standard: bool = False

    @property
    def area(self) -> float:
        """Of the region, in px² of the image."""
        return cv2.contourArea(self.region.astype(np.float32))

    @property
    def view_area(self) -> float:
        """Of the region, in px² of the view."""
        return self.area * float(scales(self.linear)) ** 2

    @property
    def area_px2(self) -> float:
        """The px² of the image that filters size neighbourhoods by: a base view or more."""
        return self.area * max(1, BASE_AREA / self.view_area)

    @property
    def renderable(self) -> bool:
        """Whether the view is neither a sliver nor, as a turned strip would be, vast."""
        extent = np.ptp(self.region @ self.linear.T, axis=0)
        return bool(extent.min() > SIDE_MULTIPLE and extent.prod() < MAX_VIEW_AREA)

    def describe(self, matcher: Matcher) -> Any:
        """The matcher's description of the view."""

        def compute() -> Any:
            return matcher.describe(render(self.image.pyramid, self.linear, self.region))

        return self.image.keep_view(self._key(matcher), compute) if self.standard else compute()

    def remember(self, matcher: Matcher, description: Any) -> None:
        """Take what `describe` gave for this standard spec at another time."""
        self.image.keep_view(self._key(matcher), lambda: description)

    def _key(self, matcher: Matcher) -> tuple[Matcher, bytes]:
        return matcher, self.linear.tobytes()


@dataclass(frozen=True, eq=False)
class ViewPair:
    """Two views to match, with `turns` quarter turns of the second."""

    first: ViewSpec
    second: ViewSpec
    turns: int = 0

    @property
    def areas_px2(self) -> tuple[float, float]:
        """`area_px2` of each view."""
        return self.first.area_px2, self.second.area_px2

    @property
    def linear(self) -> np.ndarray:
        """The 2×2 map from image 0 to image 1 under which the two views look alike."""
        return np.linalg.solve(self.second.linear, turn(self.turns * np.pi / 2) @ self.first.linear)

    @property
    def renderable(self) -> bool:
        """Whether both views are."""
        return self.first.renderable and self.second.renderable


def extent(image: Prepared) -> np.ndarray:
    """The corners (4, 2) of the box around the valid pixels."""
    if (valid := image.image.valid) is None:
        return corners(image.size)
    x, y, width, height = image.keep("box", lambda: cv2.boundingRect(valid))
    return corners((width, height)) + np.array([x, y])


def _filled(image: Prepared) -> float:
    """The share of the `extent` that is not empty canvas, as around a turned picture; ½ or more."""

    def compute() -> float:
        level = next((v for v in image.pyramid[::-1] if min(v.size) >= 100), image.pyramid[0])
        used = cv2.morphologyEx(level.pixels, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 0
        used &= level.valid is None or level.valid > 0
        share = used.mean() * np.prod(image.size) / (np.ptp(extent(image), axis=0).prod() + 1)
        return 1.0 if share > 0.85 else max(float(share), 0.5)

    return image.keep("filled", compute)


def standard_view(
    image: Prepared, zoom: float = 1, degrees: float = 0, tilt: float = 1, axis_degrees: float = 0
) -> ViewSpec:
    """The image at `zoom` times the base resolution, squeezed by `tilt` along an axis, turned."""
    region = extent(image)
    size = np.maximum(np.ptp(region, axis=0), 1)
    scale = min(np.sqrt(BASE_AREA / size.prod() / _filled(image)), MAX_BASE_ENLARGEMENT) * zoom
    scale = 1 if 0.9 < scale < 1.1 else min(scale, MAX_ENLARGEMENT)
    # A slight stretch fills the view exactly, which spares the cost of a mask.
    filling = np.maximum(np.rint(size * scale / SIDE_MULTIPLE), 1) * SIDE_MULTIPLE / size
    fills = scale != 1 and np.abs(filling / scale - 1).max() < 0.03
    linear = np.diag(filling) if fills else scale * np.eye(2)
    axis = turn(np.radians(axis_degrees))
    squeeze = axis @ np.diag([1 / tilt, 1]) @ axis.T
    return ViewSpec(image, turn(np.radians(degrees)) @ squeeze @ linear, region, standard=True)


def first_view(image: Prepared, matcher: Matcher) -> ViewSpec:
    """The view that every search with this matcher begins with."""
    usual = standard_view(image)
    if not matcher.invariant:
        return usual
    # Small images are enlarged already, and more would cost much and add nothing.
    return standard_view(image, max(1, INVARIANT_ZOOM / max(1, float(scales(usual.linear)))))


def predicted_map(H: np.ndarray, first: Prepared, second: Prepared) -> np.ndarray:
    """The affine 3×3 map that touches the homography `H` in the middle of the overlap."""
    grid = np.mgrid[0:1:17j, 0:1:17j].reshape(2, -1).T * first.size
    there = transform(H, grid)
    seen = ((there >= 0) & (there <= second.size)).all(1)
    middle = grid[seen if seen.any() else slice(None)].mean(0, keepdims=True)
    with np.errstate(all="ignore"):
        linear = np.nan_to_num(jacobians(H, middle)[0], posinf=0, neginf=0)
    return affine(linear, np.nan_to_num(transform(H, middle)[0]) - linear @ middle[0])


def overall_map(matches: Matches) -> np.ndarray:
    """One affine 3×3 map from image 0 to image 1 that is typical of the matches' local maps."""
    hand = 1 if np.median(determinants(matches.affines)) >= 0 else -1
    turns = angles(matches.affines * [hand, 1])
    commonest = turns[np.cos(turns[:200, None] - turns[:200]).clip(0.7).sum(1).argmax()]
    matches = matches[np.cos(turns - commonest) > 0.7]
    linear = np.median(matches.affines, axis=0)
    return affine(linear, np.median(matches.points1 - matches.points0 @ linear.T, axis=0))


def overlap(to_other: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The part of the polygon `own` that the affine `to_other` takes into the polygon `other`."""
    theirs = transform(np.linalg.inv(to_other), other)
    area, polygon = cv2.intersectConvexConvex(own.astype(np.float32), theirs.astype(np.float32))
    return polygon.reshape(-1, 2).astype(float) if area > 0 else own


def overlap_views(
    first: Prepared, second: Prepared, to_second: np.ndarray, zoom: float = 1
) -> tuple[ViewSpec, ViewSpec]:
    """Views of the overlap under the affine map `to_second`, at one scale, angle and tilt."""
    box0, box1 = extent(first), extent(second)

    def widened(box: np.ndarray) -> np.ndarray:
        return box + 2 * OVERLAP_MARGIN * (box - box.mean(0))

    region0 = overlap(to_second, box0, widened(box1))
    region1 = overlap(np.linalg.inv(to_second), box1, widened(box0))
    # Each image takes half of the tilt, and the second takes all of the turn.
    _, stretches, axes = np.linalg.svd(to_second[:2, :2])
    half_tilt = axes.T @ np.diag((stretches / stretches[::-1]) ** 0.25) @ axes
    linear1 = half_tilt @ np.linalg.inv(to_second[:2, :2])
    area = np.sqrt(
        ViewSpec(first, half_tilt, region0).area * ViewSpec(second, linear1, region1).area
    )
    scale = zoom * np.sqrt(BASE_AREA / (area * scales(linear1) + 1))
    scale = min(scale, zoom * MAX_BASE_ENLARGEMENT / max(1, float(scales(linear1))) ** 0.7)
    return ViewSpec(first, scale * half_tilt, region0), ViewSpec(second, scale * linear1, region1)
