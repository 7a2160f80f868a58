"""Whole pairs of pictures whose truth is known, of every kind that the verdict must tell apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.transforms import affine, homogeneous, scales, transform, turn
from tiepoint.matchers.guided import nearest_points
from tiepoint.pipeline.augmentation import onto_canvas, warp
from tiepoint.training import lookalikes, sensors
from tiepoint.training.multiview import PosedScene, TiedScene, ties_between
from tiepoint.training.pictures import Pictures

Misses = Callable[[np.ndarray, np.ndarray], np.ndarray]
# The shares of pairs from a fixed camera, on one grid, or copied and then shrunk or cut.
_IN_PLACE = {"photo": 0.15, "page": 0.15, "aligned": 0.4}
_NOISES = ("gaussian", "gaussian", "gaussian", "speckle", "camera", "correlated")


@dataclass(frozen=True, eq=False)
class Trial:
    """Two uint8 grey `images`, the `model` and `cameras` to search them with, and the truth.

    misses: from (N, 2) points of each image to how many px of image 1 each match is off. That is
        infinite for a point that image 1 does not show, and NaN where it is not known.
    ties: (M, 4) true correspondences; none for unrelated images.
    pose: the true (R, t), where there are cameras.
    """

    kind: str
    images: Sequence[np.ndarray]
    model: str = "auto"
    misses: Misses = lambda points0, _: np.full(len(points0), np.inf)
    ties: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    cameras: Sequence[Camera | None] = (None, None)
    pose: tuple[np.ndarray, np.ndarray] | None = None


def _photo(pictures: Pictures, rng: np.random.Generator, near: float | None = None) -> np.ndarray:
    share = rng.random() if near is None else near % 1
    return cv2.cvtColor(pictures.photos[int(share * len(pictures.photos))], cv2.COLOR_RGB2GRAY)


def _lattice(image: np.ndarray) -> np.ndarray:
    return np.mgrid[0.02:0.98:40j, 0.02:0.98:40j].reshape(2, -1).T * image.shape[::-1]


def _posed(scene: PosedScene, kind: str, rng: np.random.Generator) -> Trial:
    """The wider of two pairs that are drawn, since easy ones teach little."""
    drawn = [rng.choice(len(scene.pixels), 2, replace=False) for _ in range(2)]
    motions = [(scene.poses[j] @ np.linalg.inv(scene.poses[i]), i, j) for i, j in drawn]
    motion, i, j = min(motions, key=lambda found: np.trace(found[0]))

    def misses(points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        there, visible = scene.transfer(i, j, points0)
        off = np.hypot(*(there - points1).T) / (1 if kind == "rendered" else 2)
        # A point on an edge of depth may seem hidden; and the sky has no depth.
        return np.where(visible | ~(off < 5), off, np.nan)

    points = _lattice(scene.pixels[i])
    there, visible = scene.transfer(i, j, points)
    images = [np.array(scene.pixels[k]) for k in (i, j)]
    trial = Trial(kind, images, "auto", misses, np.hstack([points, there])[visible])
    if rng.random() < 0.3:
        return trial
    cameras = [Camera.from_matrix(scene.K[k]) for k in (i, j)]
    return replace(trial, model="essential", cameras=cameras, pose=(motion[:3, :3], motion[:3, 3]))


def _tied(scene: TiedScene, rng: np.random.Generator) -> Trial:
    """Real views with model-labelled ties: the pair that has the fewer of two that are drawn."""
    pairs = list(scene.ties)
    drawn = (pairs[k] for k in rng.integers(len(pairs), size=2))
    i, j = min(drawn, key=lambda pair: len(scene.ties[pair]))
    ties = ties_between(scene.ties, i, j).astype(float)
    F = cv2.findFundamentalMat(ties[:, :2].copy(), ties[:, 2:4].copy(), cv2.FM_8POINT)[0]

    def misses(points0: np.ndarray, points1: np.ndarray) -> np.ndarray:
        index, apart = nearest_points(np.ascontiguousarray(points0), ties[:, :2].copy())
        near = ties[index]
        steps = np.einsum("nij,nj->ni", near[:, 4:].reshape(-1, 2, 2), points0 - near[:, :2])
        off = np.hypot(*(near[:, 2:4] + steps - points1).T)
        lines = homogeneous(points0) @ (np.eye(3) if F is None else F).T
        across = np.abs((lines * homogeneous(points1)).sum(1)) / np.hypot(*lines.T[:2])
        right = (off < 2 + 0.2 * apart) & (across < 2)
        return np.where(right, 0, np.where((across > 8) | (off > 10 + apart), np.inf, np.nan))

    return Trial("tied", [scene.pixels[i], scene.pixels[j]], "auto", misses, ties[:, :4])


def _moved(trial: Trial, H: np.ndarray, image: np.ndarray) -> Trial:
    """With `image` as the second, to which the 3×3 map `H` leads from the old one."""
    back, gain = np.linalg.inv(H), min(1, float(scales(H[:2, :2] / H[2, 2])))
    ties = np.hstack([trial.ties[:, :2], transform(H, trial.ties[:, 2:])])
    return replace(
        trial,
        images=[trial.images[0], image],
        misses=lambda points0, points1: gain * trial.misses(points0, transform(back, points1)),
        ties=ties[((ties[:, 2:] > 0) & (ties[:, 2:] < image.shape[::-1])).all(1)],
    )


def _flat(
    kind: str, images: Sequence[np.ndarray], rng: np.random.Generator, slack: float = 1
) -> Trial:
    """Two pictures on one grid, good to `slack` px, of which the second is then mostly warped."""
    points, size = _lattice(images[0]), images[0].shape[::-1]
    model = "homography" if rng.random() < 0.5 else "auto"
    ties = np.hstack([points, points])
    trial = Trial(kind, images, model, lambda a, b: np.hypot(*(a - b).T) / slack, ties)
    if rng.random() < _IN_PLACE.get(kind, 0):
        zoom, cut = float(rng.choice([1, 1, rng.uniform(0.3, 1)])), rng.choice([0, 0, 25])
        H = affine(zoom * np.eye(2), (zoom - 1) / 2 - cut)
        return _moved(trial, H, cv2.resize(images[1], None, None, zoom, zoom, 3)[cut:, cut:])
    tilt = np.exp(rng.exponential(0.45 if kind == "photo" else 0.12))
    axis, middle = turn(rng.uniform(0, np.pi)), np.divide(size, 2)
    linear = turn(rng.normal(0, rng.choice([0.1, 2]))) @ axis @ np.diag([1 / tilt, 1]) @ axis.T
    H = affine(linear * np.exp(rng.normal(0, 0.25)))
    H[2, :2] = rng.normal(0, 0.1 / max(size), 2)
    shift = rng.normal(0, rng.choice([0.04, 0.2]), 2) * size
    H = affine(np.eye(2), middle + shift) @ H @ affine(np.eye(2), -middle)
    return _moved(trial, H, warp(images[1], H, size))


def _planar(pictures: Pictures, rng: np.random.Generator) -> Trial:
    """A photo and a warp of it: plain, in other tones, partly hidden, or sharing only a strip."""
    first = second = _photo(pictures, rng)
    kind, (height, width) = rng.random(), first.shape
    if kind < 0.2:
        strip, side = int(width / 2 * rng.uniform(0.05, 0.25)), width // 2
        H = affine(np.eye(2), np.array([strip - side, -rng.integers(20)]))
        points = np.column_stack([rng.uniform(side - strip, side, 99), rng.uniform(0, height, 99)])
        plain = Trial("strip", [first[:, :side], first], str(rng.choice(["auto", "homography"])))
        plain = replace(plain, misses=lambda a, b: np.hypot(*(a - b).T), ties=np.tile(points, 2))
        return _moved(plain, H, warp(first, H, (side, height - 20)))
    if kind < 0.45:
        second = (255 * sensors.change_modality(first / np.float32(255), rng)).astype(np.uint8)
    elif kind < 0.65:  # clouds
        cover = cv2.resize(rng.random((7, 7)), (width, height), interpolation=cv2.INTER_CUBIC)
        other = cv2.resize(_photo(pictures, rng), (width, height))
        second = np.where(cover > rng.uniform(0.3, 0.75), first, other)
    return _flat("photo", [first, second], rng)


def _site(scene: PosedScene | TiedScene) -> tuple[str, ...]:
    """Scenes may share surfaces if their names begin alike. A tower's upper floors do not."""
    words = scene.name.replace("light_daynight", "building_campus").split("_")
    return tuple(words[: 3 if words[1:2] == ["tower"] and words[2].startswith("f") else 2])


