"""Each switch of `spot`, under the preset `fast`: `ablations.py POSES PLANAR...`.

Poses are scored under Gaussian noise of 0.2, on ten pairs a scene. The planar datasets are clean,
and are scored by the published protocol.
"""

import sys

import tiepoint
from tiepoint.matchers.spot import VARIANTS

names = [f"spot@{name}".rstrip("@") for name in VARIANTS if name not in ("size5", "top4")]
for name in [*names, "spot:filter=adalam"]:
    method = f"{name}:preset=fast"
    [row] = tiepoint.evaluate(
        sys.argv[1], methods=method, conditions="gaussian:0.2", limit=10, detail=True
    ).rows
    right, wrong = map(sum, row["confusion"])
    cells = [
        f"{right / row['pairs']:.0f}",
        f"{100 * right / (right + wrong):.1f}",
        f"{row['score']:.1f}",
    ]
    for dataset in sys.argv[2:]:
        [row] = tiepoint.evaluate(dataset, methods=method, protocol="published").rows
        cells.append(" / ".join(f"{auc:.1f}" for auc in row["auc"].values()))
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
