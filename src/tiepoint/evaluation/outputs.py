"""What an evaluation returns, and its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiepoint.collection.store import Store
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.errors import InputError
from tiepoint.core.extras import available
from tiepoint.evaluation.summary import Record
from tiepoint.io.tables import write_table

OUTPUTS = ("results.json", "results.csv", "pairs.csv")


@dataclass(frozen=True)
class Evaluation:
    """`rows`: one for each method, filter, condition and model. `records`: one a pair for each."""

    rows: list[Record]
    records: list[Record]

    def to_json(self) -> str:
        """The rows, with null for an infinite error."""
        return json.dumps(json.loads(json.dumps(self.rows), parse_constant=lambda _: None))


def claim_folder(folder: Path) -> Store:
    """The store in an output folder, whose other files must be ours to replace."""
    if not (folder / "store" / "trials").is_dir():
        for path in (*(folder / name for name in OUTPUTS), *folder.glob("plots/*.png")):
            if path.exists():
                raise InputError(f"{path} is not from an evaluation, and would be overwritten")
    make_folder(folder / "store" / "trials")
    return Store(folder / "store")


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
