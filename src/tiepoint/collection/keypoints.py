"""The keypoints of a whole collection: the order in which images grow them, and their matches."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import lru_cache

import numpy as np

from tiepoint.collection.graph import Graph, Progress
from tiepoint.collection.tasks import recent
from tiepoint.collection.tracks import NEEDED, Keypoints, grow
from tiepoint.core.digests import digest

PARTNERS = 5  # the earlier images whose keypoints an image receives
KEPT_IN_MEMORY = 64  # images' keypoints


@dataclass(frozen=True, eq=False)
class Tracks:
    """`of(i)` gives image i's keypoints, which are stored under `keys[i]`. `order` has the images
    in the order in which they grew."""

    graph: Graph
    order: list[int]
    keys: dict[int, str]
    of: Callable[[int], Keypoints]

    def matches(self, pair: int) -> np.ndarray:
        """(N, 2) one-to-one indices into the keypoints of a pair's images; none if it failed."""
        if not self.graph.matched[pair]:
            return np.zeros((0, 2), np.int64)
        i, j = self.graph.pairs[pair].tolist()
        first, second = self.of(i), self.of(j)
        shared = first.shared(second)
        link = self.graph.link(pair, i)
        return shared[link.fits(first.points[shared[:, 0]], second.points[shared[:, 1]])]


def grow_tracks(
    graph: Graph, limit: int | None, earlier: Sequence[tuple[int, str]], report: Progress
) -> Tracks:
    """Give each image up to `limit` keypoints.

    `earlier` has the images of an earlier run in their order, each with the key of its keypoints,
    which it keeps.
    """
    job, photos = graph.job, graph.photos
    partners: list[list[tuple[int, int]]] = [[] for _ in photos]
    ranked = np.lexsort((*graph.ranks[graph.pairs].T, -graph.counts))
    for pair in ranked[graph.matched[ranked]].tolist():
        i, j = graph.pairs[pair].tolist()
        partners[i].append((j, pair))
        partners[j].append((i, pair))
    order = _order(graph, partners, [image for image, _ in earlier])
    keys = dict(earlier) if all(job.store.has("keypoint", key) for _, key in earlier) else {}

    @lru_cache(KEPT_IN_MEMORY)
    def of(image: int) -> Keypoints:
        with job.store.read("keypoint", keys[image]) as stored:
            return Keypoints(stored["points"], stored["tracks"], stored["scores"])

    turns = {image: turn for turn, image in enumerate(order)}
    sources = [
        [(other, pair) for other, pair in own if turns[other] < turns[image]][:PARTNERS]
        for image, own in enumerate(partners)
    ]
    work = []
    for turn, image in enumerate(order):
        if image not in keys:
            # Corners alone could miss the few places that a weak pair shares.
            weak = [
                pair
                for other, pair in partners[image]
                if (image, pair) in sources[other] and graph.counts[pair] < 2 * NEEDED
            ]
            origins = [(keys[other], graph.key(pair)) for other, pair in sources[image]]
            own = job.photo_key(photos[image]), turn, limit
            keys[image] = digest(own, origins, list(map(graph.key, weak)))
            if not job.store.has("keypoint", keys[image]):
                work.append((turn, image, weak))

    with ThreadPoolExecutor(1) as reader:  # reads the next image while this one grows
        loads = (reader.submit(recent.get, job, photos[image]) for _, image, _ in work)
        coming = next(loads, None)
        for done, (turn, image, weak) in enumerate(work, 1):
            assert coming is not None
            target, coming = coming.result(), next(loads, None)
            given = (
                (recent.get(job, photos[i]), of(i), graph.link(n, i)) for i, n in sources[image]
            )
            places = [np.zeros((0, 2)), *(graph.link(n, image).anchors.points0 for n in weak)]
            grown = grow(target, turn, given, np.concatenate(places), limit)
            job.store.write("keypoint", keys[image], asdict(grown))
            report("growing tracks", done, len(work))
    return Tracks(graph, order, keys, of)


def _order(graph: Graph, partners: list[list[tuple[int, int]]], start: list[int]) -> list[int]:
    """After `start`, always the image with the best pair to an earlier one (Prim's algorithm), so
    that tracks can run on unbroken. Each group begins at its best connected image."""
    strengths = [graph.counts[[pair for _, pair in own]].sum() for own in partners]
    # Sorted, and so a heap.
    waiting: list[tuple] = [(0, n, image) for n, image in enumerate(start)]
    waiting += sorted((2, (-s, graph.ranks[image]), image) for image, s in enumerate(strengths))
    order: dict[int, None] = {}
    while waiting:
        if (image := heapq.heappop(waiting)[2]) not in order:
            order[image] = None
            for other, pair in partners[image]:
                heapq.heappush(waiting, (1, (-graph.counts[pair], graph.ranks[other]), other))
    return list(order)
