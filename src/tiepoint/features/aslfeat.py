"""ASLFeat (Luo et al., 2020): peaks on several levels, described through a deformable kernel.

It reads the maps of our network, and deforms its kernel only at the keypoints. docs/papers.md lists
the departures from the paper.
"""

from dataclasses import dataclass

import numpy as np

from tiepoint.core.features import Features
from tiepoint.core.view import View
from tiepoint.core.weights import Weights
from tiepoint.features.network import DESCRIPTOR_LENGTH, Maps, describe, keypoints, network_maps

PEAKS_FILE, SHAPES_FILE, DESCRIPTORS_FILE = (
    f"aslfeat-{part}.onnx" for part in ("peaks", "shapes", "descriptors")
)
# The kernel's nine (x, y) taps before they are deformed, in px, row by row.
TAPS = 10.0 * (np.indices((3, 3), np.float32)[::-1].reshape(2, 9).T - 1)


def _read(maps: Maps, points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Unit descriptors (N, 9, 96) at nine `offsets` from each of (N, 2) points."""
    values = describe(maps.fine, maps.coarse, (points[:, None] + offsets).reshape(-1, 2))
    return values.reshape(len(points), 9, -1) / np.float32(DESCRIPTOR_LENGTH)


@dataclass(frozen=True)
class AslFeat:
    """Runs the heads of `weights`, on the sparse network that is stored with them."""

    weights: Weights

    def __call__(self, view: View, limit: int) -> Features:
        """The best `limit` keypoints of a view whose sides are multiples of 16."""
        maps, network = network_maps(view, self.weights), self.weights.network
        levels = {name: getattr(maps, name)[None] for name in ("corners", "fine", "coarse")}
        points = keypoints(view, network(PEAKS_FILE).run(None, levels)[0][0], maps.trust, limit)
        descriptors = describe(maps.fine, maps.coarse, points[:0])
        if len(points):
            offsets, masks = network(SHAPES_FILE).run(None, {"taps": _read(maps, points, TAPS)})
            inputs = {"taps": _read(maps, points, offsets), "masks": masks}
            descriptors = np.rint(
                DESCRIPTOR_LENGTH * network(DESCRIPTORS_FILE).run(None, inputs)[0]
            )
        frames = np.broadcast_to(np.eye(2), (len(points), 2, 2))
        return Features(*view.map_back(points, frames), descriptors)
