"""What `register` returns: a warp that can be judged, saved and applied."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from tiepoint.core.archive import read_archive, write_archive
from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.errors import InputError
from tiepoint.core.image import ImageLike
from tiepoint.core.options import FilePath
from tiepoint.core.transforms import determinants
from tiepoint.io.gdal import bounded_cache
from tiepoint.io.grid import Grid
from tiepoint.io.images import open_raster
from tiepoint.io.raster import Raster
from tiepoint.io.write import SUFFIXES, Output, Progress, write_image
from tiepoint.registration import annotations, itk, placing
from tiepoint.registration.grid import metres_between, on_map
from tiepoint.registration.resample import choose_method, relabelled, resampled
from tiepoint.registration.warp import Warp

FORMAT_VERSION = 2
TRANSFORM_SUFFIXES = (".npz", ".tfm", ".mha")


def _none() -> np.ndarray:
    return np.zeros((0, 2))


@dataclass(frozen=True, eq=False)
class Registration:
    """A warp from fixed to moving pixels, or the `reason` that there is none. True when `ok`.

    points0, points1 (N, 2): tie points in the fixed and the moving image.
    residuals (N, 2): in fixed pixels, each under a fit that left the point and its neighbours out.
    coverage: the share of the overlap that holds tie points.
    rejected: the number of tie points that the warp does not explain, which are not among these.
    cells (M, 4): left, top, right and bottom, in fixed pixels, of the parts of the overlap that
    have something to see.
    supported (M,): whether each has tie points, or its warp is extrapolated.
    cell_errors (M,): the miss to expect in each, in fixed pixels.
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
    cells: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    supported: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    cell_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        found = f"model={self.model!r}, points={len(self.points0)}, rmse_px={self.rmse_px}"
        return f"Registration(ok={self.ok}, {found}, reason={self.reason!r})"

    @property
    def model(self) -> str | None:
        """translation, rigid, similarity, affine, homography, local or dense."""
        return self.warp.model if self.warp else None

    @property
    def H(self) -> np.ndarray | None:
        """(3, 3), with x_moving ~ H x_fixed. None for a warp that no matrix describes."""
        return self.warp.H if self.warp and not self.warp.bent else None

    @property
    def mirrored(self) -> bool:
        """Whether the warp turns the moving image's pixels over."""
        return bool(self.warp and determinants(self.warp.slopes(self.points0[:1]))[0] < 0)

    @property
    def shift_m(self) -> np.ndarray | None:
        """(east, north) metres to add to the moving image's georeferencing, at the middle of the
        tie points; None unless both images have a place on the Earth."""
        crs = self.fixed.crs or self.moving.crs
        if not (self.warp and crs and all(g.crs or g.rpcs for g in (self.fixed, self.moving))):
            return None
        middle = self.points0.mean(0, keepdims=True)
        ends = on_map(self.moving, self.warp(middle), crs)[0], on_map(self.fixed, middle, crs)[0]
        return metres_between(*ends, crs) if np.isfinite(ends).all() else None

    @property
    def rmse_px(self) -> float | None:
        """The miss to expect, in fixed pixels: the root mean square over all `cells`."""
        return self._rmse(np.eye(3))

    @property
    def rmse_map(self) -> float | None:
        """The same in the fixed image's map units, if it has any."""
        return self._rmse(self.fixed.to_map)

    def _rmse(self, to_units: np.ndarray | None) -> float | None:
        if not self.ok or to_units is None:
            return None
        if len(self.cells):
            return float(
                np.sqrt(np.square(self.cell_errors).mean() * np.square(to_units[:2, :2]).sum() / 2)
            )
        # Format version 1 has no cells.
        return float(np.sqrt(np.square(self.residuals @ to_units[:2, :2].T).sum(1).mean()))

    @property
    def unsupported(self) -> float:
        """The share of the `cells` in which the warp is extrapolated."""
        return float(1 - self.supported.mean()) if len(self.cells) else 0.0

    def to_json(self) -> str:
        """The verdict, the matrix, the quality and the tie points."""
        names = "ok reason confidence model H mirrored shift_m rmse_px rmse_map coverage rejected"
        names += " unsupported points0 points1 residuals cells supported cell_errors"
        values = {name: getattr(self, name) for name in names.split()}
        return json.dumps(values | {"map_units": self.fixed.units}, default=np.ndarray.tolist)

    def save(self, path: FilePath) -> None:
        """Write everything to .npz; or for ITK, the warp to .tfm or its field to .mha."""
        if (suffix := check_target(path, TRANSFORM_SUFFIXES)) != ".npz":
            return (itk.write_transform if suffix == ".tfm" else itk.write_field)(
                path, self._warp()
            )
        values = asdict(self)
        values |= {f"warp_{key}": value for key, value in (values.pop("warp") or {}).items()}
        with atomic_path(path) as partial, partial.open("wb") as file:
            write_archive(file, "registration", FORMAT_VERSION, values)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read a file written by `save`."""
        with read_archive(path, "registration", FORMAT_VERSION) as values:
            for side in ("fixed", "moving"):
                values[side] = Grid(**{key: _tuples(value) for key, value in values[side].items()})
            parts = (_tuples(values.get(f"warp_{part.name}")) for part in fields(Warp))
            values["warp"] = Warp(*parts) if values["ok"] else None
            return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})

    def resample(
        self,
        image: ImageLike,
        *,
        resampling: str = "auto",
        page: int | None = None,
        extent: str = "fixed",
        resolution: str = "fixed",
        inverse: bool = False,
    ) -> np.ma.MaskedArray:
        """An image of the moving image's size on the fixed grid, (H, W) or (H, W, C), in its dtype.

        A stack gives its first page, or `page`. What the image does not cover, or has no data for,
        is masked. The other options are as in `apply`.
        """
        kind = image.dtype if isinstance(image, np.ndarray) else None
        with bounded_cache(), open_raster(image, "moving image", page) as raster:
            resampling = "nearest" if kind == np.dtype(bool) else resampling
            output = self.output(raster, "resampled", resampling, extent, resolution, inverse)
            values, valid = output.assembled(0)
        mask = np.repeat(~valid[..., None], values.shape[2], 2)
        result: np.ma.MaskedArray = np.ma.array(values, kind, mask=mask)
        flat = image.ndim == 2 if isinstance(image, np.ndarray) else values.shape[2] == 1
        return result[..., 0] if flat else result

    def apply(
        self,
        image: ImageLike,
        out: FilePath,
        *,
        write: str = "resampled",
        resampling: str = "auto",
        page: int | None = None,
        extent: str = "fixed",
        resolution: str = "fixed",
        inverse: bool = False,
        force: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Write an image of the moving image's size to `out`: all its pages, or the one `page`.

        A .csv file of points or a .geojson file of shapes follows its image instead. With
        `inverse`, what belongs to the fixed image goes to the moving one. The other options are as
        in `register`.
        """
        if isinstance(image, str | os.PathLike) and (kind := annotations.kind_of(image)):
            check_target(out, kind, [image], force)
            placing.check_options(write, extent, resolution, inverse)
            if write != "resampled":
                raise InputError(f"{os.fspath(image)!r} has points, and {write} is for images")
            grids = (self.fixed, self.moving) if inverse else (self.moving, self.fixed)
            to_output = np.linalg.inv(self.canvas(extent, resolution))
            move = self._warp() if inverse else self._warp().inverse
            curved = self.H is None or self.model == "homography"
            return annotations.carry(image, out, annotations.Route(move, *grids, to_output, curved))
        check_target(out, SUFFIXES, [image], force)
        with bounded_cache(), open_raster(image, "moving image", page) as raster:
            output = self.output(raster, write, resampling, extent, resolution, inverse)
            write_image(out, output, progress)

    def canvas(self, extent: str = "fixed", resolution: str = "fixed") -> np.ndarray:
        """The 3×3 map to fixed pixels from those of an output with these options."""
        return placing.canvas(self._warp(), self.moving, self.points0, extent, resolution)[1]

    def _warp(self) -> Warp:
        if self.warp is None:
            raise InputError(f"there is no transform to apply: {self.reason}")
        return self.warp

    def output(
        self,
        raster: Raster,
        write: str,
        resampling: str,
        extent: str,
        resolution: str,
        inverse: bool = False,
    ) -> Output:
        """An open raster as `apply` writes it."""
        warp, method = self._warp(), choose_method(resampling, raster)
        placing.check_options(write, extent, resolution, inverse)
        if raster.size != (expected := (self.fixed if inverse else self.moving).size):
            sizes = ["{}×{}".format(*size) for size in (raster.size, expected)]
            raise InputError(f"{raster.name} is {sizes[0]} pixels; the transform is for {sizes[1]}")
        if write != "resampled":
            place = placing.by_geotransform if write == "geotransform" else placing.by_gcps
            grid = place(warp, self.fixed, self.moving, self.points0)
            grid = replace(grid, rpcs=raster.grid.rpcs, pixel_size=raster.grid.pixel_size)
            return relabelled(raster, grid, labels=method == "nearest")
        slope = np.median(warp.slopes(self.points0), axis=0)
        if inverse:
            grid = placing.calibrated(self.moving, raster.grid, np.linalg.inv(slope))
            return resampled(raster, grid, warp.inverse_on_grid, method)
        size, to_fixed = placing.canvas(warp, self.moving, self.points0, extent, resolution)
        grid = placing.calibrated(self.fixed, raster.grid, slope).regridded(size, to_fixed)
        (step, _, left), (_, _, top), _ = to_fixed
        return resampled(
            raster, grid, lambda xs, ys: warp.on_grid(step * xs + left, step * ys + top), method
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
