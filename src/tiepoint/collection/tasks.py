"""What workers do: describe a photo, and match pairs. Both leave their results in the store."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL.ExifTags import GPS, IFD
from PIL.Image import Exif

from tiepoint.collection.photos import Photo
from tiepoint.collection.retrieval import signature
from tiepoint.collection.store import Store
from tiepoint.core.digests import digest
from tiepoint.core.errors import InputError
from tiepoint.core.features import Features
from tiepoint.core.options import SearchOptions
from tiepoint.features.network import NETWORK_FILE
from tiepoint.io.exif import gps_position, orientation_of
from tiepoint.io.images import read_image
from tiepoint.io.pictures import stored_exif
from tiepoint.matchers.base import KeypointMatcher, Matcher
from tiepoint.matchers.methods import net
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.plan import Plan, plan_search
from tiepoint.pipeline.policy import SCREEN
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.pipeline.views import ViewSpec, first_view, standard_view

CACHE_BYTES = 600_000_000  # of images and features, in each worker
_FEATURES = [part.name for part in fields(Features)]
_EXIF_CAMERA = (0x010F, 0x0110)  # make and model


@dataclass(frozen=True)
class Job:
    """The options of a run, and where its work is kept.

    `key` stands for the options that decide features, and `pairs_key` for those that decide pairs,
    but for the preset.
    """

    store: Store
    options: SearchOptions
    seed: int
    key: str
    pairs_key: str

    @classmethod
    def plan(cls, folder: Path, options: SearchOptions) -> Self:
        """Check the options."""
        plan = plan_search(**options).without_files()
        plan.weights.network(NETWORK_FILE)
        key = plan.digest(*plan.options.keys() - {"method", "weights", "device"})
        if options.get("weights") is not None:
            options = options | {"weights": plan.weights.folder}
        return cls(Store(folder.absolute()), options, plan.seed, key, plan.digest("preset"))

    @property
    def planned(self) -> Plan:
        """The options, loaded in this process."""
        return plan_search(**self.options)

    def photo_key(self, photo: Photo) -> str:
        """Of its description."""
        return digest(self.key, photo.key, photo.oblique)

    def signature(self, photo: Photo) -> np.ndarray:
        """Of a described photo, for retrieval."""
        with self.store.read("photo", self.photo_key(photo)) as stored:
            return stored["signature"]

    def pair_key(self, first: Photo, second: Photo, thorough: bool) -> str:
        """Of a glance at a pair, or of the preset's full search."""
        preset = thorough and self.options.get("preset", "default")
        return digest(self.pairs_key, first.key, second.key, first.camera, second.camera, preset)

    def first_views(self, image: Prepared, oblique: bool) -> list[tuple[Matcher, ViewSpec]]:
        """What is described beforehand, for the glances at an image."""
        views: list[tuple[Matcher, ViewSpec]] = []
        plan = self.planned
        for own in [member.matcher for member in plan.members] or [net(plan.weights)]:
            matcher = own.view_selector or own
            if isinstance(matcher, KeypointMatcher):
                specs = [first_view(image, matcher), standard_view(image, 1, 45)]
                specs = specs[: 1 + (oblique and not matcher.invariant)]
                views += [(matcher, spec) for spec in specs if spec.renderable]
        return views


def describe_photo(job: Job, photo: Photo) -> str | None:
    """Store a photo's features, signature and camera. Returns why not, if it is unreadable."""
    _check_reach(job, photo)
    try:
        image, exif = prepare(read_image(photo.path, photo.mask)), stored_exif(photo.path)
    except InputError as error:
        return str(error)
    network = net(job.planned.weights)
    specs = [standard_view(image, 1, degrees) for degrees in (0, 45)[: 1 + photo.oblique]]
    if not specs[0].renderable:
        return f"{photo.name!r} is too small, too narrow, or all masked"
    camera = image.image.camera
    facts = {
        "size": image.size,
        "orientation": orientation_of(exif),
        "focal": camera and camera.fx,
        "maker": " ".join(str(exif.get(tag, "")) for tag in _EXIF_CAMERA),
        "position": gps_position(exif),
        "altitude": _altitude(exif),
        "signature": signature([s.describe(network).descriptors for s in specs if s.renderable]),
    }
    arrays: dict[str, np.ndarray] = {}
    for i, (matcher, view) in enumerate(job.first_views(image, photo.oblique)):
        features = view.describe(matcher)
        features = replace(features, descriptors=features.descriptors.astype(np.int16))
        arrays |= {f"{name}{i}": getattr(features, name) for name in _FEATURES}
    job.store.write("feature", job.photo_key(photo), arrays)
    job.store.write("photo", job.photo_key(photo), facts)
    return None


def _altitude(exif: Exif) -> float | None:
    """In metres, if the GPS tags have one."""
    tags = exif.get_ifd(IFD.GPSInfo)
    try:
        metres = float(tags[GPS.GPSAltitude])
    except KeyError, TypeError, ValueError:
        return None
    below = tags.get(GPS.GPSAltitudeRef) in (1, b"\1")
    return (-metres if below else metres) if np.isfinite(metres) else None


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
        for i, (matcher, spec) in enumerate(job.first_views(image, photo.oblique)):
            points, frames, descriptors = (stored[f"{name}{i}"] for name in _FEATURES)
            spec.remember(matcher, Features(points, frames, descriptors.astype(np.float32)))
    return image


def search_pair(job: Job, first: Photo, second: Photo, thorough: bool) -> Alignment:
    """A glance at two described photos, or the preset's full search."""
    a, b = recent.get(job, first), recent.get(job, second)
    plan = job.planned if thorough else replace(job.planned, preset=SCREEN)
    return plan.search(a, b, "fundamental", first.camera, second.camera)


def match_pairs(job: Job, pairs: Sequence[tuple[Photo, Photo]], thorough: bool) -> int:
    """Store each pair's verdict and inliers. Returns the number of pairs."""
    for first, second in pairs:
        key = job.pair_key(first, second, thorough)
        if job.store.has("pair", key):
            continue
        alignment = search_pair(job, first, second, thorough)
        result = conclude(alignment, triangulate=False)
        kept = alignment.tie_points if result.ok else alignment.tie_points[:0]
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
        told = "ok", "reason", "confidence", "case", "mirrored"
        verdict, evidence = (
            {name: getattr(result, name) for name in told},
            alignment.verdict.evidence,
        )
        verdict |= {"support": evidence.support, "agreement": evidence.agreement}
        matrices = {name: getattr(result, name) for name in "HF"}
        matrices = {name: None if m is None else m.tolist() for name, m in matrices.items()}
        job.store.write("pair", key, verdict | matrices | {"table": table.astype(np.float32)})
    return len(pairs)
