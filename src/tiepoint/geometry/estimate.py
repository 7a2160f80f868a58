"""From matches to the geometry that they support, naming the cases that leave part of it open."""

from dataclasses import dataclass, replace

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.features import Matches
from tiepoint.core.prior import Prior
from tiepoint.core.transforms import scales, transform, turn
from tiepoint.geometry import ransac
from tiepoint.geometry.models import Essential, Fundamental, Model, Planar
from tiepoint.geometry.polish import INLIER_SIGMAS, Fit, polish

PLANAR_MODELS = ("similarity", "affine", "homography")
MODELS = ("auto", *PLANAR_MODELS, "fundamental", "essential")
MIN_MATCHES = 8
LENS_ERROR = 0.15  # px per 1,000 px of diagonal: what no model of an ideal camera explains
PLANE_TOLERANCE = 3.0  # real "planes" have relief, so their tolerance is this much wider
PLANE_ITERATIONS = 100  # enough to find a plane that dominates
AUTO_PLANAR_SHARE = 0.88
PLANAR_SHARE = 0.97
SAME_POSE_DEG = 5.0


@dataclass(frozen=True, eq=False)
class Problem:
    """What to estimate: one of MODELS, between images of these (width, height) sizes."""

    model: str
    size0: tuple[int, int]
    size1: tuple[int, int]
    camera0: Camera | None = None
    camera1: Camera | None = None
    seed: int = 0
    prior: Prior | None = None

    def undistorted(self, matches: Matches, tolerance: float = 1.0) -> Matches:
        """Matches as pinhole cameras would see them, with the error that no model explains."""
        zoom = float(np.median(scales(matches.affines))) if len(matches) else 1.0
        diagonal = min(np.hypot(*self.size1), np.hypot(*self.size0) * zoom)
        floor = tolerance * LENS_ERROR * max(1, zoom, diagonal / 1000)
        return replace(
            matches,
            points0=self.camera0.undistort(matches.points0) if self.camera0 else matches.points0,
            points1=self.camera1.undistort(matches.points1) if self.camera1 else matches.points1,
            covariances=matches.covariances + floor**2 * np.eye(2),
        )

    def weighed(self, matches: Matches, model: Model) -> Matches:
        """`undistorted`, with the tolerance that suits `model`."""
        return self.undistorted(matches, PLANE_TOLERANCE if isinstance(model, Planar) else 1)


@dataclass(frozen=True, eq=False)
class Geometry:
    """The chosen `fit`, and the `case`: general, planar, rotation or identical.

    `plane` is the homography where it explains the matches too. `lead` is how much more support the
    fit has than the best clearly different pose.
    """

    fit: Fit
    case: str
    plane: Planar | None = None
    lead: float = np.inf


def estimate(matches: Matches, problem: Problem, hint: Geometry | None = None) -> Geometry | None:
    """The best geometry for `matches`, or None. An earlier `hint` competes with fresh guesses."""
    if min(len(np.unique(p @ [1, 1j])) for p in (matches.points0, matches.points1)) < MIN_MATCHES:
        return None
    tight, loose = problem.undistorted(matches), problem.undistorted(matches, PLANE_TOLERANCE)
    earlier = hint.fit.model if hint else None
    if problem.model in PLANAR_MODELS:
        guess = ransac.guess_planar(problem.model, loose, problem.seed)
        fits = _ranked([guess, earlier], loose)
        return _on_plane(fits[0], loose, problem) if fits else None

    guess = ransac.guess_planar("homography", loose, problem.seed, PLANE_ITERATIONS)
    planes = _ranked([guess], loose, rounds=2)
    fits = _epipolar(tight, planes[0] if planes else None, problem, earlier)
    if planes and _explains(planes[0], fits, tight, problem):
        plane = polish(planes[0].model, loose)
        flat = _on_plane(plane, loose, problem)
        if flat.case == "planar" and fits and isinstance(fits[0].model, Essential):
            if _lead(fits) > 3 + 0.01 * fits[0].support:
                return Geometry(fits[0], "planar", plane.model, _lead(fits))
        elif flat.fit is plane and problem.model == "auto":
            return replace(flat, fit=_simplest(plane, loose, problem.seed))
        return flat
    return Geometry(fits[0], "general", lead=_lead(fits)) if fits else None


