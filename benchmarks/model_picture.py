"""Make the README's picture: `model_picture.py docs/model.jpg`.

It renders photos around a small castle, reconstructs them, and photographs model.html beside three
of them. It needs the extra `dev`, and Chromium.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import trimesh
from playwright.sync_api import sync_playwright

import tiepoint
from tiepoint.training.meshes import _model, box
from tiepoint.training.renderer import Light, Material, Renderer, Thing, look_at

COUNT, FOCAL, HEIGHT = 30, 900, 540
STONE, ROOF, GRASS = (0.9, 0.76, 0.55), (0.9, 0.2, 0.1), (0.2, 0.42, 0.13)
rng = np.random.default_rng(0)
grains = (cv2.resize(rng.normal(size=(n, n)), (1024, 1024)) for n in (32, 96, 256, 384))
grain = (160 + 24 * sum(grains)).clip(0, 255).astype(np.uint8)


def shape(mesh):
    """trimesh's shapes stand on z, and ours on y."""
    mesh.apply_transform(trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0]))
    mesh.unmerge_vertices()
    return _model([mesh], np.ones(3))


cube, drum, cone = box(), shape(trimesh.creation.cylinder(1, 1)), shape(trimesh.creation.cone(1, 1))
parts = [(drum, (9, 0.1, 9), (0, -0.1, 0), GRASS), (cube, (1.7, 2.1, 1.5), (0.1, 0, -0.2), STONE)]
parts += [(drum, (0.9, 3, 0.9), (0.3, 0, -0.3), STONE), (cone, (1.2, 1, 1.2), (0.3, 3, -0.3), ROOF)]
for x, z, tall in ((-2, -2, 1.5), (2, -2, 1.9), (2, 2, 1.4), (-2, 2, 1.7)):
    parts += [(drum, (0.9, tall, 0.9), (x, 0, z), STONE)]
    parts += [(cone, (1.15, 0.9, 1.15), (x, tall, z), ROOF)]
    wall = ((4, 0.8, 0.25), (0, 0, z)) if x == z else ((0.25, 0.8, 4), (x, 0, 0))
    parts += [(cube, *wall, STONE)]


def things(channel):
    """The renderer is grey, so each colour channel is a picture of its own."""
    return [
        Thing(
            model,
            np.array(size, float),
            trimesh.transformations.translation_matrix(place),
            Material(grain, colour[channel], detail=0, contrast=0.9, period=11 + n % 5),
        )
        for n, (model, size, place, colour) in enumerate(parts)
    ]


with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
    (photos := Path(scratch, "photos")).mkdir()
    renderer, scenes = Renderer(), [things(channel) for channel in range(3)]
    lamps = np.array([[9.0, 14, 6], [-10, 9, -7]])
    renderer.illuminate(scenes[0], Light(lamps, np.array([0.6, 0.25]), 0.35, np.zeros(3), 7))
    for n, angle in enumerate(np.arange(COUNT) * 2 * np.pi / COUNT):
        eye = np.array([9 * np.sin(angle), 4.5 + 0.6 * np.sin(3 * angle), 9 * np.cos(angle)])
        pose = look_at(eye, np.array([0, 1.4, 0]))
        depth = renderer.depth(scenes[0], pose, FOCAL)
        skies = zip(scenes, (0.35, 0.5, 0.75), strict=True)
        channels = [renderer.picture(scene, pose, FOCAL, depth, sky) for scene, sky in skies]
        PIL.Image.fromarray(np.dstack(channels)).save(photos / f"{n:02}.jpg", quality=95)
    summary = tiepoint.batch(photos, Path(scratch, "out"), reconstruct=True, max_points=12_000)
    print(summary.models, "images,", summary.points, "points,", summary.error_px, "px")

    browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1180, "height": HEIGHT})
    page.goto(Path(scratch, "out", "model.html").as_uri())
    page.evaluate("zoom = 1.45; pitch = 0.6; pan = [0, 65]; $('nav').hidden = true; draw()")
    drawn = PIL.Image.open(io.BytesIO(page.locator("canvas").screenshot()))
    side = HEIGHT * 4 // 9, HEIGHT // 3
    whole = PIL.Image.new("RGB", (side[0] + drawn.width, HEIGHT))
    whole.paste(drawn, (side[0], 0))
    for n, path in enumerate(sorted(photos.iterdir())[2 :: COUNT // 3]):
        whole.paste(PIL.Image.open(path).resize(side, PIL.Image.LANCZOS), (0, n * side[1]))
    whole.save(sys.argv[1], quality=82)