def _unrelated(pictures: Pictures, rng: np.random.Generator) -> Trial:
    """Photos far apart in their list, or views of two sites, often of one kind of place."""
    share = rng.random()
    images = [_photo(pictures, rng, share), _photo(pictures, rng, share + rng.uniform(0.3, 0.7))]
    if pictures.scenes and rng.random() < 0.65:
        first = pictures.scenes[int(rng.integers(len(pictures.scenes)))]
        others = [scene for scene in pictures.scenes if _site(scene) != _site(first)]
        alike = [scene for scene in others if _site(scene)[0] == _site(first)[0]]
        if choices := (alike if rng.random() < 0.7 else []) or others:
            scenes = first, choices[int(rng.integers(len(choices)))]
            images = [scene.pixels[int(rng.integers(len(scene.pixels)))] for scene in scenes]
    model = str(rng.choice(["auto", "auto", "essential", "homography"]))
    sizes = (image.shape[::-1] for image in images)
    cameras = [Camera(max(size), max(size), *np.divide(size, 2)) for size in sizes]
    return Trial(
        "unrelated", images, model, cameras=cameras if model == "essential" else [None] * 2
    )


def _related(pictures: Pictures, rng: np.random.Generator) -> Trial:
    real = [s for s in pictures.scenes if isinstance(s, PosedScene) or s.ties]
    posed = [scene for scene in real if isinstance(scene, PosedScene)]
    kind = rng.random()
    if kind < 0.48 and pictures.rendered:
        return _posed(pictures.rendered[int(rng.integers(len(pictures.rendered)))], "rendered", rng)
    if kind < 0.78 and real:
        scenes = posed if posed and kind < 0.6 else real
        scene = scenes[int(rng.integers(len(scenes)))]
        return _posed(scene, "real", rng) if isinstance(scene, PosedScene) else _tied(scene, rng)
    if kind < 0.87 and pictures.aligned:
        pair = pictures.aligned[int(rng.integers(len(pictures.aligned)))]
        return _flat("aligned", [cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) for p in pair], rng, 1.7)
    return _planar(pictures, rng)


