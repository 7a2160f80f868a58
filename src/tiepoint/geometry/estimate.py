"""From matches to the geometry that they support, naming the cases that leave part of it open."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tiepoint.core.camera import Camera
from tiepoint.core.features import Matches
from tiepoint.core.prior import Prior
from tiepoint.core.transforms import transform, turn
from tiepoint.geometry import ransac
from tiepoint.geometry.models import Essential, Fundamental, Model, Planar
from tiepoint.geometry.ordering import in_order
from tiepoint.geometry.polish import INLIER_SIGMAS, Fit, polish
from tiepoint.geometry.rivals import (
    SAME_POSE_DEG,
    Contest,
    cells_of,
    conformity,
    contest,
    is_rival,
    place_weights,
    pose_gap,
    turn_gap,
    typical_zoom,
)

PLANAR_MODELS = ("similarity", "affine", "homography")
MODELS = ("auto", *PLANAR_MODELS, "fundamental", "essential")
MIN_MATCHES = 8
LENS_ERROR = 0.15  # px per 1,000 px of diagonal: what no model of an ideal camera explains
PLANE_TOLERANCE = 3.0  # real "planes" have relief, so their tolerance is this much wider
PLANE_ITERATIONS = 100  # enough to find a plane that dominates
AUTO_PLANAR_SHARE = 0.88
PLANAR_SHARE = 0.97
TINY_BASELINE_DEG = 4.0  # the angle that it spans, seen from the scene
# With such a baseline and so little parallax, the direction of motion is given only if the matches
# are this much more precise, and fix it within a standard error of so many degrees.
SMALL_PARALLAX_DEG, PARALLAX_PER_SCATTER, MAX_DIRECTION_DEG = 0.65, 18.0, 5.0
NEAREST_SHARE, NEAREST_RATIO = (
    0.92,
    2.5,
)  # a quantile of parallax; its usual ratio to the median
RIVALS = 2
ORDERLY_SHARE = 0.97
ITERATIONS = 400
EXPLAINED_WEIGHT = 0.15
UNDISPUTED_SHARE = 0.8  # of the matches' weight: what is left could not carry another geometry
AMPLE_SUPPORT = 40.0  # with less, several geometries may fit the very same matches
PLANAR_MARGIN = 1.0  # standard deviations by which one of a plane's two poses must win


@dataclass(frozen=True, eq=False)
class Problem:
    """What to estimate: one of MODELS, between images of these (width, height) sizes.

    flat: whether `auto` may choose only among the planar models.
    """

    model: str
    size0: tuple[int, int]
    size1: tuple[int, int]
    camera0: Camera | None = None
    camera1: Camera | None = None
    seed: int = 0
    prior: Prior | None = None
    flat: bool = False

    def undistorted(self, matches: Matches, tolerance: float = 1.0) -> Matches:
        """Matches as pinhole cameras would see them, with the error that no model explains."""
        zoom = typical_zoom(matches)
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
    """The chosen `fit`, and the `case`: general, planar, rotation, identical or deformed.

    plane: the homography, where it explains the matches too.
    rivals: other answers of the same kind, the closest first; `contest` is against that one.
    direction_known: false for a pose whose baseline is too short to tell where the camera went.
    """

    fit: Fit
    case: str
    plane: Planar | None = None
    rivals: tuple[Fit, ...] = ()
    contest: Contest = field(default_factory=Contest)
    direction_known: bool = True


def estimate(matches: Matches, problem: Problem, hint: Geometry | None = None) -> Geometry | None:
    """The best geometry for `matches`, or None. An earlier `hint` competes with fresh guesses."""
    if min(len(np.unique(p @ [1, 1j])) for p in (matches.points0, matches.points1)) < MIN_MATCHES:
        return None
    cells = cells_of(matches, problem.size0, problem.size1)
    tight, loose = (
        replace(
            problem.undistorted(matches, tolerance), reliabilities=place_weights(matches, cells)
        )
        for tolerance in (1, PLANE_TOLERANCE)
    )
    places = cells_of(matches, problem.size0, problem.size1, 1.5)[0]
    earlier = [fit.model for fit in (hint.fit, *hint.rivals)] if hint else []
    if problem.model in PLANAR_MODELS or problem.flat:
        name = "homography" if problem.flat else problem.model
        if not (planes := _planes(name, loose, problem.seed, earlier, ransac.MAX_ITERATIONS)):
            return None
        flat = _contested(_on_plane(planes[0], loose, problem), planes, places)
        return (
            replace(flat, fit=_simplest(planes[0], loose, problem.seed)) if problem.flat else flat
        )

    planes = _ranked([_guess_planar("homography", loose, problem.seed)], loose, rounds=2)
    fits = _epipolar(tight, planes[0] if planes else None, problem, earlier)
    general = _contested(Geometry(fits[0], "general"), fits, places) if fits else None
    if (
        general
        and isinstance(general.fit.model, Essential)
        and _too_little_parallax(general.fit, tight)
    ):
        turned = [fit for fit in fits if turn_gap(fit.model, fits[0].model) > SAME_POSE_DEG]
        unmoved = Geometry(fits[0], "general", direction_known=False)
        general = _contested(unmoved, [fits[0], *turned], places)
    if not (planes and _explains(planes[0], fits, tight, problem, places)):
        return general
    earlier = [model for model in earlier if model.name == "homography"]
    planes = _planes("homography", loose, problem.seed, [planes[0].model, *earlier], 0) or planes
    flat = _contested(_on_plane(planes[0], loose, problem), planes, places)
    if flat.case == "planar" and general and isinstance(general.fit.model, Essential):
        if general.contest.margin > PLANAR_MARGIN:
            return replace(general, case="planar", plane=planes[0].model)
    elif flat.fit is planes[0] and problem.model == "auto":
        return replace(flat, fit=_simplest(planes[0], loose, problem.seed))
    return flat


def _too_little_parallax(fit: Fit[Essential], matches: Matches) -> bool:
    """Whether the baseline is tiny, and what is left after the best rotation could as well come
    from the camera's faults."""
    if fit.support < AMPLE_SUPPORT / 2:  # a few matches in one spot fit a rotation from anywhere
        return False
    kept = matches[fit.inliers & (fit.weights >= np.median(fit.weights[fit.inliers]))]
    K0, K1 = np.linalg.inv(fit.model.right), np.linalg.inv(fit.model.left.T)
    unturned, left = (
        np.hypot(*(transform(H, kept.points0) - kept.points1).T)
        for H in (K1 @ fit.model.R @ fit.model.right, ransac.guess_rotation(kept, K0, K1).matrix)
    )
    # A few near things before a distant background tell the direction well enough.
    parallax = max(np.median(left), np.quantile(left, NEAREST_SHARE) / NEAREST_RATIO)
    baseline_deg, parallax_deg = np.degrees([np.median(unturned), parallax]) / K1[0, 0]
    if baseline_deg >= TINY_BASELINE_DEG or parallax_deg >= SMALL_PARALLAX_DEG:
        return False
    scatter = np.sqrt(np.mean(np.square(fit.model.errors(kept) * kept.sigmas)))
    unsure = np.linalg.eigvalsh(fit.covariance[3:, 3:])[-1] > np.radians(MAX_DIRECTION_DEG) ** 2
    return bool(unsure or parallax < PARALLAX_PER_SCATTER * scatter)


