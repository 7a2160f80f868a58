"""From the options `method`, `weights` and `device` to matchers."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath, Method
from tiepoint.core.weights import SHIPPED_WEIGHTS, Weights, has_cuda
from tiepoint.features.network import NETWORK_FILE
from tiepoint.io import matches
from tiepoint.matchers.base import Matcher
from tiepoint.matchers.checkpoints import CHECKPOINTS
from tiepoint.matchers.methods import METHODS
from tiepoint.matchers.outside import FileMatcher, FunctionMatcher


@dataclass(frozen=True)
class Member:
    """A matcher, under the `name` that results give it."""

    name: str
    matcher: Matcher


def published_networks(method: Method | Sequence[Method] | None) -> list[str]:
    """The names of the checkpoints that a method needs."""
    names = (part.partition("@")[0] for part in _parts(method or "net") if isinstance(part, str))
    return [needed for name in names if name in METHODS for needed in METHODS[name].checkpoints]


def open_weights(
    folder: FilePath | None, method: Method | Sequence[Method] | None = None, device: str = "cpu"
) -> Weights:
    """The bundle that the option `weights` names, which must hold something that `method` uses."""
    if not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:\d{1,3})?", device)):
        raise InputError(f"unknown device {device!r}; choose from cpu, cuda, cuda:N")
    published = published_networks(method)
    if device != "cpu" and not (published or has_cuda()):
        raise InputError(
            f"device {device} needs a GPU, and onnxruntime-gpu in place of onnxruntime"
        )
    path = SHIPPED_WEIGHTS if folder is None else Path(folder).absolute()
    if not ((path / NETWORK_FILE).exists() or any(CHECKPOINTS[n].within(path) for n in published)):
        wanted = CHECKPOINTS[published[0]].file if published else NETWORK_FILE
        raise InputError(f"cannot read the weights {path / wanted}: there is no such file")
    return Weights(path, device)


def resolve(
    method: Method | Sequence[Method], weights: Weights | None = None
) -> tuple[Member, ...]:
    """The members for a name, names joined by `+`, a file, a callable, or a list of these."""
    members: list[Member] = []
    for part in _parts(method):
        if isinstance(part, str):
            members.append(Member(part, _named(part, weights or Weights())))
        elif isinstance(part, Path):
            members.append(Member(part.name, FileMatcher(part, *matches.read_matches(part))))
        else:
            name = getattr(part, "__name__", type(part).__name__)
            members.append(Member(name, FunctionMatcher(part)))
    return tuple(members)


def _parts(method: object) -> list[Any]:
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


def _unknown(method: object) -> InputError:
    listed = (name for name, known in METHODS.items() if known.listed)
    return InputError(f"unknown method {method!r}; choose from {', '.join(listed)}")


def _named(name: str, weights: Weights) -> Matcher:
    stem, *variant = name.split("@", 1)
    if stem not in METHODS or (variant and not METHODS[stem].variants):
        raise _unknown(name)
    return METHODS[stem].build(weights, *variant)
