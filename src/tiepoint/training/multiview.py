"""Scenes seen from several viewpoints, and pairs of crops from them with true correspondences."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numba
import numpy as np

from tiepoint.core.transforms import affine, inverses, transform, turn

MIN_SHARED = 12  # correspondences that make two views a pair
TIE_REACH_PX = 6.0  # how far a tie point's affine map is believed
MAX_TURN, MAX_LOG_ZOOM = np.radians(22), 0.3  # left between two crops, before their jitter
TRIES = 30


@dataclass(frozen=True, eq=False)
class Crops:
    """Two (S, S) float32 grey `images` in 0-1, and the truth on a grid of `stride` px.

    `warps` (2, S/stride, S/stride, 2): where the middle of each cell of an image falls in the
    other, in pixels, or NaN if unknown. `visible`: whether it is in that frame and not hidden.
    Unless the truth is `sparse`, what is not visible has no match. Pairs of one scene have the
    same `place`.
    """

    images: Sequence[np.ndarray]
    warps: Sequence[np.ndarray]
    visible: Sequence[np.ndarray]
    stride: int = 2
    sparse: bool = False
    place: int = 0


@dataclass(frozen=True, eq=False)
class PosedScene:
    """uint8 grey pinhole views with intrinsics `K` (V, 3, 3) and `poses` (V, 4, 4), from the world
    to the camera. `depths` times `unit` are metres along the axis, 0 where unknown; a map may be
    smaller than its view. Depths agree if they differ by less than `tolerance_px` pixels' width."""

    name: str
    pixels: Sequence[np.ndarray]
    depths: Sequence[np.ndarray]
    unit: float
    K: np.ndarray
    poses: np.ndarray
    tolerance_px: float = 8.0

    def transfer(self, i: int, j: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where (N, 2) points of view i fall in view j, or NaN; and which are visible there."""
        motion = self.poses[j] @ np.linalg.inv(self.poses[i])
        sizes = np.array([self.pixels[k].shape[::-1] for k in (i, j)], float)
        return _reproject(
            np.ascontiguousarray(points, float),
            np.asarray(self.depths[i]),
            np.asarray(self.depths[j]),
            sizes,
            self.K[j] @ motion[:3, :3] @ np.linalg.inv(self.K[i]),
            self.K[j] @ motion[:3, 3] / self.unit,
            self.tolerance_px / self.K[j, 0, 0],
        )

    def draw(self, rng: np.random.Generator) -> tuple[int, int, np.ndarray]:
        """Two views, and (N, 4) correspondences between them, mostly where there is detail."""
        i, ahead = int(rng.integers(len(self.pixels))), self.poses[:, 2, :3]
        # Near views teach little, so a view's chance grows with its angle to the first.
        chances = 0.2 + np.arccos((ahead @ ahead[i]).clip(0.5, 1))
        chances[i] = 0
        j = rng.choice(len(chances), p=chances / chances.sum())
        pixels = np.asarray(self.pixels[i])
        x, y = rng.integers(0, np.subtract(pixels.shape[::-1], 3), (600, 2)).T
        detail = np.abs(pixels[y, x].astype(int) - pixels[y + 3, x + 3])
        points = np.c_[x, y][detail > rng.uniform(-1, 8, len(x))]
        there, visible = self.transfer(i, j, points)
        return i, j, np.c_[points, there][visible]

    def warp(
        self, i: int, j: int, to_grid: np.ndarray, cells: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`transfer` for the cells² points of a grid, to which `to_grid` maps view i."""
        grid = np.indices((cells, cells), float)[::-1].reshape(2, -1).T
        back = np.linalg.inv(to_grid)
        return self.transfer(i, j, grid @ back[:2, :2].T + back[:2, 2])


@dataclass(frozen=True, eq=False)
class TiedScene:
    """uint8 grey views, and for pairs i < j their `ties` (N, 8): a point in each, then the 2×2
    affine map between their surroundings."""

    name: str
    pixels: Sequence[np.ndarray]
    ties: Mapping[tuple[int, int], np.ndarray]

    def draw(self, rng: np.random.Generator) -> tuple[int, int, np.ndarray]:
        """Two views, and (N, 4) correspondences between them."""
        i, j = rng.permutation(list(self.ties)[rng.integers(len(self.ties))])
        return i, j, ties_between(self.ties, i, j)[:, :4]

    def warp(
        self, i: int, j: int, to_grid: np.ndarray, cells: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `PosedScene.warp`; known only near a tie point."""
        ties = ties_between(self.ties, i, j).astype(float)
        there = _spread(ties, transform(to_grid, ties[:, :2]), np.linalg.inv(to_grid), cells)
        return there, ~np.isnan(there[:, 0])


Views = PosedScene | TiedScene


def ties_between(ties: Mapping[tuple[int, int], np.ndarray], i: int, j: int) -> np.ndarray:
    """(N, 8) from view i to view j, in whichever order they are stored."""
    found = ties.get((min(i, j), max(i, j)), np.zeros((0, 8), np.float32))
    if i < j:
        return found
    return np.c_[found[:, [2, 3, 0, 1]], inverses(found[:, 4:].reshape(-1, 2, 2)).reshape(-1, 4)]


class RenderedScenes(Sequence[PosedScene]):
    """The scenes that `render_scenes` wrote, read from the disk as they are used."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.paths = paths

    @classmethod
    def inside(cls, folder: Path) -> RenderedScenes:
        """All those in a folder."""
        return cls(sorted(folder.glob("[0-9]*.npz")))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> PosedScene:  # type: ignore[override]
        path = self.paths[index]
        pixels, depths = (np.load(path.with_suffix(f".{k}.npy"), "r") for k in ("pixels", "depths"))
        with np.load(path) as stored:
            unit, K, poses = (stored[key] for key in ("unit", "K", "poses"))
        return PosedScene(path.stem, pixels, depths, float(unit), K, poses)


@numba.njit(cache=True, inline="always")
def _depth_at(depth: np.ndarray, x: float, y: float, size: np.ndarray) -> float:
    """Bilinear within a surface, the nearest at its edge, and 0 outside the view."""
    if not (0 <= x <= size[0] - 1 and 0 <= y <= size[1] - 1):
        return 0.0
    height, width = depth.shape
    x = min(max((x + 0.5) * width / size[0] - 0.5, 0.0), width - 1.001)
    y = min(max((y + 0.5) * height / size[1] - 0.5, 0.0), height - 1.001)
    col, row = int(x), int(y)
    a, b = float(depth[row, col]), float(depth[row, col + 1])
    c, d = float(depth[row + 1, col]), float(depth[row + 1, col + 1])
    if max(a, b, c, d) > 1.02 * min(a, b, c, d):
        return float(depth[int(y + 0.5), int(x + 0.5)])
    top, low = a + (x - col) * (b - a), c + (x - col) * (d - c)
    return top + (y - row) * (low - top)


@numba.njit(cache=True)
def _reproject(
    points: np.ndarray,
    depth0: np.ndarray,
    depth1: np.ndarray,
    sizes: np.ndarray,
    H: np.ndarray,
    shift: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    there, visible = np.full((len(points), 2), np.nan), np.zeros(len(points), np.bool_)
    size0, size1 = sizes[0], sizes[1]
    for k in range(len(points)):
        x, y = points[k, 0], points[k, 1]
        z = _depth_at(depth0, x, y, size0)
        w = z * (H[2, 0] * x + H[2, 1] * y + H[2, 2]) + shift[2]
        if z > 0 and w > 0:
            u = (z * (H[0, 0] * x + H[0, 1] * y + H[0, 2]) + shift[0]) / w
            v = (z * (H[1, 0] * x + H[1, 1] * y + H[1, 2]) + shift[1]) / w
            there[k, 0], there[k, 1] = u, v
            visible[k] = abs(_depth_at(depth1, u, v, size1) - w) < tolerance * w
    return there, visible


@numba.njit(cache=True)
def _spread(ties: np.ndarray, places: np.ndarray, back: np.ndarray, cells: int) -> np.ndarray:
    """Each cell's place in the other view, by the affine map of the nearest tie within reach."""
    there, nearest = np.full((cells * cells, 2), np.nan), np.full(cells * cells, TIE_REACH_PX**2)
    reach = int(TIE_REACH_PX / np.hypot(back[0, 0], back[1, 0])) + 2
    for k in range(len(ties)):
        col, row = int(places[k, 0]), int(places[k, 1])
        for y in range(max(row - reach, 0), min(row + reach + 1, cells)):
            for x in range(max(col - reach, 0), min(col + reach + 1, cells)):
                dx = back[0, 0] * x + back[0, 1] * y + back[0, 2] - ties[k, 0]
                dy = back[1, 0] * x + back[1, 1] * y + back[1, 2] - ties[k, 1]
                cell = y * cells + x
                if dx * dx + dy * dy < nearest[cell]:
                    nearest[cell] = dx * dx + dy * dy
                    there[cell, 0] = ties[k, 2] + ties[k, 4] * dx + ties[k, 5] * dy
                    there[cell, 1] = ties[k, 3] + ties[k, 6] * dx + ties[k, 7] * dy
    return there


def _framings(
    shared: np.ndarray,
    shapes: list[tuple[int, ...]],
    rng: np.random.Generator,
    side: int,
    slant: float,
) -> list[np.ndarray]:
    """3×3 maps from two views to crops around one of their (N, 4) correspondences.

    A large turn or zoom is undone in part, as the search would; slant and parallax all stay,
    and a random stretch of about exp(`slant`) is added.
    """
    distances = np.linalg.norm(shared[:, :2] - shared[rng.integers(len(shared)), :2], axis=1)
    near = shared[np.argsort(distances)[: max(MIN_SHARED, (distances < side / 2).sum())]]
    middles = near.mean(0)
    first, second = ((near - middles)[:, k : k + 2] @ [1, 1j] for k in (0, 2))
    angle = np.angle(np.vdot(first, second))
    zoom = np.log((np.linalg.norm(second) + 1) / (np.linalg.norm(first) + 1)).clip(-1.4, 1.4)
    angle = angle - angle.clip(-MAX_TURN, MAX_TURN) + rng.normal(0, 0.2)
    zoom = zoom - zoom.clip(-MAX_LOG_ZOOM, MAX_LOG_ZOOM) + rng.normal(0, 0.17)
    # The four turned copies of a filter share their statistics, so no way may be up.
    roll = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.8 if rng.random() < 0.25 else 0.05)
    common = turn(roll) * [rng.choice([-1, 1]), 1]
    common *= max(np.exp(rng.uniform(-0.3, 0.3)), side / min(*shapes[0], *shapes[1]))
    axis, tilt = turn(rng.uniform(0, np.pi)), min(rng.exponential(slant), 0.9)
    framings = []
    for half, middle, shape in zip((0.5, -0.5), middles.reshape(2, 2), shapes, strict=True):
        stretch = axis * np.exp([half * tilt / 2, -half * tilt / 2]) @ axis.T
        linear = common @ turn(half * angle) @ stretch * np.exp(half * zoom)
        margin = np.minimum(0.45 * side / np.abs(linear).max(), np.array(shape[::-1]) / 2)
        # Without a shift, the network learns to match by distance from the border.
        middle = np.clip(middle + rng.uniform(-0.1, 0.1, 2) * side, margin, shape[::-1] - margin)
        framings.append(affine(linear, side / 2 - linear @ middle))
    return framings


def crop_pair(
    scenes: Sequence[Views], rng: np.random.Generator, side: int, stride: int = 2
) -> Crops | None:
    """Two (side, side) crops of one spot of one of the scenes; None if no views seem to overlap."""
    for _ in range(TRIES):
        scene = scenes[int(rng.integers(len(scenes)))]
        *views, shared = scene.draw(rng)
        if len(shared) >= MIN_SHARED:
            break
    else:
        return None
    pixels = [np.asarray(scene.pixels[k]) for k in views]
    # Views that could be tied are seldom far apart.
    slant = 0.3 if isinstance(scene, TiedScene) else 0.05
    framings = _framings(shared, [view.shape for view in pixels], rng, side, slant)
    to_cells, cells = affine(np.eye(2) / stride, 0.5 / stride - 0.5), side // stride
    images, warps, seen = [], [], []
    for this, other in ((0, 1), (1, 0)):
        source, A, B = pixels[this], framings[this], framings[other]
        if (scale := np.hypot(*A[:2, 0])) < 0.75:
            source = cv2.GaussianBlur(source, (0, 0), 0.45 / scale)
        image = cv2.warpAffine(
            source, A[:2], (side, side), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
        )
        there, visible = scene.warp(views[this], views[other], to_cells @ A, cells)
        there = cv2.transform(there.astype(np.float32).reshape(cells, cells, 2), B[:2])
        images.append(image * np.float32(1 / 255))
        warps.append(there)
        seen.append(visible.reshape(cells, cells) & within(there, side))
    place = zlib.crc32(scene.name.encode())
    return Crops(images, warps, seen, stride, isinstance(scene, TiedScene), place)


def within(points: np.ndarray, side: int) -> np.ndarray:
    """Which of (..., 2) points are in a (side, side) view, and clear of its border."""
    x, y = points[..., 0], points[..., 1]
    return (x > 2) & (y > 2) & (x < side - 3) & (y < side - 3)
