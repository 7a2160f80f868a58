"""Fill a folder with rendered scenes, which `RenderedScenes` reads."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.training.layouts import Builder, Layout
from tiepoint.training.meshes import Model
from tiepoint.training.renderer import Renderer, intrinsics

VIEWS = 5
TRIES = 25
RELIGHT = 0.3  # the chance that the light moves between two views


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


def _render(photos: Sequence[np.ndarray], models: Sequence[Model], stems: Sequence[Path]) -> None:
    renderer = Renderer()
    for stem in stems:
        builder = Builder(photos, models, np.random.default_rng(int(stem.name)))
        views: list[tuple] = []
        while len(views) < VIEWS:
            views = _shoot(renderer, builder.layout(), builder.rng)
        pixels, depths, K, poses = map(np.stack, zip(*views, strict=True))
        unit = depths.max() / 65535
        np.save(stem.with_suffix(".pixels.npy"), pixels)
        np.save(stem.with_suffix(".depths.npy"), np.rint(depths / unit).astype(np.uint16))
        with atomic_path(stem.with_suffix(".npz")) as path:  # last: it marks the scene as whole
            np.savez(path, K=K, poses=poses, unit=unit)


def render_scenes(
    photos: Sequence[np.ndarray],
    models: Sequence[Model],
    folder: Path,
    count: int,
    workers: int = 0,
) -> None:
    """Render those of `count` scenes that `folder` lacks, in `workers` processes or one.

    `photos` are uint8 grey textures. A scene depends only on them, the models and its number.
    """
    make_folder(folder)
    stems = [folder / f"{k:05}" for k in range(count) if not (folder / f"{k:05}.npz").exists()]
    workers = min(max(workers, 1), len(stems))
    if stems:  # never in this process: Mesa's LLVM and PyTorch's crash together
        with ProcessPoolExecutor(workers, get_context("spawn"), cv2.setNumThreads, (0,)) as pool:
            shares = [stems[k::workers] for k in range(workers)]
            list(pool.map(partial(_render, photos, models), shares))