def _ranked(guesses: list, matches: Matches, rounds: int = 8) -> list[Fit]:
    """The guesses that have some support, polished, best first."""
    scored = [polish(guess, matches, rounds=0) for guess in guesses if guess is not None]
    scored.sort(key=lambda fit: -fit.support)
    fits: list[Fit] = []
    for fit in scored:
        hopeless = fit.support < 0.4 * scored[0].support
        if not hopeless and all(_differ(fit.model, other.model, 0.5) for other in fits):
            fits.append(polish(fit.model, matches, rounds))
    fits = [fit for fit in fits if fit.inliers.sum() >= MIN_MATCHES]
    return sorted(fits, key=lambda fit: -fit.support)


def _epipolar(
    matches: Matches, plane: Fit[Planar] | None, problem: Problem, earlier: Model | None
) -> list[Fit]:
    guesses: list = [earlier if isinstance(earlier, Fundamental) else None]
    if problem.camera0 and problem.camera1 and problem.model != "fundamental":
        K0, K1 = problem.camera0.K, problem.camera1.K
        guesses.append(ransac.guess_essential(matches, K0, K1, problem.seed))
        guesses += ransac.poses_of_plane(plane.model, K0, K1) if plane else []
    else:
        guesses.append(ransac.guess_fundamental(matches, problem.seed))
        if plane:
            guesses.append(
                ransac.guess_parallax(plane.model, matches[~plane.inliers], problem.seed)
            )
    return _ranked(guesses, matches)


def _differ(a: Model, b: Model, degrees: float) -> bool:
    """Whether two poses are further apart than this; other models always count as different."""
    if not (isinstance(a, Essential) and isinstance(b, Essential)):
        return True
    return min((np.trace(a.R.T @ b.R) - 1) / 2, a.t @ b.t) < np.cos(np.radians(degrees))


def _lead(fits: list[Fit]) -> float:
    best = fits[0]
    if not isinstance(best.model, Essential):
        return np.inf
    rivals = [fit.support for fit in fits[1:] if _differ(fit.model, best.model, SAME_POSE_DEG)]
    return best.support - max(rivals, default=0)


def _explains(plane: Fit[Planar], fits: list[Fit], tight: Matches, problem: Problem) -> bool:
    """Whether the homography leaves too little parallax for the epipolar geometry to rest on."""
    if not fits:
        return True
    inliers = fits[0].inliers
    chance = 2.0  # an epipole can always be put where two more matches fit
    if problem.model == "auto" and not isinstance(fits[0].model, Essential):
        share, on_plane = AUTO_PLANAR_SHARE, plane.inliers
        # Parallax runs along the epipolar lines. Scatter fits as often when turned across them.
        flat = transform(plane.model.matrix, tight.points0)
        across = replace(tight, points1=flat + (tight.points1 - flat) @ turn(np.pi / 2))
        chance += 1.5 * (~on_plane & (fits[0].model.errors(across) < INLIER_SIGMAS)).sum()
    else:
        share, on_plane = PLANAR_SHARE, plane.model.errors(tight) < 1.5 * INLIER_SIGMAS
    return bool((on_plane & inliers).sum() + chance >= share * inliers.sum())


def _on_plane(plane: Fit[Planar], loose: Matches, problem: Problem) -> Geometry:
    """Tell a still camera and one that only turned from a plane seen from two places."""
    on = loose[plane.inliers]
    moved = np.hypot(*(transform(plane.model.matrix, on.points0) - on.points0).T)
    same_lens = problem.camera0 == problem.camera1 or not (problem.camera0 and problem.camera1)
    case = "identical" if moved.max() < 0.15 and same_lens else "planar"
    if problem.camera0 and problem.camera1:
        turned = polish(ransac.guess_rotation(on, problem.camera0.K, problem.camera1.K), loose)
        if turned.support > 0.98 * plane.support - 1:
            fit = plane if problem.model in PLANAR_MODELS else turned
            return Geometry(fit, "rotation" if case == "planar" else case, turned.model)
    return Geometry(plane, case, plane.model)


def _simplest(homography: Fit[Planar], loose: Matches, seed: int) -> Fit[Planar]:
    """A similarity or an affine map, if it strays from the homography no more than noise would."""
    on = loose[homography.inliers]
    noise = np.mean(np.square(homography.errors[homography.inliers]))
    for name in ("similarity", "affine"):
        for fit in _ranked([ransac.guess_planar(name, on, seed, PLANE_ITERATIONS)], loose):
            if np.mean(np.square(fit.errors[homography.inliers])) < 1.1 * noise + 1e-4:
                return fit
    return homography
