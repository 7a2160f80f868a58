"""A view as a grid of 8×8 px cells, each described by our network: what `spot` starts from."""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.features.network import Maps

CENTRE_PULL = 0.004  # corner strength per px²: a cell with no corner is matched at its middle


@dataclass(frozen=True, eq=False)
class Grid:
    """tokens (96, H/8, W/8) and fine (32, H/4, W/4): features. anchors (H/8 · W/8, 2): from each
    cell's middle to the pixel in it that is best located. strengths (H/8 · W/8,): how well."""

    tokens: np.ndarray
    fine: np.ndarray
    anchors: np.ndarray
    strengths: np.ndarray


def anchors_of(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A `Grid`'s anchors and strengths, from the (H/2, W/2) corner map."""
    steps = (np.mgrid[:4, :4][::-1].reshape(2, -1).T - 1.5) * 2
    cells = corners.reshape(len(corners) // 4, 4, -1, 4).swapaxes(1, 2).reshape(-1, 16)
    return steps[(cells - CENTRE_PULL * np.square(steps).sum(1)).argmax(1)], cells.max(1)


def grid_of(maps: Maps) -> Grid:
    """The cells of the network's maps."""
    rows, columns, _ = maps.coarse.shape
    pooled = cv2.resize(maps.fine, (columns, rows), interpolation=cv2.INTER_LINEAR)
    tokens = np.concatenate([maps.coarse, pooled], axis=2)
    tokens /= np.sqrt(np.square(tokens).mean(2, keepdims=True) + 1e-6)
    tokens, fine = (
        np.ascontiguousarray(values.transpose(2, 0, 1)) for values in (tokens, maps.fine)
    )
    return Grid(tokens, fine, *anchors_of(maps.corners))