def _lookalike(pictures: Pictures, rng: np.random.Generator) -> Trial:
    kind = rng.random()
    if kind < 0.35:
        page = lookalikes.page_maker(rng)
        first = page()
        if rng.random() < 0.35:
            return _flat("page", [first, first], rng)
        other = _flat("page", [first, page()], rng)
        images = other.images if rng.random() < 0.5 else [first, page()]
        return Trial("other page", images, other.model)
    if kind < 0.6:
        pattern = lookalikes.grid(_photo(pictures, rng), rng)
        return _flat("grid", [pattern, pattern], rng)
    draw, trial = lookalikes.overlay_maker(_photo(pictures, rng), rng), _unrelated(pictures, rng)
    return Trial("overlay", [draw(image) for image in trial.images])


def _harder(trial: Trial, pictures: Pictures, rng: np.random.Generator) -> Trial:
    """Sometimes with the second image shrunk into another picture or, without cameras, turned."""
    second, kind, camera = trial.images[1], rng.random(), trial.cameras[1]
    size = np.array(second.shape[::-1])
    if kind < 0.1:
        small = (size / rng.uniform(2, 4.5)).astype(int)
        x, y = (rng.random(2) * (size - small)).astype(int)
        canvas = cv2.resize(_photo(pictures, rng), size.tolist())
        canvas[y : y + small[1], x : x + small[0]] = cv2.resize(
            second, small.tolist(), None, 0, 0, 3
        )
        A = affine(np.diag(small / size), (small / size - 1) / 2 + [x, y])
        cameras = trial.cameras[0], camera and Camera.from_matrix(A @ camera.K)
        return replace(_moved(trial, A, canvas), cameras=cameras)
    if kind < 0.35 and camera is None and trial.kind in ("rendered", "real", "tied"):
        linear = turn(rng.uniform(0, 2 * np.pi)) if kind < 0.25 else np.diag([-1.0, 1])
        A, canvas_size = onto_canvas(affine(linear), (size[0], size[1]))
        return _moved(trial, A, warp(second, A, canvas_size))
    return trial


def _enlarged(trial: Trial, factor: float) -> Trial:
    """With both images so many times larger, as most photos are than the network's views."""
    A = affine(factor * np.eye(2), (factor - 1) / 2)
    back, cameras = np.linalg.inv(A), trial.cameras
    return replace(
        trial,
        images=[
            cv2.resize(image, None, None, factor, factor, cv2.INTER_CUBIC) for image in trial.images
        ],
        misses=lambda a, b: trial.misses(transform(back, a), transform(back, b)),
        ties=transform(A, trial.ties.reshape(-1, 2)).reshape(-1, 4),
        cameras=[camera and Camera.from_matrix(A @ camera.K) for camera in cameras],
    )


def draw_trial(pictures: Pictures, rng: np.random.Generator) -> Trial:
    """One pair: two in three show one scene, and a quarter are noisy."""
    kind = rng.random()
    draw = _related if kind < 0.66 else _lookalike if kind < 0.87 else _unrelated
    trial = draw(pictures, rng)
    trial = _harder(trial, pictures, rng) if draw is _related else trial
    noise, sigma = str(rng.choice(_NOISES)), rng.uniform(0.03, 0.26)
    noisy = rng.random() < 0.25
    if rng.random() < (0.5 if noisy else 0.1) and trial.images[0].size < 400_000:
        trial = _enlarged(trial, 2)
    if not noisy:
        noise, sigma = "gaussian", rng.uniform(0, 0.012)
    images = []
    for image in trial.images:
        pixels = image / np.float32(255)
        if trial.kind in ("rendered", "photo"):
            pixels = sensors.blur(pixels ** np.float32(np.exp(rng.normal(0, 0.2))), rng)
        images.append(sensors.digitize(sensors.add_noise(pixels, noise, sigma, rng), rng))
    return replace(trial, images=[np.rint(255 * image).astype(np.uint8) for image in images])
