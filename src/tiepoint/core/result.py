"""What `match` returns, and its files."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import PIL.Image

from tiepoint.core.archive import read_archive, write_archive
from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.camera import Camera
from tiepoint.core.depth import Depth
from tiepoint.core.errors import InputError
from tiepoint.core.image import Noise

FORMAT_VERSION = 1
SUFFIXES = (".npz", ".csv")
FLOW_SUFFIXES, DEPTH_SUFFIXES = (".flo",), (".tif", ".tiff")
_PER_PIXEL = ("flow", "certainty", "depth_map")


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
    model: similarity, affine, homography, fundamental or essential; None without a match, or
        where the `case` is deformed.
    case: general, planar, rotation, identical or deformed; None without a match.
    H, F, E (3, 3), R (3, 3), t (3,): x1 ~ H x0, x1ᵀ F x0 = 0, X1 = R X0 + t with |t| = 1. Each is
        None where the pair does not determine it. Under lens distortion, H and F relate
        `Camera.undistort`ed points.
    size0, size1: (width, height) of the upright images.
    members: the names of an ensemble's members; empty without one.
    depth: the tie points in 3D, wherever there is an F.
    mirrored: one image is the other's mirror image. H then has a negative determinant, and there
        is no pose.

    A match with `dense=True` also has these, as float32 for each pixel of image 0:
    flow (H, W, 2): pixel p lies at p + flow[p] in image 1. Always finite.
    certainty (H, W): the chance that the pixel is seen in image 1, and its flow right within 1 px.
    depth_map (H, W): along camera 0's axis, in the units of `depth`; NaN where unsure. None
        without a `depth`. `lens0` is the camera that turns its pixels into rays, if one was given.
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
    mirrored: bool = False
    flow: np.ndarray | None = None
    certainty: np.ndarray | None = None
    depth_map: np.ndarray | None = None
    lens0: Camera | None = None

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
        sparse = asdict(replace(self, flow=None, certainty=None, depth_map=None))
        return {key: value for key, value in sparse.items() if key not in _PER_PIXEL} | inliers

    def to_json(self) -> str:
        """Every field but those per pixel, under its name, with arrays as lists and NaN as null."""
        return json.dumps(self._values(), default=_listed, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file atomically. Its suffix says what goes in it.

        .npz: everything. .csv: the tie points. .flo: the flow, in Middlebury's format. .tif: the
        depth map, as float32.
        """
        suffix = check_target(path, SUFFIXES + FLOW_SUFFIXES + DEPTH_SUFFIXES)
        if suffix not in SUFFIXES and self.flow is None:
            why = "match with dense=True" if self.ok else self.reason
            raise InputError(f"cannot write {path}: the result has no flow ({why})")
        if suffix in DEPTH_SUFFIXES and self.depth_map is None:
            raise InputError(f"cannot write {path}: the pair gives no depth ({self.reason})")
        with atomic_path(path) as partial, partial.open("wb") as file:
            if suffix == ".csv":
                rows = np.column_stack([self.points0, self.points1, self.scores])
                np.savetxt(file, rows, "%.4f", ",", header="x0,y0,x1,y1,score", comments="")
            elif suffix in FLOW_SUFFIXES:
                file.write(b"PIEH" + np.array(self.size0, "<i4").tobytes())
                file.write(np.ascontiguousarray(self.flow, "<f4").data)
            elif suffix in DEPTH_SUFFIXES:
                PIL.Image.fromarray(np.asarray(self.depth_map)).save(file, "TIFF")
            else:
                values = self._values()
                for part in ("candidates", "depth"):
                    own = values.pop(part) or {}
                    values |= {f"{part}_{key}": value for key, value in own.items()}
                values |= {name: getattr(self, name) for name in _PER_PIXEL}
                # A flow hardly compresses, and trying takes longer than finding it.
                write_archive(file, "match", FORMAT_VERSION, values, compress=self.flow is None)


def _listed(values: np.ndarray) -> Any:
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def load(path: str | os.PathLike[str]) -> Result:
    """Read a .npz file written by `Result.save`."""
    with read_archive(path, "match", FORMAT_VERSION) as values:
        for part, record in (("candidates", Candidates), ("depth", Depth)):
            names = (field.name for field in fields(record))
            own = {name: values[key] for name in names if (key := f"{part}_{name}") in values}
            values[part] = record(**own) if own or part == "candidates" else None
        values["members"] = tuple(values.get("members", ()))
        for side in "01":
            values[f"size{side}"] = tuple(values[f"size{side}"])
            values[f"noise{side}"] = Noise(**values[f"noise{side}"])
        values["lens0"] = Camera(**values["lens0"]) if values.get("lens0") else None
        stored = (f.name for f in fields(Result) if f.name in values or f.default is MISSING)
        return Result(**{name: values[name] for name in stored})
