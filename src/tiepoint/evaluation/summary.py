"""From the records of single pairs to a row for each method and condition."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiepoint.evaluation import metrics
from tiepoint.evaluation.trial import STAGES

KEYS = ("method", "filter", "condition", "model")
# A pair without one of these has failed at it.
SHARES = ("precision", "tie_points", "ap", "tracked", "certain")
MEANS = (
    "ms",
    "frame_ms",
    "match_ms",
    "filter_ms",
    "keypoints",
    "keypoint_us",
    "tracking_error",
    "count_deviation",
    "detection_error",
    "certain_right",
)

Record = dict[str, Any]


def summarize(records: Sequence[Record], protocol: str) -> list[Record]:
    """The rows, in the order of their first records."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[key] for key in KEYS)].append(record)
    return [
        dict(zip(KEYS, key, strict=True)) | _row(group, protocol) for key, group in groups.items()
    ]


def _median(values: Sequence[float]) -> float:
    """Without averaging the middle two, of which one may be infinite."""
    return float(np.sort(values)[len(values) // 2])


def _row(records: Sequence[Record], protocol: str) -> Record:
    def column(name: str, failed: float | None = None) -> np.ndarray:
        values = (record.get(name, failed) for record in records)
        return np.array([value for value in values if value is not None], float)

    model, trapezoids, errors = (
        records[0]["model"],
        protocol == "published",
        column("error", np.inf),
    )
    thresholds = metrics.THRESHOLDS[model]
    row: Record = {"protocol": protocol, "pairs": len(records)}
    if model == "flow":
        shares = np.array([record.get("within", [0, 0, 0]) for record in records], float)
        row["within"] = dict(zip(map(str, thresholds), shares.mean(0).tolist(), strict=True))
    else:
        row["auc"] = {str(limit): metrics.auc(errors, limit, trapezoids) for limit in thresholds}

    def score(values: np.ndarray) -> float:
        return float(values.mean()) if model == "flow" else metrics.score(values, model, trapezoids)

    values = shares.mean(1) if model == "flow" else errors
    row |= {
        "score": score(values),
        "interval": list(metrics.interval(values, score)),
        "failed": int(np.isinf(errors).sum()),
        "unreadable": sum("ms" not in record for record in records),
        "wrong": int((np.isfinite(errors) & (errors > thresholds[-1])).sum()),
        "median_error": _median(errors.tolist()),
    }
    if model == "essential":
        row |= {
            f"median_{name}": _median(column(name, np.inf).tolist())
            for name in ("rotation_error", "translation_error")
        }
    if all(record["metric"] for record in records):
        scenes, passed = np.array([record["scene"] for record in records]), column("imc", 0)
        row["maa"] = 100 * float(
            np.mean([passed[scenes == scene].mean() for scene in np.unique(scenes)])
        )
    row |= {name: float(column(name, 0).mean()) for name in SHARES if len(column(name))}
    row |= {name: float(column(name).mean()) for name in MEANS if len(column(name))}
    if "ms" in row:
        row["stage_ms"] = {name: float(column(f"{name}_stage_ms").mean()) for name in STAGES}
    if "ap" in row:
        row["map"] = row.pop("ap")
        row |= {
            name: (column(name).sum(0) / len(records)).tolist()
            for name in ("precisions", "recalls")
        }
    if len(counts := column("confusion")):
        row["confusion"] = counts.sum(0).astype(int).tolist()
    if len(apart := column("disagreements").ravel()):
        known = apart[np.isfinite(apart)]
        row["consistency"] = {"checks": len(apart), "failed": len(apart) - len(known)}
        row["consistency"] |= (
            {
                "mean": float(known.mean()),
                "median": _median(known.tolist()),
                "max": float(known.max()),
            }
            if len(known)
            else {}
        )
    return row
