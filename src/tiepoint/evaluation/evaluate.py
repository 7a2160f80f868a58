"""`evaluate`: a grid of methods, filters and conditions on a dataset."""

import json
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint import __version__
from tiepoint.collection.photos import digest, file_digest
from tiepoint.collection.store import Store
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.extras import available
from tiepoint.core.image import Image
from tiepoint.evaluation import planar
from tiepoint.evaluation.conditions import Condition, read_conditions
from tiepoint.evaluation.datasets import read_dataset, thinned
from tiepoint.evaluation.pairs import Case, Pair
from tiepoint.evaluation.summary import KEYS, Record, summarize
from tiepoint.evaluation.trial import PROTOCOLS, Trial
from tiepoint.features.network import NETWORK_FILE
from tiepoint.features.runtime import SHIPPED_WEIGHTS
from tiepoint.geometry.estimate import MODELS
from tiepoint.io.images import read_image
from tiepoint.io.tables import write_table
from tiepoint.matchers.checkpoints import SUFFIXES
from tiepoint.matchers.registry import published_networks
from tiepoint.pipeline.augmentation import read_augmentations
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.presets import PRESETS

OPTIONS = ("preset", "method", "filter", "ensemble", "augment", "weights", "device", "model")
OUTPUTS = ("results.json", "results.csv", "pairs.csv")


@dataclass(frozen=True)
class Evaluation:
    """`rows`: one for each method, filter, condition and model. `records`: one a pair for each."""

    rows: list[Record]
    records: list[Record]

    def to_json(self) -> str:
        """The rows, with null for an infinite error."""
        return json.dumps(json.loads(json.dumps(self.rows), parse_constant=lambda _: None))


@dataclass(frozen=True, eq=False)
class _Entrant:
    """A method with a filter. `key` stands for all that its results depend on."""

    method: str
    filter: str
    trial: Trial
    key: str


