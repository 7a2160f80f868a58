"""The chance that the sweep has found the right surface, by a perceptron on each pixel."""

import cv2
import numpy as np

from tiepoint.core.weights import Weights
from tiepoint.dense.pair import blurred
from tiepoint.dense.polish import spread_of
from tiepoint.dense.sweep import Swept

JUDGE_FILE = "dense-judge.onnx"
CUES = 10


def cues(swept: Swept, noise: float) -> np.ndarray:
    """(CUES, H, W) float32, each of about unit size, under `noise` grey levels."""
    mutual = swept.mutual.astype(np.float32)
    return np.stack(
        [
            mutual,
            cv2.blur(mutual, (5, 5)),
            blurred(mutual, 8),
            np.log(swept.lead / 30 + 0.07),
            cv2.blur(swept.cost, (3, 3)) / 16 - 1,
            blurred(swept.cost, 8) / 16 - 1,
            np.log(cv2.blur(swept.dip, (7, 7)).clip(0) / 6 + 0.15),
            np.log(blurred(swept.dip, 8).clip(0) / 6 + 0.15),
            np.log(spread_of(swept.parallax, 5).clip(0, 8) + 0.5),
            np.full_like(mutual, np.log1p(noise) / 2),
        ]
    )


def judged(weights: Weights, swept: Swept, noise: float) -> np.ndarray:
    """(H, W) logits."""
    return weights.network(JUDGE_FILE).run(None, {"inputs": cues(swept, noise)[None]})[0][0, 0]


def chances(logits: np.ndarray) -> np.ndarray:
    """In 0-1."""
    return 0.5 + 0.5 * np.tanh(logits / 2)
