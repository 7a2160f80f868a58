"""The view graph: running the tasks that are not yet done, and where to search harder."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.collection.pairs import components
from tiepoint.collection.photos import Photo
from tiepoint.collection.retrieval import Signatures, similarities
from tiepoint.collection.tasks import Job, describe_photo, match_pairs
from tiepoint.collection.tracks import Link, view_unit
from tiepoint.collection.workers import Workers
from tiepoint.core.features import Matches
from tiepoint.core.transforms import inverses, scales

MIN_TIE_POINTS = 15  # what COLMAP's mapper needs of a pair
BLOCK = 6  # a task holds the pairs between two runs of this many images, which it reads once
TASK_PAIRS = 18
FIRST_TRIES = 4  # partners that a thrifty search begins with
STRONG_PARTNERS, STRONG_TIE_POINTS = 3, 100  # with so many such pairs, an image needs no more
STILL_SHARE = 0.3  # of a pair's tie points: if more did not move, neither did the camera
SECOND_TRIES = 3  # full searches for each image that a glance leaves poorly connected
KEPT_IN_MEMORY = 500  # pairs' records, of about 30 KB

Progress = Callable[[str, int, int], None]


def describe_all(
    job: Job,
    photos: Sequence[Photo],
    crew: Workers,
    report: Progress,
    skip: Callable[[str, str], None],
    oblique: bool = True,
) -> tuple[list[Photo], list[dict]]:
    """The usable photos, and what is stored about each, except its signature. `oblique` is as in
    `Photo`."""
    photos = [replace(photo, oblique=oblique) for photo in photos]
    wanted = [(job, photo) for photo in photos if not job.store.has("photo", job.photo_key(photo))]
    for done, ((_, photo), fault) in enumerate(crew.run(describe_photo, wanted), 1):
        report("describing", done, len(wanted))
        if fault:
            skip(photo.name, fault)
    usable = [photo for photo in photos if job.store.has("photo", job.photo_key(photo))]
    facts = []
    for photo in usable:
        with job.store.read("photo", job.photo_key(photo)) as stored:
            facts.append({name: value for name, value in stored.items() if name != "signature"})
    return usable, facts


def stored_signatures(job: Job, photos: Sequence[Photo], scratch: Path) -> Signatures:
    """Of described photos, in a temporary file in the folder `scratch`."""
    return Signatures(map(job.signature, photos), scratch)


class Graph:
    """The chosen `pairs` (P, 2), with each one's number of tie points. The rest stays on disk."""

    def __init__(self, job: Job, photos: list[Photo], facts: list[dict], pairs: np.ndarray) -> None:
        self.job, self.photos, self.facts = job, photos, facts
        # In the order of their content, so that renaming or reordering costs and changes nothing.
        self.ranks = np.argsort(np.argsort([photo.key for photo in photos], kind="stable"))
        ascending = self.ranks[pairs[:, :1]] < self.ranks[pairs[:, 1:]]
        self.pairs = np.where(ascending, pairs, pairs[:, ::-1])
        self.counts = np.zeros(len(pairs), int)
        self.tried, self.thorough, self.mirrored, self.still = np.zeros((4, len(pairs)), bool)
        self.matched = np.zeros(len(pairs), bool)
        self.supports, self.agreements = np.zeros((2, len(pairs)))  # as in the verdict's evidence

        @lru_cache(KEPT_IN_MEMORY)
        def read(key: str) -> dict[str, Any]:
            with job.store.read("pair", key) as stored:
                return stored

        self._read = read

    def _photos(self, pair: int) -> tuple[Photo, Photo]:
        return self.photos[self.pairs[pair, 0]], self.photos[self.pairs[pair, 1]]

    def key(self, pair: int) -> str:
        """Of its record in the store."""
        return self.job.pair_key(*self._photos(pair), bool(self.thorough[pair]))

    def record(self, pair: int) -> dict[str, Any]:
        """What `match_pairs` stored."""
        return self._read(self.key(pair))

    def link(self, pair: int, source: int) -> Link:
        """A matched pair, as leading from its image `source` to the other."""
        record, (i, j) = self.record(pair), self.pairs[pair].tolist()
        table = record["table"].astype(float)
        points0, points1, affines = table[:, :2], table[:, 2:4], table[:, 4:8].reshape(-1, 2, 2)
        F, H = (None if record[name] is None else np.array(record[name]) for name in "FH")
        sigmas = table[:, 8]
        if source != i:
            sigmas = sigmas / scales(affines)
            i, j, points0, points1, affines = j, i, points1, points0, inverses(affines)
            F, H = None if F is None else F.T, None if H is None else np.linalg.inv(H)
        covariances = sigmas[:, None, None] ** 2 * np.eye(2)
        anchors = Matches(points0, points1, table[:, 9], affines, covariances, table[:, 9])
        cameras = self.photos[i].camera, self.photos[j].camera
        return Link(anchors, F, H, cameras, view_unit(self.facts[j]["size"]))

    def row(self, pair: int) -> list[Any]:
        """Its line in the table of pairs."""
        record, search = self.record(pair), "full" if self.thorough[pair] else "glance"
        verdict = int(record["ok"]), int(self.counts[pair]), round(record["confidence"], 3)
        names = (photo.name for photo in self._photos(pair))
        return [*names, *verdict, record["case"] or "", search, record["reason"]]

    def connect(
        self, signatures: Signatures, thrifty: bool, crew: Workers, report: Progress
    ) -> None:
        """Glance at the pairs, and then search harder where the graph is weak.

        If `thrifty`, an image that its likeliest partners connect well is spared the rest: its
        tracks reach them anyway.
        """
        if thrifty:
            self.match(self._likeliest(signatures), False, crew, report)
            strong = self.pairs[self.matched & (self.counts >= STRONG_TIE_POINTS)]
            labels = components(len(self.photos), strong)
            weak = np.bincount(strong.ravel(), minlength=len(labels)) < STRONG_PARTNERS
            wanted = weak[self.pairs].any(1) | (
                labels[self.pairs[:, 0]] != labels[self.pairs[:, 1]]
            )
        else:
            wanted = np.ones(len(self.pairs), bool)
        self.match(np.flatnonzero(wanted & ~self.tried), False, crew, report)
        self.match(self._bridges(signatures), True, crew, report)

    def _likeliest(self, signatures: Signatures) -> np.ndarray:
        chosen = []
        for image, likeness in enumerate(similarities(signatures, signatures)):
            own = np.flatnonzero((self.pairs == image).any(1))
            others = self.pairs[own].sum(1) - image
            chosen.append(own[np.argsort(-likeness[others].round(5), kind="stable")[:FIRST_TRIES]])
        return np.unique(np.concatenate(chosen))

    def match(self, which: np.ndarray, thorough: bool, crew: Workers, report: Progress) -> None:
        """Glance at the pairs `which`, or search them fully."""
        self.tried[which], self.thorough[which] = True, thorough
        wanted = which[[not self.job.store.has("pair", self.key(pair)) for pair in which]]
        low, high = np.sort(self.pairs[wanted], axis=1).T // BLOCK
        wanted = wanted[np.lexsort((high, low))]
        size = 1 if thorough else min(TASK_PAIRS, 1 + len(wanted) // 24)
        calls = (
            (self.job, [self._photos(pair) for pair in wanted[start : start + size]], thorough)
            for start in range(0, len(wanted), size)
        )
        done = 0
        for _, count in crew.run(match_pairs, calls):
            done += count
            report("searching harder" if thorough else "matching", done, len(wanted))
        for pair in which:
            record = self.record(pair)
            table, unit = record["table"], view_unit(self.facts[self.pairs[pair, 1]]["size"])
            unmoved = np.hypot(*(table[:, :2] - table[:, 2:4]).T) < unit / 2
            self.counts[pair], self.mirrored[pair] = len(table), record["mirrored"]
            self.supports[pair], self.agreements[pair] = record["support"], record["agreement"]
            self.still[pair] = unmoved.sum() > STILL_SHARE * len(table)
        self.matched = (self.counts >= MIN_TIE_POINTS) & ~self.mirrored

    def labels(self) -> np.ndarray:
        """(N,): a number for each image, the same for all that matched pairs connect."""
        return components(len(self.photos), self.pairs[self.matched])

    def largest(self) -> int:
        """The number of images in the largest connected group."""
        return int(np.bincount(self.labels()).max())

    def stood_still(self) -> bool:
        """Whether the camera did not move in most of the matched pairs."""
        return bool(self.still[self.matched].sum() > self.matched.sum() / 2)

    def select(self, images: Sequence[int]) -> Graph:
        """With these images only, in this order, and the pairs between them that were tried."""
        numbers = np.full(len(self.photos), -1)
        numbers[list(images)] = range(len(images))
        kept = self.tried & (numbers[self.pairs] >= 0).all(1)
        graph = copy(self)
        graph.photos = [self.photos[i] for i in images]
        graph.facts = [self.facts[i] for i in images]
        graph.ranks, graph.pairs = self.ranks[list(images)], numbers[self.pairs[kept]]
        flags = "tried", "thorough", "mirrored", "still", "matched"
        for name in (*flags, "counts", "supports", "agreements"):
            setattr(graph, name, getattr(self, name)[kept])
        return graph

    def _bridges(self, signatures: Signatures) -> np.ndarray:
        """The likeliest failed pairs of each image that has one partner or is in a lesser group."""
        good, labels = self.matched, self.labels()
        partners = np.bincount(self.pairs[good].ravel(), minlength=len(labels))
        wanted: set[int] = set()
        for image in np.flatnonzero(
            (labels != np.bincount(labels).argmax()) | (partners < 2)
        ).tolist():
            failed = np.flatnonzero(~good & ~self.mirrored & (self.pairs == image).any(1))
            others = self.pairs[failed].sum(1) - image
            useful = (labels[others] != labels[image]) | (partners[image] < 2)
            if useful.any():
                [likeness] = similarities(signatures[[image]], signatures[others[useful]])
                # In a large group, a few likely pairs an image add up to plenty.
                tries = (
                    SECOND_TRIES
                    if (labels == labels[image]).sum() < 10 or partners[image] < 2
                    else 1
                )
                wanted.update(failed[useful][np.argsort(-likeness.round(5), kind="stable")[:tries]])
        return np.array(sorted(wanted), int)
