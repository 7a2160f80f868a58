"""Every metric against a case worked out on paper."""

import cv2
import numpy as np
import pytest

from tiepoint import Camera
from tiepoint.core.features import Features
from tiepoint.core.transforms import affine, cross_matrix
from tiepoint.evaluation import keypoints, metrics
from tiepoint.evaluation.pairs import Truth
from tiepoint.evaluation.summary import summarize

CAMERA = Camera(100, 100, 50, 50)
SIDEWAYS = Truth(None, np.eye(3), np.array([2.0, 0, 0]), CAMERA, CAMERA, True)


def about_y(degrees):
    return cv2.Rodrigues(np.radians([0.0, degrees, 0]))[0]


def discs(*rows):
    return np.array([[[r, 0, x], [0, r, y]] for x, y, r in rows], float)


def test_pose_errors():
    assert metrics.rotation_error(about_y(10), about_y(-5)) == pytest.approx(15)
    assert metrics.direction_error(np.array([-1, 1, 0]), np.array([3, 0, 0])) == pytest.approx(135)
    assert metrics.direction_error(
        np.array([-1, 1, 0]), np.array([3, 0, 0]), True
    ) == pytest.approx(45)


def test_auc_exactly_and_by_trapezoids():
    errors = np.array([4, 1, np.inf, 30])
    # Recall is 1/4 from 1 to 4, then 1/2 up to 5. Trapezoids: (0, 0), (1, 1/4), (4, 1/2), (5, 1/2).
    assert metrics.auc(errors, 5) == pytest.approx(100 * (3 / 4 + 1 / 2) / 5)
    assert metrics.auc(errors, 5, True) == pytest.approx(100 * (1 / 8 + 9 / 8 + 1 / 2) / 5)
    assert metrics.score(errors, "essential") == pytest.approx((25 + 37.5 + 43.75) / 3)


def test_the_interval_of_a_coin():
    low, high = metrics.interval(
        np.array([0, np.inf] * 50), lambda e: metrics.score(e, "essential")
    )
    assert (low, high) == pytest.approx((50 - 9.8, 50 + 9.8), abs=1.5)


def test_homography_errors():
    shift, double = affine(np.eye(2), np.array([3, 4])), np.diag([2.0, 1, 1])
    assert metrics.transfer_error(shift, np.eye(3), (50, 40), (50, 40)) == pytest.approx(5)
    assert metrics.corner_error(double, np.eye(3), (11, 7)) == pytest.approx(5)
    # Only x from 0 to 23 is in the overlap.
    assert metrics.transfer_error(double, np.eye(3), (48, 48), (24, 48)) == pytest.approx(
        11.5, abs=0.5
    )
    assert metrics.transfer_error(np.zeros((3, 3)), np.eye(3), (9, 9), (9, 9)) == np.inf


def test_match_errors_and_the_confusion_matrix():
    points0, points1 = np.array([[10.0, 20], [10, 20]]), np.array([[13.0, 24], [70, 20]])
    assert metrics.match_errors(points0, points1, SIDEWAYS) == pytest.approx([4, 0])
    assert metrics.match_errors(points0, points1, Truth(np.eye(3))) == pytest.approx([5, 60])
    right, kept = np.array([1, 1, 1, 0, 0, 0, 0, 1], bool), np.array([1, 1, 0, 1, 1, 0, 0, 1], bool)
    assert metrics.confusion(right, kept) == [[3, 1], [2, 2]]


@pytest.mark.parametrize(
    ("turn", "veer", "passed"), [(0, 0, 1), (0, 180, 1), (3.5, 0, 0.7), (0, 30, 0.5), (11, 0, 0)]
)
def test_imc_accuracy(turn, veer, passed):
    # Veering by 30° misses by 4 sin 15° = 1.04 m, which five of the ten thresholds exceed.
    inverse = np.linalg.inv(CAMERA.K)
    F = inverse.T @ cross_matrix(about_y(veer) @ SIDEWAYS.t) @ about_y(turn) @ inverse
    assert metrics.imc_accuracy(-7 * F, SIDEWAYS) == pytest.approx(passed)


def test_maa_averages_scenes_and_counts_failures():
    common = {"method": "a", "filter": "b", "condition": "c", "model": "essential", "metric": True}
    scored = [
        {"scene": "x", "imc": 1},
        {"scene": "x", "imc": 0.5},
        {"scene": "x"},
        {"scene": "y", "imc": 0.1, "error": 30},
    ]
    [row] = summarize([common | record for record in scored], "tiepoint")
    assert (row["maa"], row["pairs"], row["failed"], row["wrong"]) == (pytest.approx(30), 4, 3, 1)


def test_disagreement_ignores_scale_and_sign():
    across, along = cross_matrix(np.array([1, 0, 0])), cross_matrix(np.array([0, 1, 0]))
    assert metrics.disagreement(across, -5 * across, (9, 7), (9, 7)) == pytest.approx(0)
    assert metrics.disagreement(across, along, (9, 7), (9, 7)) == pytest.approx(np.sqrt(2))


def test_overlap_errors():
    first, second = discs(*[(0, 0, 2)] * 4), discs((0, 0, 2), (0, 0, 4), (30, 0, 2), (99, 0, 2))
    lens = (2 * np.pi / 3 - np.sqrt(3) / 2) / np.pi  # two discs, a radius apart
    assert keypoints.overlap_errors(first, second) == pytest.approx(
        [0, 0.75, 1 - lens / (2 - lens), 1], abs=0.02
    )
    assert keypoints.matchable(discs((0, 0, 2), (200, 0, 2), (99, 0, 9)), second).tolist() == [
        True,
        False,
        False,
    ]


def test_average_precision():
    scores, right = np.array([1, 0.6, 0.3, 0]), np.array([True, False, True, False])
    precision, recall = keypoints.precision_recall(scores, right, 4)
    assert (precision[[0, -1]].tolist(), recall[[0, -1]].tolist()) == ([1, 0.5], [0.25, 0.5])
    # Precision is 1 up to recall 1/4, and rises from 1/2 to 2/3 on the way to 1/2.
    assert keypoints.average_precision(precision, recall) == pytest.approx(25 + 25 * 7 / 12)


def test_detector_criteria():
    first, second = (
        Features(np.array(p, float), np.zeros(len(p)), np.zeros(len(p)))
        for p in ([[1, 1], [20, 1], [500, 1], [600, 1]], [[1, 2], [20, 6], [80, 80]])
    )
    found = keypoints.detector_criteria(first, second, np.eye(3), (99, 99), np.array([1.0, 5]))
    assert found == {
        "tracked": 50,
        "tracking_error": 3,
        "count_deviation": 25,
        "detection_error": 3,
    }