def _contested(geometry: Geometry, fits: list[Fit], places: np.ndarray) -> Geometry:
    """`geometry`, which rests on the first of `fits`, with the others that are rivals of that."""
    contests = [(contest(fits[0], fit, places), fit) for fit in fits[1:] if is_rival(fit, fits[0])]
    contests.sort(key=lambda found: found[0].margin)
    rivals = tuple(fit for _, fit in contests[:RIVALS])
    return replace(geometry, rivals=rivals, contest=contests[0][0]) if contests else geometry


def _ranked(guesses: list, matches: Matches, rounds: int = 8) -> list[Fit]:
    """The guesses that have some support, polished, best first."""
    scored = [polish(guess, matches, rounds=0) for guess in guesses if guess is not None]
    scored.sort(key=lambda fit: -fit.support)
    fits: list[Fit] = []
    for fit in scored:
        hopeless = fit.support < 0.4 * scored[0].support
        if not hopeless and all(pose_gap(fit.model, other.model) > 1 for other in fits):
            fit = polish(fit.model, matches, rounds)
            fits.append(_ordered(fit, matches) if fit.model.name == "fundamental" else fit)
    fits = [
        replace(fit, weights=fit.weights * conformity(fit.model, matches))
        for fit in fits
        if fit.inliers.sum() >= MIN_MATCHES
    ]
    return sorted(fits, key=lambda fit: -fit.support)


def _ordered(fit: Fit, matches: Matches) -> Fit:
    """An F, polished again without the inliers that are out of order, if those matter.

    A pose needs no such help: it puts most of them behind a camera.
    """
    for _ in range(2):
        kept = matches.reliabilities * in_order(matches, matches.reliabilities * fit.inliers)
        if kept @ fit.inliers >= ORDERLY_SHARE * (fit.weights @ fit.inliers):
            break
        fit = polish(fit.model, replace(matches, reliabilities=kept))
    return fit


def _undisputed(fit: Fit, matches: Matches) -> bool:
    return bool(
        fit.inliers @ matches.reliabilities > UNDISPUTED_SHARE * matches.reliabilities.sum()
    )


def _guess_planar(
    name: str, matches: Matches, seed: int, iterations: int = PLANE_ITERATIONS
) -> Planar | None:
    return ransac.guess_planar(name, matches, seed, iterations, matches.reliabilities)


