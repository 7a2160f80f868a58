"""Filters take a matcher's proposals, and the px² of each image that it saw, to likely matches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tiepoint.core.errors import check_choice
from tiepoint.core.features import Matches
from tiepoint.core.weights import Weights
from tiepoint.filters import adalam, learned
from tiepoint.matchers.base import Proposals

PLENTY = 300

Filter = Callable[[Proposals, tuple[float, float]], Matches]


def locally_affine(found: Proposals, areas: tuple[float, float]) -> Matches:
    """What AdaLAM keeps."""
    return adalam.adalam(found.matches, found.distinct, areas)


def auto(found: Proposals, areas: tuple[float, float], weights: Weights) -> Matches:
    """What AdaLAM keeps and, unless that is plenty, what the learned filter keeps too."""
    kept = locally_affine(found, areas)
    if len(kept) > min(PLENTY, max(PLENTY / 3, len(found.matches) / 5)):
        return kept
    more = learned.learned(found, areas, weights)
    return Matches.join([more, kept[~np.isin(kept.points0 @ [1, 1j], more.points0 @ [1, 1j])]])


def choose_filter(name: str | None, weights: Weights) -> Filter:
    """The filter of this name; `auto` for None."""
    filters: dict[str, Filter] = {
        "auto": partial(auto, weights=weights),
        "none": lambda found, _: found.matches[found.mutual],
        "ratio": lambda found, _: found.matches[found.distinct],
        "adalam": locally_affine,
        "learned": partial(learned.learned, weights=weights),
    }
    return filters[check_choice("filter", "auto" if name is None else name, filters)]
