"""Robust first guesses for each model, from PoseLib's LO-RANSAC (OpenCV's for affine maps)."""

import cv2
import numpy as np
import poselib

from tiepoint.core.features import Matches
from tiepoint.core.transforms import cross_matrix, homogeneous, scales, transform
from tiepoint.geometry.models import Essential, Fundamental, Planar

MAX_MATCHES = 300
ENOUGH_ALIGNED = 40
SIGMAS = 2.0
MAX_ITERATIONS = 1000
EPIPOLE_TRIALS = 60
_NO_REFINEMENT = {"max_iterations": 0}  # `polish` follows


def _draw(matches: Matches, seed: int) -> tuple[Matches, float]:
    """The matches to sample from, and their inlier threshold in pixels of image 1."""
    aligned = matches.correlations > 0
    if aligned.sum() >= max(ENOUGH_ALIGNED, 0.2 * len(matches)):
        matches = matches[aligned]
    matches = matches[np.random.default_rng(seed).permutation(len(matches))[:MAX_MATCHES]]
    return matches, SIGMAS * float(np.median(matches.sigmas))


def _options(threshold: float, seed: int, iterations: int = MAX_ITERATIONS) -> dict:
    return {
        "max_epipolar_error": threshold,
        "max_reproj_error": threshold,
        "min_iterations": min(30, iterations),
        "max_iterations": iterations,
        "success_prob": 0.999,
        "dyn_num_trials_mult": 2.0,
        "seed": seed % 2**31,
    }


def _usable(matrix: np.ndarray | None, inliers: int) -> bool:
    return matrix is not None and inliers >= 4 and bool(np.isfinite(matrix).all() and matrix.any())


def guess_planar(
    name: str, matches: Matches, seed: int, iterations: int = MAX_ITERATIONS
) -> Planar | None:
    """A similarity, an affine map or a homography."""
    drawn, threshold = _draw(matches, seed)
    threshold *= 1.3  # the error has two dimensions
    if name == "homography":
        options = _options(threshold, seed, iterations)
        H, info = poselib.estimate_homography(drawn.points0, drawn.points1, options, _NO_REFINEMENT)
        inliers = np.array(info["inliers"], bool)
    else:
        solve = cv2.estimateAffine2D if name == "affine" else cv2.estimateAffinePartial2D
        H, mask = solve(drawn.points0, drawn.points1, None, cv2.RANSAC, threshold, iterations)
        H, inliers = None if H is None else np.vstack([H, [0, 0, 1]]), np.ravel(mask) == 1
    if not _usable(H, int(inliers.sum())):
        return None
    with np.errstate(all="ignore"):
        model = Planar.of(name, H, drawn[inliers])
    return model if np.isfinite(model.core).all() and np.linalg.cond(model.core) < 1e4 else None


def guess_fundamental(matches: Matches, seed: int) -> Fundamental | None:
    """By seven points."""
    drawn, threshold = _draw(matches, seed)
    zoom = float(np.median(scales(drawn.affines)))
    options = _options(threshold / np.sqrt(2), seed)  # Sampson's error is shared by both images
    F, info = poselib.estimate_fundamental(
        drawn.points0 * zoom, drawn.points1, options, _NO_REFINEMENT
    )
    return Fundamental.of(F * [zoom, zoom, 1], drawn) if _usable(F, info["num_inliers"]) else None


def guess_essential(
    matches: Matches, K0: np.ndarray, K1: np.ndarray, seed: int, iterations: int = MAX_ITERATIONS
) -> Essential | None:
    """By five points."""
    drawn, threshold = _draw(matches, seed)
    zoom = float(np.median(scales(drawn.affines)))
    unit = {"model": "SIMPLE_PINHOLE", "width": 0, "height": 0, "params": [1, 0, 0]}
    pose, info = poselib.estimate_relative_pose(
        transform(np.linalg.inv(K0), drawn.points0),
        transform(np.linalg.inv(K1), drawn.points1),
        unit,
        unit,
        _options(threshold / np.hypot(K1[0, 0], K0[0, 0] * zoom), seed, iterations),
        _NO_REFINEMENT,
    )
    usable = _usable(pose.t, info["num_inliers"]) and np.isfinite(pose.R).all()
    return Essential.from_pose(pose.R, pose.t, K0, K1) if usable else None


def poses_of_plane(plane: Planar, K0: np.ndarray, K1: np.ndarray) -> list[Essential]:
    """The up to four motions that would give this homography of a plane."""
    _, rotations, shifts, _ = cv2.decomposeHomographyMat(
        np.linalg.solve(K1, plane.matrix @ K0), np.eye(3)
    )
    motions = zip(rotations, shifts, strict=True)
    return [Essential.from_pose(R, t.ravel(), K0, K1) for R, t in motions if _usable(t, 4)]


def guess_parallax(plane: Planar, off_plane: Matches, seed: int) -> Fundamental | None:
    """F from a homography and two matches off its plane, which seven-point samples rarely hold."""
    if len(off_plane) < 4:
        return None
    on_plane = homogeneous(off_plane.points0) @ plane.matrix.T
    lines = np.cross(on_plane, homogeneous(off_plane.points1))
    first, second = np.random.default_rng(seed).integers(len(lines), size=(2, EPIPOLE_TRIALS))
    epipoles = np.cross(lines[first], lines[second])
    through = np.cross(epipoles[:, None], on_plane)
    offsets = np.abs(np.einsum("ei,ni->en", epipoles, lines))
    limits = SIGMAS * off_plane.sigmas * np.hypot(through[..., 0], through[..., 1])
    votes = (offsets < limits).sum(1)
    F = cross_matrix(epipoles[votes.argmax()]) @ plane.matrix
    return Fundamental.of(F, off_plane) if _usable(F, votes.max()) else None


def guess_rotation(matches: Matches, K0: np.ndarray, K1: np.ndarray) -> Planar:
    """The rotation that best turns the rays of image 0 onto those of image 1; not robust."""
    u, _, vt = np.linalg.svd(_rays(matches.points1, K1).T @ _rays(matches.points0, K0))
    return Planar("rotation", u * [1, 1, np.linalg.det(u @ vt)] @ vt, K1, np.linalg.inv(K0))


def _rays(points: np.ndarray, K: np.ndarray) -> np.ndarray:
    directions = homogeneous(points) @ np.linalg.inv(K).T
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
