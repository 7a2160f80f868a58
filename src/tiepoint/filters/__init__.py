"""Filters take a matcher's proposals, and the px² of each image that it saw, to likely matches."""

from collections.abc import Callable

import numpy as np

from tiepoint.core.features import Matches
from tiepoint.filters import adalam, learned
from tiepoint.matchers.base import Proposals

PLENTY = 300

Filter = Callable[[Proposals, tuple[float, float]], Matches]


def auto(found: Proposals, areas: tuple[float, float]) -> Matches:
    """What AdaLAM keeps and, unless that is plenty, what the learned filter keeps too."""
    kept = adalam.adalam(found.matches, found.distinct, areas)
    if len(kept) > PLENTY:
        return kept
    more = learned.learned(found, areas)
    return Matches.join([more, kept[~np.isin(kept.points0 @ [1, 1j], more.points0 @ [1, 1j])]])


FILTERS: dict[str, Filter] = {
    "auto": auto,
    "none": lambda found, _: found.matches[found.mutual],
    "ratio": lambda found, _: found.matches[found.distinct],
    "adalam": lambda found, areas: adalam.adalam(found.matches, found.distinct, areas),
    "learned": learned.learned,
}
