"""The matchers by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError
from tiepoint.features import classic
from tiepoint.features.network import NetworkExtractor, quarter_turned
from tiepoint.matchers.base import FunctionMatcher, KeypointMatcher, Matcher


@dataclass(frozen=True)
class Method:
    """A line of `tiepoint methods`."""

    name: str
    summary: str
    needs: str
    licence: str


METHODS = (
    Method("net", "Our detector-descriptor network, in int8", "nothing", "Apache-2.0"),
    Method("sift", "SIFT, from OpenCV", "nothing", "Apache-2.0"),
    Method("rootsift", "SIFT under the Hellinger distance", "nothing", "Apache-2.0"),
    Method("orb", "ORB under the Hamming distance, from OpenCV", "nothing", "Apache-2.0"),
)


def resolve(method: Any, weights: Path) -> tuple[Matcher, ...]:
    """The matchers for a name, names joined by `+`, a callable, or a list of these."""
    if callable(method):
        return (FunctionMatcher(method),)
    if isinstance(method, list | tuple) and method:
        return tuple(dict.fromkeys(found for part in method for found in resolve(part, weights)))
    if isinstance(method, str) and "+" in method:
        return resolve(method.split("+"), weights)
    match method.strip().lower() if isinstance(method, str) else None:
        case "net":
            return (KeypointMatcher(NetworkExtractor(weights), 0.8, quarter_turned),)
        case "sift":
            return (KeypointMatcher(classic.sift, 0.85**2),)
        case "rootsift":
            return (KeypointMatcher(classic.root_sift, 0.85**2),)
        case "orb":  # its squared distances are Hamming distances already
            return (KeypointMatcher(classic.orb, 0.85),)
    names = ", ".join(known.name for known in METHODS)
    raise InputError(f"unknown method {method!r}; choose from {names}")
