"""Training pairs: two views of one scene, with true correspondences and corner targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.transforms import turn
from tiepoint.features.contrast import CLIP, normalize_contrast
from tiepoint.features.network import MIN_STRENGTH
from tiepoint.training import sensors
from tiepoint.training.multiview import Crops, crop_pair, within
from tiepoint.training.pictures import Pictures
from tiepoint.training.scenes import Scene, Viewpoint, cast_rays, make_scene, shade

SIDE = 288
POINTS, RIVALS = 256, 192
# Samples are stored in 8 bits, as the int8 network reads its input.
INPUT_STEP, CORNER_STEP = CLIP / 127, 1 / 80
MAX_NOISE = 0.22


@dataclass(frozen=True)
class Shares:
    """How often a pair is a real aligned one, has one view's tones changed, and is noisy."""

    aligned: float = 0.07
    modality: float = 0.05
    noisy: float = 0.35


USUAL = Shares()


@dataclass(frozen=True)
class Rendering:
    """One view. `clean` and `pixels` are (S, S) in 0-1; `surface` is (S, S, 3) scene points."""

    viewpoint: Viewpoint
    surface: np.ndarray
    clean: np.ndarray
    pixels: np.ndarray


def _viewpoints(rng: np.random.Generator, scene_side: int, side: int) -> list[Viewpoint]:
    """Two cameras that depart in opposite ways from a common one."""
    common = turn(int(rng.integers(4)) * np.pi / 2 + rng.normal(0, rng.choice([0.08, 0.8])))
    common *= np.exp(rng.uniform(-0.05, 0.25))
    angle = np.radians(np.clip(rng.normal(0, 13), -30, 30))
    zoom = np.clip(rng.normal(0, 0.22), -0.5, 0.5)
    tilt = min(rng.exponential(0.28), 0.9)
    axis = turn(float(rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])))
    lean = axis[:, 0] * rng.choice([-1, 1]) * (0.8 * tilt + rng.uniform(0, 0.35))
    viewpoints = []
    for half in (-0.5, 0.5):
        stretch = axis @ np.diag(np.exp([half * tilt / 2, -half * tilt / 2])) @ axis.T
        H, to_centre, to_view = np.eye(3), np.eye(3), np.eye(3)
        H[:2, :2] = common @ turn(half * angle) @ stretch * np.exp(half * zoom)
        H[2, :2] = rng.normal(0, 0.09 / side, 2)
        to_centre[:2, 2] = -scene_side / 2
        # Without a large shift, the network learns to match by distance from the border.
        to_view[:2, 2] = side / 2 + rng.uniform(-0.15, 0.15, 2) * side
        viewpoints.append(Viewpoint(to_view @ H @ to_centre, half * lean))
    return viewpoints


