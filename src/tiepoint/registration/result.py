"""What `register` returns: a warp that can be judged, saved and applied."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from rasterio.enums import ColorInterp

from tiepoint.core.archive import read_archive, write_archive
from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.transforms import TO_CORNER, transform
from tiepoint.registration.grid import Grid
from tiepoint.registration.raster import Raster, open_raster
from tiepoint.registration.resample import METHODS, copied_tiles, resampled_tiles
from tiepoint.registration.warp import Warp
from tiepoint.registration.write import SUFFIXES, assemble, check_format, write_tiles

FORMAT_VERSION = 1
OUTPUTS = ("resampled", "geotransform", "gcps")
GCP_CELLS = 12  # a side

Progress = Callable[[float], None]


def _none() -> np.ndarray:
    return np.zeros((0, 2))


@dataclass(frozen=True, eq=False)
class Registration:
    """A warp from fixed to moving pixels, or the `reason` that there is none. True when `ok`.

    points0, points1 (N, 2): tie points in the fixed and the moving image.
    residuals (N, 2): in fixed pixels, each under a fit that left the point and its neighbours out.
    coverage: the share of the overlap that holds tie points.
    rejected: the number of tie points that the warp does not explain, which are not among these.
    """

    ok: bool
    reason: str
    confidence: float
    fixed: Grid
    moving: Grid
    warp: Warp | None = None
    points0: np.ndarray = field(default_factory=_none)
    points1: np.ndarray = field(default_factory=_none)
    residuals: np.ndarray = field(default_factory=_none)
    coverage: float = 0.0
    rejected: int = 0

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        found = f"model={self.model!r}, points={len(self.points0)}, rmse_px={self.rmse_px}"
        return f"Registration(ok={self.ok}, {found}, reason={self.reason!r})"

    @property
    def model(self) -> str | None:
        """translation, similarity, affine, homography or local."""
        return self.warp.model if self.warp else None

    @property
    def H(self) -> np.ndarray | None:
        """(3, 3), with x_moving ~ H x_fixed. None for a local warp, which no matrix describes."""
        return self.warp.H if self.warp and self.warp.field is None else None

    @property
    def rmse_px(self) -> float | None:
        """The root mean square length of the residuals, in fixed pixels."""
        return self._rmse(np.eye(3))

    @property
    def rmse_map(self) -> float | None:
        """The same in the fixed image's map units, if it has any."""
        return self._rmse(self.fixed.to_map)

    def _rmse(self, to_units: np.ndarray | None) -> float | None:
        if not self.ok or to_units is None:
            return None
        return float(np.sqrt(np.square(self.residuals @ to_units[:2, :2].T).sum(1).mean()))

    def to_json(self) -> str:
        """The verdict, the matrix, the quality and the tie points."""
        names = "ok reason confidence model H rmse_px rmse_map coverage rejected"
        values = {name: getattr(self, name) for name in names.split()}
        values |= {name: getattr(self, name) for name in ("points0", "points1", "residuals")}
        return json.dumps(values | {"map_units": self.fixed.units}, default=np.ndarray.tolist)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to a .npz file, atomically."""
        check_target(path, (".npz",))
        values = asdict(self)
        values |= {f"warp_{key}": value for key, value in (values.pop("warp") or {}).items()}
        with atomic_path(path) as partial, partial.open("wb") as file:
            write_archive(file, "registration", FORMAT_VERSION, values)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file written by `save`."""
        with read_archive(path, "registration", FORMAT_VERSION) as values:
            for side in ("fixed", "moving"):
                values[side] = Grid(**{key: _tuples(value) for key, value in values[side].items()})
            parts = (_tuples(values[f"warp_{part.name}"]) for part in fields(Warp))
            values["warp"] = Warp(*parts) if values["ok"] else None
            return cls(**{part.name: values[part.name] for part in fields(cls)})

    def resample(
        self, image: Any, *, resampling: str = "auto", page: int | None = None
    ) -> np.ma.MaskedArray:
        """An image of the moving image's size on the fixed grid, (H, W) or (H, W, C), in its dtype.

        What the image does not cover, or has no data for, is masked.
        """
        with open_raster(image, "moving image", page) as raster:
            warp = self._warp_for(raster)
            is_array = isinstance(image, np.ndarray)
            method = _method("nearest" if is_array and image.dtype == bool else resampling, raster)
            values, valid = assemble(resampled_tiles(raster, warp, method), warp.size)
        if is_array:
            values = values.astype(image.dtype, copy=False)
        result: np.ma.MaskedArray = np.ma.array(
            values, mask=np.repeat(~valid[..., None], values.shape[2], 2)
        )
        return result[..., 0] if (image.ndim == 2 if is_array else values.shape[2] == 1) else result

    def apply(
        self,
        image: Any,
        out: str | os.PathLike[str],
        *,
        write: str = "resampled",
        resampling: str = "auto",
        page: int | None = None,
        force: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Write an image of the moving image's size to `out`. Options are as in `register`."""
        check_choice("write", write, OUTPUTS)
        check_target(out, SUFFIXES, [image], force)
        with open_raster(image, "moving image", page) as raster:
            warp, method = self._warp_for(raster), _method(resampling, raster)
            if write == "resampled":
                grid, tiles = self.fixed, resampled_tiles(raster, warp, method)
            else:
                grid, tiles = self._corrected(write, warp), copied_tiles(raster)
            check_format(out, raster, grid)
            write_tiles(out, tiles, raster, grid, progress or (lambda _: None))

    def _warp_for(self, raster: Raster) -> Warp:
        if self.warp is None:
            raise InputError(f"there is no transform to apply: {self.reason}")
        if raster.grid.size != self.moving.size:
            sizes = ["{}×{}".format(*grid.size) for grid in (raster.grid, self.moving)]
            raise InputError(f"{raster.name} is {sizes[0]} pixels; the transform is for {sizes[1]}")
        return self.warp

    def _corrected(self, write: str, warp: Warp) -> Grid:
        """The moving image's own pixels, placed on the fixed image's map."""
        to_map, grid = map_of(self.fixed, write), Grid(self.moving.size, self.fixed.crs)
        if write == "geotransform":
            if warp.model in ("homography", "local"):
                raise InputError(f"a geotransform cannot hold the model {warp.model}: write gcps")
            return replace(
                grid, geotransform=tuple((to_map @ np.linalg.inv(TO_CORNER @ warp.H))[:2].flat)
            )
        cells = np.floor(
            GCP_CELLS * (self.points0 - self.points0.min(0)) / (np.ptp(self.points0, axis=0) + 1)
        )
        points = self.points0[np.unique(cells @ [1, 1j], return_index=True)[1]]
        # On the fitted warp, which has averaged out the noise of single points.
        pixels = transform(TO_CORNER, warp(points))[:, ::-1]
        rows = np.column_stack([pixels, transform(to_map, points), np.zeros(len(points))])
        return replace(grid, gcps=_tuples(rows.tolist()))


def map_of(fixed: Grid, write: str) -> np.ndarray:
    """From fixed pixels to the map, which the output `write` cannot do without."""
    if not fixed.geotransform or fixed.to_map is None:
        raise InputError(f"cannot write {write}: the fixed image has no geotransform")
    return fixed.to_map


def check_resampling(resampling: str) -> str:
    """`resampling`, if there is such a method."""
    return check_choice("resampling", resampling, ("auto", *METHODS))


def _method(resampling: str, raster: Raster) -> str:
    labels = raster.dataset.colorinterp[0] == ColorInterp.palette
    if labels and check_resampling(resampling) not in ("auto", "nearest"):
        raise InputError(
            f"{raster.name} has a palette, so only nearest resampling keeps its colours"
        )
    return (
        ("nearest" if labels else "linear")
        if check_resampling(resampling) == "auto"
        else resampling
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
