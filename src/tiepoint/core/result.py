"""What `match` returns, and its files."""

import json
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from tiepoint.core.archive import read_archive, write_archive
from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.depth import Depth
from tiepoint.core.image import Noise

FORMAT_VERSION = 1
SUFFIXES = (".npz", ".csv")


@dataclass(frozen=True, eq=False)
class Candidates:
    """Every match that reached estimation: points (N, 2), scores (N,), bool `inliers` (N,).

    For an ensemble, `found_by` (N, members) says which of the result's `members` gave each match.
    """

    points0: np.ndarray
    points1: np.ndarray
    scores: np.ndarray
    inliers: np.ndarray
    found_by: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True, eq=False)
class Result:
    """Tie points and geometry, or the `reason` that there are none. True when `ok`.

    confidence: the probability that the geometry is right.
    model: similarity, affine, homography, fundamental or essential; None without a match.
    case: general, planar, rotation or identical; None without a match.
    H, F, E (3, 3), R (3, 3), t (3,): x1 ~ H x0, x1ᵀ F x0 = 0, X1 = R X0 + t with |t| = 1. Each is
        None where the pair does not determine it. Under lens distortion, H and F relate
        `Camera.undistort`ed points.
    size0, size1: (width, height) of the upright images.
    members: the names of an ensemble's members; empty without one.
    depth: the tie points in 3D, wherever there is an F.
    """

    ok: bool
    reason: str
    confidence: float
    candidates: Candidates
    size0: tuple[int, int]
    size1: tuple[int, int]
    noise0: Noise
    noise1: Noise
    model: str | None = None
    case: str | None = None
    H: np.ndarray | None = None
    F: np.ndarray | None = None
    E: np.ndarray | None = None
    R: np.ndarray | None = None
    t: np.ndarray | None = None
    members: tuple[str, ...] = ()
    depth: Depth | None = None

    @property
    def points0(self) -> np.ndarray:
        """The inliers in image 0: (N, 2) float (x, y); the top-left pixel's centre is (0, 0)."""
        return self.candidates.points0[self.candidates.inliers]

    @property
    def points1(self) -> np.ndarray:
        """The same points in image 1."""
        return self.candidates.points1[self.candidates.inliers]

    @property
    def scores(self) -> np.ndarray:
        """(N,) in 0-1, higher is better."""
        return self.candidates.scores[self.candidates.inliers]

    @property
    def found_by(self) -> np.ndarray | None:
        """(N, members) bool: which members of an ensemble gave each tie point."""
        found = self.candidates.found_by
        return None if found is None else found[self.candidates.inliers]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        found = f"model={self.model!r}, points={len(self.scores)}, confidence={self.confidence:.3f}"
        return f"Result(ok={self.ok}, {found}, reason={self.reason!r})"

    def _values(self) -> dict[str, Any]:
        inliers = {
            "points0": self.points0,
            "points1": self.points1,
            "scores": self.scores,
            "found_by": self.found_by,
        }
        return asdict(self) | inliers

    def to_json(self) -> str:
        """Every field under its own name, with arrays as lists and NaN as null."""
        return json.dumps(self._values(), default=_listed, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to a .npz file, or the tie points to a .csv file, atomically."""
        suffix = check_target(path, SUFFIXES)
        with atomic_path(path) as partial, partial.open("wb") as file:
            if suffix == ".csv":
                rows = np.column_stack([self.points0, self.points1, self.scores])
                np.savetxt(file, rows, "%.4f", ",", header="x0,y0,x1,y1,score", comments="")
                return
            values = self._values()
            for part in ("candidates", "depth"):
                values |= {
                    f"{part}_{key}": value for key, value in (values.pop(part) or {}).items()
                }
            write_archive(file, "match", FORMAT_VERSION, values)


def _listed(values: np.ndarray) -> Any:
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def load(path: str | os.PathLike[str]) -> Result:
    """Read a .npz file written by `Result.save`."""
    with read_archive(path, "match", FORMAT_VERSION) as values:
        for part, record in (("candidates", Candidates), ("depth", Depth)):
            own = {
                key.removeprefix(f"{part}_"): value
                for key, value in values.items()
                if key.startswith(f"{part}_")
            }
            values[part] = record(**own) if own or part == "candidates" else None
        values["members"] = tuple(values.get("members", ()))
        for side in "01":
            values[f"size{side}"] = tuple(values[f"size{side}"])
            values[f"noise{side}"] = Noise(**values[f"noise{side}"])
        return Result(**{field.name: values[field.name] for field in fields(Result)})
