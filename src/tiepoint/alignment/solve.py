"""One robust, weighted fit of every image's transform to all the links between images."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tiepoint.core.transforms import affine, cross_matrix, homogeneous
from tiepoint.registration.direct import conditioned, exponential
from tiepoint.registration.warp import GENERATORS

MAX_ROUNDS = 30
MIN_MISFIT = 1.5  # px: a link that the others contradict by less is never rejected
MAX_MISFIT = 0.01  # of an image's diagonal: one contradicted by more always is
FOCAL_SIGMA = 0.1  # by which the log of an image's focal length may differ from the others'
_TURNS = np.array([cross_matrix(axis) for axis in np.eye(3)])


@dataclass(frozen=True, eq=False)
class Link:
    """The 3×3 map `H` from image `first` to image `second`, and the points that stand for it.

    `points0` and `points1` (K, 2) have the `weights` (K,), in 1/px². `scatter` is by how many px
    they miss `H`. `method` is pixels or features. `misfit` is how far, in px, the fit of all
    images lies from `H`.
    """

    first: int
    second: int
    H: np.ndarray
    points0: np.ndarray
    points1: np.ndarray
    weights: np.ndarray
    method: str
    scatter: float = 0.0
    misfit: float = np.nan

    @property
    def sigma(self) -> float:
        """The standard error of its shift, in px."""
        return float(self.weights.sum() ** -0.5)


@dataclass(frozen=True, eq=False)
class Solution:
    """(N, 3, 3) `transforms`, each to the pixels of the image that `roots` (N,) names for it.

    Images with one root are connected by the `links`; the `rejected` ones were contradicted. For a
    turning camera the transforms lead to the root's rays instead.
    """

    transforms: np.ndarray
    roots: np.ndarray
    links: list[Link]
    rejected: list[Link]

    def between(self, first: int, second: int) -> np.ndarray:
        """The 3×3 map from one image to another with the same root."""
        return np.linalg.solve(self.transforms[second], self.transforms[first])


def solve(sizes: np.ndarray, links: Sequence[Link], model: str) -> Solution:
    """For images of (N, 2) `sizes`, under one of GENERATORS' models or rotation."""
    rejected: list[Link] = []
    links = list(links)
    while True:
        transforms, roots = _spanning(sizes, links, model)
        if not links:
            return Solution(transforms, roots, links, rejected)
        transforms, misfits = _adjusted(transforms, roots, sizes, links, model)
        links = [replace(k, misfit=e) for k, e in zip(links, misfits.tolist(), strict=True)]
        scatters = np.array([link.scatter for link in links])
        limits = np.maximum(3 * scatters, max(MIN_MISFIT, 6 * np.median(misfits)))
        diagonals = np.hypot(*sizes[[link.second for link in links]].T)
        if model == "rotation":  # lenses bend what a homography would have followed
            limits = np.maximum(limits, MAX_MISFIT * diagonals)
        excess = misfits / np.minimum(limits, np.maximum(MAX_MISFIT * diagonals, MIN_MISFIT))
        if excess.max() <= 1:
            return Solution(transforms, roots, links, rejected)
        # A wrong link strains its neighbours too, so only the worst around each image goes.
        strained: set[int] = set()
        for k in np.argsort(-excess, kind="stable")[: (excess > 1).sum()].tolist():
            ends = {links[k].first, links[k].second}
            if not ends & strained and excess[k] > excess.max() / 4:
                rejected.append(links[k])
            strained |= ends
        links = [link for link in links if link not in rejected]


def intrinsics(size: np.ndarray, focal: float) -> np.ndarray:
    """The 3×3 matrix of a camera with this focal length, centred on an image of (width, height)."""
    return affine(focal * np.eye(2), (size - 1) / 2)


def focals(transforms: np.ndarray) -> np.ndarray:
    """(N,) px, of (N, 3, 3) maps from pixels to rays."""
    return 1 / np.linalg.norm(transforms[:, :, 0], axis=1)


