"""Each compiled kernel against a slow, obvious version, or against the truth."""

import cv2
import numpy as np
import pytest
from scenes import about_centre, grey, matches_of, warped

from tiepoint.core.features import Features
from tiepoint.core.transforms import homogeneous, transform
from tiepoint.core.view import build_pyramid, render
from tiepoint.features.network import DESCRIPTOR_LENGTH, describe, find_peaks
from tiepoint.filters.learned import DISAGREEMENT_WEIGHT, nearest_matches
from tiepoint.geometry import residuals
from tiepoint.geometry.refine import Levels, refine
from tiepoint.matchers.guided import guided_matches
from tiepoint.matchers.nearest import nearest_neighbours

seeded = pytest.mark.parametrize("seed", range(4))


@seeded
def test_nearest_neighbours_equal_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        rng.integers(-90, 90, (count, 96)).astype(np.float32) for count in rng.integers(2, 600, 2)
    )
    distances = np.array([np.square(second - row).sum(1) for row in first])
    ordered = np.sort(distances, axis=1)
    found = nearest_neighbours(first, second)
    assert np.array_equal(found.index, distances.argmin(1))
    assert np.allclose(found.ratio, ordered[:, 0] / ordered[:, 1])
    assert np.array_equal(found.mutual, ordered[:, 0] == distances.min(0)[found.index])


def test_distances_between_unpacked_bits_are_hamming_distances():
    packed = np.random.default_rng(0).integers(256, size=(2, 50, 32), dtype=np.uint8)
    hamming = np.sort(np.bitwise_count(packed[0][:, None] ^ packed[1]).sum(2), axis=1)
    found = nearest_neighbours(*np.unpackbits(packed, axis=2).astype(np.float32))
    assert np.allclose(found.ratio, hamming[:, 0] / hamming[:, 1])


@seeded
def test_peaks_are_the_local_maxima(seed):
    values = np.random.default_rng(seed).random((30, 41), np.float32)
    expected = [
        (x, y)
        for y in range(2, 28)
        for x in range(2, 39)
        if values[y, x] == values[y - 1 : y + 2, x - 1 : x + 2].max() > 0.9
    ]
    points, strengths = find_peaks(values, 0.9, 2)
    assert np.abs(points - expected).max() <= 0.5
    assert np.array_equal(strengths, [values[y, x] for x, y in expected])


def test_a_peak_is_located_between_pixels():
    y, x = np.mgrid[:20, :20]
    points, _ = find_peaks((50 - (x - 7.3) ** 2 - (y - 11.8) ** 2).astype(np.float32), 0.1, 2)
    assert np.allclose(points, [[7.3, 11.8]], atol=1e-3)


@seeded
def test_descriptors_are_bilinear_samples(seed):
    rng = np.random.default_rng(seed)
    fine, coarse = (rng.standard_normal(shape, np.float32) for shape in [(16, 16, 32), (8, 8, 64)])
    points = rng.uniform(4, 59, (20, 2))

    def sample(maps, point, stride):
        tents = np.maximum(
            1 - np.abs(np.arange(len(maps))[:, None] - (point + 0.5) / stride + 0.5), 0
        )
        return np.einsum("y,x,yxc->c", tents[:, 1], tents[:, 0], maps).reshape(4, -1)

    for point, found in zip(points, describe(fine, coarse, points), strict=True):
        plain = np.hstack([sample(fine, point, 4), sample(coarse, point, 8)]).ravel()
        assert np.abs(found - plain * DESCRIPTOR_LENGTH / np.linalg.norm(plain)).max() < 0.51


@seeded
def test_nearest_matches_equal_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    ends = rng.random((4, 80), np.float32) * 16
    affines = rng.standard_normal((80, 2, 2), np.float32) + 2 * np.eye(2, dtype=np.float32)
    neighbours, offsets = nearest_matches(ends, affines, 5)
    for i in range(80):
        here, there = (ends[:2].T - ends[:2, i]) @ affines[i].T, ends[2:].T - ends[2:, i]
        cost = (here**2 + there**2 + DISAGREEMENT_WEIGHT * (here - there) ** 2).sum(1)
        nearest = np.argsort(cost)[1:6]
        assert np.array_equal(neighbours[i], nearest)
        assert np.allclose(offsets[i], np.hstack([here, there])[nearest], atol=1e-3)


def transfer_errors(H, p0, p1, C):
    offsets = transform(H, p0) - p1
    return np.linalg.solve(np.linalg.cholesky(C), offsets[..., None])[..., 0]


def line_errors(F, p0, p1, C):
    lines = homogeneous(p0) @ F.T
    spread = np.einsum("ni,nij,nj->n", lines[:, :2], C, lines[:, :2])
    return ((lines * homogeneous(p1)).sum(1) / np.sqrt(spread))[:, None]


