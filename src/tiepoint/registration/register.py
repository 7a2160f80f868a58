"""`register`: match on overviews, refine in tiles, choose a warp, and write."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from tiepoint.core.atomic import check_target
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.features import Matches
from tiepoint.core.image import ImageLike
from tiepoint.core.options import FilePath, PairOptions, takes_options
from tiepoint.core.prior import Prior
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import corners, determinants, scales, transform
from tiepoint.geometry.estimate import MIN_MATCHES
from tiepoint.io.gdal import bounded_cache
from tiepoint.io.images import open_raster
from tiepoint.io.write import SUFFIXES, Progress, check_format, is_picture, write_image
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.plan import Plan, plan_search
from tiepoint.pipeline.prepare import prepare
from tiepoint.registration import placing
from tiepoint.registration.fit import Rough, fit_warp
from tiepoint.registration.grid import fit_affine, georeferenced_guess, lattice, same_ground
from tiepoint.registration.quality import Scenery
from tiepoint.registration.resample import choose_method, one_page
from tiepoint.registration.result import Registration
from tiepoint.registration.shifts import (
    Reader,
    find_shift,
    overlap_box,
    refine_pixels,
    search_factor,
)
from tiepoint.registration.tiles import Look
from tiepoint.registration.warp import MODELS, Warp, curved
from tiepoint.registration.windows import Cutout, Source

AUTO_MODELS = ("translation", "similarity", "affine", "homography", "local", "dense")
OVERVIEW_AREA = 2_500_000
GUESS_MARGIN = 0.3  # of the overlap's side: how far the georeferencing may be off and still help
# Two sensors share little of their detail. Their peak must then lead by far, and blocks must agree
# over much of the overlap, as they would not on a shared frame or stamp.
FAINT_LEAD, FAINT_SHARE = 3, 0.25


@takes_options
def register(
    fixed: ImageLike,
    moving: ImageLike,
    out: FilePath | None = None,
    *,
    model: str = "auto",
    write: str = "resampled",
    resampling: str = "auto",
    extent: str = "fixed",
    resolution: str = "fixed",
    force: bool = False,
    mask0: ImageLike | None = None,
    mask1: ImageLike | None = None,
    band0: int | None = None,
    band1: int | None = None,
    page0: int | None = None,
    page1: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[PairOptions],
) -> Registration:
    """Find the warp that aligns `moving` to `fixed` and, if there is one, write it to `out`.

    Args:
        fixed, moving: Paths, PIL images or H×W[×C] arrays. Georeferencing is a first guess.
        out: A .tif, .png or .jpg file. It keeps the moving image's planes, bands and metadata.
        model: translation, rigid, similarity, affine, homography, local, dense, or auto for
            the simplest that held-out tie points support.
        write: resampled, on the fixed grid; or the pixels untouched, with a corrected geotransform
            or with gcps (ground control points).
        resampling: nearest, linear, cubic, lanczos, or auto: linear, and nearest for a palette.
        extent: What `out` covers: the fixed image, or the union of both.
        resolution: Whose pixel size `out` has: the fixed image's, or the moving image's.
        force: Whether to replace an existing `out`. An input is never replaced.
        progress: Called with the share of `out` that is written.

    The other options are those of `match`, with 0 for the fixed image and 1 for the moving one.
    No match is a `Registration` whose `ok` is false. Bad input raises `InputError`.
    """
    check_choice("model", model, ("auto", *MODELS))
    placing.check_options(write, extent, resolution)
    plan = plan_search(**options).without_files()
    models: Sequence[str] = AUTO_MODELS if model == "auto" else [model]
    if write == "geotransform":
        models = [name for name in models if name in placing.AFFINE_MODELS]
        if not models:
            raise InputError(f"a geotransform cannot hold the model {model}: write gcps")
    if out is not None:
        check_target(out, SUFFIXES, (fixed, moving, mask0, mask1), force)
    with (
        bounded_cache(),
        open_raster(fixed, "fixed image", page0) as a,
        open_raster(moving, "moving image", page1) as b,
    ):
        placing.check_mapped(a.grid, write)
        choose_method(resampling, b)
        # The page is the one to match on. Its whole stack is written, wherever that can be held.
        alone = page1 is not None and out is not None and is_picture(out)
        if out is not None:
            check_format(out, one_page(b) if alone else b.content, a.grid)
        found = _find(Source(a, band0, mask0), Source(b, band1, mask1), models, plan)
        if found and out is not None:
            whole = b if alone else replace(b, page=None)
            write_image(out, found.output(whole, write, resampling, extent, resolution), progress)
    return found


def _overviews(fixed: Source, moving: Source) -> Iterator[tuple[Cutout, Cutout, np.ndarray | None]]:
    """Pairs to try, each with the affine map that georeferencing gives, if it rests on that."""
    guess = georeferenced_guess(fixed.raster.grid, moving.raster.grid)
    if guess is not None:
        whole, theirs = corners(fixed.size), transform(np.linalg.inv(guess), corners(moving.size))
        low, high = np.maximum(whole[0], theirs.min(0)), np.minimum(whole[2], theirs.max(0))
        if (high > low).all():
            region = low + (corners((1, 1)) + 0.5) * (high - low)
            region += 2 * GUESS_MARGIN * (region - region.mean(0))
            views = (fixed, region), (moving, transform(guess, region))
            first, second = parallel_map(lambda v: v[0].overview(OVERVIEW_AREA, v[1]), views)
            if first and second:
                # Undo what the search would not find: a mirrored grid, or oblong pixels.
                linear = np.linalg.inv(guess[:2, :2])
                if np.linalg.det(linear) < 0 or np.linalg.cond(linear) > 1.1:
                    second = second.straightened(linear / scales(linear @ second.to_raster[:2, :2]))
                yield first, second, guess
    first, second = parallel_map(lambda source: source.overview(OVERVIEW_AREA), (fixed, moving))
    assert first is not None
    assert second is not None
    yield first, second, None


def _find(fixed: Source, moving: Source, models: Sequence[str], plan: Plan) -> Registration:
    found = Registration(False, "", 0.0, fixed.raster.grid, moving.raster.grid)
    # With a prior, the pixels alone can place a simple model. It is quicker where that was asked
    # for, and otherwise a last resort, for which georeferencing is prior enough.
    simple = len(models) == 1 and models[0] in placing.AFFINE_MODELS
    for way in (_by_pixels, _by_search) if simple and plan.prior else (_by_search, _by_pixels):
        for verdict, rough in way(found, fixed, moving, models, plan):
            found = fit_warp(verdict, fixed, moving, rough, models, plan) if rough else verdict
            if found:
                return found
    return found


def _by_pixels(
    found: Registration, fixed: Source, moving: Source, models: Sequence[str], plan: Plan
) -> Iterator[tuple[Registration, Rough | None]]:
    """What correlation gives near the prior, or else the georeferencing, if it is clear."""
    prior, guess = plan.prior, georeferenced_guess(found.fixed, found.moving)
    if prior is None and guess is not None:
        prior = Prior(guess, GUESS_MARGIN * min(moving.size))
    if prior is None or plan.members:
        return
    first, second, H, bound = Reader(fixed), Reader(moving), prior.H, prior.max_shift
    box = overlap_box(fixed.size, moving.size, H, min(bound, 0.1 * min(moving.size)))
    if box is None:
        return
    factor = search_factor(box)
    shifted = find_shift(first, second, H, bound, factor)
    if shifted is None or (peak := shifted[1]).confidence < plan.options["min_confidence"]:
        return
    if not (peak.clear or peak.lead > FAINT_LEAD):
        return
    model = models[0] if len(models) == 1 else "affine"
    aligned = refine_pixels(first, second, shifted[0], model, factor)
    if aligned is None or len(matches := aligned.matches()) < MIN_MATCHES:
        return
    if prior.admits(matches).mean() > 0.5 and (peak.clear or aligned.agreeing.mean() > FAINT_SHARE):
        regions = box, transform(aligned.H, box)
        cuts = [s.overview(OVERVIEW_AREA, r) for s, r in zip((fixed, moving), regions, strict=True)]
        assert cuts[0] is not None
        assert cuts[1] is not None
        images = parallel_map(prepare, (cuts[0].image, cuts[1].image))
        look = Look(max(image.noise_sigma for image in images), clean=False)
        scenery = Scenery.of(images, (cuts[0].to_raster, cuts[1].to_raster), matches)
        rough = Rough(matches, _base(guess, matches, found), 1.0, look, scenery)
        yield replace(found, confidence=peak.confidence), rough


def _by_search(
    found: Registration, fixed: Source, moving: Source, models: Sequence[str], plan: Plan
) -> Iterator[tuple[Registration, Rough | None]]:
    """The search's verdict on each pair of overviews, with what it found if that is a match."""
    for cut0, cut1, guess in _overviews(fixed, moving):
        verdict, rough = _searched(found, cut0, cut1, guess, plan)
        # Mirror images can pass for two views of a 3D scene, whose tie points no warp fits.
        doubtful = rough and rough.relief and plan.prior is None
        if rough and doubtful and _turned_over(rough.matches):
            verdict, rough = replace(verdict, reason="the tie points lie as in a mirror"), None
        yield verdict, rough
        if doubtful:
            verdict, rough = _searched(found, cut0, cut1.mirrored(), guess, plan)
            if rough:
                yield verdict, rough