def _spanning(
    sizes: np.ndarray, links: Sequence[Link], model: str
) -> tuple[np.ndarray, np.ndarray]:
    """First transforms, chained along the surest links; and each image's root."""
    around: list[list[tuple[float, int]]] = [[] for _ in sizes]
    for k, link in enumerate(links):
        around[link.first].append((link.sigma, k))
        around[link.second].append((link.sigma, k))
    frames = np.tile(np.eye(3), (len(sizes), 1, 1))
    if model == "rotation":
        focal = _focal(sizes, links)
        frames = np.array([intrinsics(size, focal) for size in sizes])
    transforms, roots = np.linalg.inv(frames), np.full(len(sizes), -1)
    for root in range(len(sizes)):
        if roots[root] >= 0:
            continue
        roots[root], waiting = root, sorted(around[root])
        while waiting:
            link = links[heapq.heappop(waiting)[1]]
            known, new, H = link.second, link.first, link.H
            if roots[new] >= 0:
                known, new, H = new, known, np.linalg.inv(H)
            if roots[new] < 0:
                transforms[new], roots[new] = transforms[known] @ H, root
                if model == "rotation":
                    u, _, vt = np.linalg.svd(transforms[new] @ frames[new])
                    transforms[new] = u @ vt * np.linalg.det(u @ vt) @ np.linalg.inv(frames[new])
                for entry in around[new]:
                    heapq.heappush(waiting, entry)
    return transforms, roots


def _focal(sizes: np.ndarray, links: Sequence[Link]) -> float:
    """The focal length under which the links' homographies are most nearly rotations."""
    usual = float(np.hypot(*np.median(sizes, axis=0)))
    if not links:
        return usual
    steps = np.linspace(-1.6, 3, 47)
    first, second = (
        np.array([[intrinsics(sizes[getattr(k, end)], 1) for k in links]])
        for end in ("first", "second")
    )
    zooms = np.column_stack([*[usual * np.exp(steps)] * 2, np.ones(len(steps))])[:, None, None]
    turns = np.linalg.inv(second * zooms) @ np.array([link.H for link in links]) @ (first * zooms)
    spreads = np.log(np.linalg.cond(turns)).mean(1)
    # A camera that hardly turned, or only rolled, does not tell; then a normal lens is assumed.
    return usual * float(np.exp(steps[np.argmin(spreads + 0.003 * np.abs(steps))]))


def _generators(transforms: np.ndarray, sizes: np.ndarray, model: str) -> np.ndarray:
    """(N, P, 3, 3): the ways in which each image's transform may change, about a pixel each."""
    if model != "rotation":
        kinds, which = np.unique(sizes, axis=0, return_inverse=True)
        return np.array([conditioned(GENERATORS[model], s / 2, s.max() / 2) for s in kinds])[which]
    frames = map(intrinsics, sizes, focals(transforms), strict=True)
    ways = np.array([*_TURNS, np.diag([1.0, 1, 0])])
    return np.array([K @ ways @ np.linalg.inv(K) / K[0, 0] for K in frames])


