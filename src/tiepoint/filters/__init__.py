"""Filters take a matcher's proposals, and the px² of each image that it saw, to likely matches."""

from collections.abc import Callable

from tiepoint.core.features import Matches
from tiepoint.filters import adalam, learned
from tiepoint.matchers.base import Proposals

Filter = Callable[[Proposals, tuple[float, float]], Matches]

FILTERS: dict[str, Filter] = {
    "none": lambda found, _: found.matches[found.mutual],
    "ratio": lambda found, _: found.matches[found.distinct],
    "adalam": lambda found, areas: adalam.adalam(found.matches, found.distinct, areas),
    "learned": learned.learned,
}
