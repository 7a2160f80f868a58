"""An evaluation's rows as a Markdown table."""

from collections.abc import Callable, Sequence
from typing import Any

Row = dict[str, Any]


def _share(part: float, rest: float) -> str:
    return f"{100 * part / (part + rest):.1f}" if part + rest else "-"


COLUMNS: dict[str, Callable[[Row], str]] = {
    "method": lambda row: row["method"],
    "filter": lambda row: row["filter"],
    "condition": lambda row: row["condition"],
    "pairs": lambda row: str(row["pairs"]),
    "AUC at 5/10/20 deg": lambda row: " / ".join(f"{row['auc'][k]:.1f}" for k in ("5", "10", "20")),
    "AUC at 3/5/10 px": lambda row: " / ".join(f"{row['auc'][k]:.1f}" for k in ("3", "5", "10")),
    "within 0.5/1/3 px": lambda row: " / ".join(f"{v:.1f}" for v in row["within"].values()),
    "score (95%)": lambda row: "{:.1f} ({:.1f}-{:.1f})".format(row["score"], *row["interval"]),
    "failed": lambda row: str(row["failed"]),
    "wrong": lambda row: str(row["wrong"]),
    "median R, t deg": lambda row: (
        f"{row['median_rotation_error']:.2f}, {row['median_translation_error']:.2f}"
    ),
    "certain, of those right": lambda row: f"{row['certain']:.1f}, {row['certain_right']:.1f}",
    "mAA": lambda row: f"{row['maa']:.1f}",
    "precision": lambda row: f"{row['precision']:.1f}",
    "mAP": lambda row: f"{row['map']:.1f}",
    "filter precision, recall": lambda row: (
        f"{_share(row['confusion'][0][0], row['confusion'][1][0])}, {_share(*row['confusion'][0])}"
    ),
    "F disagreement: mean, max": lambda row: "{mean:.4f}, {max:.3f}".format(**row["consistency"]),
    "ms": lambda row: f"{row['ms']:.0f}",
}


def _cell(column: Callable[[Row], str], row: Row) -> str:
    try:
        return column(row)
    except KeyError:
        return ""


def tabulate(rows: Sequence[Row]) -> str:
    """With the columns that any row has a figure for."""
    columns = [[name, *(_cell(column, row) for row in rows)] for name, column in COLUMNS.items()]
    columns = [cells for cells in columns if set(cells[1:]) - {"", "auto"}]
    padded = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns]
    for cells in padded:
        cells.insert(1, "-" * len(cells[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
