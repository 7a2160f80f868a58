"""The options that say how to search a pair, checked once and ready to run."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError, check_choice
from tiepoint.filters import Filter, choose_filter
from tiepoint.geometry.estimate import Problem
from tiepoint.matchers.base import Matcher
from tiepoint.matchers.outside import FileMatcher
from tiepoint.matchers.registry import Member, resolve, weights_folder
from tiepoint.pipeline import ensembles
from tiepoint.pipeline.augmentation import Augmentation, read_augmentations
from tiepoint.pipeline.prepare import Prepared
from tiepoint.pipeline.presets import PRESETS, Preset
from tiepoint.pipeline.search import Search


@dataclass(frozen=True, eq=False)
class Plan:
    """Without `members`, the preset's own matchers share one search."""

    preset: Preset
    filter: Filter
    weights: Path
    members: tuple[Member, ...] = ()
    augmentations: tuple[Augmentation, ...] = ()
    rule: str = "pool"

    @property
    def files(self) -> list[FileMatcher]:
        """The members that hold one pair's matches, and so serve no other pair."""
        return [m.matcher for m in self.members if isinstance(m.matcher, FileMatcher)]

    def without_files(self) -> "Plan":
        """Itself, for use on more than one pair of whole images."""
        if self.files:
            raise InputError(f"a file of matches, such as {self.files[0].path}, serves only match")
        return self

    def _matcher(self, member: Member | None, usual: str) -> Matcher:
        return (member or resolve(usual, self.weights)[0]).matcher

    def __call__(self, first: Prepared, second: Prepared, problem: Problem) -> Iterator[Search]:
        """Search a pair, yielding after each attempt; an ensemble yields once, at its end."""
        for file in self.files:
            file.check(first.size, second.size)
        runs = [
            (member, augmentation)
            for member in self.members or [None]
            for augmentation in (None, *self.augmentations)
            if not (augmentation and member and member.matcher in self.files)
        ]
        searches: dict[str, Search] = {}
        for member, augmentation in runs:
            search = Search(
                first, second, problem, self.filter, augmentation.maps if augmentation else None
            )
            for _ in self.preset.run(search, partial(self._matcher, member)):
                if len(runs) == 1:
                    yield search
            name = (member.name if member else "preset") + (
                f"/{augmentation.name}" if augmentation else ""
            )
            searches[f"{name}#{len(searches) + 1}" if name in searches else name] = search
        if len(runs) > 1:
            seconds: Counter = Counter()
            for search in searches.values():
                seconds.update(search.seconds)
            combined = ensembles.combine(list(searches.values()), self.rule)
            yield replace(combined, members=searches, seconds=seconds)


def plan_search(
    preset: str | Preset = "default",
    method: Any = None,
    filter: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    ensemble: str = "pool",
    augment: Any = None,
    device: str = "cpu",
) -> Plan:
    """Check these options of `match`, and load what they need."""
    steps = (
        preset if isinstance(preset, Preset) else PRESETS[check_choice("preset", preset, PRESETS)]
    )
    folder = weights_folder(weights, method)
    members = resolve("net" if method is None else method, folder, device)
    augmentations = tuple(read_augmentations(() if augment is None else augment))
    if (
        check_choice("ensemble", ensemble, ensembles.RULES) != "pool"
        and len(members) == 1
        and not augmentations
    ):
        raise InputError(f"ensemble {ensemble} needs several methods, as in sift+net, or augment")
    return Plan(
        steps,
        choose_filter(filter, folder),
        folder,
        () if method is None else members,
        augmentations,
        ensemble,
    )
