"""Which pairs to link, cheapest first, until the images are connected and their loops closed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from tiepoint.alignment.inputs import Member, remove_shared_pattern
from tiepoint.alignment.links import Linker
from tiepoint.alignment.solve import Link, Solution, solve
from tiepoint.collection.retrieval import signature, similarities
from tiepoint.core.threads import parallel_map
from tiepoint.core.transforms import corners, homogeneous
from tiepoint.matchers.methods import METHODS
from tiepoint.pipeline.views import standard_view
from tiepoint.registration.shifts import overlap_box, search_factor

STAGE_ERROR, MIN_STAGE_ERROR = 0.12, 24  # of a tile's side, and px: how far positions may be off
SLIP = 3  # how many times that for a tile that would otherwise be left out
DRIFT = 0.2  # of a frame's side: a greater jump takes a second, wider search
STACKED = 0.6  # the share of two images that overlaps, above which they are frames of a stack
CORNER = 0.4  # of both sides: images that share less only meet at a corner
NEIGHBOURS = 8  # links that an image takes the lead in
BLIND_SIDE = 400  # samples a side of a tile whose neighbours are not known
BLIND_TRIES = 20  # pairs for each image, in the search for them
ALL_FEATURES = 8  # up to this many images, the networks try every pair
LOOP_ERROR = 0.005  # of a side: how far a chain of links between photos is usually off
BATCH = 16

Pair = tuple[int, int]
Attempt = Callable[[int, int], Link | None]
Progress = Callable[[str, float], None]


def shared_part(first: Member, second: Member, H: np.ndarray) -> np.ndarray:
    """(2,): the shares of the first image's sides that the second shows, under the map `H`."""
    box = overlap_box(first.size, second.size, H)
    return np.zeros(2) if box is None else np.ptp(box, axis=0) / first.size


def overlapping(
    members: Sequence[Member], transforms: np.ndarray, groups: np.ndarray
) -> dict[Pair, np.ndarray]:
    """The pairs within `groups` (N,) that overlap most, with their `shared_part`, row by row."""
    outlines = np.array(
        [homogeneous(member.outline()) for member in members]
    ) @ transforms.swapaxes(1, 2)
    # An image that reaches the horizon of the common frame may overlap any other.
    bounded = (outlines[..., 2] > 0).all(1)[:, None]
    places = outlines[..., :2] / np.where(bounded, outlines[..., 2], 1)[..., None]
    low, high = np.where(bounded, places.min(1), -1e12), np.where(bounded, places.max(1), 1e12)
    pairs: dict[Pair, np.ndarray] = {}
    for a in np.lexsort((low[:, 0], np.rint(low[:, 1] / (members[0].size[1] / 2)))).tolist():
        spans = (np.minimum(high, high[a]) - np.maximum(low, low[a])).clip(0)
        near = np.flatnonzero((spans.min(1) > 0) & (groups == groups[a]))
        near = near[np.argsort(-spans[near].prod(1), kind="stable")][: 6 * NEIGHBOURS].tolist()
        maps = {b: np.linalg.solve(transforms[b], transforms[a]) for b in near if b != a}
        shares = {b: shared_part(members[a], members[b], H) for b, H in maps.items()}
        for b in sorted(shares, key=lambda b: -shares[b].prod())[:NEIGHBOURS]:
            if shares[b].all():
                pairs.setdefault((min(a, b), max(a, b)), shares[b])
    return pairs


