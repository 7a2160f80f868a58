"""The methods and filters of a grid, from how users name them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tiepoint.core.digests import digest, file_digest
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.options import Options, declared
from tiepoint.evaluation.trial import Trial
from tiepoint.features.network import NETWORK_FILE
from tiepoint.geometry.estimate import MODELS
from tiepoint.matchers.registry import published_networks
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.policy import PRESETS

OPTIONS = (*declared(Options), "model")
_AUGMENTATION = re.compile(r"(flip|turn|scale|shear)[01]?(:|$)")


@dataclass(frozen=True, eq=False)
class Entrant:
    """A method with a filter. `key` stands for all that its results depend on."""

    method: str
    filter: str
    trial: Trial
    key: str


def listed(option: str, given: Any) -> list[Any]:
    """One item or a list, with its text split at the commas that are not within an `augment=`."""
    found: list[Any] = []
    for part in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(part, str):
            found.append(part)
            continue
        for k, word in enumerate(filter(None, map(str.strip, part.split(",")))):
            if k and re.search(r":augment=[^=]*$", found[-1]) and _AUGMENTATION.match(word.lower()):
                word = f"{found.pop()},{word}"
            found.append(word)
    if not found or (option != "methods" and not all(isinstance(word, str) for word in found)):
        raise InputError(f"{option} must be one name or more")
    return found


def read_entrants(
    methods: Any, filters: Any, options: Mapping[str, Any], trial: Callable[..., Trial]
) -> list[Entrant]:
    """Every method with every filter, checked and loaded. `options` serve where it has none."""
    named: dict[str, dict[str, Any]] = {}
    for name, own in map(_options, listed("methods", methods)):
        if named.setdefault(name, own) != own:
            raise InputError(f"two methods are named {name}: give mappings with a name each")
    published = {name for name, own in named.items() if published_networks(own.get("method"))}
    found, weights = [], options.get("weights")
    for (name, own), keep in product(named.items(), listed("filters", filters)):
        shared = {**options, "filter": keep}
        if published and name not in published:  # what is meant for those is not for ours
            shared |= {
                "device": "cpu",
                "weights": weights if weights and Path(weights, NETWORK_FILE).exists() else None,
            }
        found.append(_entrant(name, shared | own, trial))
    return list({(entrant.method, entrant.filter): entrant for entrant in found}.values())


def _options(method: Any) -> tuple[str, dict[str, Any]]:
    """A method's name, and its options of `match`."""
    own: dict[str, Any]
    if isinstance(method, str):
        head, *rest = re.split(r":(?=\w+=)", method)
        name, own = (
            method,
            {"preset" if head in PRESETS else "method": head}
            | {key: _value(key, text) for key, text in (part.split("=", 1) for part in rest)},
        )
    else:
        own = dict(method) if isinstance(method, Mapping) else {"method": method}
        name = own.pop("name", None) or ":".join(
            str(getattr(value, "__name__", value)) for value in own.values()
        )
    return name, {check_choice("option of a method", key, OPTIONS): own[key] for key in own}


def _value(option: str, text: str) -> object:
    """An option's value from its text, which for a number or a switch is as in JSON."""
    field = declared(Options).get(option)
    if not (field and {field[1].typed, *get_args(field[1].typed)} & {int, float, bool}):
        return text
    try:
        return json.loads(text.lower()) if text.isalpha() or text.isdigit() else float(text)
    except ValueError as error:
        raise InputError(f"the option {option} of a method cannot be {text!r}") from error


def _entrant(name: str, options: dict[str, Any], trial: Callable[..., Trial]) -> Entrant:
    model = options.pop("model", None)
    plan = plan_search(**options).without_files()
    made = trial(plan, model and check_choice("model", model, MODELS))
    checks = [plain(check.maps) for check in made.consistency]
    key = digest(_code_digest(), plan.digest(), model, made.protocol, made.detail, checks)
    return Entrant(name, options["filter"], made, key)


@cache
def _code_digest() -> str:
    """A name for the package's source, which in a checkout changes while its version does not."""
    return digest(*map(file_digest, sorted(Path(__file__).parent.parent.rglob("*.py"))))


def plain(values: Sequence[Any]) -> list[Any]:
    """With arrays as lists, whose text is exact."""
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
