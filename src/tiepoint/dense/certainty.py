"""The chance that a pixel is seen in image 1, and that its flow is right within 1 px.

Two logistic models give it. The first reads the sweep. The second reads the first, and how well the
images agree under the final flow. `benchmarks/dense_certainty.py` fits both on rendered scenes.
"""

import cv2
import numpy as np

from tiepoint.dense.polish import Polished, blurred, spread_of
from tiepoint.dense.sweep import Swept

SWEEP_WEIGHTS = (-3.0, 2.0, 2.0, 1.0, 0.3, 0, 0, 0)
FINAL_WEIGHTS = (0.0, 1.0, 0, 0, 0, 0, 0, 0, 0, 0, 0)


def sweep_signs(swept: Swept) -> list[np.ndarray | float]:
    """What tells whether the sweep has found the right surface: (H, W) float32 each."""
    mutual = swept.mutual.astype(np.float32)
    return [
        mutual,
        cv2.blur(mutual, (5, 5)),
        blurred(mutual, 8),
        np.log(swept.lead + 2),
        cv2.blur(swept.cost, (3, 3)) / 32,
        blurred(swept.cost, 8) / 32,
        np.log(spread_of(swept.parallax, 5).clip(0, 8) + 0.5),
    ]


def final_signs(
    swept: np.ndarray, polished: Polished, halvings: int, zoom: float, rigid: bool
) -> list[np.ndarray | float]:
    """The same for the flow, given the first model's logit, `halvings` levels coarser.

    A pixel of the polished level is `zoom` px of image 1.
    """
    a, b, s = polished.ours, polished.theirs, polished.offsets[0]
    products, powers = 2 * a * b, a * a + b * b + 2
    near, around = (cv2.blur(products, (n, n)) / cv2.blur(powers, (n, n)) for n in (3, 11))
    return [
        swept,
        swept * np.float32(halvings / (1 + halvings)),
        np.log(1.02 - near.clip(-1, 1)),
        np.log(1.02 - around.clip(-1, 1)),
        np.log(polished.information + 0.01),
        np.log(spread_of(s, 3).clip(0, 4) + 0.2),
        np.log(spread_of(s, 9).clip(0, 8) + 0.5),
        halvings / (1 + halvings),
        float(np.log(max(zoom, 0.7))),
        float(rigid),
    ]


def logits(signs: list[np.ndarray | float], weights: tuple[float, ...]) -> np.ndarray:
    """(H, W) float32; the first weight is the bias."""
    terms = (weight * sign for weight, sign in zip(weights[1:], signs, strict=True))
    return np.asarray(sum(terms, weights[0]), np.float32)
