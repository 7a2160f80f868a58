"""An evaluation's plots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.evaluation.metrics import THRESHOLDS
from tiepoint.evaluation.outputs import PLOTS
from tiepoint.evaluation.summary import KEYS, Record

MAX_PANELS = 24


def _label(row: Record) -> str:
    return row["method"] + ("" if row["filter"] == "auto" else f", {row['filter']}")


@contextmanager
def _panels(path: Path, titles: Sequence[str], x: str, y: str) -> Iterator[dict[str, Any]]:
    """Axes by title; those past MAX_PANELS are drawn nowhere."""
    unique = list(dict.fromkeys(titles))
    columns, shown = min(len(unique), 3), unique[:MAX_PANELS]
    rows = -(-len(shown) // columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # names are the user's text
        figure = Figure((5 * columns, 4 * rows), layout="constrained")
        axes = {
            title: figure.add_subplot(rows, columns, k, title=title, xlabel=x, ylabel=y)
            for k, title in enumerate(shown, 1)
        }
        yield defaultdict(Figure().add_subplot, axes)
        for panel in axes.values():
            if panel.get_legend_handles_labels()[0]:
                panel.legend(fontsize="small")
        with atomic_path(path) as partial:
            figure.savefig(partial)


def draw_charts(rows: Sequence[Record], records: Sequence[Record], folder: Path) -> None:
    """Write a PNG for each of PLOTS that the rows have figures for."""
    make_folder(folder)
    scores, recall, curves, confusion = (folder / name for name in PLOTS)
    for earlier in (curves, confusion):
        earlier.unlink(missing_ok=True)
    lines: dict[tuple[str, str], list] = defaultdict(list)
    for row in rows:
        kind, _, level = row["condition"].partition(":")
        lines[f"{row['model']}, {kind}", _label(row)].append((float(level or len(lines)), row))
    with _panels(
        scores, [title for title, _ in lines], "level", "score, with its 95% interval"
    ) as axes:
        for (title, label), points in lines.items():
            levels, own = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            bars = np.abs([np.subtract(row["interval"], row["score"]) for row in own]).T
            axes[title].errorbar(
                levels, [row["score"] for row in own], bars, marker="o", capsize=3, label=label
            )
            if ":" not in own[0]["condition"]:
                axes[title].set(xticks=[], xlabel="")

    titles = [f"{row['model']}, {row['condition']}" for row in rows]
    with _panels(recall, titles, "error, in degrees or px", "share of pairs") as axes:
        for title, row in zip(titles, rows, strict=True):
            errors = np.array(
                [r["error"] for r in records if all(r[key] == row[key] for key in KEYS)]
            )
            limits = np.linspace(0, THRESHOLDS[row["model"]][-1], 400)
            axes[title].plot(limits, (errors <= limits[:, None]).mean(1), label=_label(row))

    if ranked := [row for row in rows if "map" in row]:
        with _panels(curves, [row["condition"] for row in ranked], "recall", "precision") as axes:
            for row in ranked:
                axes[row["condition"]].plot(row["recalls"], row["precisions"], label=_label(row))

    if counted := {
        f"{_label(row)}, {row['condition']}": row["confusion"] for row in rows if "confusion" in row
    }:
        with _panels(confusion, list(counted), "the filter", "the truth") as axes:
            for title, counts in counted.items():
                axes[title].imshow(counts, "Blues", vmin=0, vmax=2 * np.max(counts) + 1)
                axes[title].set(
                    xticks=[0, 1],
                    xticklabels=["kept", "dropped"],
                    yticks=[0, 1],
                    yticklabels=["right", "wrong"],
                )
                for (y, x), count in np.ndenumerate(counts):
                    axes[title].text(x, y, count, ha="center", va="center")
