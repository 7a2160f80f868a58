"""What `align` returns."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from tiepoint.alignment.compose import Canvas
from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.errors import InputError
from tiepoint.core.options import FilePath
from tiepoint.io.tables import write_table

SUFFIXES = (".json", ".csv", ".txt")


@dataclass(frozen=True)
class LinkReport:
    """What became of a pair of images, by their indices.

    `state` is good; weak; rejected, since the other links contradict it; or failed, where the two
    should overlap and have detail there. `sigma_px` is the link's own standard error, and
    `misfit_px` how far the fit of all images lies from it.
    """

    first: int
    second: int
    state: str
    method: str | None = None
    sigma_px: float | None = None
    misfit_px: float | None = None


@dataclass(frozen=True, eq=False)
class Aligned:
    """Many images in one frame, or the `reason` that no two of them are. True when `ok`.

    transforms (N, 3, 3): each image's pixels to the common frame; NaN where it was left out.
    states (N,): aligned; position, for one that keeps its given position; or left out.
    notes (N,): why, for one that is not aligned.
    layout: mosaic, stack or panorama.
    """

    ok: bool
    reason: str
    model: str
    layout: str
    names: tuple[str, ...]
    transforms: np.ndarray
    states: tuple[str, ...]
    notes: tuple[str, ...]
    links: tuple[LinkReport, ...] = field(repr=False)
    canvas: Canvas | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"Aligned(ok={self.ok}, layout={self.layout!r}, reason={self.reason!r})"

    @property
    def weak_links(self) -> list[LinkReport]:
        """The links that are not good."""
        return [link for link in self.links if link.state != "good"]

    @property
    def rmse_px(self) -> float | None:
        """The root mean square misfit of the links that were kept: 0 if they close no loop."""
        misfits = [
            k.misfit_px for k in self.links if k.state != "rejected" and k.misfit_px is not None
        ]
        return float(np.sqrt(np.mean(np.square(misfits)))) if misfits else None

    def to_output(self, image: int, points: np.ndarray) -> np.ndarray:
        """(M, 2) pixels of the image with this index, in the pixels of the output."""
        if self.canvas is None:
            raise InputError(f"there is no output: {self.reason}")
        return self.canvas.project(image, points)

    def to_json(self) -> str:
        """Everything, with null for the transform of an image that was left out."""
        columns = zip(self.names, self.states, self.notes, self.transforms, strict=True)
        images = [
            {
                "name": name,
                "state": state,
                "note": note,
                "transform": None if np.isnan(H).any() else H,
            }
            for name, state, note, H in columns
        ]
        values = {
            name: getattr(self, name) for name in ("ok", "reason", "model", "layout", "rmse_px")
        }
        if canvas := self.canvas:
            values["output"] = {
                "size": canvas.size,
                "origin": canvas.origin,
                "radius": canvas.radius,
            }
            for image, H in zip(images, canvas.to_surface if canvas.radius else (), strict=False):
                image["to_cylinder"] = None if np.isnan(H).any() else H
        values |= {"images": images, "links": [asdict(link) for link in self.links]}
        return json.dumps(values, default=np.ndarray.tolist)

    def save(self, path: FilePath) -> None:
        """Write everything to .json; the transforms to .csv; or the shifts to .txt, for Fiji."""
        suffix = check_target(path, SUFFIXES)
        placed = [
            (name, H)
            for name, H in zip(self.names, self.transforms, strict=True)
            if np.isfinite(H).all()
        ]
        if suffix == ".csv":
            header = ["name", "state", *(f"h{i}{j}" for i in "123" for j in "123")]
            rows = zip(
                self.names, self.states, self.transforms.reshape(-1, 9).tolist(), strict=True
            )
            return write_table(path, header, ([name, state, *H] for name, state, H in rows))
        if suffix == ".txt":
            check_tile_configuration(self.model, self.names)
            folder = os.path.dirname(os.path.abspath(path))
            lines = (
                f"{os.path.relpath(name, folder)}; ; ({H[0, 2]:.3f}, {H[1, 2]:.3f})"
                for name, H in placed
            )
            text = "\n".join(["dim = 2", "", *lines])
        else:
            text = self.to_json()
        with atomic_path(path) as partial:
            partial.write_text(text + "\n", "utf-8", "surrogateescape")


def check_tile_configuration(model: str, names: Sequence[str]) -> None:
    """Refuse what Fiji's list of tiles cannot hold."""
    plain = (os.path.isfile(name) and not set(name) & set(";\r\n") for name in names)
    if model != "translation" or not all(plain):
        raise InputError(
            "Fiji's .txt holds only shifts, of files without ; in their names: name it .json"
        )
