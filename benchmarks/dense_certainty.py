"""Fit the two models of dense/certainty.py on synthetic scenes, and check them on other ones.

    python benchmarks/dense_certainty.py PHOTOS RENDERED

PHOTOS holds .jpg textures. RENDERED is a folder that `training.rendering.render_scenes` has filled.
Run it after any change to the dense matcher; it rewrites dense/certainty.json.
"""

import json
import sys
from itertools import permutations
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch

import tiepoint
from tiepoint.dense import certainty, field
from tiepoint.dense.guide import Window
from tiepoint.training.layers import layered
from tiepoint.training.multiview import RenderedScenes
from tiepoint.training.scenes import smooth_noise

PAIRS, SAMPLES, HIDDEN, STEPS = 170, 3000, 10, 2000


def rendered_pair(scene):
    """The two views that overlap most; where each pixel of the first falls; and what is visible."""
    grid = Window(0, scene.pixels[0].shape).pixels
    views = permutations(range(len(scene.pixels)), 2)
    shares = {v: scene.transfer(*v, grid[::16, ::16].reshape(-1, 2))[1].mean() for v in views}
    i, j = max(shares, key=lambda views: shares[views] * shares[views[::-1]])
    there, visible = scene.transfer(i, j, grid.reshape(-1, 2))
    images = np.array(scene.pixels[i]), np.array(scene.pixels[j])
    return images, there.reshape(grid.shape), visible.reshape(grid.shape[:2])


def layered_pair(photos, rng):
    t = rng.normal(0, [1, 0.5, 1])
    t *= rng.uniform(0.04, 0.14) / np.linalg.norm(t)
    scene = layered(
        photos, rng, t, (480, 360), count=rng.integers(6, 26), faint=rng.uniform(0.2, 0.9)
    )
    return scene.images, scene.flow + Window(0, scene.visible.shape).pixels, scene.visible


def spoiled(images, there, visible, rng):
    """With noise and uneven light, and at times a bend; and with the flow in place of `there`."""
    (height, width), grid = visible.shape, Window(0, visible.shape).pixels

    def waves():
        return smooth_noise(rng, width, 4)[:height]

    if rng.random() < 0.2:
        source = grid + 6 * np.dstack([waves(), waves()])
        images = cv2.remap(images[0], source, None, cv2.INTER_CUBIC), images[1]
        there = cv2.remap(np.float32(there - grid), source, None, cv2.INTER_NEAREST) + source
        visible = cv2.remap(np.uint8(visible), source, None, cv2.INTER_NEAREST) > 0
    noise, light = rng.uniform(6, 35) if rng.random() < 0.3 else rng.uniform(1, 3), rng.random() / 4
    images = [(image.T * np.exp(light * waves()).T).T for image in images]
    images = [np.uint8(rng.normal(image, noise).clip(0, 255)) for image in images]
    return images, there - grid, visible


def observe(images, halvings):
    """The result when the sweep is so many levels too coarse, and what each model last read."""
    seen, logits = {}, certainty.logits

    def recording(name, signs):
        seen[name] = np.dstack(np.broadcast_arrays(*signs))
        return logits(name, signs)

    with (
        patch.object(certainty, "logits", recording),
        patch.object(field, "MAX_SWEPT", np.prod(images[0].shape[:2]) // 4**halvings),
    ):
        return tiepoint.match(*images, dense=True, preset="fast"), seen


def perceptron(rows):
    """The weights for rows of signs that end in their label."""
    torch.manual_seed(0)
    signs, labels = torch.tensor(rows[:, :-1]).float(), torch.tensor(rows[:, -1:]).float()
    mean, deviation = signs.mean(0), signs.std(0) + 1e-3
    first, second = torch.nn.Linear(len(mean), HIDDEN), torch.nn.Linear(HIDDEN, 1)
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()], weight_decay=0.05)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / STEPS)
        batch = torch.randint(len(signs), (2048,))
        found = second(first((signs[batch] - mean) / deviation).relu())
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(found, labels[batch]).backward()
        optimizer.step()
    scaled = first.weight / deviation
    layers = scaled, first.bias - scaled @ mean, second.weight, second.bias
    return [layer.double().round(decimals=4).tolist() for layer in layers]


def store(name, layers):
    models = json.loads(certainty.WEIGHTS.read_bytes()) | {name: layers}
    certainty.WEIGHTS.write_text(json.dumps(models) + "\n", "utf-8")
    certainty._layers.cache_clear()


def samples(name, numbers, photos, scenes):
    """Rows of what the model `name` reads, and of whether it should say yes."""
    rows = []
    for number in numbers:
        rng = np.random.default_rng(number)
        clean = layered_pair(photos, rng) if number % 3 else rendered_pair(scenes[number])
        images, flow, visible = spoiled(*clean, rng)
        result, seen = observe(images, 0 if name == "sweep" else rng.choice(3, p=[0.7, 0.2, 0.1]))
        if result and seen[name].shape[:2] == visible.shape:
            errors = np.linalg.norm(result.flow - flow, axis=2)
            known = np.flatnonzero(
                np.isfinite(errors) & ((result.certainty > 0) | (name == "sweep"))
            )
            right = visible & (errors < (1.5 if name == "sweep" else 1))
            table = np.dstack([seen[name], right]).reshape(errors.size, -1)
            rows.append(table[rng.choice(known, SAMPLES)])
    return np.vstack(rows)


def main():
    paths = sorted(Path(sys.argv[1]).rglob("*.jpg"))[::4]
    sources = [cv2.imread(path) for path in paths], RenderedScenes.inside(Path(sys.argv[2]))
    cuts = np.multiply(PAIRS, [0.25, 0.85]).astype(int)
    for_sweep, for_final, held_out = np.split(np.arange(PAIRS), cuts)
    store("sweep", perceptron(samples("sweep", for_sweep, *sources)))
    store("final", perceptron(samples("final", for_final, *sources)))
    *signs, right = samples("final", held_out, *sources).T
    chances = certainty.chances(certainty.logits("final", signs))
    for low in np.arange(0, 1, 0.2):
        band = (chances >= low) & (chances < low + 0.2)
        print(f"held out: said {chances[band].mean():.2f}, right {right[band].mean():.2f}")


if __name__ == "__main__":
    main()
