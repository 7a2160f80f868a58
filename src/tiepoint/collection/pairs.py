"""Which pairs to match. Pairs are (N, 2) arrays of indices."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tiepoint.collection.photos import hloc_name
from tiepoint.collection.retrieval import Signatures, similarities
from tiepoint.core.errors import InputError
from tiepoint.io.lines import plain_name, read_lines

MODES = ("auto", "all", "sequential", "gps", "retrieval")
ALL_UP_TO = 40  # images
NEXT_KEYFRAMES, LOOP_GAP = 3, 15  # keyframes


def choose_pairs(
    mode: str, neighbours: int, names: Sequence[str], facts: Sequence[dict], signatures: Signatures
) -> np.ndarray:
    """By one of MODES. `facts` are what `describe_photo` stored."""
    count = len(names)
    if mode == "all" or (mode == "auto" and count <= ALL_UP_TO):
        return np.column_stack(np.triu_indices(count, 1))
    if mode == "sequential":
        order = sorted(range(count), key=lambda i: natural(names[i]))
        return distinct(
            (i, j) for k, i in enumerate(order) for j in order[k + 1 : k + 1 + neighbours]
        )
    found: list[tuple[Any, Any]] = []
    unplaced = np.arange(count)
    if mode == "gps":
        placed = np.flatnonzero([photo["position"] is not None for photo in facts])
        if len(placed) < 2:
            raise InputError("fewer than two of the images have a GPS position in their EXIF tags")
        latitude, longitude = np.radians([facts[i]["position"] for i in placed.tolist()]).T
        ring = np.cos(latitude)
        places = np.column_stack(
            [ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]
        )
        for i, place in zip(placed, places, strict=True):
            nearest = placed[np.argsort(np.square(places - place).sum(1), kind="stable")]
            found += [(i, j) for j in nearest[nearest != i][:neighbours]]
        unplaced = np.setdiff1d(unplaced, placed)
    queries = signatures[unplaced] if mode == "gps" else signatures
    for i, likeness in zip(unplaced, similarities(queries, signatures), strict=True):
        nearest = np.argsort(-likeness.round(5), kind="stable")
        found += [(i, j) for j in nearest[nearest != i][:neighbours]]
    return distinct(found)


def video_pairs(neighbours: int, signatures: Signatures) -> np.ndarray:
    """Each keyframe with the next few, and with the most similar of those far from it in time."""
    count, near = len(signatures), min(neighbours, NEXT_KEYFRAMES)
    found = [(i, j) for i in range(count) for j in range(i + 1, min(i + 1 + near, count))]
    for i, likeness in enumerate(similarities(signatures, signatures)):
        earlier = np.argsort(-likeness[: max(i - near, 0)].round(5), kind="stable")
        # One from anywhere, and one from long ago: only that can close a loop.
        found += [(i, j) for j in (*earlier[:1], *earlier[earlier < i - LOOP_GAP][:1])]
    return distinct(found)


def natural(name: str) -> list:
    """Sorts frame9 before frame10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def distinct(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """Sorted, each once with its lower index first, and none of an image with itself."""
    ordered = np.sort(np.fromiter(pairs, np.dtype((np.int64, 2))), axis=1)
    return np.unique(ordered[ordered[:, 0] != ordered[:, 1]], axis=0)


def read_pair_list(path: str | os.PathLike[str], names: Sequence[str]) -> np.ndarray:
    """Two of `names` a line. Since names may hold spaces, every way to split a line is tried."""
    index = {plain_name(hloc_name(name)): i for i, name in enumerate(names)}
    index |= {plain_name(name): i for i, name in enumerate(names)}
    longest = 2 * max(map(len, index), default=0) + 1000

    def find(text: str) -> int | None:
        unquoted = text[1:-1].replace('""', '"') if text[:1] == text[-1:] == '"' else text
        return index.get(plain_name(text), index.get(plain_name(unquoted)))

    def pair(place: str, line: str) -> Iterable[tuple[int, int]]:
        gaps = re.finditer(r"[\s,;]+", line[:longest])
        splits = {(find(line[: gap.start()]), find(line[gap.end() :])) for gap in gaps}
        readings = [(i, j) for i, j in splits if i is not None and j is not None]
        if len(readings) > 1:
            raise InputError(f"{place} can be split in two ways: put the names in double quotes")
        if not readings and not line.startswith("#"):
            raise InputError(
                f"{place}: {line[:200]!r} is not the names of two images in the folder"
            )
        return readings

    pairs = distinct(found for place, line in read_lines(path) for found in pair(place, line))
    if not len(pairs):
        raise InputError(f"{path} lists no pairs")
    return pairs


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """(count,): for each image, the lowest index among those that `pairs` connect it to."""
    labels = np.arange(count)
    while (labels[pairs[:, 0]] != labels[pairs[:, 1]]).any():
        ends = labels[pairs]
        np.minimum.at(labels, ends.max(1), ends.min(1))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels
