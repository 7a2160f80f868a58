"""What workers do: describe a photo, and match pairs. Both leave their results in the store."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tiepoint.collection.photos import Photo, digest, file_digest
from tiepoint.collection.retrieval import signature
from tiepoint.collection.store import Store
from tiepoint.core.errors import InputError
from tiepoint.core.features import Features
from tiepoint.features.network import NETWORK_FILE
from tiepoint.features.runtime import SHIPPED_WEIGHTS, holder, load_network
from tiepoint.filters.learned import FILTER_FILE
from tiepoint.geometry.estimate import Problem
from tiepoint.io.exif import gps_position, orientation_of
from tiepoint.io.images import read_image
from tiepoint.io.pictures import stored_exif
from tiepoint.matchers import spot
from tiepoint.matchers.base import KeypointMatcher, Matcher
from tiepoint.matchers.checkpoints import CHECKPOINTS
from tiepoint.matchers.registry import resolve
from tiepoint.pipeline.attempts import first_view
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.pipeline.presets import GLANCE
from tiepoint.pipeline.search import Search
from tiepoint.pipeline.views import ViewSpec, standard_view

WORK_VERSION = "0.1.0"  # change it when stored features or pairs would mislead
CACHE_BYTES = 600_000_000  # of images and features, in each worker
_FEATURES = [part.name for part in fields(Features)]
_EXIF_CAMERA = (0x010F, 0x0110)  # make and model


@dataclass(frozen=True)
class Job:
    """The settings of a run, and where its work is kept. `key` stands for the settings."""

    store: Store
    preset: str
    method: Any
    weights: Path
    seed: int
    key: str

    @classmethod
    def plan(cls, folder: Path, preset: str, method: Any, weights: Any, seed: int) -> Self:
        """Check the options."""
        weights = plan_search(preset, method, None, weights).without_files().weights
        files = [holder(weights, name) / name for name in (NETWORK_FILE, FILTER_FILE)]
        load_network(files[0])
        files.append(SHIPPED_WEIGHTS / "verdict.json")
        if weights != SHIPPED_WEIGHTS:  # spot's own weights, and those of pretrained methods
            files += [
                path
                for path in sorted(weights.iterdir())
                if path.name == spot.FINE_FILE
                or any(known.within(weights) == path for known in CHECKPOINTS.values())
            ]
        # Nothing tells whether a function has changed, so its work is never reused.
        named = not any(map(callable, method if isinstance(method, list | tuple) else [method]))
        key = digest(WORK_VERSION, method if named else uuid.uuid4(), *map(file_digest, files))
        return cls(Store(folder.absolute()), preset, method, weights, seed, key)

    def photo_key(self, photo: Photo) -> str:
        """Of its description."""
        return digest(self.key, photo.key)

    def pair_key(self, first: Photo, second: Photo, thorough: bool) -> str:
        """Of a glance at a pair, or of the preset's full search."""
        return digest(self.key, first.key, second.key, self.seed, thorough and self.preset)

    def first_views(self, image: Prepared) -> list[tuple[Matcher, ViewSpec]]:
        """What a glance needs of every image."""
        views: list[tuple[Matcher, ViewSpec]] = []
        for member in resolve(self.method or "net", self.weights):
            matcher = member.matcher.view_selector or member.matcher
            if isinstance(matcher, KeypointMatcher):
                specs = [first_view(image, matcher), standard_view(image, 1, 45)]
                views += [(matcher, s) for s in specs[: 2 - matcher.invariant] if s.renderable]
        return views


