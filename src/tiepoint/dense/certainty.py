"""The chance that a pixel is seen in image 1, and that its flow is right within 1 px.

Two perceptrons give it, pixel by pixel. The first reads the sweep. The second reads the first, and
how well the images agree under the final flow. `benchmarks/dense_certainty.py` fits both.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from tiepoint.dense.polish import Polished, blurred, spread_of
from tiepoint.dense.sweep import Swept

WEIGHTS = Path(__file__).with_suffix(".json")


def sweep_logits(swept: Swept, noise: float) -> np.ndarray:
    """(H, W): that the sweep has found the right surface, under `noise` grey levels."""
    mutual = swept.mutual.astype(np.float32)
    signs = (
        mutual,
        cv2.blur(mutual, (5, 5)),
        blurred(mutual, 8),
        np.log(swept.lead + 2),
        cv2.blur(swept.cost, (3, 3)),
        blurred(swept.cost, 8),
        np.log(cv2.blur(swept.dip, (7, 7)).clip(0) + 1),
        np.log(blurred(swept.dip, 8).clip(0) + 1),
        np.log(spread_of(swept.parallax, 5).clip(0, 8) + 0.5),
        np.log1p(noise),
    )
    return logits("sweep", signs)


def final_logits(
    swept: np.ndarray, polished: Polished, halvings: int, zoom: float, noise: float, rigid: bool
) -> np.ndarray:
    """(H, W): that the flow is right, given the logits of a sweep `halvings` levels coarser.

    A pixel of the polished level is `zoom` px of image 1.
    """
    a, b, s = polished.ours, polished.theirs, polished.offsets[0]
    products, powers = 2 * a * b, a * a + b * b + 2
    near, around = (cv2.blur(products, (n, n)) / cv2.blur(powers, (n, n)) for n in (3, 11))
    creases, zoom = np.abs(s - cv2.blur(s, (3, 3))).clip(0, 1), max(zoom, 0.7)
    signs = (
        swept,
        cv2.erode(swept, np.ones((5, 5), np.uint8)),
        np.log(1.02 - near.clip(-1, 1)),
        np.log(1.02 - around.clip(-1, 1)),
        np.log(polished.information / zoom**2 + 0.01),
        np.log(spread_of(s, 3).clip(0, 4) * zoom + 0.2),
        *(np.log(cv2.blur(creases, (n, n)).clip(0) * zoom + 0.01) for n in (3, 9, 25)),
        min(halvings, 2),
        np.log1p(noise),
        float(rigid),
    )
    return np.where(polished.valid, logits("final", signs), np.float32(-30))


@cache
def _layers(name: str) -> list[np.ndarray]:
    return [np.array(values, np.float32) for values in json.loads(WEIGHTS.read_bytes())[name]]


def logits(name: str, signs: Sequence[np.ndarray | float]) -> np.ndarray:
    """(H, W) float32, by the model `name`, from `signs` that are (H, W) or the same everywhere."""
    first, first_bias, second, second_bias = _layers(name)
    inputs = np.stack(np.broadcast_arrays(*signs), dtype=np.float32)
    hidden = first @ inputs.reshape(len(inputs), -1)
    hidden += first_bias[:, None]
    return (second @ np.maximum(hidden, 0, out=hidden) + second_bias).reshape(inputs.shape[1:])


def chances(logits: np.ndarray) -> np.ndarray:
    """In 0-1."""
    return 0.5 + 0.5 * np.tanh(logits / 2)