def _turned_over(matches: Matches) -> bool:
    """Whether the matches' layout is mirrored where their patches are not, or the reverse."""
    layout = determinants(fit_affine(matches.points0, matches.points1))
    return bool(layout * np.median(determinants(matches.affines)) < 0)


def _searched(
    found: Registration, cut0: Cutout, cut1: Cutout, guess: np.ndarray | None, plan: Plan
) -> tuple[Registration, Rough | None]:
    images = parallel_map(prepare, (cut0.image, cut1.image))
    to_rasters = cut0.to_raster, cut1.to_raster
    prior = plan.prior and plan.prior.transformed(*map(np.linalg.inv, to_rasters))
    alignment = replace(plan, prior=prior).search(images[0], images[1])
    result, context = conclude(alignment, triangulate=False), alignment.context
    verdict = replace(found, reason=result.reason, confidence=result.confidence)
    if not result.ok:
        return verdict, None
    every = alignment.matches.transformed(*to_rasters)
    matches, outliers = every[alignment.inliers], every[~alignment.inliers]
    won = zip(context.images, images, strict=True)
    clean = not any(used is not image and used is image.uncleaned() for used, image in won)
    filtered = clean and any(image.noise.kind in ("saltpepper", "stripes") for image in images)
    look = Look(context.noise_sigma, context.inverted, clean, filtered)
    shown = images if clean else [image.uncleaned() for image in images]
    scenery = Scenery.of(shown, to_rasters, matches)
    pixel, base = float(scales(cut1.to_raster[:2, :2])), _base(guess, matches, found)
    return verdict, Rough(matches, base, pixel, look, scenery, outliers, result.F is not None)


def _base(guess: np.ndarray | None, matches: Matches, found: Registration) -> Warp:
    """What goes without saying, and a model only corrects: georeferencing, and a mirror's flip."""
    size, seen = found.fixed.size, np.median(matches.affines, axis=0)
    base = Warp("affine", np.eye(3), size)
    if guess is not None:
        plain = np.linalg.cond(guess[:2, :2]) < 1.01 and determinants(guess) > 0
        # Only a claimed scale that is true is taken.
        if not plain or abs(scales(guess[:2, :2]) / np.median(scales(matches.affines)) - 1) < 0.1:
            theirs = transform(np.linalg.inv(guess), corners(found.moving.size))
            low, high = np.clip([theirs.min(0), theirs.max(0)], 0, np.subtract(size, 1))
            points = low + lattice((2, 2), 16) * (high - low)
            base = curved(guess, size, points, same_ground(points, found.fixed, found.moving))
    if determinants(left := np.linalg.solve(base.H[:2, :2], seen)) < 0:
        flip = [-1, 1, 1] if left[0, 0] < left[1, 1] else [1, -1, 1]
        return Warp("affine", base.H * flip, size)
    return base