def _planes(name: str, loose: Matches, seed: int, earlier: list, iterations: int) -> list[Fit]:
    """The best planar map, and then the best for what that and each further one leave."""
    guesses = [*earlier, _guess_planar(name, loose, seed, iterations) if iterations else None]
    fits = _ranked(guesses, loose)
    if not fits or _undisputed(fits[0], loose):
        return fits
    explained = fits[0].errors < 2 * INLIER_SIGMAS
    for _ in range(RIVALS):
        guess = _guess_planar(name, loose[~explained], seed, 3 * PLANE_ITERATIONS)
        for fit in _ranked([guess], loose, rounds=4):
            fits.append(fit)
            explained = explained | (fit.errors < 2 * INLIER_SIGMAS)
    return sorted(fits, key=lambda fit: -fit.support)


def _epipolar(
    matches: Matches, plane: Fit[Planar] | None, problem: Problem, earlier: list[Model]
) -> list[Fit]:
    """Poses, or F without cameras, best first. Rivals are sought unless the best leaves no room."""
    guesses: list = [model for model in earlier if isinstance(model, Fundamental)]
    seed, weights = problem.seed, matches.reliabilities
    if problem.camera0 and problem.camera1 and problem.model != "fundamental":
        K0, K1 = problem.camera0.K, problem.camera1.K
        draw: Callable = partial(ransac.guess_essentials, matches, K0, K1, seed, weights=weights)
        guesses += ransac.poses_of_plane(plane.model, K0, K1) if plane else []
    else:
        draw = partial(ransac.guess_fundamentals, matches, seed, weights=weights)
        if plane:
            off_plane = ~plane.inliers & (weights >= 0.2 * weights.max())
            guesses.append(ransac.guess_parallax(plane.model, matches[off_plane], seed))
    fits = _ranked([*guesses, *draw(1, ITERATIONS)], matches)
    if not fits or (_undisputed(fits[0], matches) and fits[0].support > AMPLE_SUPPORT):
        return fits
    # Rivals share some inliers, so those are only made less likely to be drawn.
    rest = weights * np.where(fits[0].inliers, EXPLAINED_WEIGHT, 1)
    fits += _ranked(draw(1, ITERATIONS, weights=rest), matches)
    return sorted(fits, key=lambda fit: -fit.support)


def _explains(
    plane: Fit[Planar], fits: list[Fit], tight: Matches, problem: Problem, places: np.ndarray
) -> bool:
    """Whether the homography leaves too little parallax for the epipolar geometry to rest on."""
    if not fits:
        return True
    weights = tight.reliabilities
    chance = 2 * weights.max()  # an epipole can always be put where two more matches fit
    if problem.model == "auto" and not isinstance(fits[0].model, Essential):
        share, on_plane = AUTO_PLANAR_SHARE, plane.inliers
        # Parallax runs along the epipolar lines. Scatter fits as often when turned across them.
        flat = transform(plane.model.matrix, tight.points0)
        across = replace(tight, points1=flat + (tight.points1 - flat) @ turn(np.pi / 2))
        chance += 1.5 * weights @ (~on_plane & (fits[0].model.errors(across) < INLIER_SIGMAS))
    else:
        share, on_plane = PLANAR_SHARE, plane.model.errors(tight) < 1.5 * INLIER_SIGMAS
    # A place that has a good partner on the plane needs no other, far along its epipolar line.
    partnered = np.bincount(places, weights * on_plane)[places] > 0.5 * weights
    on_plane = on_plane | (partnered & (plane.errors > 5 * INLIER_SIGMAS))
    inliers = weights * fits[0].inliers
    return bool(inliers @ on_plane + chance >= share * inliers.sum())


def _on_plane(plane: Fit[Planar], loose: Matches, problem: Problem) -> Geometry:
    """Tell a still camera and one that only turned from a plane seen from two places."""
    on = loose[plane.inliers]
    moved = np.hypot(*(transform(plane.model.matrix, on.points0) - on.points0).T)
    same_lens = problem.camera0 == problem.camera1 or not (problem.camera0 and problem.camera1)
    case = "identical" if moved.max() < 0.15 and same_lens else "planar"
    if problem.camera0 and problem.camera1:
        turned = polish(ransac.guess_rotation(on, problem.camera0.K, problem.camera1.K), loose)
        if turned.support > 0.98 * plane.support - plane.weights.max():
            fit = plane if problem.model in PLANAR_MODELS else turned
            return Geometry(fit, "rotation" if case == "planar" else case, turned.model)
    return Geometry(plane, case, plane.model)


def _simplest(homography: Fit[Planar], loose: Matches, seed: int) -> Fit[Planar]:
    """A similarity or an affine map, if it strays from the homography no more than noise would."""
    on = loose[homography.inliers]
    noise = np.mean(np.square(homography.errors[homography.inliers]))
    for name in ("similarity", "affine"):
        for fit in _ranked([_guess_planar(name, on, seed)], loose):
            if np.mean(np.square(fit.errors[homography.inliers])) < 1.1 * noise + 1e-4:
                return fit
    return homography
