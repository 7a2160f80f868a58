"""What an evaluation returns, and its files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.collection.store import Store
from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.core.extras import available
from tiepoint.core.locks import locked
from tiepoint.evaluation.summary import Record
from tiepoint.io.tables import write_table

OUTPUTS = ("results.json", "results.csv", "pairs.csv")
PLOTS = ("scores.png", "recall.png", "precision-recall.png", "confusion.png")
_OUR_START = re.compile(rb'\[\{"method": .*?, "filter": |"method","filter","condition","model",')


@dataclass(frozen=True)
class Evaluation:
    """`rows`: one for each method, filter, condition and model. `records`: one a pair for each."""

    rows: list[Record]
    records: list[Record]

    def to_json(self) -> str:
        """The rows, with null for an infinite error."""
        return json.dumps(json.loads(json.dumps(self.rows), parse_constant=lambda _: None))


def _is_ours(table: Path) -> bool:
    """Whether a file starts as every version has written one of OUTPUTS."""
    try:
        with table.open("rb") as file:
            return _OUR_START.match(file.read(1000)) is not None
    except OSError:
        return False


def is_plot(path: Path) -> bool:
    """Whether a picture is one of an evaluation's plots."""
    named = path.parent.name == "plots" and path.name in PLOTS
    return named and _is_ours(path.parent.parent / OUTPUTS[0])


@contextmanager
def claimed(folder: Path) -> Iterator[Store]:
    """The store of an output folder, for this run alone. The files it will write must be ours."""
    tables, plots = [folder / name for name in OUTPUTS], [folder / "plots" / name for name in PLOTS]
    for path in tables + plots:
        if os.path.lexists(path) and not (is_plot(path) or _is_ours(path)):
            raise InputError(f"{path} is not from an evaluation, and would be overwritten")
    with locked(folder):
        yield Store(folder / "store")


def _flat(values: Any, prefix: str = "") -> Record:
    """Nested values under joined names, without the curves."""
    if not isinstance(values, dict | list):
        return {prefix: values}
    items = values.items() if isinstance(values, dict) else enumerate(values)
    parts = (
        _flat(value, f"{prefix}_{key}" if prefix else str(key))
        for key, value in items
        if key not in ("precisions", "recalls")
    )
    return {key: value for part in parts for key, value in part.items()}


def write_files(evaluation: Evaluation, folder: Path) -> None:
    """The tables, and the plots if their extra is installed."""
    with atomic_path(folder / OUTPUTS[0]) as partial_file:
        partial_file.write_text(evaluation.to_json() + "\n")
    for name, rows in zip(OUTPUTS[1:], (evaluation.rows, evaluation.records), strict=True):
        flat = [_flat(row) for row in rows]
        header = list(dict.fromkeys(key for row in flat for key in row))
        write_table(folder / name, header, ([row.get(key) for key in header] for row in flat))
    if available("plot"):
        from tiepoint.evaluation.charts import draw_charts

        draw_charts(evaluation.rows, evaluation.records, folder / "plots")