def _adjusted(
    transforms: np.ndarray, roots: np.ndarray, sizes: np.ndarray, links: Sequence[Link], model: str
) -> tuple[np.ndarray, np.ndarray]:
    """Reweighted Gauss-Newton steps. Returns the transforms, and each link's misfit.

    Errors are measured in the images' own pixels, so that shrinking the whole gains nothing.
    """
    ends = np.array([(link.first, link.second) for link in links])
    counts = np.array([len(link.weights) for link in links])
    starts, owner = np.cumsum(counts) - counts, np.arange(len(links)).repeat(counts)
    points0, points1, weights = (
        np.concatenate([getattr(link, name) for link in links])
        for name in ("points0", "points1", "weights")
    )
    rays = homogeneous(points0)[..., None]
    own = (np.array([link.H for link in links])[owner] @ rays)[..., 0]
    tolerance = np.array([2 * link.scatter + 4 * link.sigma + 0.1 for link in links])
    trust, length = np.ones(len(links)), np.inf
    for round_ in range(MAX_ROUNDS + 1):
        H = np.linalg.solve(transforms[ends[:, 1]], transforms[ends[:, 0]])[owner]
        mapped = (H @ rays)[..., 0]
        there = mapped[:, :2] / mapped[:, 2:]
        apart = np.square(there - own[:, :2] / own[:, 2:]).sum(1)
        misfits = np.sqrt(
            np.add.reduceat(apart * weights, starts) / np.add.reduceat(weights, starts)
        )
        before, trust = trust, 1 / np.maximum(misfits / tolerance, 1) if round_ else trust
        if round_ == MAX_ROUNDS or (length < 0.02 and np.abs(trust / before - 1).max() < 0.05):
            break
        ways = _generators(transforms, sizes, model)
        moved = np.concatenate(
            [
                H[:, None] @ (ways[ends[owner, 0]] @ rays[:, None]),
                -ways[ends[owner, 1]] @ mapped[:, None, :, None],
            ],
            1,
        )[..., 0]
        J = (moved[..., :2] - there[:, None] * moved[..., 2:]) / mapped[:, None, 2:]
        pulled = J * (weights * trust[owner])[:, None, None]
        blocks = np.add.reduceat(pulled @ J.swapaxes(1, 2), starts)
        pulls = np.add.reduceat((pulled @ (points1 - there)[..., None])[..., 0], starts)
        held, targets = np.full(ways.shape[:2], 1e-6), np.zeros(ways.shape[:2])
        held[roots == np.arange(len(roots)), : 3 if model == "rotation" else None] = 1e9
        if model == "rotation":
            focal = focals(transforms)
            held[:, 3] = (FOCAL_SIGMA * focal) ** -2
            targets[:, 3] = focal * np.log(focal / np.median(focal[np.unique(ends)]))
        step = _conjugate_gradients(blocks, pulls, ends, held, targets)
        length = float(np.abs(step).max())
        if model == "rotation":  # in the order that keeps a rotation times intrinsics
            step *= min(1, 0.3 * focal.min() / (length + 1e-9))
            transforms = transforms @ exponential(
                np.einsum("np,npij->nij", step[:, :3], ways[:, :3])
            )
            step[:, :3] = 0
        transforms = transforms @ exponential(np.einsum("np,npij->nij", step, ways))
    return transforms, np.nan_to_num(misfits, nan=1e9)


def _conjugate_gradients(
    blocks: np.ndarray, pulls: np.ndarray, ends: np.ndarray, held: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """The (N, P) step that solves the links' (L, 2P, 2P) normal equations, with each parameter
    `held` to its target by a weight. Time and memory grow with the links, and not with N²."""
    count, width = held.shape
    slots = (ends[..., None] * width + np.arange(width)).reshape(len(ends), -1)

    def gathered(parts: np.ndarray) -> np.ndarray:
        return np.bincount(slots.ravel(), parts.ravel(), count * width).reshape(count, width)

    diagonal = held[..., None] * np.eye(width)
    np.add.at(diagonal, ends[:, 0], blocks[:, :width, :width])
    np.add.at(diagonal, ends[:, 1], blocks[:, width:, width:])
    inverse = np.linalg.inv(diagonal)
    step, left = np.zeros(held.shape), gathered(pulls) + held * targets
    direction, before, first = step, 1.0, None
    for _ in range(50 + 4 * count * width):
        eased = (inverse @ left[..., None])[..., 0]
        now = float((left * eased).sum())
        first = first or now
        if now <= 1e-12 * first + 1e-12:
            break
        direction, before = eased + now / before * direction, now
        pushed = gathered(blocks @ direction.ravel()[slots][..., None]) + held * direction
        length = now / (direction * pushed).sum()
        step, left = step + length * direction, left - length * pushed
    return step
