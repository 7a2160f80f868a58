"""From tie points to the guide.

Where no epipolar geometry holds, the curves lead to the point at which the tie points' departures
from a smooth map aim, and bend as the tie points ask. That covers a 3D scene through an unknown
lens or a rolling shutter, and a bent sheet, where any direction will do.
"""

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.features import Matches
from tiepoint.core.transforms import homogeneous
from tiepoint.dense.guide import Guide
from tiepoint.dense.spline import Spline

NODES = 96  # of the lattice, along the longer side
MARGIN = 0.25  # of the longer side: how far the lattice reaches beyond image 0
STIFF = 200.0  # of the map along the curves, which must not follow single objects
LENS = 10.0  # of what is left of an epipolar geometry: the lens, and the error of F itself
SUPPLE = 2e-4  # of the bends without one
BENT_GAIN = 1.15  # how many times more tie points bent curves must explain than epipolar lines
SIGMA_FLOOR = 0.2  # px per 1,000 px of the longer side


def fit_guide(
    matches: Matches,
    trusted: np.ndarray,
    size: tuple[int, int],
    F: np.ndarray | None = None,
    H: np.ndarray | None = None,
    cameras: tuple[Camera | None, Camera | None] = (None, None),
    stiffness: float = STIFF,
) -> Guide:
    """The guide over an image 0 of (width, height), from `matches` that may hold outliers.

    The fit starts from those that are `trusted` (N,). F and H relate undistorted pixels. With
    less `stiffness`, the map follows the scene's surfaces along the curves.
    """
    step, origin = max(size) / NODES, -MARGIN * max(size)
    axes = [np.arange(origin, side - origin + step, step) for side in size]
    nodes = np.dstack(np.meshgrid(*axes))
    # Arrays hold the lattice's nodes, and then the tie points.
    ties = np.s_[nodes.size // 2 :]
    here = _undistorted(np.vstack([nodes.reshape(-1, 2), matches.points0]), cameras[0])
    seen = _undistorted(matches.points1, cameras[1])
    covariances = matches.covariances + (SIGMA_FLOOR * max(1, max(size) / 1000)) ** 2 * np.eye(2)
    spline = Spline(matches.points0, size, axes)
    flat = _flat_map(here, here[ties][trusted], seen[trusted], H)

    fitting = np.zeros(len(seen), bool)
    if F is not None:
        lines = _unit(homogeneous(here) @ F.T)
        errors, sigmas = _offsets(lines[ties], seen), _across(lines[ties], covariances)
        fitting, weights = np.abs(errors) < 3 * sigmas, _weights(errors, sigmas)
    rigid = F is not None
    if BENT_GAIN * fitting.mean() < 1:
        epipole, bent, bent_weights = _bend(spline, flat[ties], seen, covariances, trusted)
        if F is None or bent.sum() > BENT_GAIN * fitting.sum():
            rigid, fitting, weights = False, bent, bent_weights
    fitting = fitting if fitting.sum() >= 3 else trusted

    departures = seen - flat[ties]
    left = spline.residuals(departures, 1.0 * fitting, max(stiffness, 1))[0]
    there = flat + spline.fit(departures, fitting * _unless_far(left, fitting), stiffness)
    if rigid:
        there -= _offsets(lines, there)[:, None] * lines[:, :2]
    for _ in range(1 if rigid else 2):  # bending turns the lines a little
        lines = lines if rigid else _unit(np.cross(epipole, homogeneous(there)))
        off = ((seen - there[ties]) * lines[ties, :2]).sum(1, keepdims=True)
        there += spline.fit(off, weights, LENS if rigid else SUPPLE) * lines[:, :2]

    places, normals = (a[: ties.start, :2].reshape(nodes.shape) for a in (there, lines))
    u, c, speeds = _curves(places, normals, step)
    x, y = np.rint((matches.points0 - origin) / step).astype(int).T
    parallax = ((seen - there[ties]) * speeds[y, x]).sum(1) / (
        np.square(speeds[y, x]).sum(1) + 1e-9
    )
    low, high = np.percentile(parallax[fitting], [1, 99]).clip(-max(size) / 2, max(size) / 2)
    if cameras[1] is not None:
        places = cameras[1].distort(places.reshape(-1, 2)).reshape(nodes.shape)
    bends = np.zeros_like(c) if rigid and cameras[0] is None else c.clip(*[-1, 1] / np.max(size))
    lattice = np.dstack([np.nan_to_num(places, nan=-1e6).clip(-1e6, 1e6), u, bends])
    return Guide(lattice.astype(np.float32), origin, step, (low, high), rigid)


def _curves(places: np.ndarray, normals: np.ndarray, step: float) -> tuple[np.ndarray, ...]:
    """On the lattice: u, c, and the step in image 1 that u makes.

    A curve keeps to one line of image 1, so it runs across the gradient of the lines' offset.
    """
    down, across = np.gradient(places, step, axis=(0, 1))
    u = np.dstack([(down * normals).sum(2), -(across * normals).sum(2)])
    u /= np.hypot(u[..., :1], u[..., 1:]) + 1e-300
    turn_down, turn_across = np.gradient(u, step, axis=(0, 1))
    ux, uy = u[..., :1], u[..., 1:]
    return u, (turn_across * ux + turn_down * uy) / 2, across * ux + down * uy


def _bend(
    spline: Spline, flat: np.ndarray, seen: np.ndarray, covariances: np.ndarray, trusted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The homogeneous point at which parallax aims; which tie points fit curves to it; and their
    weights. A spline takes up the bends, so what it leaves of the departures is parallax."""
    weights = _unless_far(seen - flat, np.ones_like(trusted)) * np.where(trusted, 1, 0.5)
    centre, spread = seen.mean(0), seen.std() + 1
    ends = homogeneous((seen - centre) / spread)
    for slack in (3, 2, 1.5, 1, 0.5, 0.5):
        left, alone = spline.residuals(seen - flat, weights, SUPPLE)
        steps = np.cross(ends, np.pad(left, ((0, 0), (0, 1))))
        # The pull towards infinity settles what tie points without parallax leave open.
        pull = np.diag([0, 0, weights @ np.trace(covariances, axis1=1, axis2=2) / 2])
        x, y, w = np.linalg.eigh((steps.T * weights) @ steps + pull)[1][:, 0]
        epipole = np.array([*(spread * np.array([x, y]) + w * centre), w])
        lines = _unit(np.cross(epipole, homogeneous(seen)))
        errors, sigmas = alone * (lines[:, :2] * left).sum(1), _across(lines, covariances)
        weights = _weights(errors, sigmas + slack * np.median(np.abs(errors)))
    return epipole, np.abs(errors) < 3 * sigmas, weights


def _flat_map(
    points: np.ndarray, points0: np.ndarray, points1: np.ndarray, H: np.ndarray | None
) -> np.ndarray:
    """`points` under H, or else under the affine map that suits the tie points."""
    if H is None:
        return homogeneous(points) @ np.linalg.lstsq(homogeneous(points0), points1, rcond=None)[0]
    mapped = homogeneous(points) @ (H / np.median(homogeneous(points0) @ H[2])).T
    return mapped[:, :2] / mapped[:, 2:].clip(0.02)  # beyond the horizon is far outside


def _undistorted(points: np.ndarray, camera: Camera | None) -> np.ndarray:
    ideal = points if camera is None else camera.undistort(points)
    return np.where(np.isfinite(ideal), ideal, points)


def _unit(lines: np.ndarray) -> np.ndarray:
    return lines / (np.hypot(lines[:, :1], lines[:, 1:2]) + 1e-300)


def _offsets(lines: np.ndarray, points: np.ndarray) -> np.ndarray:
    return (lines[:, :2] * points).sum(1) + lines[:, 2]


def _across(lines: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """The deviation of each tie point across its line."""
    return np.sqrt(np.einsum("ni,nij,nj->n", lines[:, :2], covariances, lines[:, :2]) + 1e-6)


def _weights(errors: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """For least squares under a robust loss; about 1 for a precise inlier."""
    return (np.percentile(sigmas, 5) / sigmas / (1 + (errors / (2.5 * sigmas)) ** 2)) ** 2


def _unless_far(departures: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Weights that leave out only what departs far more than the `usual` tie points do."""
    lengths = np.hypot(*departures.T)
    return _weights(lengths, np.full(len(lengths), 1.6 * np.median(lengths[usual]) + 1))