def describe_photo(job: Job, photo: Photo) -> str | None:
    """Store a photo's features, signature and camera. Returns why not, if it is unreadable."""
    _check_reach(job, photo)
    try:
        image, exif = prepare(read_image(photo.path, photo.mask)), stored_exif(photo.path)
    except InputError as error:
        return str(error)
    network = resolve("net", job.weights)[0].matcher
    specs = [standard_view(image, 1, degrees) for degrees in (0, 45)]
    if not specs[0].renderable:
        return f"{photo.name!r} is too small, too narrow, or all masked"
    camera = image.image.camera
    facts = {
        "size": image.size,
        "orientation": orientation_of(exif),
        "focal": camera and camera.fx,
        "maker": " ".join(str(exif.get(tag, "")) for tag in _EXIF_CAMERA),
        "position": gps_position(exif),
        "signature": signature([s.describe(network).descriptors for s in specs if s.renderable]),
    }
    arrays: dict[str, np.ndarray] = {}
    for i, (matcher, view) in enumerate(job.first_views(image)):
        features = view.describe(matcher)
        features = replace(features, descriptors=features.descriptors.astype(np.int16))
        arrays |= {f"{name}{i}": getattr(features, name) for name in _FEATURES}
    job.store.write("feature", job.photo_key(photo), arrays)
    job.store.write("photo", job.photo_key(photo), facts)
    return None


def _check_reach(job: Job, photo: Photo) -> None:
    """A worker that lacks a folder must not pass for a damaged photo."""
    for path in (photo.path, photo.mask, job.store.folder):
        if path is not None and not path.exists():
            raise InputError(f"a worker cannot reach {path}: all need it under that same path")


class _Recent:
    """The photos that this process used last, ready to match."""

    def __init__(self) -> None:
        self.images: OrderedDict[str, Prepared] = OrderedDict()
        self.lock = threading.Lock()

    def get(self, job: Job, photo: Photo) -> Prepared:
        key = job.photo_key(photo)
        with self.lock:
            image = self.images.pop(key, None)
        image = image or _load(job, photo)
        with self.lock:
            self.images[key] = image
            # A pyramid and its smoothed copy, and the features of some views.
            while sum(3 * np.prod(i.size) + 12e6 for i in self.images.values()) > CACHE_BYTES:
                self.images.popitem(last=False)
        return image


recent = _Recent()


def _load(job: Job, photo: Photo) -> Prepared:
    _check_reach(job, photo)
    if Photo.at(photo.name, photo.path, photo.mask).key != photo.key:
        raise InputError(f"{photo.path} changed during the run: run again")
    image = prepare(read_image(photo.path, photo.mask))
    image = replace(image, image=replace(image.image, pixels=image.pyramid[0].pixels))
    with job.store.read("feature", job.photo_key(photo)) as stored:
        for i, (matcher, spec) in enumerate(job.first_views(image)):
            points, frames, descriptors = (stored[f"{name}{i}"] for name in _FEATURES)
            spec.remember(matcher, Features(points, frames, descriptors.astype(np.float32)))
    return image


def search_pair(job: Job, first: Photo, second: Photo, thorough: bool) -> Search:
    """A glance at two described photos, or the preset's full search."""
    a, b = recent.get(job, first), recent.get(job, second)
    plan = plan_search(job.preset if thorough else GLANCE, job.method, None, job.weights)
    *_, search = plan(a, b, Problem("fundamental", a.size, b.size, seed=job.seed))
    return search


def match_pairs(job: Job, pairs: Sequence[tuple[Photo, Photo]], thorough: bool) -> int:
    """Store each pair's verdict and inliers. Returns the number of pairs."""
    for first, second in pairs:
        key = job.pair_key(first, second, thorough)
        if job.store.has("pair", key):
            continue
        search = search_pair(job, first, second, thorough)
        result, matches = conclude(search, triangulate=False), search.matches
        kept = matches[search.inliers(matches) & (matches.correlations > 0) & result.ok]
        # One table, since each array of an archive costs time to open.
        table = np.column_stack(
            [
                kept.points0,
                kept.points1,
                kept.affines.reshape(-1, 4),
                kept.sigmas,
                kept.correlations,
            ]
        )
        verdict = {name: getattr(result, name) for name in ("ok", "reason", "confidence", "case")}
        matrices = {name: getattr(result, name) for name in "HF"}
        matrices = {name: None if m is None else m.tolist() for name, m in matrices.items()}
        job.store.write("pair", key, verdict | matrices | {"table": table.astype(np.float32)})
    return len(pairs)
