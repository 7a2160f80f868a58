"""The matchers by name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.extras import require
from tiepoint.features import classic, multiscale
from tiepoint.features.network import NETWORK_FILE, NetworkExtractor, quarter_turned
from tiepoint.features.runtime import SHIPPED_WEIGHTS, holder
from tiepoint.io import matches
from tiepoint.matchers import spot
from tiepoint.matchers.base import KeypointMatcher, Matcher
from tiepoint.matchers.catalogue import DESCRIPTORS, METHODS, RULES
from tiepoint.matchers.checkpoints import CHECKPOINTS
from tiepoint.matchers.nearest import nearest_neighbours
from tiepoint.matchers.outside import FileMatcher, FunctionMatcher
from tiepoint.matchers.pruning import Pruning

RATIO = 0.85**2
SCALES, MAX_SCALES = 5, 16
_MULTISCALE = re.compile(rf"({'|'.join(DESCRIPTORS)})-({'|'.join(RULES)})(?:@(\d{{1,4}}))?")


@dataclass(frozen=True)
class Member:
    """A matcher, under the `name` that results give it."""

    name: str
    matcher: Matcher


def published_networks(method: Any) -> list[str]:
    """The names of the checkpoints that a method needs."""
    names = (part for part in _parts(method or "net") if isinstance(part, str))
    return [checkpoint for name in names for checkpoint in _checkpoints(name)]


def weights_folder(weights: str | os.PathLike[str] | None, method: Any = None) -> Path:
    """The folder that the option `weights` names, which must hold something that is used."""
    if weights is None:
        return SHIPPED_WEIGHTS
    folder = Path(weights).absolute()
    published = published_networks(method)
    if not (
        (folder / NETWORK_FILE).exists()
        or any(CHECKPOINTS[name].within(folder) for name in published)
    ):
        wanted = CHECKPOINTS[published[0]].file if published else NETWORK_FILE
        raise InputError(f"cannot read the weights {folder / wanted}: there is no such file")
    return folder


def resolve(
    method: Any, weights: Path = SHIPPED_WEIGHTS, device: str = "cpu"
) -> tuple[Member, ...]:
    """The members for a name, names joined by `+`, a file, a callable, or a list of these."""
    if not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:\d{1,3})?", device)):
        raise InputError(f"unknown device {device!r}; choose from cpu, cuda, cuda:N")
    if device != "cpu" and not published_networks(method):
        raise InputError(
            f"device {device} is for the pretrained methods; the others run on the CPU"
        )
    members: list[Member] = []
    for part in _parts(method):
        if isinstance(part, str):
            members.append(Member(part, _named(part, weights, device)))
        elif isinstance(part, Path):
            members.append(Member(part.name, FileMatcher(part, *matches.read_matches(part))))
        else:
            members.append(
                Member(getattr(part, "__name__", type(part).__name__), FunctionMatcher(part))
            )
    return tuple(members)


def _parts(method: Any) -> list[Any]:
    """Each name, Path and callable, once."""
    if isinstance(method, list | tuple) and method:
        found = [part for given in method for part in _parts(given)]
        return [part for k, part in enumerate(found) if part not in found[:k]]
    if callable(method):
        return [method]
    if isinstance(method, os.PathLike):
        return [Path(method)]
    if not isinstance(method, str):
        raise _unknown(method)
    if "+" in method and not os.path.isfile(method):
        return _parts(method.split("+"))
    name = method.strip()
    return [Path(name) if name.lower().endswith(matches.SUFFIXES) else name.lower()]


def _unknown(method: Any) -> InputError:
    return InputError(
        f"unknown method {method!r}; choose from {', '.join(known.name for known in METHODS)}"
    )


def _checkpoints(name: str) -> tuple[str, ...]:
    """The published networks that a method needs."""
    scaled = _MULTISCALE.fullmatch(name)
    return next((m.checkpoints for m in METHODS if m.name == (scaled[1] if scaled else name)), ())


def _named(name: str, weights: Path, device: str) -> Matcher:
    ours = holder(weights, NETWORK_FILE)
    net = KeypointMatcher(NetworkExtractor(ours), 0.8, quarter_turned)
    if needed := _checkpoints(name):
        require("pretrained")
        from tiepoint.matchers import pretrained

        networks = list(map(pretrained.networks(weights, device), needed))
    if scaled := _MULTISCALE.fullmatch(name):
        plain: dict[str, multiscale.Describer] = {
            "sift": multiscale.sift_at,
            "rootsift": multiscale.root_sift_at,
            "net": multiscale.NetworkAt(ours),
            "patch": multiscale.raw_at,
        }
        describer = pretrained.PatchNetwork(*networks) if needed else plain[scaled[1]]
        if not 1 <= (count := int(scaled[3] or SCALES)) <= MAX_SCALES:
            raise InputError(f"{name} must have from 1 to {MAX_SCALES} scales")
        search: Any = (
            nearest_neighbours
            if scaled[2] == "concat"
            else Pruning(count, scaled[2] == "top-bottom")
        )
        return KeypointMatcher(
            multiscale.MultiScale(describer, multiscale.supports(count)), RATIO, search=search
        )
    match name:
        case "net":
            return net
        case _ if name.partition("@")[0] == "spot":
            variant = name.partition("@")[2]
            switches = spot.VARIANTS[
                variant and check_choice("variant of spot", variant, list(spot.VARIANTS)[1:])
            ]
            return spot.SpotMatcher(holder(weights, spot.FINE_FILE), net, switches)
        case "sift":
            return KeypointMatcher(classic.sift, RATIO)
        case "rootsift":
            return KeypointMatcher(classic.root_sift, RATIO)
        case "orb":  # its squared distances are Hamming distances already
            return KeypointMatcher(classic.orb, 0.85)
        case "patch" | "hardnet" | "sosnet":
            return _named(f"{name}-concat@1", weights, device)
        case "dsp-sift" | "asv-sift":
            combine = multiscale.pooled if name == "dsp-sift" else multiscale.voted
            return KeypointMatcher(
                multiscale.MultiScale(multiscale.sift_at, multiscale.RIVALS_SUPPORTS, combine),
                RATIO,
            )
        case "keynet-affnet-hardnet":
            return KeypointMatcher(pretrained.KeyNetAffNetHardNet(*networks), RATIO)
        case "loftr" | "efficient-loftr":
            return FunctionMatcher(pretrained.Dense(*networks), net)
        case _ if needed:
            return pretrained.SparseMatcher(net, *networks)
    raise _unknown(name)
