"""The view graph: running the tasks that are not yet done, and where to search harder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tiepoint.collection.pairs import components
from tiepoint.collection.photos import Photo
from tiepoint.collection.retrieval import similarities
from tiepoint.collection.tasks import Job, describe_photo, match_pairs
from tiepoint.collection.workers import Workers

MIN_TIE_POINTS = 15  # what COLMAP's mapper needs of a pair
BLOCK = 6  # a task holds the pairs between two runs of this many images, which it reads once
TASK_PAIRS = 18
SECOND_TRIES = 3  # full searches for each image that a glance leaves poorly connected

Progress = Callable[[str, int, int], None]


def describe_all(
    job: Job,
    photos: Sequence[Photo],
    crew: Workers,
    report: Progress,
    skip: Callable[[str, str], None],
) -> tuple[list[Photo], list[dict]]:
    """The usable photos, and what is stored about each."""
    wanted = [(job, photo) for photo in photos if not job.store.has("photo", job.photo_key(photo))]
    for done, ((_, photo), fault) in enumerate(crew.run(describe_photo, wanted), 1):
        report("describing", done, len(wanted))
        if fault:
            skip(photo.name, fault)
    usable = [photo for photo in photos if job.store.has("photo", job.photo_key(photo))]
    facts = []
    for photo in usable:
        with job.store.read("photo", job.photo_key(photo)) as stored:
            facts.append(stored)
    return usable, facts


class Graph:
    """The chosen `pairs` (P, 2), with each one's number of tie points. The rest stays on disk."""

    def __init__(self, job: Job, photos: Sequence[Photo], pairs: np.ndarray) -> None:
        self.job, self.photos = job, photos
        # In the order of their content, so that renaming or reordering costs and changes nothing.
        keys = np.argsort(np.argsort([photo.key for photo in photos], kind="stable"))
        self.pairs = np.where(keys[pairs[:, :1]] < keys[pairs[:, 1:]], pairs, pairs[:, ::-1])
        self.counts, self.thorough = np.zeros(len(pairs), int), np.zeros(len(pairs), bool)

    def _photos(self, pair: int) -> tuple[Photo, Photo]:
        return self.photos[self.pairs[pair, 0]], self.photos[self.pairs[pair, 1]]

    def _key(self, pair: int) -> str:
        return self.job.pair_key(*self._photos(pair), bool(self.thorough[pair]))

    def record(self, pair: int) -> dict[str, Any]:
        """What `match_pairs` stored."""
        with self.job.store.read("pair", self._key(pair)) as stored:
            return stored

    def row(self, pair: int) -> list[Any]:
        """Its line in the table of pairs."""
        record, search = self.record(pair), "full" if self.thorough[pair] else "glance"
        verdict = int(record["ok"]), int(self.counts[pair]), round(record["confidence"], 3)
        names = (photo.name for photo in self._photos(pair))
        return [*names, *verdict, record["case"] or "", search, record["reason"]]

    def match(self, which: np.ndarray, thorough: bool, crew: Workers, report: Progress) -> None:
        """Glance at the pairs `which`, or search them fully."""
        self.thorough[which] = thorough
        wanted = which[[not self.job.store.has("pair", self._key(pair)) for pair in which]]
        low, high = np.sort(self.pairs[wanted], axis=1).T // BLOCK
        wanted, size = (
            wanted[np.lexsort((high, low))],
            1 if thorough else min(TASK_PAIRS, 1 + len(wanted) // 24),
        )
        calls = (
            (self.job, [self._photos(pair) for pair in wanted[start : start + size]], thorough)
            for start in range(0, len(wanted), size)
        )
        done = 0
        for _, count in crew.run(match_pairs, calls):
            done += count
            report("searching harder" if thorough else "matching", done, len(wanted))
        self.counts[which] = [len(self.record(pair)["table"]) for pair in which]

    def bridges(self, facts: Sequence[dict]) -> np.ndarray:
        """The likeliest failed pairs of each image that has one partner or is in a lesser group."""
        good = self.counts >= MIN_TIE_POINTS
        labels = components(len(self.photos), self.pairs[good])
        partners = np.bincount(self.pairs[good].ravel(), minlength=len(labels))
        wanted: set[int] = set()
        for image in np.flatnonzero(
            (labels != np.bincount(labels).argmax()) | (partners < 2)
        ).tolist():
            failed = np.flatnonzero(~good & (self.pairs == image).any(1))
            others = self.pairs[failed].sum(1) - image
            useful = (labels[others] != labels[image]) | (partners[image] < 2)
            if useful.any():
                known = np.array([facts[other]["signature"] for other in others[useful]])
                [likeness] = similarities(facts[image]["signature"][None], known)
                # In a large group, a few likely pairs an image add up to plenty.
                tries = (
                    SECOND_TRIES
                    if (labels == labels[image]).sum() < 10 or partners[image] < 2
                    else 1
                )
                wanted.update(failed[useful][np.argsort(-likeness.round(5), kind="stable")[:tries]])
        return np.array(sorted(wanted), int)
