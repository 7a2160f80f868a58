"""The methods and filters of a grid, from how users name them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tiepoint.core.digests import digest
from tiepoint.core.errors import InputError, check_choice
from tiepoint.evaluation.trial import Trial
from tiepoint.features.network import NETWORK_FILE
from tiepoint.geometry.estimate import MODELS
from tiepoint.matchers.registry import published_networks
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.presets import PRESETS

OPTIONS = ("preset", "method", "filter", "ensemble", "augment", "weights", "device", "model")


@dataclass(frozen=True, eq=False)
class Entrant:
    """A method with a filter. `key` stands for all that its results depend on."""

    method: str
    filter: str
    trial: Trial
    key: str


def listed(option: str, given: Any) -> list[Any]:
    """One item or a list, with its text split at commas."""
    parts = given if isinstance(given, list | tuple) else [given]
    found = [
        word
        for part in parts
        for word in (
            [w.strip() for w in part.split(",") if w.strip()] if isinstance(part, str) else [part]
        )
    ]
    if not found or (option != "methods" and not all(isinstance(word, str) for word in found)):
        raise InputError(f"{option} must be one name or more")
    return found


def read_entrants(
    methods: Any, filters: Any, weights: Any, device: str, seed: int, trial: Callable[..., Trial]
) -> list[Entrant]:
    """Every method with every filter, checked and loaded."""
    named: dict[str, dict[str, Any]] = {}
    for name, own in map(_options, listed("methods", methods)):
        if named.setdefault(name, own) != own:
            raise InputError(f"two methods are named {name}: give mappings with a name each")
    published = {name for name, own in named.items() if published_networks(own.get("method"))}
    found = []
    for (name, own), keep in product(named.items(), listed("filters", filters)):
        shared = {"weights": weights, "device": device, "filter": keep, "seed": seed}
        if published and name not in published:  # what is meant for those is not for ours
            shared |= {
                "device": "cpu",
                "weights": weights if weights and Path(weights, NETWORK_FILE).exists() else None,
            }
        found.append(_entrant(name, shared | own, trial))
    return list({(entrant.method, entrant.filter): entrant for entrant in found}.values())


def _options(method: Any) -> tuple[str, dict[str, Any]]:
    """A method's name, and its options of `match`."""
    if isinstance(method, str):
        head, *rest = re.split(r":(?=\w+=)", method)
        name, own = (
            method,
            {"preset" if head in PRESETS else "method": head}
            | dict(part.split("=", 1) for part in rest),
        )
    else:
        own = dict(method) if isinstance(method, Mapping) else {"method": method}
        name = own.pop("name", None) or ":".join(
            str(getattr(value, "__name__", value)) for value in own.values()
        )
    return name, {check_choice("option of a method", key, OPTIONS): own[key] for key in own}


def _entrant(name: str, options: dict[str, Any], trial: Callable[..., Trial]) -> Entrant:
    model = options.pop("model", None)
    plan = plan_search(**options).without_files()
    made = trial(plan, model and check_choice("model", model, MODELS))
    checks = [plain(check.maps) for check in made.consistency]
    key = digest(plan.digest(), model, made.protocol, made.detail, checks)
    return Entrant(name, options["filter"], made, key)


def plain(values: Sequence[Any]) -> list[Any]:
    """With arrays as lists, whose text is exact."""
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
