"""The aligned images as one output: side by side in a mosaic, or one after another in a stack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np
from PIL.Image import Exif

from tiepoint.alignment.inputs import Member
from tiepoint.alignment.solve import focals, intrinsics
from tiepoint.core.errors import InputError
from tiepoint.core.transforms import affine, homogeneous
from tiepoint.io.decoded import MAX_PIXELS, MAX_STORED_PIXELS
from tiepoint.io.grid import Grid, Window
from tiepoint.io.raster import Content, Raster
from tiepoint.io.write import Output, Tile
from tiepoint.registration.resample import empty_tile, plan_sampling, sample
from tiepoint.registration.warp import mapped_grid

MAX_PLANE_DEGREES = 60  # from the middle of a panorama: beyond this, a plane stretches too much
MAX_SPARSENESS = 200  # how many times the images' own area an output may take
MAX_IMAGEJ_PIXELS = 2**26
PREVIEW_SIDE = 256
FEATHER_POWER = 6  # the higher, the narrower the band in which two images mix
_OF_EACH_PLANE = ("Plane", "Labels", "Name", "AcquisitionDate")


@dataclass(frozen=True, eq=False)
class Canvas:
    """An output of `size`. `to_surface` (N, 3, 3) leads from each image to where its first pixel is
    (0, 0): on a plane; or with a `radius` in px, to rays, whose angle about y times that is x."""

    size: tuple[int, int]
    origin: np.ndarray
    to_surface: np.ndarray
    radius: float | None = None

    def project(self, k: int, points: np.ndarray) -> np.ndarray:
        """(M, 2) pixels of image k, in the output; NaN beyond a plane's horizon."""
        x, y, z = self.to_surface[k] @ homogeneous(np.asarray(points, float)).T
        if self.radius is None:
            return np.column_stack([x, y]) / np.where(z > 0, z, np.nan)[:, None] - self.origin
        return self.radius * np.column_stack([np.arctan2(x, z), y / np.hypot(x, z)]) - self.origin

    def places(self, k: int, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """(2, H, W): the pixels of image k at the output's columns `xs` and rows `ys`."""
        back, xs, ys = np.linalg.inv(self.to_surface[k]), xs + self.origin[0], ys + self.origin[1]
        if self.radius is None:
            return mapped_grid(back, xs, ys)
        around = back[:, ::2] @ [np.sin(xs / self.radius), np.cos(xs / self.radius)]
        mapped = around[:, None] + (back[:, 1:2] * ys / self.radius)[..., None]
        return mapped[:2] / np.where(mapped[2] > 0, mapped[2], np.nan)


def make_canvas(
    members: Sequence[Member],
    transforms: np.ndarray,
    frame: int | None,
    rays: np.ndarray | None,
    projection: str,
) -> Canvas:
    """The canvas that holds all placed images, or just the one with the index `frame`.

    `rays` (N, 3, 3) are a turning camera's maps from pixels to rays.
    """
    placed = np.flatnonzero(np.isfinite(transforms).all((1, 2))).tolist()
    canvas = Canvas((0, 0), np.zeros(2), transforms)
    if rays is not None and frame is None:
        seen = np.vstack([homogeneous(members[k].outline()) @ rays[k].T for k in placed])
        wide = (
            seen[:, 2] < np.cos(np.radians(MAX_PLANE_DEGREES)) * np.linalg.norm(seen, axis=1)
        ).any()
        if projection == "cylinder" or (projection == "auto" and wide):
            sizes = np.array([members[k].size for k in placed])
            turns = rays[placed] @ np.array(
                list(map(intrinsics, sizes, focals(rays[placed]), strict=True))
            )
            canvas = replace(
                canvas,
                to_surface=_level(turns) @ rays,
                radius=float(np.median(focals(rays[placed]))),
            )
    if frame is not None:
        return replace(canvas, size=members[frame].size, origin=transforms[frame, :2, 2])
    reach = np.vstack([canvas.project(k, members[k].outline(17)) for k in placed]) + 0.5
    low, high = np.rint(reach.min(0)), np.rint(reach.max(0))
    if not np.isfinite(low + high).all():
        raise InputError(
            "the images reach the horizon of a plane: use the model rotation, on a cylinder"
        )
    width, height = (high - low).astype(int).tolist()
    return replace(canvas, size=(width, height), origin=low)


def check_canvas(canvas: Canvas, members: Sequence[Member], picture: bool) -> None:
    """Refuse an output that is too large for its format, or nearly all empty."""
    area = canvas.size[0] * canvas.size[1]
    own = sum(member.size[0] * member.size[1] for member in members)
    if area > min(MAX_SPARSENESS * own, MAX_PIXELS if picture else MAX_STORED_PIXELS):
        cause = "name it .tif" if area < MAX_SPARSENESS * own else "are the positions in pixels?"
        raise InputError("the output would be {:,}×{:,} pixels: {}".format(*canvas.size, cause))


def _level(turns: np.ndarray) -> np.ndarray:
    """The rotation that makes y the axis that (N, 3, 3) cameras turned about, with z among them."""
    across, ahead = turns[:, :, 0], turns[:, :, 2]
    down = np.linalg.eigh(across.T @ across + 0.01 * ahead.T @ ahead)[1][:, 0]
    down *= np.sign(down @ turns[:, :, 1].sum(0)) or 1
    right = np.cross(down, ahead.sum(0) + np.array([0, 0, 1e-3]))
    right /= np.linalg.norm(right)
    return np.array([right, down, np.cross(right, down)])


def common_content(members: Sequence[Member]) -> Content:
    """What the images share, which must be all that their values mean."""

    def form(member: Member) -> tuple:
        content = member.content
        meanings = [(band.scale, band.offset, str(band.nodata)) for band in content.bands]
        palette = None if content.palette is None else content.palette.tobytes()
        return content.dtype, content.shape, meanings, palette

    for member in members:
        if form(member) != form(members[0]):
            kinds = ", and ".join(
                f"{name!r} has {own.pages * len(own.bands)} bands or planes of {own.dtype}"
                for name, own in ((m.name, m.content) for m in (members[0], member))
            )
            raise InputError(
                f"one output cannot hold different types, bands, scales or palettes: {kinds}"
            )
    content = members[0].content
    said = {key: value for key, value in content.metadata.items() if key not in _OF_EACH_PLANE}
    return replace(content, metadata=said, exif=Exif(), xmp=b"")


def stack_content(members: Sequence[Member], stack: Raster | None) -> Content:
    """Of the output that has every image in turn: the stack's own, if they came from one."""
    if stack is not None:
        return stack.content
    content = common_content(members)
    axis, flavour = ("I", "") if "T" in content.axes else ("T", content.flavour)
    return replace(
        content, axes=axis + content.axes, shape=(len(members), *content.shape), flavour=flavour
    )


def stacked(
    members: Sequence[Member], stack: Raster | None, canvas: Canvas, grid: Grid, method: str
) -> Output:
    """Each image on the whole canvas. One that was left out keeps its place, and is empty."""
    content = stack_content(members, stack)
    owners = [(k, page) for k, member in enumerate(members) for page in member.pages]
    if stack is not None:
        owners.sort(key=lambda owner: owner[1])

    @lru_cache(64)  # the channels and planes of one image share it
    def planned(k: int, window: Window) -> Any:
        if not np.isfinite(canvas.to_surface[k]).all():
            return None
        return plan_sampling(partial(canvas.places, k), window, members[k].size, method)

    def render(page: int, window: Window) -> Tile:
        k, own = owners[page]
        members[k].pool.touch(members[k])
        if sampling := planned(k, window):
            return sample(members[k].raster, own, sampling, method)
        return empty_tile(content, window)

    return Output(grid, content, render, labels=method == "nearest")


class Mosaic:
    """All images on one canvas. Where they overlap, the one whose edge is furthest gives the pixel;
    or with `feather`, their exposures are evened out and they mix in a band along that seam."""

    def __init__(
        self, members: Sequence[Member], canvas: Canvas, method: str, feather: bool
    ) -> None:
        self.members, self.canvas, self.method, self.feather = members, canvas, method, feather
        self.placed = np.flatnonzero(np.isfinite(canvas.to_surface).all((1, 2))).tolist()
        self.content = common_content([members[k] for k in self.placed])
        if feather and (self.content.palette is not None or self.content.dtype.kind == "c"):
            raise InputError("a palette's indices and complex values cannot be blended")
        outlines = np.array([canvas.project(k, members[k].outline(17)) for k in self.placed])
        self.low = np.floor(np.nan_to_num(outlines.min(1), nan=-1e9)).astype(int)
        self.high = np.ceil(np.nan_to_num(outlines.max(1), nan=1e9)).astype(int) + 1
        self.gains = self._gains() if feather else {}

    def output(self, grid: Grid) -> Output:
        """With a pyramid, unless it is small or for ImageJ."""
        content, area = self.content, grid.size[0] * grid.size[1]
        flavour = (
            "ome" if content.flavour == "imagej" and area > MAX_IMAGEJ_PIXELS else content.flavour
        )
        said = content.metadata if flavour == content.flavour else {}
        content = replace(content, flavour=flavour, metadata=said, pyramid=max(grid.size) > 512)
        return Output(grid, content, self.render, labels=content.palette is not None)

    def render(self, page: int, window: Window) -> Tile:
        """A window of one page."""
        tile, best = empty_tile(self.content, window), np.zeros(window[:1:-1], np.float32)
        total = np.zeros(
            tile.values.shape if self.feather else 0, np.result_type(tile.values, np.float32)
        )
        low, high = (
            np.maximum(self.low, window[:2]),
            np.minimum(self.high, np.add(window[:2], window[2:])),
        )
        for row in np.flatnonzero((high > low).all(1)).tolist():
            k = self.placed[row]
            if found := self._part(
                k, page, Window(*low[row].tolist(), *(high[row] - low[row]).tolist())
            ):
                part, piece, depth = found
                rows, columns = part._replace(x=part.x - window.x, y=part.y - window.y).slices
                depth = depth * piece.valid
                if self.feather:
                    weight = cv2.pow(depth, FEATHER_POWER) + np.float32(1e-30) * piece.valid
                    values = (
                        np.where(piece.valid, piece.values, 0)
                        if total.dtype == piece.values.dtype
                        else piece.values
                    )
                    total[:, rows, columns] += values * self.gains[k] * weight
                    best[rows, columns] += weight
                else:
                    np.copyto(
                        tile.values[:, rows, columns],
                        piece.values,
                        where=depth > best[rows, columns],
                    )
                    np.maximum(best[rows, columns], depth, out=best[rows, columns])
        tile.valid[:] = best > 0
        if self.feather:
            total /= np.where(tile.valid, best, 1)
            if tile.values.dtype.kind != "f":
                limits = np.iinfo(tile.values.dtype)
                total = np.rint(total).clip(limits.min, limits.max)
            np.copyto(tile.values, total, "unsafe", tile.valid)
        return tile

    def _part(
        self, k: int, page: int, window: Window, step: float = 1
    ) -> tuple[Window, Tile, np.ndarray] | None:
        """What image k shows of a window of the canvas reduced by `step`: the part of the window,
        its tile, and (H, W) how deep in the image each pixel lies, from 0 to 1."""
        member, H = self.members[k], self.canvas.to_surface[k]
        member.pool.touch(member)
        plain = self.canvas.radius is None and step == 1 and self.method == "nearest"
        if plain and np.allclose(H[:, :2], np.eye(3)[:, :2], atol=1e-9):
            corner = np.rint(H[:2, 2] - self.canvas.origin).astype(int)
            low = np.maximum(np.subtract(window[:2], corner), 0)
            high = np.minimum(np.add(window[:2], window[2:]) - corner, member.size)
            if (high <= low).any():
                return None
            values, good = member.raster.read(
                Window(*low.tolist(), *(high - low).tolist()), member.pages[page]
            )
            piece = Tile(values, np.ones(values.shape[1:], bool) if good is None else good.any(0))
            window = Window(*(low + corner).tolist(), *(high - low).tolist())
            xs, ys = (
                np.arange(low[0], high[0], dtype="f4"),
                np.arange(low[1], high[1], dtype="f4")[:, None],
            )
        else:
            sampling = plan_sampling(
                lambda x, y: self.canvas.places(k, x * step, y * step),
                window,
                member.size,
                self.method,
            )
            if sampling is None:
                return None
            piece = sample(member.raster, member.pages[page], sampling, self.method)
            (left, top), factor = sampling.window[:2], sampling.factor
            xs, ys = sampling.xs * factor + left, sampling.ys * factor + top
        across, down = (
            np.maximum(1 - np.abs((at + 0.5) * (2 / side) - 1), 1e-3)
            for at, side in zip((xs, ys), member.size, strict=True)
        )
        return window, piece, across * down

    def _gains(self) -> dict[int, np.ndarray]:
        """By image, the (C, 1, 1) factors that even out exposure, from OpenCV on small previews."""
        step = max(1, np.median(self.high - self.low) / PREVIEW_SIDE * 2)
        starts = (np.maximum(self.low, 0) // step).astype(int)
        sizes = (np.minimum(self.high, self.canvas.size) // step - starts).astype(int).clip(1)
        windows = [
            Window(*start, *size)
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
        ]
        found = {
            k: self._part(k, 0, window, step)
            for k, window in zip(self.placed, windows, strict=True)
        }
        parts = {k: part for k, part in found.items() if part and part[1].valid.any()}
        colours = [k for k, role in enumerate(self.content.roles) if role != "alpha"]
        greys = [
            np.nan_to_num(part[1].values[colours].mean(0, dtype="f4")) for part in parts.values()
        ]
        white = max(float(grey.max()) for grey in greys) or 1
        previews = [
            cv2.cvtColor(cv2.convertScaleAbs(g, alpha=255 / white), cv2.COLOR_GRAY2RGB)
            for g in greys
        ]
        masks = [part[1].valid * np.uint8(255) for part in parts.values()]
        compensator = cv2.detail.GainCompensator(3)
        compensator.feed([part[0][:2] for part in parts.values()], previews, masks)  # type: ignore[arg-type]
        gains = {k: np.ones((len(self.content.bands), 1, 1), np.float32) for k in self.placed}
        for k, gain in zip(parts, compensator.getMatGains(), strict=True):
            gains[k][colours] = gain.item()
        return gains


def output_grid(
    members: Sequence[Member], canvas: Canvas, frame: np.ndarray | None, k: int
) -> Grid:
    """That of image k, which the 3×3 `frame` puts in the common frame, carried to the canvas."""
    if frame is None or canvas.radius is not None:
        return Grid(canvas.size)
    to_image = np.linalg.solve(frame, affine(np.eye(2), canvas.origin))
    return members[k].raster.grid.regridded(canvas.size, to_image)
