"""Small networks over a few numbers, which run in NumPy and are stored as JSON."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from tiepoint.core.weights import VERDICT_FILE, Weights, stamped_digest


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear model plus one hidden layer. `hidden` is (D + 1, H) and `output` is (D + H + 1,);
    the last row of each is its bias."""

    hidden: np.ndarray
    output: np.ndarray

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """(...,) log odds for (..., D) inputs."""
        units = np.maximum(inputs @ self.hidden[:-1] + self.hidden[-1], 0)
        return np.concatenate([inputs, units], axis=-1) @ self.output[:-1] + self.output[-1]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(...,) probabilities for (..., D) inputs."""
        return 0.5 + 0.5 * np.tanh(self.logits(inputs) / 2)


def classifier(weights: Weights, name: str) -> Classifier:
    """One of the verdict's classifiers: match, related or right."""
    path = weights.path(VERDICT_FILE)
    return _read(path, stamped_digest(path))[name]


@lru_cache(maxsize=4)
def _read(path: Path, _digest: str) -> dict[str, Classifier]:
    stored = json.loads(path.read_bytes())
    return {name: Classifier(*map(np.array, parts)) for name, parts in stored.items()}