class Graph:
    """Links the images of a `Linker`, telling `progress` the stage and the share that is done."""

    def __init__(self, linker: Linker, progress: Progress) -> None:
        self.linker, self.members, self.progress = linker, linker.members, progress
        self.sizes = np.array([member.size for member in self.members], float)
        self.count, self.side = len(self.members), float(np.median(self.sizes))
        self.groups = np.arange(self.count)
        self.expected: list[Pair] = []  # the pairs that ought to overlap

    def link(
        self,
        stage: str,
        pairs: Iterable[Pair],
        attempt: Attempt,
        batch: int = BATCH,
        bridges: bool = False,
    ) -> None:
        """Try the pairs that are not linked yet; or only `bridges`, which would join two groups."""
        pairs, links = list(pairs), self.linker.links

        def wanted(pair: Pair) -> bool:
            return self.groups[pair[0]] != self.groups[pair[1]] if bridges else pair not in links

        waiting = ((k, pair) for k, pair in enumerate(pairs, 1) if wanted(pair))
        while some := list(islice(waiting, batch)):
            for link in filter(None, parallel_map(lambda entry: attempt(*entry[1]), some)):
                links[link.first, link.second] = link
                low, high = sorted(self.groups[[link.first, link.second]])
                self.groups[self.groups == high] = low
            self.progress(stage, some[-1][0] / len(pairs))
        if pairs:
            self.progress(stage, 1)

    def solved(self) -> Solution:
        """The fit of the links so far."""
        return solve(self.sizes, list(self.linker.links.values()), self.linker.model)

    def from_positions(self, expected: np.ndarray, bound: float | None, stacked: bool) -> Solution:
        """Link images that lie within `bound` px of their (N, 3, 3) `expected` transforms."""
        linker, near = self.linker, bound or max(STAGE_ERROR * self.side, MIN_STAGE_ERROR)

        def guess(a: int, b: int) -> np.ndarray:
            return np.linalg.solve(expected[b], expected[a])

        if stacked:
            shares = dict.fromkeys(self._apart(1), np.ones(2))
            spare = self._apart(2, 3, 4, 8, 16)
        else:
            shares = overlapping(self.members, expected, np.zeros(self.count))
            spare = [pair for pair, share in shares.items() if share.max() < CORNER]
        self.expected = [pair for pair, share in shares.items() if share.max() >= CORNER]
        if self.expected:
            a, b = sorted(self.expected, key=lambda p: shares[p].prod())[len(self.expected) // 2]
            box = overlap_box(self.members[a].size, self.members[b].size, guess(a, b))
            linker.factor = search_factor(corners(self.members[a].size) if box is None else box)
        if not stacked:
            remove_shared_pattern(self.members)
        # Pixels that georeferencing has laid on each other are not a camera's.
        linker.moved = not stacked and all(share.prod() < 0.95 for share in shares.values())

        def nearby(a: int, b: int) -> Link | None:
            return linker.by_shift(a, b, guess(a, b), near)

        self.link("Linking", self.expected, nearby)
        self.link("Linking the rest", spare, nearby, bridges=True)

        def blurred(a: int, b: int) -> Link | None:
            shown = not (linker.bare(a) or linker.bare(b))
            return linker.by_shift(a, b, guess(a, b), near, coarser=2) if shown else None

        self.link("Linking the rest", [p for p in self.expected if p not in linker.links], blurred)
        failed = [p for p in self.expected if p not in linker.links and self._has_detail(p, guess)]
        # A stage's axis that runs the other way, or a wrong overlap, fails most pairs along it.
        lost, linked = (
            np.bincount([np.abs(guess(*pair)[:2, 2]).argmax() for pair in pairs], minlength=2)
            for pairs in (failed, linker.links)
        )
        astray = bool((lost > linked).any())
        far = bound or (np.inf if astray else SLIP * near)

        def further(a: int, b: int) -> Link | None:
            return linker.by_shift(a, b, guess(a, b), far)

        if bound is None:
            pairs = self.expected if astray else failed
            self.link("Searching further", pairs, further, bridges=not astray)
            if astray and not stacked:  # the tiles may be in another order than was said
                self._joined_anywhere()
        failed = [pair for pair in failed if linker.failures.get(pair) != "ambiguous"]
        self._by_features(failed, lambda a, b: linker.by_features(a, b, guess(a, b), far))
        return self._closed(stacked)

    def from_nothing(self, layout: str, bound: float | None) -> Solution:
        """Link images in whatever way they overlap, or lie within `bound` px of each other."""
        linker, same = self.linker, np.eye(3)
        linker.factor = search_factor(corners((self.side, self.side)))  # type: ignore[arg-type]

        def drifted(a: int, b: int) -> Link | None:
            found = linker.by_shift(a, b, same, bound or DRIFT * self.side)
            return found or (None if bound else linker.by_shift(a, b, same, np.inf))

        def searched(a: int, b: int) -> Link | None:
            return linker.by_features(a, b, None if bound is None else same, bound or np.inf)

        following, stacked = self._apart(1), layout == "stack" or bound is not None
        if layout == "auto" and not stacked and linker.model != "rotation":
            some = following[:: -(-len(following) // 7)]
            self.link("Looking", some, lambda a, b: linker.by_shift(a, b, same, DRIFT * self.side))
            stacked = 2 * len(linker.links) > len(some) or (
                len(linker.links) > 1 and self._adrift()
            )
        if stacked:
            self.expected = following
            self.link("Linking", following, drifted)
            self.link("Linking the rest", self._apart(2, 3, 4, 6, 8, 16, 32, 64), drifted, 1, True)
            self._by_features(self._apart(1, 2), searched)
            return self._closed(stacked)
        if linker.model != "rotation":
            self._by_correlation()
        self._by_features(following, searched)
        if len(np.unique(self.groups)) > 1:
            self._by_features(self._alike(), searched)
        return self._closed(stacked)

    def _adrift(self) -> bool:
        """Whether every link so far is a true shift, which the camera's own pattern cannot fake."""
        return all(np.abs(link.H[:2, 2]).max() > 1 for link in self.linker.links.values())

    def _by_correlation(self) -> None:
        """Start again, with tiles that may lie anywhere."""
        linker = self.linker
        linker.links.clear()
        linker.failures.clear()
        self.groups = np.arange(self.count)
        linker.factor, linker.moved = int(np.ceil(self.side / BLIND_SIDE)), True
        remove_shared_pattern(self.members)
        self._joined_anywhere()

    def _joined_anywhere(self) -> None:
        """Join groups at any shift, trying first the images that are near in the order given."""
        linker = self.linker
        bare = [linker.texture(k) == 0 for k in range(self.count)]
        tries = iter(range(BLIND_TRIES * max(self.count, 40)))

        def anywhere(a: int, b: int) -> Link | None:
            return linker.by_shift(a, b, np.eye(3), np.inf)

        def apart() -> Iterator[Pair]:
            for gap in range(1, self.count):
                for a, b in self._apart(gap):
                    if self.groups[a] != self.groups[b] and not (bare[a] or bare[b]):
                        if next(tries, None) is None:
                            return
                        yield a, b

        pairs = apart()
        while some := list(islice(pairs, 4)):
            self.link("Linking", some, anywhere)

    def _by_features(self, pairs: Iterable[Pair], attempt: Attempt) -> None:
        def with_detail(a: int, b: int) -> Link | None:
            shown = self.linker.model == "rotation" or not any(map(self.linker.bare, (a, b)))
            return attempt(a, b) if shown else None

        self.link("Matching", pairs, with_detail, 1, True)

    def _has_detail(self, pair: Pair, guess: Callable[[int, int], np.ndarray]) -> bool:
        return all(self.linker.texture(a, b, guess(a, b)) > 0.2 for a, b in (pair, pair[::-1]))

    def _apart(self, *gaps: int) -> list[Pair]:
        return [(k, k + gap) for gap in gaps for k in range(self.count - gap)]

    def _alike(self) -> list[Pair]:
        """Pairs not yet tried: all, or each image with the most alike ones of other groups."""
        if self.count <= ALL_FEATURES:
            return self._apart(*range(2, self.count))
        network = METHODS["net"].build(self.linker.plan.weights)
        rows = {}
        for k in range(self.count):
            views = [standard_view(self.linker.prepared(k)[0], 1, degrees) for degrees in (0, 45)]
            if found := [view.describe(network).descriptors for view in views if view.renderable]:
                rows[k] = signature(found)
            self.progress("Describing", (k + 1) / self.count)
        known, signatures, ranked = np.array(list(rows)), np.array(list(rows.values())), []
        for a, likeness in zip(rows, similarities(signatures, signatures), strict=True):
            others = np.flatnonzero(self.groups[known] != self.groups[a])
            for k in others[np.argsort(-likeness[others].round(5), kind="stable")][:3].tolist():
                ranked.append(
                    (-round(float(likeness[k]), 5), min(a, int(known[k])), max(a, int(known[k])))
                )
        # A large group would otherwise try every one of its images on each stray one.
        tried: dict[int, int] = {}
        pairs = []
        for _, a, b in sorted(set(ranked)):
            if b > a + 1 and max(tried.get(a, 0), tried.get(b, 0)) < 4:
                tried |= {a: tried.get(a, 0) + 1, b: tried.get(b, 0) + 1}
                pairs.append((a, b))
        return pairs

    def _closed(self, stacked: bool) -> Solution:
        """The fit after linking also what a first fit shows to overlap, lest errors add up."""
        linker, links = self.linker, self.linker.links
        first = self.solved()
        aligned = [link for link in links.values() if link.method == "pixels"]
        if aligned and (
            linker.undo_vignetting() if linker.moved else stacked and linker.mask_dust(first)
        ):
            for link in parallel_map(lambda k: linker.by_pixels(k.first, k.second, k.H), aligned):
                links |= {(link.first, link.second): link} if link else {}
            first = self.solved()
        for link in first.rejected:
            del linker.links[link.first, link.second]
        if stacked:
            # Every fourth frame with the fourth before it, every sixteenth likewise, and so on.
            runs = [np.flatnonzero(first.roots == root).tolist() for root in np.unique(first.roots)]
            steps = 4 ** np.arange(1, 9)
            pairs = [
                (run[k - step], run[k])
                for run in runs
                for step in steps
                for k in range(step, len(run), step)
            ]
            pairs.sort(key=lambda pair: pair[1])
        else:
            least = 0.15 if linker.model == "rotation" else 0
            shares = overlapping(self.members, first.transforms, first.roots)
            pairs = [
                p for p, share in shares.items() if share.max() >= CORNER and share.prod() > least
            ]
        by_features = sum(link.method == "features" for link in first.links) > len(first.links) / 2

        def again(a: int, b: int) -> Link | None:
            H = first.between(a, b)
            if by_features:
                H /= np.cbrt(abs(np.linalg.det(H)))
                found = linker.by_patches(a, b, H, LOOP_ERROR * self.side)
                return found or linker.by_features(a, b, H, np.inf)
            bound = max(4 * linker.factor, 0.02 * self.side)
            # An edge alone cannot place two images, but it does tighten a place that is known.
            return (None if stacked else linker.by_shift(a, b, H, bound)) or linker.by_pixels(
                a, b, H
            )

        if by_features and linker.model != "rotation" and stacked:
            return first  # sections far apart show different things
        before = len(linker.links)
        self.link("Closing loops", pairs, again, 1 if by_features else BATCH)
        if len(linker.links) == before:
            return first
        last = self.solved()
        last.rejected.extend(first.rejected)
        return last
