"""Linking two of the images: by their pixels, or by the search that `match` runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tiepoint.alignment.camera import falloff, specks
from tiepoint.alignment.inputs import Member, of_usual_size
from tiepoint.alignment.solve import Link, Solution
from tiepoint.core.features import Matches
from tiepoint.core.prior import Prior
from tiepoint.core.transforms import affine, corners, transform
from tiepoint.geometry.polish import agreement
from tiepoint.io.decoded import both_valid
from tiepoint.pipeline.plan import Plan
from tiepoint.pipeline.policy import PRESETS
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.registration.direct import Direct
from tiepoint.registration.fit import MAX_MISS_SHARE
from tiepoint.registration.grid import lattice, within
from tiepoint.registration.shifts import WHOLE_AREA, find_shift, overlap_box, refine_pixels
from tiepoint.registration.warp import Warp, fit_global

OVERVIEW_AREA = 1_500_000
FLOOR = 0.01  # px: no link is trusted beyond this
MIN_PATCHES, MAX_POINTS = 30, 300
MIN_CORRELATION = 0.8
# Patches cover the overlap after the search, so it may begin and end as the fast one does.
_FAST, _DEFAULT = PRESETS["fast"], PRESETS["default"]
LOCATING = replace(
    _FAST, steps=(*_FAST.steps[:2], *_DEFAULT.steps[1:]), stops=(*_FAST.stops, *_DEFAULT.stops)
)
UNMIRRORED = ("translation", "homography", "rotation")  # others let a section lie face down
STILL = 3  # px: tie points that move less are on the camera's own dust
FAINT = 0.04  # of the variance of the images that have most detail: less than this is bare glass
MIN_SLOPE = 0.002  # of the light, a px: vignetting that is less steep moves no detail
DUST_FRAMES, DUST_FACTOR = 9, 3  # in which dust is looked for; and the pixels to a sample there
UNIQUE = 5  # the lead of a shift that, near a known position, has no rival at all
ALIKE = 0.7  # of the detail: an overlap that explains this much, at many shifts, is a pattern


@dataclass(eq=False)
class Linker:
    """Links pairs of `members` under a `model`, and keeps what came of it.

    `links` and the reasons of `failures` are by pair. `factor` is the pixels to a sample at which
    shifts are looked for. `moved` rules out that two images lie exactly on each other.
    """

    members: Sequence[Member]
    model: str
    plan: Plan
    factor: int = 1
    moved: bool = False
    links: dict[tuple[int, int], Link] = field(default_factory=dict)
    failures: dict[tuple[int, int], str] = field(default_factory=dict)

    @property
    def pair_model(self) -> str:
        """What relates two images: a turning camera's are related by a homography."""
        return "homography" if self.model == "rotation" else self.model

    def by_shift(
        self, a: int, b: int, H: np.ndarray, bound: float, coarser: int = 1
    ) -> Link | None:
        """By the shift within `bound` px of `H` at which the two correlate."""
        first, second, factor = self.members[a], self.members[b], coarser * self.factor
        found = find_shift(first, second, H, bound, factor, self.moved)
        if found and found[1].clear and found[1].confidence >= self.plan.options["min_confidence"]:
            unique = found[1].lead > UNIQUE and bound < max(first.size) / 4
            if link := self.by_pixels(a, b, found[0], factor, unique):
                return link
        elif found and found[1].explained > ALIKE:
            self.failures[a, b] = "ambiguous"
        self.failures.setdefault((a, b), "different")
        return None

    def by_pixels(
        self, a: int, b: int, H: np.ndarray, factor: int = 1, unique: bool = False
    ) -> Link | None:
        """By refining `H`, which is good to about `factor` px."""
        first, second, quick = self.members[a], self.members[b], self.model == "translation"
        found = refine_pixels(first, second, H, self.pair_model, factor, unique=unique, quick=quick)
        return None if found is None else _from_blocks(a, b, found)

    def by_features(self, a: int, b: int, H: np.ndarray | None, bound: float) -> Link | None:
        """By the search of `match`, within `bound` px of `H` if that is given."""
        (first, to_first), (second, to_second) = self.prepared(a), self.prepared(b)
        to_overviews = np.linalg.inv(to_first), np.linalg.inv(to_second)
        prior = None if H is None else Prior(H, bound).transformed(*to_overviews)
        model = "homography" if self.pair_model == "homography" else "auto"
        preset = self.plan.preset
        if model == "homography" and self.plan.options["preset"] == "default":
            preset = LOCATING
        alignment = replace(self.plan, preset=preset, prior=prior).search(first, second, model)
        mirrored = alignment.context.mirrored
        if not alignment.accepted or (mirrored and H is None and self.model in UNMIRRORED):
            self.failures.setdefault((a, b), "different")
            return None
        matches = alignment.matches[alignment.inliers].transformed(to_first, to_second)
        if H is None:
            H = np.diag([-1.0 if mirrored else 1, 1, 1])
        link = self._fitted(a, b, matches, H)
        if link and link.method == "features" and model == "homography":
            return self.by_patches(a, b, link.H, 2 * link.scatter) or link
        return link

    def by_patches(self, a: int, b: int, H: np.ndarray, doubt: float) -> Link | None:
        """By a lattice of patches over the overlap, from an `H` that is good to `doubt` px."""
        (first, to_first), (second, to_second) = self.prepared(a), self.prepared(b)
        local = Warp("homography", np.linalg.solve(to_second, H @ to_first), first.size)
        points = lattice(first.size, 40)
        points = np.rint(points[within(local(points), second.size)])
        points = points[np.linspace(0, len(points) - 1, min(len(points), MAX_POINTS)).astype(int)]
        if len(points) < MIN_PATCHES:
            return None
        ones, variance = np.ones(len(points)), max(doubt / to_second[0, 0], 1) ** 2
        covariances = variance * ones[:, None, None] * np.eye(2)
        guesses = Matches(points, local(points), ones, local.slopes(points), covariances, 0 * ones)
        found = self.plan.context(first, second).refine(guesses)
        found = found[found.correlations > MIN_CORRELATION]
        if len(found) < max(MIN_PATCHES, len(points) / 4):
            return None
        return self._fitted(a, b, found.transformed(to_first, to_second), H)

    def _fitted(self, a: int, b: int, matches: Matches, start: np.ndarray) -> Link | None:
        """By the model that, after the 3×3 map `start`, fits these matches."""
        base = np.eye(3) if self.pair_model == "homography" else start
        H = None
        pixel, size = self.prepared(b)[1][0, 0], self.members[a].size
        fitted = fit_global(self.pair_model, matches, Warp("affine", base, size), self.plan.seed)
        misses = np.full(len(matches), np.inf)
        if fitted is not None:
            H = base @ fitted.matrix
            H = H / (matches.points0.mean(0) @ H[2, :2] + H[2, 2])
            misses = np.hypot(*(transform(H, matches.points0) - matches.points1).T)
        scatter = float(np.median(misses))
        diagonal = np.hypot(*np.ptp(matches.points1, axis=0))
        if H is None or not scatter <= max(MAX_MISS_SHARE * diagonal, pixel):
            self.failures[a, b] = "model"
            return None
        if self.moved and np.median(np.hypot(*(matches.points1 - matches.points0).T)) < STILL:
            self.failures[a, b] = "different"
            return None
        spread = np.hypot(matches.sigmas, scatter)
        weights = agreement(misses / (2 * spread)) ** 2 / spread**2
        rows = np.linspace(0, len(matches) - 1, min(len(matches), MAX_POINTS)).astype(int)
        ends = matches.points0[rows], matches.points1[rows]
        link = Link(a, b, H, *ends, weights[rows], "features", scatter)
        # Where the model fits to a fraction of a pixel, all the pixels place it better still.
        close = self.model != "rotation" and scatter < 0.5 * pixel
        return (close and self.by_pixels(a, b, H, round(pixel))) or link

    def prepared(self, k: int) -> tuple[Prepared, np.ndarray]:
        """An image's overview, ready to match, and the 3×3 map from it to the image."""
        member = self.members[k]

        def compute() -> tuple[Prepared, np.ndarray]:
            cutout = member.source.overview(OVERVIEW_AREA)
            assert cutout is not None
            return prepare(cutout.image), cutout.to_raster

        return member.keep("prepared", compute)

    def undo_vignetting(self) -> bool:
        """Measure it on some links, and say whether the images are read without it from now on."""
        alike = of_usual_size(self.members)
        size, found = alike[0].size, []
        if 4 / max(size) < MIN_SLOPE:
            return False
        for link in list(self.links.values())[:: 1 + len(self.links) // 24]:
            first, second = self.members[link.first], self.members[link.second]
            if link.method == "pixels" and first.size == second.size == size:
                parts = [image.smooth(corners(size), self.factor, 1.2) for image in (first, second)]
                found.append(falloff(*parts, size, link.H))  # type: ignore[call-arg, arg-type]
        known = np.array(found)[np.isfinite(found)]
        if len(known) < 3 or 4 * (k := float(np.median(known))) / max(size) < MIN_SLOPE / 2:
            return False
        for member in alike:
            member.falloff = k
        return True

    def mask_dust(self, solution: Solution) -> bool:
        """Find it in a stack's frames, and say whether they are read without it from now on.

        Dust stands still, so it makes every small step between two frames seem smaller.
        """
        root, alike = np.bincount(solution.roots).argmax(), of_usual_size(self.members)
        size = alike[0].size
        frames = [
            k for k, m in enumerate(self.members) if solution.roots[k] == root and m.size == size
        ]
        frames = frames[:: 1 + len(frames) // (DUST_FRAMES + 1)]
        factor = max(min(self.factor, DUST_FACTOR), int(np.sqrt(np.prod(size) / WHOLE_AREA)))
        to_image, middle = affine(factor * np.eye(2), (factor - 1) / 2), np.divide([size], 2)
        pairs = []
        for a in frames:
            for b in sorted(frames, key=lambda b: abs(b - a)):
                H = solution.between(a, b)
                if np.hypot(*(transform(H, middle) - middle)[0]) > 2 * factor:
                    first, second = (self.members[k].plain_detail(factor) for k in (a, b))
                    pairs.append((first, second, np.linalg.solve(to_image, H @ to_image)))
                    break
        if len(pairs) < 3 or (dust := specks(pairs)) is None:
            return False
        clean = ~dust.repeat(factor, 0).repeat(factor, 1)[: size[1], : size[0]]
        keep = both_valid(alike[0].source.keep, clean)
        for member in alike:
            member.source.keep = keep
            member.forget()
        return True

    @cached_property
    def faint(self) -> float:
        """The variance below which detail counts for none, beside that of the other images."""
        some = self.members[:: 1 + len(self.members) // 16]
        variances = [member.whole_detail(self.factor).values.var() for member in some]
        return FAINT * float(np.quantile(variances, 0.75))

    def bare(self, k: int) -> bool:
        """Whether an image shows next to nothing."""
        return self.texture(k, least=self.faint) < 0.02

    def texture(
        self, k: int, other: int | None = None, H: np.ndarray | None = None, least: float = 0
    ) -> float:
        """The share of an image that has detail, or of its overlap with the `other` under `H`."""
        member = self.members[k]
        box = corners(member.size)
        if other is not None and H is not None:
            box = overlap_box(member.size, self.members[other].size, H)  # type: ignore[assignment]
        found = None if box is None else member.detail(box, self.factor)
        return found[0].textured(least) if found else 0.0


def _from_blocks(a: int, b: int, found: Direct) -> Link:
    """Four points with the place, the spread and the weight of all the blocks."""
    shares = np.trace(found.information, axis1=1, axis2=2)
    centre = np.average(found.centres, 0, shares)
    spread = np.sqrt(np.average(np.square(found.centres - centre), 0, shares)) + 2
    points = centre + spread * np.sign(corners((1, 1)))
    variance = found.sigma**2 + FLOOR**2
    return Link(
        a, b, found.H, points, transform(found.H, points), np.full(4, 0.25 / variance), "pixels"
    )