def _light(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    sun = np.append(rng.normal(0, 0.6, 2), 1)
    return shade(scene.height, sun / np.linalg.norm(sun), rng.uniform(0.3, 0.9), rng.random() < 0.5)


def _grey(albedo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.transform(albedo, rng.dirichlet([2.5, 2.5, 2.5])[None])


def lit_scene(
    pictures: Pictures, rng: np.random.Generator, side: int, shares: Shares = USUAL
) -> tuple[Scene, list]:
    """A scene, and its lit grey texture as each of the two views sees it."""
    if pictures.aligned and rng.random() < shares.aligned:
        pair = pictures.aligned[int(rng.integers(len(pictures.aligned)))]
        size = min(pair[0].shape[:2])
        y, x = (rng.integers(extent - size + 1) for extent in pair[0].shape[:2])
        scene_side = round(side * rng.uniform(1.1, 1.5))
        albedos = [
            cv2.resize(p[y : y + size, x : x + size], (scene_side,) * 2).astype(np.float32) / 255
            for p in pair
        ]
        flat = np.zeros((scene_side, scene_side), np.float32)
        return Scene(albedos[0], flat), [_grey(albedo, rng) for albedo in albedos]
    scene = make_scene(pictures.photos, rng, side * 5 // 3)
    light = _light(scene, rng)
    first = _grey(scene.albedo, rng) * light
    if rng.random() < 0.4:
        light = _light(scene, rng)
    second = _grey(scene.albedo, rng) * light
    if rng.random() < shares.modality:
        second = sensors.change_modality(second, rng)
    return scene, [first, second]


def photograph(
    scene: Scene,
    textures: list,
    viewpoints: list[Viewpoint],
    rng: np.random.Generator,
    side: int,
    shares: Shares = USUAL,
) -> list[Rendering]:
    """Each of `lit_scene`'s textures from its viewpoint, through a random sensor."""
    surfaces, clean = _draped(scene, textures, viewpoints, side)
    views = zip(viewpoints, surfaces, clean, sensed(clean, rng, shares), strict=True)
    return [Rendering(*view) for view in views]


def _draped(
    scene: Scene, textures: list, viewpoints: list[Viewpoint], side: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The scene points that each viewpoint sees, and its texture at them."""
    surfaces = [cast_rays(scene, viewpoint, side) for viewpoint in viewpoints]
    return surfaces, [
        cv2.remap(texture, surface[..., :2].copy(), None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT)
        for texture, surface in zip(textures, surfaces, strict=True)
    ]


def sensed(
    images: Sequence[np.ndarray], rng: np.random.Generator, shares: Shares = USUAL
) -> list[np.ndarray]:
    """Clean grey views in 0-1, as one random sensor would record them."""
    kind = str(rng.choice(sensors.NOISE_KINDS, p=sensors.NOISE_SHARES))
    sigma = rng.uniform(0.02, MAX_NOISE) if rng.random() < shares.noisy else 0.0
    recorded = []
    for clean in images:
        pixels = sensors.blur(sensors.expose(clean, rng), rng)
        # Noise is capped by the contrast, so that the pair keeps something to learn from.
        level = min(sigma * rng.choice([1, 1, rng.random()]), 1.3 * pixels[::4, ::4].std())
        level += 0.0003 + 0.01 * rng.random() ** 2
        pixels = sensors.add_noise(pixels, kind if sigma else "gaussian", float(level), rng)
        recorded.append(sensors.digitize(pixels, rng))
    return recorded


def _relief_pair(pictures: Pictures, rng: np.random.Generator, side: int, shares: Shares) -> Crops:
    """Two views of a photo draped over a relief, or of an aligned pair."""
    scene, textures = lit_scene(pictures, rng, side, shares)
    viewpoints = _viewpoints(rng, len(scene.height), side)
    surfaces, clean = _draped(scene, textures, viewpoints, side)
    views = [Rendering(*view, view[2]) for view in zip(viewpoints, surfaces, clean, strict=True)]
    warps, _, visible = zip(
        *(transfer(_halve(surfaces[k]), views[1 - k]) for k in (0, 1)), strict=True
    )
    order = slice(None, None, int(rng.choice([-1, 1])))
    return Crops(clean[order], warps[order], visible[order], place=int(rng.integers(2**32)))


def draw_pair(
    pictures: Pictures, rng: np.random.Generator, side: int = SIDE, shares: Shares = USUAL
) -> Crops:
    """Two clean (side, side) views of one spot, from any of the sources in `pictures`."""
    mix = np.array(pictures.mix)
    source = rng.choice(len(mix), p=mix / mix.sum())
    if source > 1 and (
        crops := crop_pair((pictures.scenes, pictures.rendered)[source - 2], rng, side)
    ):
        if rng.random() < shares.modality:
            changed = sensors.change_modality(crops.images[1], rng)
            return replace(crops, images=[crops.images[0], changed])
        return crops
    return _relief_pair(pictures, rng, side, replace(shares, aligned=float(source == 1)))


def transfer(
    surface: np.ndarray, target: Rendering, tolerance: float = 1.5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where (H, W, 3) scene points fall in `target`: pixels, in its frame, and not occluded."""
    points = target.viewpoint.project(surface)
    inside = within(points, len(target.pixels))
    seen = cv2.remap(target.surface, points, None, cv2.INTER_LINEAR) - surface  # type: ignore[call-overload]
    return points, inside, inside & (np.hypot(seen[..., 0], seen[..., 1]) < tolerance)


def _halve(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _corner_strength(clean: np.ndarray) -> np.ndarray:
    """The fourth root of the structure tensor's smaller eigenvalue, at half resolution."""
    # Dimmed, so that texture too faint to survive a sensor is not amplified into corners.
    image = cv2.GaussianBlur(normalize_contrast(0.35 * clean), (0, 0), 0.8)
    gx, gy = cv2.Sobel(image, -1, 1, 0), cv2.Sobel(image, -1, 0, 1)
    xx, xy, yy = (cv2.GaussianBlur(_halve(p), (0, 0), 0.85) for p in (gx * gx, gx * gy, gy * gy))
    smaller = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    return np.sqrt(np.sqrt(np.maximum(smaller, 0)))


def corner_targets(crops: Crops) -> tuple[list[np.ndarray], np.ndarray]:
    """Each view's corner strength (S/2, S/2); and both, averaged so that corners must repeat."""
    # What is burnt out has no corners.
    strengths = [_corner_strength(np.minimum(image, 1.3)) for image in crops.images]
    targets, side = [], len(crops.images[0])
    for own, other, warp, visible in zip(
        strengths, strengths[::-1], crops.warps, crops.visible, strict=True
    ):
        there = np.where(np.isnan(warp), np.float32(-side), warp)
        theirs = cv2.remap(other, there / 2 - 0.25, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
        unseen = np.where(within(there, side), 0.7 * own, own)
        targets.append(np.where(visible, (own + theirs) / 2, unseen))
    return strengths, np.stack(targets).astype(np.float32)


def stored(images: Sequence[np.ndarray], corners: np.ndarray) -> dict[str, np.ndarray]:
    """Two sensed views as the network's input, and their `corner_targets`, in 8 bits."""
    inputs = np.stack([normalize_contrast(view) for view in images])
    return {
        "images": np.rint(inputs / INPUT_STEP).astype(np.int8),
        "corners": np.rint(corners / CORNER_STEP).clip(0, 255).astype(np.uint8),
    }


def _draw_corners(
    strength: np.ndarray, wanted: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows and columns of `count` cells, mostly `wanted` peaks; and which are worth having."""
    peaks = strength >= cv2.dilate(strength, np.ones((3, 3), np.uint8))
    weight = (strength + 0.03) * np.maximum(peaks, np.float32(0.004))
    weight = weight * (wanted & (strength > MIN_STRENGTH)) + np.float32(1e-12)
    waits = rng.standard_exponential(strength.size, np.float32) / weight.ravel()
    chosen = np.argpartition(waits, count)[:count]
    return *np.divmod(chosen, len(strength)), waits[chosen] < 15


def make_sample(pictures: Pictures, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One training pair.

    images (2, S, S), corners (2, S/2, S/2): as `stored`. points (2, POINTS + RIVALS, 2): true
    correspondences in pixels, then other corners of each view. valid (POINTS,): which
    correspondences count; a bare pair gives few, not poor ones. place: as in `Crops`.
    """
    crops = draw_pair(pictures, rng)
    strengths, corners = corner_targets(crops)
    y, x, valid = _draw_corners(strengths[0], crops.visible[0], POINTS, rng)
    matched = np.c_[x, y] * 2 + 0.5, np.nan_to_num(crops.warps[0][y, x]).clip(0, SIDE)
    rivals = [np.c_[_draw_corners(s, s > 0, RIVALS, rng)[1::-1]] * 2 + 0.5 for s in strengths]
    points = np.concatenate([matched, rivals], 1)
    return stored(sensed(crops.images, rng), corners) | {
        "points": (points + rng.normal(0, 0.5, points.shape)).astype(np.float32),
        "valid": valid,
        "place": np.array(crops.place),
    }
