"""SIFT, RootSIFT and ORB, from OpenCV."""

from collections.abc import Sequence

import cv2
import numpy as np

from tiepoint.core.features import Features
from tiepoint.core.transforms import similarities
from tiepoint.core.view import View

MASK_MARGIN_PX = 6
ORB_LEVEL_STEP = 1.2
ORB_PATCH_PX = 31


def _dog(limit: int) -> cv2.SIFT:
    return cv2.SIFT.create(limit, contrastThreshold=0.01, enable_precise_upscale=True)


def detect_dog(view: View, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """SIFT's keypoints in the view's pixels: points (N, 2), sizes (N,) and angles in radians."""
    keypoints = _dog(limit).detect(view.pixels, view.interior(MASK_MARGIN_PX))
    order, angles = _ranked(keypoints)
    return (
        _positions(keypoints)[order],
        np.array([keypoint.size for keypoint in keypoints])[order],
        angles[order],
    )


def root(descriptors: np.ndarray) -> np.ndarray:
    """Histograms (N, D) whose Euclidean distance is the Hellinger distance of the given ones."""
    return np.rint(512 * np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1)))


def sift(view: View, limit: int) -> Features:
    """Difference-of-Gaussian keypoints with Lowe's descriptors."""
    keypoints, descriptors = _dog(limit).detectAndCompute(
        view.pixels, view.interior(MASK_MARGIN_PX)
    )
    if not keypoints:
        descriptors = np.zeros((0, 128), np.float32)
    units = np.clip([keypoint.size / 3 for keypoint in keypoints], 0, None)
    return _features(view, keypoints, _positions(keypoints), units, descriptors)


def root_sift(view: View, limit: int) -> Features:
    """SIFT under the Hellinger distance (Arandjelović and Zisserman, 2012)."""
    found = sift(view, limit)
    return Features(found.points, found.frames, root(found.descriptors))


def orb(view: View, limit: int) -> Features:
    """ORB, with a number per bit: the squared Euclidean distance is then the Hamming distance."""
    detector = cv2.ORB.create(limit, ORB_LEVEL_STEP, patchSize=ORB_PATCH_PX, fastThreshold=7)
    keypoints, packed = detector.detectAndCompute(view.pixels, view.interior(MASK_MARGIN_PX))
    bits = np.unpackbits(np.asarray(packed, np.uint8), axis=1) if keypoints else np.zeros((0, 256))
    units = np.array([keypoint.size / ORB_PATCH_PX for keypoint in keypoints]).reshape(-1, 1)
    # OpenCV multiplies a level's coordinates by its nominal scale, which shifts them.
    points = (_positions(keypoints) / units + 0.5) * view.size / np.rint(view.size / units) - 0.5
    return _features(view, keypoints, points, units[:, 0], bits.astype(np.float32))


def _positions(keypoints: Sequence[cv2.KeyPoint]) -> np.ndarray:
    return np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2)


def _ranked(keypoints: Sequence[cv2.KeyPoint]) -> tuple[np.ndarray, np.ndarray]:
    """The order, strongest first, and the angles. OpenCV's own order depends on its threads."""
    angles = np.radians([keypoint.angle for keypoint in keypoints])
    responses = np.array([keypoint.response for keypoint in keypoints])
    return np.lexsort((angles, *_positions(keypoints).T, -responses)), angles


def _features(
    view: View,
    keypoints: Sequence[cv2.KeyPoint],
    points: np.ndarray,
    units: np.ndarray,
    descriptors: np.ndarray,
) -> Features:
    order, angles = _ranked(keypoints)
    return Features(*view.map_back(points, similarities(units, angles)), descriptors)[order]
