"""Datasets whose truth is the disparity of a rectified pair, and the scores of a flow field."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.errors import InputError
from tiepoint.evaluation.metrics import THRESHOLDS
from tiepoint.evaluation.pairs import Pair, Truth

CERTAIN = 0.8
# The left and right views, the true disparity, and the mask of what both views see.
FILES = (
    ("im0.*", "im1.*", "disp0GT.pfm", "mask0nocc.png"),
    ("im0.*", "im1.*", "disp0.pfm", "mask0nocc.png"),
    ("0.*", "1.*", "disparity.png", "visible.png"),
)


def scene(folder: Path) -> Iterator[Pair]:
    """The one pair of a folder in one of the layouts of FILES."""
    *views, disparity, mask = next(names for names in FILES if (folder / names[2]).exists())
    left, right = (min(folder.glob(view), default=None) for view in views)
    if not (left and right):
        raise InputError(f"{folder} has {disparity}, but not the views {' and '.join(views)}")
    files = (folder / disparity, *folder.glob(mask))
    yield Pair(folder.name, folder.name, left, right, Truth(), disparity=files)


def flow_scores(
    flow: np.ndarray | None, certainty: np.ndarray | None, targets: np.ndarray
) -> dict[str, Any]:
    """Of an (H, W, 2) flow field, against where each visible pixel truly lies; NaN for the rest."""
    visible = np.isfinite(targets[..., 0])
    if flow is None or certainty is None or not visible.any():
        return {}
    grid = np.dstack(np.meshgrid(*map(np.arange, visible.shape[::-1])))
    errors, certain = np.linalg.norm(grid + flow - targets, axis=2), certainty > CERTAIN
    record = {
        "error": float(np.median(errors[visible])),
        "within": [100 * float(np.mean(errors[visible] < px)) for px in THRESHOLDS["flow"]],
        "certain": 100 * float(certain[visible].mean()),
    }
    if certain.any():
        record["certain_right"] = 100 * float(np.mean(errors[certain] < 1))
    return record