@seeded
@pytest.mark.parametrize(
    ("fast", "slow"), [(residuals.transfer, transfer_errors), (residuals.off_line, line_errors)]
)
def test_errors_and_their_derivatives(fast, slow, seed):
    rng = np.random.default_rng(seed)
    matrix, roots = np.eye(3) + 0.1 * rng.standard_normal((3, 3)), rng.standard_normal((9, 2, 2))
    data = *rng.random((2, 9, 2)), roots @ roots.swapaxes(1, 2) + 0.1 * np.eye(2)
    terms, errors = fast(matrix, *data), slow(matrix, *data)
    assert np.allclose(terms[..., 9], errors)
    assert np.allclose(residuals.lengths(terms, np.ones(9, bool)), np.linalg.norm(errors, axis=1))
    for k, step in enumerate(1e-6 * np.eye(9).reshape(9, 3, 3)):
        slope = (slow(matrix + step, *data) - slow(matrix - step, *data)) / 2e-6
        assert np.allclose(terms[..., k], slope, atol=1e-4)


@seeded
def test_normal_equations(seed):
    rng = np.random.default_rng(seed)
    terms, tangents = rng.standard_normal((30, 2, 10)), rng.standard_normal((5, 9))
    weights = rng.uniform(0.1, 1, 30)
    J, W = terms[..., :9].reshape(-1, 9) @ tangents.T, np.diag(weights.repeat(2))
    expected = J.T @ W @ np.column_stack([J, terms[..., 9].ravel()])
    assert np.allclose(residuals.normal_equations(terms, tangents, weights), expected)


@seeded
def test_points_in_front_are_those_of_positive_depth(seed):
    rng = np.random.default_rng(seed)
    R, t = cv2.Rodrigues(rng.normal(0, 0.5, 3))[0], rng.standard_normal(3)
    X0 = rng.standard_normal((200, 3))
    X1 = X0 @ R.T + t
    rays = [X[:, :2] / X[:, 2:] for X in (X0, X1)]
    found = residuals.in_front(R, np.eye(3), t, *rays, np.zeros((200, 2, 2)))
    assert np.array_equal(found, (X0[:, 2] > 0) & (X1[:, 2] > 0))


def levels(image):
    pyramid = build_pyramid(image, None)
    return Levels(lambda k: cv2.GaussianBlur(pyramid[k].pixels, (0, 0), 0.6), len(pyramid))


@pytest.mark.parametrize(("degrees", "zoom"), [(0, 1), (37, 1.3), (200, 0.8)])
def test_patch_alignment_finds_the_true_place(degrees, zoom):
    rng, first = np.random.default_rng(0), grey("left")
    H = about_centre(first, degrees, zoom, (3.3, -1.6))
    second = (warped(first, H) * 0.6 + 30).astype(np.uint8)
    points = cv2.goodFeaturesToTrack(first, 600, 0.05, 8)[:, 0].astype(float)
    points = points[np.linalg.norm(points - [370, 250], axis=1) < 160]
    true = transform(H, points)
    rough = matches_of(points, true + rng.normal(0, 1, true.shape), 1, H[:2, :2] * 1.05, 0)
    refined = refine(rough, levels(first), levels(second))
    errors = np.linalg.norm(refined.points1 - true, axis=1)
    assert (refined.correlations > 0.9).mean() > 0.95
    assert np.median(errors) < 0.1
    assert (errors < 3 * refined.sigmas).mean() > 0.97


def test_guided_matching_takes_the_likeliest_nearby_keypoint():
    rng = np.random.default_rng(0)
    points, descriptors = rng.uniform(0, 300, (90, 2)), rng.standard_normal((90, 96), np.float32)
    frames, moved = np.tile(np.eye(2), (90, 1, 1)), points + 20 + rng.uniform(-2, 2, (90, 2))
    first, second = Features(points, frames, descriptors), Features(moved, frames, descriptors)
    # Twins far from the predicted places, and first in line.
    second = Features.join([Features(moved + 900, frames, descriptors), second])
    found = guided_matches(first, second, matches_of(points[:3], points[:3] + 20), points[:3])
    assert np.array_equal(found.points1, moved[3:])


@seeded
def test_a_view_maps_back_to_the_pixels_that_it_shows(seed):
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:301, :403]
    spot = rng.uniform(120, 180, 2)
    image = np.rint(250 * np.exp(-((x - spot[0]) ** 2 + (y - spot[1]) ** 2) / 200)).astype(np.uint8)
    linear = about_centre(image, rng.uniform(0, 360), rng.uniform(0.2, 2))[:2, :2] * [1, 0.7]
    view = render(
        build_pyramid(image, None), linear, np.array([[60, 60], [240, 60], [240, 240], [60, 240]])
    )
    moments = cv2.moments(view.pixels)
    centre = np.array([[moments["m10"], moments["m01"]]]) / moments["m00"]
    assert np.abs(transform(view.to_image, centre) - spot).max() < 0.1


@seeded
def test_descriptors_of_any_range_find_their_twins(seed):
    rng = np.random.default_rng(seed)
    first = np.rint(rng.normal(0, 10.0 ** rng.integers(1, 5), (700, 96))).astype(np.float32)
    order = rng.permutation(700)
    found = nearest_neighbours(first[order], first + np.float32(0.2 * first.std()))
    assert np.array_equal(found.index, order)
    assert found.mutual.all()


def test_bytes_at_the_ends_of_their_range_do_not_saturate():
    first, second = np.random.default_rng(0).choice([0, 255], (2, 40, 640)).astype(np.float32)
    distances = np.sort(np.square(first[:, None] - second).sum(2, dtype=float), axis=1)
    assert np.allclose(nearest_neighbours(first, second).ratio, distances[:, 0] / distances[:, 1])
