"""Photos that show the scene mirrored.

That a photo matches does not clear it: the mirror image of a façade from the left looks like the
façade from the right. It must also match no better once it is flipped.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tiepoint.collection.graph import Graph, Progress
from tiepoint.collection.pairs import components
from tiepoint.collection.photos import Photo
from tiepoint.collection.retrieval import Signatures, signature, similarities
from tiepoint.collection.tasks import Job, recent
from tiepoint.collection.workers import Workers
from tiepoint.core.digests import digest
from tiepoint.matchers.methods import net
from tiepoint.pipeline.context import strength
from tiepoint.pipeline.policy import SCREEN
from tiepoint.pipeline.views import ViewPair, standard_view

FLAWLESS = 0.7  # the agreement of a pair, which mere symmetry does not reach
BETTER = 1.3  # times the support that a flipped photo needs to beat itself as it is
USUAL = 0.7  # of the collection's usual agreement, which a photo that only matches flipped needs
CANDIDATES, SURVEYED, KEYPOINTS = 30, 4, 512
REASON = "is a mirror image of the scene: flip it back"


def glance_flipped(job: Job, photo: Photo, candidates: Sequence[Photo]) -> tuple[int, float, float]:
    """Which of the `candidates` the flipped photo matches best, and that pair's support and
    agreement."""
    plan, image = replace(job.planned, preset=SCREEN), recent.get(job, photo)
    network, flipped = net(plan.weights), replace(image, _kept={}).mirrored()

    def surveyed(other: Photo) -> float:
        context = plan.context(recent.get(job, other), flipped)
        first, second = map(standard_view, context.images)
        pairs = [ViewPair(first, second, turns) for turns in range(4)]
        return max(map(strength, context.survey(network, pairs, KEYPOINTS)))

    own = signature([standard_view(flipped).describe(network).descriptors])
    [likeness] = similarities(own[None], np.array(list(map(job.signature, candidates))))
    nearest = np.argsort(-likeness.round(5), kind="stable")[:SURVEYED].tolist()
    best = max(nearest, key=lambda i: surveyed(candidates[i]))
    found = plan.search(recent.get(job, candidates[best]), flipped, "fundamental")
    evidence = found.verdict.evidence
    return best, evidence.support * found.accepted, evidence.agreement


def _stored_glance(job: Job, key: str, photo: Photo, candidates: Sequence[Photo]) -> None:
    job.store.write("mirror", key, {"found": glance_flipped(job, photo, candidates)})


def mirror_images(
    graph: Graph, signatures: Signatures, crew: Workers, report: Progress
) -> list[int]:
    """The images that show the scene the other way round from most of their group."""
    job, photos, count = graph.job, graph.photos, len(graph.photos)
    direct = np.flatnonzero(graph.matched)
    direct = direct[np.argsort(-graph.supports[direct], kind="stable")]
    labels = components(count, graph.pairs[direct[graph.agreements[direct] > FLAWLESS]])
    images = _suspects(graph, direct, labels) if labels.any() else []
    calls, asked = [], []
    likenesses = similarities(signatures[images], signatures)
    for image, likeness in zip(images, likenesses, strict=True):
        order = np.argsort(-likeness.round(5), kind="stable")
        near = order[labels[order] != labels[image]][:CANDIDATES]
        near = near[np.argsort(graph.ranks[near])].tolist()
        candidates = [photos[i] for i in near]
        key = digest(job.pairs_key, [photo.key for photo in (photos[image], *candidates)])
        asked.append((image, near, key))
        if not job.store.has("mirror", key):
            calls.append((job, key, photos[image], candidates))
    for done, _ in enumerate(crew.run(_stored_glance, calls), 1):
        report("checking for mirror images", done, len(calls))

    flipped = [
        (*graph.pairs[pair].tolist(), graph.supports[pair], graph.agreements[pair])
        for pair in np.flatnonzero(graph.mirrored)
    ]
    for image, near, key in asked:
        with job.store.read("mirror", key) as stored:
            best, support, agreement = stored["found"]
        flipped.append((image, near[best], support, agreement))
    own = np.zeros(count)
    np.maximum.at(own, graph.pairs[direct], graph.agreements[direct, None])
    least = USUAL * np.median(own[own > 0]) if own.any() else 0
    ends = zip(graph.supports[direct], graph.pairs[direct].tolist(), strict=True)
    links = [(support, i, j, False) for support, (i, j) in ends]
    links += [
        (support / BETTER, i, j, True)
        for i, j, support, agreement in flipped
        if support and (agreement >= least or (own[i] and own[j]))
    ]
    return odd_ones_out(count, links)


def _suspects(graph: Graph, direct: np.ndarray, labels: np.ndarray) -> list[int]:
    """The images to try flipped: of each cluster in `labels`, that with its best pair to another.
    `direct` has the matched pairs, best first."""
    tests: dict[int, int | None] = {}
    for pair, (i, j) in zip(direct, graph.pairs[direct].tolist(), strict=True):
        for image in (i, j) if labels[i] != labels[j] else ():
            if labels[image] not in tests:
                # It is clear if, flipped, it would have to match better than any other two do.
                others = (graph.supports[p] for p in direct if image not in graph.pairs[p])
                clear = BETTER * graph.supports[pair] > next(others, np.inf)
                tests[labels[image]] = None if clear else image
    return [image for n in np.unique(labels).tolist() if (image := tests.get(n, n)) is not None]


def odd_ones_out(count: int, links: Sequence[tuple[float, int, int, bool]]) -> list[int]:
    """The minority of each group, given `links` of (weight, image, image, whether they are
    opposite). Where links contradict each other, the heavier hold (Kruskal's algorithm)."""
    # Image i as it is, and at count + i its opposite.
    parents = list(range(2 * count))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for _, i, j, opposite in sorted(links, reverse=True):
        same, other = (j + count, j) if opposite else (j, j + count)
        if root(i) != root(other):
            parents[root(i)], parents[root(i + count)] = root(same), root(other)
    roots = np.array(list(map(root, range(2 * count))))
    # Of two equal halves, the one with the first image stays.
    votes = np.bincount(roots[:count], minlength=2 * count).astype(float)
    sides, firsts = np.unique(roots[:count], return_index=True)
    votes[sides] -= firsts / count
    return np.flatnonzero(votes[roots[:count]] < votes[roots[count:]]).tolist()