def evaluate(
    dataset: str | os.PathLike[str],
    *,
    methods: Any = "default",
    filters: str | Sequence[str] = "auto",
    conditions: str | Sequence[str] = "clean",
    protocol: str = "tiepoint",
    detail: bool = False,
    consistency: Any = None,
    limit: int | None = None,
    layout: str = "auto",
    images: str | os.PathLike[str] | None = None,
    step: int = 10,
    camera: Any = None,
    weights: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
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
        out: A folder for the tables. It keeps each result, so the same call resumes.
        progress: Called with a stage's name, and the number of its steps done and in all.

    A pair that cannot be read or matched counts as a failure.
    """
    folder = None if out is None else Path(out)
    changes = read_conditions(_listed("conditions", conditions))
    trial = partial(
        Trial,
        protocol=check_choice("protocol", protocol, PROTOCOLS),
        detail=detail,
        consistency=tuple(read_augmentations(() if consistency is None else consistency)),
        seed=check_count("seed", seed),
    )
    entrants = _entrants(methods, filters, weights, device, trial)
    pairs = read_dataset(
        Path(dataset),
        layout,
        None if images is None else Path(images),
        check_count("step", step, 1),
        camera,
        [folder] if folder else [],
    )
    if protocol == "published":
        pairs = [pair for pair in pairs if pair.scene not in planar.OVERSIZED] or pairs
    if not any(pair.image0.exists() for pair in pairs):
        raise InputError(
            f"none of the dataset's images is there, such as {pairs[0].image0}: give its images"
        )
    chosen = thinned(pairs, None if limit is None else check_count("limit", limit, 1))
    store = None if folder is None else _claim(folder)

    records: list[Record] = []
    cold = set(entrants)
    for pair, condition in product(chosen, changes):
        backdrop = _backdrop(pair, pairs) if condition.kind == "scale" else None
        load = cache(partial(_load, pair, condition, backdrop))
        fingerprint = digest(
            pair.id,
            pair.turns,
            _plain(astuple(pair.truth)),
            str(condition),
            *map(_stamp, (pair.image0, pair.image1, backdrop)),
        )
        for entrant in entrants:
            names = entrant.method, entrant.filter, str(condition), pair.truth.model
            about = dict(zip(KEYS, names, strict=True)) | {
                "id": pair.id,
                "scene": pair.scene,
                "metric": pair.truth.metric,
            }
            records.append(
                about | _measure(entrant, load, store, digest(entrant.key, fingerprint), cold)
            )
            if progress:
                progress("evaluating", len(records), len(chosen) * len(changes) * len(entrants))
    evaluation = Evaluation(summarize(records, protocol), records)
    if folder is not None:
        _write(evaluation, folder)
    return evaluation


def _listed(option: str, given: Any) -> list[Any]:
    parts = given if isinstance(given, list | tuple) else [given]
    found = [
        word
        for part in parts
        for word in (
            [w.strip() for w in part.split(",") if w.strip()] if isinstance(part, str) else [part]
        )
    ]
    if not found or (option != "methods" and not all(isinstance(word, str) for word in found)):
        raise InputError(f"{option} must be one name or more")
    return found


def _entrants(
    methods: Any, filters: Any, weights: Any, device: str, trial: Callable[..., Trial]
) -> list[_Entrant]:
    named: dict[str, dict[str, Any]] = {}
    for name, own in map(_options, _listed("methods", methods)):
        if named.setdefault(name, own) != own:
            raise InputError(f"two methods are named {name}: give mappings with a name each")
    published = {name for name, own in named.items() if published_networks(own.get("method"))}
    found = []
    for (name, own), keep in product(named.items(), _listed("filters", filters)):
        shared = {"weights": weights, "device": device, "filter": keep}
        if published and name not in published:  # what is meant for those is not for ours
            shared |= {
                "device": "cpu",
                "weights": weights if weights and Path(weights, NETWORK_FILE).exists() else None,
            }
        found.append(_entrant(name, shared | own, trial))
    return list({(entrant.method, entrant.filter): entrant for entrant in found}.values())


def _options(method: Any) -> tuple[str, dict[str, Any]]:
    """A method's name, and its options of `match`."""
    if isinstance(method, str):
        head, *rest = re.split(r":(?=\w+=)", method)
        name, own = (
            method,
            {"preset" if head in PRESETS else "method": head}
            | dict(part.split("=", 1) for part in rest),
        )
    else:
        own = dict(method) if isinstance(method, Mapping) else {"method": method}
        name = own.pop("name", None) or ":".join(
            str(getattr(value, "__name__", value)) for value in own.values()
        )
    return name, {check_choice("option of a method", key, OPTIONS): own[key] for key in own}


def _entrant(name: str, options: dict[str, Any], trial: Callable[..., Trial]) -> _Entrant:
    model = options.pop("model", None)
    plan = plan_search(**options).without_files()
    made = trial(plan, model and check_choice("model", model, MODELS))
    files = sorted(
        path
        for folder in {SHIPPED_WEIGHTS, plan.weights}
        for path in folder.iterdir()
        if path.suffix in (".onnx", ".json", *SUFFIXES) and path.name != "checkpoint.pt"
    )
    # Nothing tells whether a function has changed, so its results are never reused.
    settings = (
        sorted((key, str(value)) for key, value in options.items())
        if all(isinstance(v, str | os.PathLike | None) for v in options.values())
        else uuid.uuid4()
    )
    checks = [_plain(check.maps) for check in made.consistency]
    key = digest(
        __version__,
        settings,
        model,
        made.protocol,
        made.detail,
        checks,
        made.seed,
        *map(file_digest, files),
    )
    return _Entrant(name, options["filter"], made, key)


def _plain(values: Sequence[Any]) -> list[Any]:
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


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
    entrant: _Entrant, load: Callable[[], Case], store: Store | None, key: str, cold: set[_Entrant]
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


def _claim(folder: Path) -> Store:
    if not (folder / "store" / "trials").is_dir():
        for path in (*(folder / name for name in OUTPUTS), *folder.glob("plots/*.png")):
            if path.exists():
                raise InputError(f"{path} is not from an evaluation, and would be overwritten")
    make_folder(folder / "store" / "trials")
    return Store(folder / "store")


def _flat(values: Any, prefix: str = "") -> Record:
    """Nested values under joined names, without the curves."""
    if not isinstance(values, dict | list):
        return {prefix: values}
    items = values.items() if isinstance(values, dict) else enumerate(values)
    parts = (
        _flat(value, f"{prefix}_{key}" if prefix else str(key))
        for key, value in items
        if key not in ("precisions", "recalls")
    )
    return {key: value for part in parts for key, value in part.items()}


def _write(evaluation: Evaluation, folder: Path) -> None:
    with atomic_path(folder / OUTPUTS[0]) as partial_file:
        partial_file.write_text(evaluation.to_json() + "\n")
    for name, rows in zip(OUTPUTS[1:], (evaluation.rows, evaluation.records), strict=True):
        flat = [_flat(row) for row in rows]
        header = list(dict.fromkeys(key for row in flat for key in row))
        write_table(folder / name, header, ([row.get(key) for key in header] for row in flat))
    if available("plot"):
        from tiepoint.evaluation.charts import draw_charts

        draw_charts(evaluation.rows, evaluation.records, folder / "plots")
