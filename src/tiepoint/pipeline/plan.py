"""The options of a search, checked once and ready to run on any pair."""

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from tiepoint import __version__
from tiepoint.core.camera import Camera
from tiepoint.core.digests import digest
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.options import Options, with_defaults
from tiepoint.core.prior import Prior
from tiepoint.core.weights import Weights, stamped_digest
from tiepoint.filters import Filter, choose_filter
from tiepoint.geometry.estimate import Problem
from tiepoint.io.maps import read_map
from tiepoint.matchers.base import Matcher
from tiepoint.matchers.checkpoints import locate
from tiepoint.matchers.methods import METHODS
from tiepoint.matchers.outside import FileMatcher
from tiepoint.matchers.registry import Member, open_weights, published_networks, resolve
from tiepoint.pipeline import ensembles
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.augmentation import Augmentation, read_augmentations
from tiepoint.pipeline.choose import choose, unflipped
from tiepoint.pipeline.context import Context
from tiepoint.pipeline.policy import PRESETS, Preset
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.search import search
from tiepoint.pipeline.views import predicted_map

MAX_POINTS = 10_000_000


@dataclass(frozen=True, eq=False)
class Plan:
    """`options` has every field of `Options`, as given or by default; the rest is made from them.

    Without `members`, the preset's own matchers share one search.
    """

    options: Mapping[str, Any]
    preset: Preset
    filter: Filter
    weights: Weights
    members: tuple[Member, ...]
    augmentations: tuple[Augmentation, ...]
    prior: Prior | None

    @property
    def seed(self) -> int:
        """Of the random sampling."""
        return int(self.options["seed"])

    @property
    def files(self) -> list[FileMatcher]:
        """The members that hold one pair's matches, and so serve no other pair."""
        return [m.matcher for m in self.members if isinstance(m.matcher, FileMatcher)]

    def without_files(self) -> Plan:
        """Itself, for use on more than one pair of whole images."""
        if self.files:
            raise InputError(f"a file of matches, such as {self.files[0].path}, serves only match")
        return self

    def digest(self, *ignored: str) -> str:
        """A name for all that decides a result, but for the `ignored` options, for keying caches.

        Nothing tells whether a function has changed, so a plan with one gets a new name each time.
        """
        given = self.options["method"]
        opaque = any(map(callable, given if isinstance(given, list | tuple) else [given]))
        checkpoints = (locate(name, self.weights.folder) for name in published_networks(given))
        options = {
            **self.options,
            "method": uuid.uuid4() if opaque or self.files else [m.name for m in self.members],
            "weights": [self.weights.digest, *map(stamped_digest, checkpoints)],
            "augment": [np.array(each.maps).tolist() for each in self.augmentations],
            "prior": self.prior and self.prior.H.tolist(),
        }
        return digest(__version__, [item for item in options.items() if item[0] not in ignored])

    def context(
        self,
        first: Prepared,
        second: Prepared,
        model: str = "auto",
        camera0: Camera | None = None,
        camera1: Camera | None = None,
    ) -> Context:
        """For estimating one of `estimate.MODELS` between two images."""
        problem = Problem(model, first.size, second.size, camera0, camera1, self.seed, self.prior)
        least = self.options["min_confidence"]
        return Context(first, second, problem, self.filter, self.weights, least)

    def search(
        self,
        first: Prepared,
        second: Prepared,
        model: str = "auto",
        camera0: Camera | None = None,
        camera1: Camera | None = None,
    ) -> Alignment:
        """The best alignment of two images, whether or not the verdict accepts it."""
        *_, best = self.steps(self.context(first, second, model, camera0, camera1))
        return choose(best)

    def steps(self, context: Context) -> Iterator[Alignment]:
        """The best alignment after each attempt. An ensemble gives only one, at its end."""
        for file in self.files:
            file.check(context.first.size, context.second.size)
        if self.prior and np.linalg.det(predicted_map(self.prior.H, *context.images)) < 0:
            context = context.flipping()
        runs = [
            (member, augmentation)
            for member in self.members or [None]
            for augmentation in (None, *self.augmentations)
            if not (augmentation and member and member.matcher in self.files)
        ]
        if len(runs) == 1:
            yield from search(context, self.preset, partial(self._matcher, runs[0][0]))
            return
        found: dict[str, Alignment] = {}
        for member, augmentation in runs:
            name = member.name if member else "preset"
            name += f"/{augmentation.name}" if augmentation else ""
            name += f"#{len(found) + 1}" if name in found else ""
            own = replace(context, maps=augmentation.maps if augmentation else None)
            *_, found[name] = search(own, self.preset, partial(self._matcher, member))
        combined = ensembles.combine(list(found.values()), self.options["ensemble"])
        yield replace(combined, members={n: unflipped(own) for n, own in found.items()})

    def _matcher(self, member: Member | None, usual: str) -> Matcher:
        return member.matcher if member else METHODS[usual].build(self.weights)


def plan_search(**given: Unpack[Options]) -> Plan:
    """Check the options, and load what they need."""
    options = with_defaults(given)
    preset = PRESETS[check_choice("preset", options["preset"], PRESETS)]
    options["seed"] = check_count("seed", options["seed"])
    if not (isinstance(least := options["min_confidence"], Real) and 0 <= float(least) <= 1):
        raise InputError(f"min_confidence must be from 0 to 1, not {least!r}")
    wanted = options["max_points"]
    if wanted is not None and check_count("max_points", wanted, 1) > MAX_POINTS:
        raise InputError(f"max_points is over the limit of {MAX_POINTS:,}")
    method, augment = options["method"], options["augment"]
    weights = open_weights(options["weights"], method, options["device"])
    members = () if method is None else resolve(method, weights)
    augmentations = tuple(read_augmentations(() if augment is None else augment))
    rule = check_choice("ensemble", options["ensemble"], ensembles.RULES)
    if rule != "pool" and len(members) < 2 and not augmentations:
        raise InputError(f"ensemble {rule} needs several methods, as in sift+net, or augment")
    keep, prior = choose_filter(options["filter"], weights), _prior(options)
    return Plan(options, preset, keep, weights, members, augmentations, prior)


def _prior(options: Mapping[str, Any]) -> Prior | None:
    H, bound = options["prior"], options["max_shift"]
    if bound is not None and not (isinstance(bound, Real) and float(bound) > 0):
        raise InputError(f"max_shift must be a number of pixels above 0, not {bound!r}")
    if H is None and bound is None:
        return None
    return Prior(np.eye(3) if H is None else read_map(H, "prior"), float(bound or np.inf))
