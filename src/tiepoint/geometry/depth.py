"""From tie points to 3D: triangulation, and the focal lengths that it needs."""

from dataclasses import replace

import cv2
import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.depth import Depth
from tiepoint.core.features import Matches
from tiepoint.core.transforms import homogeneous
from tiepoint.geometry import ransac
from tiepoint.geometry.estimate import MIN_MATCHES, Problem
from tiepoint.geometry.models import Essential
from tiepoint.geometry.polish import INLIER_SIGMAS, Fit, polish

MIN_PARALLAX_DEG = 0.5  # below this, a rough match says nothing about depth
USUAL_FOCAL = 1.0  # diagonals: a normal lens
FOCALS = np.geomspace(0.25, 4, 97)  # diagonals
MAX_FOCAL_ERROR = 0.1


def triangulate(
    model: Essential, points0: np.ndarray, points1: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For pinhole pixels (N, 2): points (N, 3) in camera 0, reprojection errors, and parallax.

    The error is the mean over both images, in px. Parallax is the angle between the rays, in
    degrees. A point whose rays do not meet in front of both cameras is NaN, with its error.
    """
    if not len(points0):
        return np.zeros((0, 3)), np.zeros(0), np.zeros(0)
    K0, K1 = np.linalg.inv(model.right), np.linalg.inv(model.left.T)
    # The least move that puts each match on its epipolar lines, after which its rays meet.
    x0, x1 = homogeneous(points0), homogeneous(points1)
    lines0, lines1 = x1 @ model.matrix, x0 @ model.matrix.T
    step = (lines1 * x1).sum(1) / (
        np.square(lines0[:, :2]).sum(1) + np.square(lines1[:, :2]).sum(1) + 1e-300
    )
    x0[:, :2] -= step[:, None] * lines0[:, :2]
    x1[:, :2] -= step[:, None] * lines1[:, :2]
    rays0, rays1 = x0 @ model.right.T, x1 @ model.left
    turned = rays0 @ model.R.T
    normals = np.cross(turned, rays1)
    depths = (np.cross(rays1, model.t) * normals).sum(1) / (np.square(normals).sum(1) + 1e-300)
    points = rays0 * depths[:, None]
    points[(depths <= 0) | (points @ model.R[2] + model.t[2] <= 0)] = np.nan
    seen = (points @ K0.T, points0), ((points @ model.R.T + model.t) @ K1.T, points1)
    errors = np.mean([np.hypot(*(x[:, :2] / x[:, 2:] - pixels).T) for x, pixels in seen], axis=0)
    return (
        points,
        errors,
        np.degrees(np.arctan2(np.linalg.norm(normals, axis=1), (turned * rays1).sum(1))),
    )


def depth_zooms(problem: Problem, matches: Matches) -> np.ndarray:
    """(N,): how much larger each match's surroundings are in image 1, by their depths, or NaN."""
    zooms = np.full(len(matches), np.nan)
    ideal = problem.undistorted(matches)
    rows = np.flatnonzero(np.isfinite(ideal.points0 + ideal.points1).all(1))
    if not (problem.camera0 and problem.camera1 and len(rows) >= 2 * MIN_MATCHES):
        return zooms
    ideal, K0, K1 = ideal[rows], problem.camera0.K, problem.camera1.K
    if (model := ransac.guess_essential(ideal, K0, K1, problem.seed, 100)) is not None:
        points, _, parallax = triangulate(model, ideal.points0, ideal.points1)
        sound = (model.errors(ideal) < INLIER_SIGMAS) & (parallax > MIN_PARALLAX_DEG)
        ratios = points[:, 2] / (points @ model.R[2] + model.t[2])
        zooms[rows[sound]] = ratios[sound] * np.sqrt(np.linalg.det(K1) / np.linalg.det(K0))
    return zooms


def find_depth(
    fit: Fit, inliers: Matches, problem: Problem, exif: tuple[Camera | None, Camera | None]
) -> Depth:
    """Triangulate the `inliers` of an epipolar geometry, with the best focal lengths at hand."""
    ideal, model = problem.undistorted(inliers), fit.model
    given = problem.camera0, problem.camera1
    known = [camera or tagged for camera, tagged in zip(given, exif, strict=True)]
    sources = [
        "camera" if camera not in (None, tagged) else "exif"
        for camera, tagged in zip(given, exif, strict=True)
    ]
    K, estimated = _intrinsics(fit, known, (problem.size0, problem.size1))
    sources = [
        source if camera else estimated for source, camera in zip(sources, known, strict=True)
    ]
    if not isinstance(model, Essential):
        model = nearest_pose(model.matrix, K[0], K[1], ideal)
        # Guessed intrinsics leave errors of many deviations, which the loss would ignore.
        slack = max(1, float(np.median(model.errors(ideal).clip(max=1e3))))
        model = polish(
            model, replace(ideal, covariances=ideal.covariances * slack**2), rounds=3
        ).model
    points, errors, parallax = triangulate(model, ideal.points0, ideal.points1)
    return Depth(points, errors, parallax, K[0], K[1], model.R, model.t, sources[0], sources[1])


def nearest_pose(F: np.ndarray, K0: np.ndarray, K1: np.ndarray, matches: Matches) -> Essential:
    """Of the four poses of the essential matrix nearest to F, that with most matches in front."""
    first, second, t = cv2.decomposeEssentialMat(K1.T @ F @ K0)
    poses = [
        Essential.from_pose(R, sign * t.ravel(), K0, K1)
        for R in (first, second)
        for sign in (1, -1)
    ]
    few = matches[:: 1 + len(matches) // 40]
    return max(
        poses, key=lambda pose: np.isfinite(triangulate(pose, few.points0, few.points1)[1]).sum()
    )


def _centred(size: tuple[int, int], focals: np.ndarray) -> np.ndarray:
    """(N, 3, 3) intrinsics for (N,) focal lengths in diagonals."""
    K = np.tile(np.eye(3), (len(focals), 1, 1))
    K[:, 0, 0] = K[:, 1, 1] = focals * np.hypot(*size)
    K[:, :2, 2] = (np.array(size) - 1) / 2
    return K


def _intrinsics(fit: Fit, known: list[Camera | None], sizes: tuple) -> tuple[list[np.ndarray], str]:
    """Both K, and where those that were not `known` come from: F, or else an assumption."""

    def with_focals(*focals: np.ndarray) -> list[np.ndarray]:
        return [
            camera.K[None] if camera else _centred(size, f)
            for camera, size, f in zip(known, sizes, focals, strict=True)
        ]

    if all(known):
        return [K[0] for K in with_focals(FOCALS, FOCALS)], ""
    # F, and F off by a deviation or so along its least certain directions.
    variances, axes = np.linalg.eigh(fit.covariance)
    steps = (axes * np.sqrt(variances.clip(0, 1))).T[-2:]
    matrices = np.array([fit.model.matrix, *(fit.model.moved(2 * step).matrix for step in steps)])
    K0, K1 = with_focals(FOCALS, FOCALS)
    gaps = inequality(K1.swapaxes(1, 2) @ matrices[:, None] @ K0)
    best = gaps.argmin(1)
    far = np.abs(np.log(FOCALS / FOCALS[best[0]])) > 3 * MAX_FOCAL_ERROR
    steady = np.abs(np.log(FOCALS[best] / FOCALS[best[0]])).max() < MAX_FOCAL_ERROR
    if (
        steady
        and 0 < best[0] < len(FOCALS) - 1
        and gaps[0, far].min() > 2 * gaps[0, best[0]] + 0.002
    ):
        below, at, above = np.square(gaps[0, best[0] - 1 : best[0] + 2])
        focal = FOCALS[best[:1]] * (FOCALS[1] / FOCALS[0]) ** (
            (below - above) / (2 * (below + above - 2 * at))
        )
        return [K[0] for K in with_focals(focal, focal)], "F"
    if not any(known) and (apart := _two_focals(matrices, sizes)) is not None:
        return [K[0] for K in with_focals(*apart[:, None])], "F"
    return [K[0] for K in with_focals(*np.full((2, 1), USUAL_FOCAL))], "assumed"


def inequality(E: np.ndarray) -> np.ndarray:
    """Zero where the two singular values of rank-2 (..., 3, 3) matrices are equal, and up to 1."""
    gram = E @ E.swapaxes(-1, -2)
    return np.sqrt(
        np.maximum(
            2 * np.square(gram).sum((-1, -2)) / np.trace(gram, axis1=-2, axis2=-1) ** 2 - 1, 0
        )
    )


def _two_focals(matrices: np.ndarray, sizes: tuple) -> np.ndarray | None:
    """Bougnoux's focal lengths, in diagonals, if all of the `matrices` F agree on them."""
    K0, K1 = (_centred(size, np.ones(1))[0] for size in sizes)
    squares = []
    for F in K1.T @ matrices @ K0:
        for G in (F, F.T):
            across = np.cross([0, 0, 1], np.linalg.svd(G)[0][:, 2]) @ G
            squares.append(-across[2] * G[2, 2] / (across[:2] @ G[2, :2] + 1e-300))
    focals = np.sqrt(np.clip(squares, 1e-9, 1e9)).reshape(-1, 2)
    plausible = FOCALS[0] < focals.min() and focals.max() < FOCALS[-1]
    return (
        focals[0] if plausible and np.abs(focals / focals[0] - 1).max() < MAX_FOCAL_ERROR else None
    )
