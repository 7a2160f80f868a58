"""The options of a search, declared once for Python and for the command line.

An option is one field. A function or command takes it by declaring `**options: Unpack[...]`.
This module imports nothing heavy, so that `tiepoint --help` stays quick.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Protocol,
    TypedDict,
    get_args,
    get_type_hints,
)


class Array(Protocol):
    """A NumPy array, or whatever converts to one."""

    def __array__(self) -> Any: ...


type FilePath = str | os.PathLike[str]
type Method = FilePath | Callable[..., Sequence[object]]
type Matrix = Sequence[Sequence[float]] | Array


@dataclass(frozen=True)
class Option:
    """An option's default; and on the command line its type, placeholder and help."""

    default: object
    typed: object
    placeholder: str
    help: str


class SearchOptions(TypedDict, total=False):
    """How any pair is searched."""

    preset: Annotated[str, Option("default", str, "NAME", "fast, default or best.")]
    method: Annotated[
        Method | Sequence[Method] | None,
        Option(None, str | None, "NAME", "Matchers to use instead, such as spot or sift+net."),
    ]
    filter: Annotated[
        str | None, Option(None, str | None, "NAME", "auto, none, ratio, adalam or learned.")
    ]
    ensemble: Annotated[
        str, Option("pool", str, "RULE", "pool, agree, average, weighted or variance.")
    ]
    augment: Annotated[
        str | Sequence[object] | None,
        Option(None, str | None, "MAPS", "Also match under these, such as flip,turn:30."),
    ]
    weights: Annotated[
        FilePath | None,
        Option(None, Path | None, "DIR", "From `tiepoint train`, or a pretrained method's files."),
    ]
    device: Annotated[str, Option("cpu", str, "NAME", "Where networks run: cpu, cuda or cuda:N.")]
    min_confidence: Annotated[
        float, Option(0.5, float, "P", "The least confidence that counts as a match.")
    ]
    seed: Annotated[int, Option(0, int, "N", "Seed of the random sampling.")]


class PointOptions(SearchOptions, total=False):
    """For calls that give tie points."""

    max_points: Annotated[
        int | None, Option(None, int | None, "N", "How many tie points are wanted.")
    ]


class PairOptions(SearchOptions, total=False):
    """For calls on one pair, of which something may be known already."""

    prior: Annotated[
        FilePath | Matrix | None,
        Option(None, str | None, "MAP", "A rough 3×3 map from A to B: nine numbers, or a file."),
    ]
    max_shift: Annotated[
        float | None,
        Option(
            None, float | None, "PX", "How far from the prior, or the identity, a point may lie."
        ),
    ]


class Options(PairOptions, PointOptions, total=False):
    """All the options."""


@cache
def declared(record: type) -> dict[str, tuple[object, Option]]:
    """Each field of one of the records above: its type in Python, and its `Option`."""
    hints = get_type_hints(record, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items()}


def with_defaults(options: Mapping[str, object]) -> dict[str, Any]:
    """`options`, and the default of every other field of `Options`."""
    defaults = {name: option.default for name, (_, option) in declared(Options).items()}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise TypeError(f"unknown option {unknown[0]!r}")
    return defaults | dict(options)


def takes_options[**P, R](
    function: Callable[P, R], annotate: Callable[[object, Option], object] = lambda kind, _: kind
) -> Callable[P, R]:
    """Spell out a function's `**options: Unpack[record]` in its signature, and refuse all others.

    `annotate` gives a field's annotation from its type and its `Option`.
    """
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    [record] = get_args(rest.annotation)
    added = [
        inspect.Parameter(
            name, rest.KEYWORD_ONLY, default=option.default, annotation=annotate(kind, option)
        )
        for name, (kind, option) in declared(record).items()
    ]
    signature = signature.replace(parameters=[*own, *added])

    @wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        if unknown := sorted(options.keys() - signature.parameters.keys()):
            raise TypeError(
                f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}"
            )
        return function(*arguments, **options)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    checked.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    checked.__annotations__["return"] = signature.return_annotation
    return checked
