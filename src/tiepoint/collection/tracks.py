"""Keypoints that all of an image's pairs share, grown by patch alignment at full resolution.

Images take turns. Each first receives the keypoints of its earlier partners, whose patches are
aligned into it from where the pair's tie points predict, and then starts new tracks at its corners
that are still free. Nothing flows back, so an image's keypoints can stay as they are when photos
are added.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.compiled import kernel
from tiepoint.core.features import Matches
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import homogeneous, scales, transform
from tiepoint.geometry.refine import refine
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.views import BASE_AREA

AREA_PER_POINT, USUAL_POINTS = 90, (4000, 16_000)  # by default: px² for each, and how many in all
MIN_SPACING = 3.0  # px: patches any closer would say the same
PACKING = 0.62  # the least distance of corners, as a share of the side of the area that each has
RECEIVED = 0.9  # of an image's keypoints, at most: the rest are for what it is the first to show
MIN_CORRELATION = 0.85
MAX_SIGMA = 0.25  # px of a standard view
REACH = 40.0  # px of a standard view: how far from a tie point its affine map is a fair guess
EPIPOLAR, TRANSFER = 0.6, 4.0  # px of a standard view: how far from F, or H, a match may lie
NEEDED = 100  # tie points of a pair
ROUNDS = 2  # in each, the matches found so far guide those that failed
TRIES = 2  # partners from which one track is sought
CHUNK = 1500  # patches that a thread aligns at a time
TRACK_BITS = 24  # a track's number is its first image's turn, above this many bits for the corner


@dataclass(frozen=True, eq=False)
class Keypoints:
    """An image's `points` (N, 2) in upright pixels, their `tracks` (N,) in ascending order, and the
    `scores` (N,) of their alignment, which are 1 where a track starts."""

    points: np.ndarray
    tracks: np.ndarray
    scores: np.ndarray

    def shared(self, other: Keypoints) -> np.ndarray:
        """(M, 2) indices, into these and into `other`, of the tracks that both have."""
        _, ours, theirs = np.intersect1d(self.tracks, other.tracks, True, True)
        return np.column_stack([ours, theirs])


@dataclass(frozen=True, eq=False)
class Link:
    """A verified pair: its aligned tie points, and F or else H, between undistorted pixels.

    `unit` is the pixels of the second image in one of its standard view.
    """

    anchors: Matches
    F: np.ndarray | None
    H: np.ndarray | None
    cameras: tuple[Camera | None, Camera | None]
    unit: float

    def misses(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """(N,): how far the matches (N, 2) are from the pair's geometry, in px."""
        points0, points1 = (
            camera.undistort(points.astype(float)) if camera else points
            for camera, points in zip(self.cameras, (points0, points1), strict=True)
        )
        if self.F is None:
            assert self.H is not None
            return np.hypot(*(transform(self.H, points0) - points1).T)
        lines = homogeneous(points0) @ self.F.T
        misses = np.abs(np.einsum("ij,ij->i", lines, homogeneous(points1)))
        return misses / (np.hypot(lines[:, 0], lines[:, 1]) + 1e-300)

    @cached_property
    def tolerance(self) -> float:
        """The px that a match may miss by."""
        own = 1.5 * _needed(self.misses(self.anchors.points0, self.anchors.points1))
        return max((TRANSFER if self.F is None else EPIPOLAR) * self.unit, own)

    def fits(self, points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        """(N,): which of the matches (N, 2) the pair's geometry allows."""
        return self.misses(points0, points1) < self.tolerance


def _needed(faults: np.ndarray) -> float:
    """The worst of these (N,) measures among the tie points that a pair cannot do without.

    No limit is stricter than this, so that a pair of poor matches still joins its images.
    """
    return float(np.sort(faults)[min(NEEDED, len(faults) * 19 // 20)])


def view_unit(size: tuple[int, int]) -> float:
    """The pixels of an image of this size in one of its standard view; at least 1."""
    return max(float(np.sqrt(size[0] * size[1] / BASE_AREA)), 1.0)


def grow(
    image: Prepared,
    turn: int,
    partners: Iterable[tuple[Prepared, Keypoints, Link]],
    wanted_later: np.ndarray,
    limit: int | None,
) -> Keypoints:
    """Up to `limit` keypoints of the image whose `turn` it is; by default, as suits its size.

    `partners` are earlier images, best first, each with its keypoints and its link to this one.
    `wanted_later` (N, 2) are places that later images are known to match. They precede corners.
    """
    limit = limit or int(np.clip(np.prod(image.size) / AREA_PER_POINT, *USUAL_POINTS))
    spacing = max(PACKING * np.sqrt(np.prod(image.size) / limit), MIN_SPACING)
    found = Keypoints(np.zeros((0, 2)), np.zeros(0, np.int64), np.zeros(0))
    failed = np.zeros(0, np.int64)
    for source, theirs, link in partners:
        shared = theirs.shared(found)
        agree = link.fits(theirs.points[shared[:, 0]], found.points[shared[:, 1]])
        if len(agree) > 30 and agree.mean() < 0.3:
            continue  # better partners contradict it, as they do a look-alike wall
        tracks, failures = np.unique(failed, return_counts=True)
        wanted = np.flatnonzero(
            ~np.isin(theirs.tracks, np.concatenate([found.tracks, tracks[failures >= TRIES]]))
        )
        rows, matches, tried = _follow(
            source, image, theirs.points[wanted], link, found.points, spacing / 2
        )
        failed = np.concatenate([failed, theirs.tracks[wanted[tried]]])
        # Of two that meet, the better aligned stays.
        order = np.argsort(matches.sigmas, kind="stable")
        order = order[_apart(matches.points1[order], found.points, spacing / 2)]
        order = order[: int(RECEIVED * limit) - len(found.tracks)]
        found = Keypoints(
            np.concatenate([found.points, matches.points1[order]]),
            np.concatenate([found.tracks, theirs.tracks[wanted[rows[order]]]]),
            np.concatenate([found.scores, matches.correlations[order]]),
        )
    fresh, corners = (
        wanted_later[_apart(wanted_later, found.points, spacing / 2)],
        _corners(image, spacing),
    )
    corners = corners[_apart(corners, np.concatenate([found.points, fresh]), spacing)]
    fresh = np.concatenate([fresh, corners])[: limit - len(found.tracks)]
    tracks = np.concatenate([found.tracks, (turn << TRACK_BITS) + np.arange(len(fresh))])
    order = np.argsort(tracks)
    return Keypoints(
        np.concatenate([found.points, fresh])[order].astype(np.float32),
        tracks[order],
        np.concatenate([found.scores, np.ones(len(fresh))])[order].astype(np.float16),
    )


def _follow(
    source: Prepared,
    target: Prepared,
    points: np.ndarray,
    link: Link,
    taken: np.ndarray,
    clearance: float,
) -> tuple[np.ndarray, Matches, np.ndarray]:
    """Align the patches at (N, 2) `points` of `source` into `target`, clear of the points `taken`.

    Returns the rows of those that were found, their matches, and (N,) which were tried.
    """
    points, anchors = points.astype(float), link.anchors
    unit, noise = view_unit(source.size), max(source.noise_sigma, target.noise_sigma)
    levels = source.levels, target.levels
    least = min(max(MIN_CORRELATION - 2 * noise, 0.65), -_needed(-anchors.correlations))
    loosest = max(MAX_SIGMA * link.unit * (1 + 30 * noise), _needed(anchors.sigmas))
    rows, parts = [np.zeros(0, np.int64)], [Matches.empty()]
    waiting, last = np.arange(len(points)), np.full(points.shape, np.inf)
    for _ in range(ROUNDS):
        index, distances = nearest(points[waiting], anchors.points0, REACH * unit)
        guides, near = anchors[index], distances < REACH * unit
        offsets = points[waiting] - guides.points0
        guessed = guides.points1 + np.einsum("nij,nj->ni", guides.affines, offsets)
        near &= target.shows(guessed) & (np.abs(guessed - last[waiting]).max(1) > 2)
        near[near] = nearest(guessed[near], taken, clearance)[1] >= clearance
        tried, guides = waiting[near], guides[near]
        last[tried] = guessed[near]
        sigmas = np.maximum((1 + distances[near] / 20) * scales(guides.affines), 2 * guides.sigmas)
        guesses = replace(
            guides,
            points0=points[tried],
            points1=guessed[near],
            covariances=sigmas[:, None, None] ** 2 * np.eye(2),
        )
        chunks = [guesses[start : start + CHUNK] for start in range(0, len(tried), CHUNK)]
        aligned = Matches.join(
            [parts[0], *parallel_map(lambda chunk: refine(chunk, *levels, noise), chunks)]
        )
        good = aligned.correlations > least
        good &= aligned.sigmas < loosest
        good &= link.fits(aligned.points0, aligned.points1) & target.shows(aligned.points1)
        rows.append(tried[good])
        parts.append(aligned[good])
        if good.sum() < 10:
            break
        anchors = Matches.join([anchors, parts[-1]])
        waiting = np.setdiff1d(waiting, rows[-1], True)
    return np.concatenate(rows), Matches.join(parts), np.isfinite(last[:, 0])


def _corners(image: Prepared, spacing: float) -> np.ndarray:
    """(N, 2) corners (Shi and Tomasi, 1994), strongest first, at a scale that suits `spacing`."""
    level = int(np.clip(np.log2(spacing / 3), 0, image.levels.count - 1))
    found = cv2.goodFeaturesToTrack(image.levels.pixels(level), 0, 1e-4, 0)
    points = np.zeros((0, 2)) if found is None else (found.reshape(-1, 2) + 0.5) * 2**level - 0.5
    inside = ((points > 4) & (points < np.subtract(image.size, 5))).all(1)
    return points[inside & image.shows(points)].astype(float)


def nearest(points: np.ndarray, others: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """For each of (N, 2) `points`, the nearest of (M, 2) `others` and its distance; or 0 and
    `reach` where none is nearer than that."""
    order = np.argsort(others[:, 1], kind="stable")
    starts = np.searchsorted(others[order, 1], points[:, 1])
    index, distances = _nearest(np.ascontiguousarray(points), others[order], starts, reach)
    return np.append(order, 0)[index], distances


@kernel
def _nearest(
    points: np.ndarray, others: np.ndarray, starts: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """`others` are sorted by y, so the search goes up and down from `starts` while it can gain."""
    index, distances = np.full(len(points), -1), np.full(len(points), reach)
    for i in range(len(points)):
        for step in (-1, 1):
            for j in range(starts[i] - (step < 0), -1 if step < 0 else len(others), step):
                x, y = others[j, 0] - points[i, 0], others[j, 1] - points[i, 1]
                if abs(y) >= distances[i]:
                    break
                if x * x + y * y < distances[i] ** 2:
                    index[i], distances[i] = j, np.sqrt(x * x + y * y)
    return index, distances


def _apart(points: np.ndarray, taken: np.ndarray, radius: float) -> np.ndarray:
    """(N,): which of (N, 2) `points`, in turn, keep `radius` from those `taken` and those kept."""
    both = np.concatenate([taken, points])
    cells = (both / radius).astype(np.int64) + 1
    return (
        _claim(both, cells, len(taken), radius)[len(taken) :] if len(points) else np.zeros(0, bool)
    )


@kernel
def _claim(points: np.ndarray, cells: np.ndarray, fixed: int, radius: float) -> np.ndarray:
    """Each cell of a grid heads a list of the points that were kept in it."""
    heads = np.full((cells[:, 0].max() + 2, cells[:, 1].max() + 2), -1)
    following, kept = np.full(len(points), -1), np.ones(len(points), np.bool_)
    for i in range(len(points)):
        x, y = cells[i]
        for around in range(9 if i >= fixed else 0):
            j = heads[x + around % 3 - 1, y + around // 3 - 1]
            while j >= 0:
                square = (points[i, 0] - points[j, 0]) ** 2 + (points[i, 1] - points[j, 1]) ** 2
                kept[i] &= square >= radius**2
                j = following[j]
        if kept[i]:
            following[i], heads[x, y] = heads[x, y], i
    return kept
