"""Fill a folder with rendered scenes, which `RenderedScenes` reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.training.layouts import Builder, Layout
from tiepoint.training.meshes import Model
from tiepoint.training.renderer import Renderer, intrinsics

VIEWS = 5
TRIES = 25
RELIGHT = 0.2  # the chance that the light moves between two views


def _shoot(renderer: Renderer, layout: Layout, rng: np.random.Generator) -> list[tuple]:
    """Up to VIEWS of (pixels, depth, K, pose), none of them from inside or against a thing."""
    views: list[tuple] = []
    for _ in range(TRIES):
        pose, focal = layout.camera()
        depth = renderer.depth(layout.things, pose, focal)
        known = depth[::8, ::8][depth[::8, ::8] > 0]
        if len(known) < 400 or np.percentile(known, 15) < 0.6:
            continue
        if not views or rng.random() < RELIGHT:
            renderer.illuminate(layout.things, layout.light())
        pixels = renderer.picture(layout.things, pose, focal, depth, layout.sky)
        views.append((pixels, depth, intrinsics(focal), pose))
        if len(views) == VIEWS:
            break
    return views


def render_scenes(
    photos: Sequence[np.ndarray], models: Sequence[Model], folder: Path, count: int
) -> Iterator[int]:
    """Render those of `count` scenes that `folder` lacks, yielding how many there are so far.

    `photos` are uint8 grey textures. A scene depends only on them, the models and its number.
    """
    make_folder(folder)
    renderer = Renderer()
    for number in range(count):
        stem = folder / f"{number:05}"
        if not stem.with_suffix(".npz").exists():
            builder, views = Builder(photos, models, np.random.default_rng(number)), []
            while len(views) < VIEWS:
                views = _shoot(renderer, builder.layout(), builder.rng)
            pixels, depths, K, poses = map(np.stack, zip(*views, strict=True))
            unit = depths.max() / 65535
            np.save(stem.with_suffix(".pixels.npy"), pixels)
            np.save(stem.with_suffix(".depths.npy"), np.rint(depths / unit).astype(np.uint16))
            with atomic_path(stem.with_suffix(".npz")) as path:  # last: it marks the scene as whole
                np.savez(path, K=K, poses=poses, unit=unit)
        yield number + 1
