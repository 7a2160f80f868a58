"""`evaluate`: a grid of methods, filters and conditions on a dataset."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import astuple
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Unpack

import numpy as np

from tiepoint.collection.store import Store
from tiepoint.core.digests import digest
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.image import CameraLike, Image
from tiepoint.core.options import Method, Options, takes_options, with_defaults
from tiepoint.evaluation import planar
from tiepoint.evaluation.conditions import Condition, read_conditions
from tiepoint.evaluation.datasets import read_dataset, thinned
from tiepoint.evaluation.entrants import Entrant, listed, plain, read_entrants
from tiepoint.evaluation.outputs import Evaluation, claimed, write_files
from tiepoint.evaluation.pairs import Case, Pair
from tiepoint.evaluation.summary import KEYS, Record, summarize
from tiepoint.evaluation.trial import PROTOCOLS, Trial
from tiepoint.io.images import read_image
from tiepoint.pipeline.augmentation import read_augmentations

Entry = Method | Mapping[str, object]


@takes_options
def evaluate(
    dataset: str | os.PathLike[str],
    *,
    methods: Entry | Sequence[Entry] | None = None,
    filters: str | Sequence[str] | None = None,
    conditions: str | Sequence[str] = "clean",
    protocol: str = "tiepoint",
    detail: bool = False,
    consistency: str | Sequence[object] | None = None,
    limit: int | None = None,
    layout: str = "auto",
    images: str | os.PathLike[str] | None = None,
    step: int = 10,
    camera: CameraLike | None = None,
    model: str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Score every method, with every filter, under every condition, on a dataset's pairs.

    Args:
        dataset: A folder or a list in a published layout, or any folder of pictures.
        methods, filters, conditions: Lists, or names joined by commas. A method is a preset or a
            method of `match`, with any options as in "sift+net:ensemble=agree"; a callable; or a
            mapping of options. A condition is clean, rotate[:DEGREES], scale:FACTOR, or a noise
            with its level: gaussian, speckle, saltpepper, photon or stripes.
        protocol: tiepoint, or published: OpenCV's RANSAC, t without its sign, and trapezoids.
        detail: Whether to measure mAP, the filter's confusion matrix and the detector too.
        consistency: Augmentations, under each of which F is estimated again and compared.
        limit: The most pairs to take from each scene, evenly spaced.
        layout, images, step, camera: The dataset's layout, where it cannot be told; the folder of a
            list's or a model's images; and for TUM, the frames between a pair and their camera.
        model: What to estimate; by default, what the truth is. `fundamental` gets no cameras.
        out: A folder for the tables. It keeps each result, so the same call resumes.
        progress: Called with a stage's name, and the number of its steps done and in all.
        options: Those of `match`, for every method that does not set them itself.

    A pair that cannot be read or matched counts as a failure.
    """
    folder = None if out is None else Path(out)
    changes = read_conditions(listed("conditions", conditions))
    trial = partial(
        Trial,
        protocol=check_choice("protocol", protocol, PROTOCOLS),
        detail=detail,
        consistency=tuple(read_augmentations(() if consistency is None else consistency)),
    )
    given = with_defaults(options)
    for one, many, value in (("method", "methods", methods), ("filter", "filters", filters)):
        if given[one] is not None and value is not None:
            raise InputError(f"give {one} or {many}, not both")
    if methods is None:
        method = given.pop("method")
        methods = {"method": method} if isinstance(method, list | tuple) else method
    entrants = read_entrants(
        given["preset"] if methods is None else methods,
        (given["filter"] or "auto") if filters is None else filters,
        given | {"model": model},
        trial,
    )
    root = None if images is None else Path(images)
    pairs = read_dataset(Path(dataset), layout, root, check_count("step", step, 1), camera)
    if protocol == "published":
        pairs = [pair for pair in pairs if pair.scene not in planar.OVERSIZED] or pairs
    if not any(pair.image0.exists() for pair in pairs):
        raise InputError(
            f"none of the dataset's images is there, such as {pairs[0].image0}: give its images"
        )
    chosen = thinned(pairs, None if limit is None else check_count("limit", limit, 1))
    with nullcontext() if folder is None else claimed(folder) as store:
        records = []
        for record in _records(chosen, pairs, changes, entrants, store):
            records.append(record)
            if progress:
                progress("evaluating", len(records), len(chosen) * len(changes) * len(entrants))
        evaluation = Evaluation(summarize(records, protocol), records)
        if folder is not None:
            write_files(evaluation, folder)
    return evaluation


def _records(
    chosen: Sequence[Pair],
    pairs: Sequence[Pair],
    changes: Sequence[Condition],
    entrants: Sequence[Entrant],
    store: Store | None,
) -> Iterator[Record]:
    """One for each chosen pair, condition and entrant. All the `pairs` serve as backdrops."""
    cold = set(entrants)
    for pair, condition in product(chosen, changes):
        backdrop = _backdrop(pair, pairs) if condition.kind == "scale" else None
        load = cache(partial(_load, pair, condition, backdrop))
        fingerprint = digest(
            pair.id,
            pair.turns,
            plain(astuple(pair.truth)),
            str(condition),
            *map(_stamp, (pair.image0, pair.image1, backdrop, *pair.disparity)),
        )
        for entrant in entrants:
            names = entrant.method, entrant.filter, str(condition), pair.truth.model
            about = dict(zip(KEYS, names, strict=True)) | {
                "id": pair.id,
                "scene": pair.scene,
                "metric": pair.truth.metric,
            }
            yield about | _measure(entrant, load, store, digest(entrant.key, fingerprint), cold)


def _stamp(path: Path | None) -> tuple | None:
    return (
        (str(path), path.stat().st_size, path.stat().st_mtime_ns)
        if path and path.exists()
        else None
    )


def _backdrop(pair: Pair, pairs: Sequence[Pair]) -> Path | None:
    """A picture of another scene."""
    start = int(pair.generator("backdrop").integers(len(pairs)))
    others = (pairs[(start + k) % len(pairs)] for k in range(len(pairs)))
    return next((other.image0 for other in others if other.scene != pair.scene), None)


def _load(pair: Pair, condition: Condition, backdrop: Path | None) -> Case:
    def behind() -> Image | None:
        try:
            return read_image(backdrop) if backdrop else None
        except InputError:  # that picture's own pairs fail; this one need not
            return None

    return condition.apply(pair.load(), pair.generator(str(condition)), behind)


def _measure(
    entrant: Entrant, load: Callable[[], Case], store: Store | None, key: str, cold: set[Entrant]
) -> Record:
    if store and store.has("trial", key):
        with store.read("trial", key) as stored:
            return stored["record"]
    try:
        case = load()
    except InputError as error:
        return {"ok": False, "reason": str(error), "error": np.inf}
    if entrant in cold:  # loading and compiling must not count as its time
        cold.remove(entrant)
        entrant.trial(case)
    record = {"error": np.inf} | entrant.trial(case)
    if store:
        store.write("trial", key, {"record": record})
    return record
