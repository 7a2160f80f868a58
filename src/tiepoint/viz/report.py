"""One offline HTML page to judge a match or a registration by."""

import base64
import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import PIL.Image

from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.camera import Camera
from tiepoint.core.image import Image
from tiepoint.core.result import Result
from tiepoint.core.transforms import affine, homogeneous, transform
from tiepoint.viz.fields import dense_pictures
from tiepoint.viz.summary import summarize, summarize_registration

if TYPE_CHECKING:
    from tiepoint.registration.result import Registration

SUFFIXES = (".html", ".htm")
TEMPLATE = Path(__file__).with_name("report.html")
MAX_SIDE = 2400
RAY_CELLS = 48  # a side, of the grid on which the page interpolates a lens
LENS_STEP = 8  # px between the places where an overlay through a lens is computed

Page = dict[str, Any]
Source = tuple[Path, int | None, int | None]  # a file, and the band and page that were matched
_NO_LENS = Camera(1, 1, 0, 0)


class _Shown:
    """An image at the size that the page holds. `to_image` leads to the pixels that users count."""

    def __init__(self, image: Image, to_image: np.ndarray | None = None) -> None:
        shrink = min(1, MAX_SIDE / max(image.size))
        self.size = np.maximum(np.rint(np.multiply(image.size, shrink)), 1).astype(int)
        pixels = image.pixels if image.valid is None else cv2.copyTo(image.pixels, image.valid)
        self.pixels = cv2.resize(pixels, tuple(self.size), interpolation=cv2.INTER_AREA)
        steps = image.size / self.size
        self.to_image = affine(np.diag(steps), (steps - 1) / 2)
        if to_image is not None:
            self.to_image = to_image @ self.to_image
        self.corners = transform(self.to_image, np.array([[0, 0], self.size]) - 0.5)

    def layer(self, pixels: np.ndarray | None = None) -> Page:
        """This image, or other `pixels` that cover it, and its (x, y, width, height)."""
        low, high = self.corners
        data, shown = io.BytesIO(), self.pixels if pixels is None else pixels
        PIL.Image.fromarray(shown).save(data, "JPEG", quality=88)
        source = "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
        return {"source": source, "box": [*low, *high - low]}

    def overlay(
        self, other: _Shown, warp: Callable[[np.ndarray], np.ndarray], step: int = 1
    ) -> Page:
        """`other` on this image's grid, under a map of (N, 2) pixels that is smooth over `step`."""
        width, height = self.size.tolist()
        rows, between = [], np.eye(2, 3) * step
        for top in range(0, height, 256):
            size = width, min(256, height - top)
            y, x = np.mgrid[top : top + size[1] + step - 1 : step, : width + step - 1 : step]
            there = warp(transform(self.to_image, np.column_stack([x.ravel(), y.ravel()])))
            there = np.nan_to_num(transform(np.linalg.inv(other.to_image), there), nan=-1e4)
            grid = there.clip(-1e4, 1e4).astype(np.float32).reshape(*x.shape, 2)
            xs, ys = cv2.split(cv2.warpAffine(grid, between, size) if step > 1 else grid)
            rows.append(cv2.remap(other.pixels, xs, ys, cv2.INTER_LINEAR))
        return self.layer(np.concatenate(rows))

    def rays(self, camera: Camera) -> list:
        """Undistorted homogeneous points on a square grid from corner to corner; None for none."""
        cells = 1 if camera.model == "pinhole" else RAY_CELLS
        grid = np.stack(
            np.meshgrid(*np.linspace(self.corners[0], self.corners[1], cells + 1).T), axis=-1
        )
        ideal = homogeneous(camera.undistort(grid.reshape(-1, 2)))
        if cells > 1:  # as unit rays, they vary smoothly even where a fisheye's points run away
            ideal /= np.linalg.norm(ideal @ np.linalg.inv(camera.K).T, axis=1, keepdims=True)
        return _numbers(ideal.reshape(cells + 1, cells + 1, 3), 6)


def _numbers(values: np.ndarray, decimals: int) -> list:
    return np.where(np.isfinite(values), values.round(decimals), np.array(None)).tolist()


def label(path: Path, band: int | None, page: int | None) -> str:
    """An image's name in captions, with the band and page that were matched."""
    return path.name + f", band {band}" * bool(band) + f", page {page}" * bool(page)


def match_page(
    result: Result,
    image0: Image,
    image1: Image,
    labels: Sequence[str],
    cameras: Sequence[Camera | None] = (None, None),
) -> Page:
    """What the page shows of a match between two images, taken with these `cameras`."""
    first, second = shown = _Shown(image0), _Shown(image1)
    lens0, lens1 = (camera or _NO_LENS for camera in cameras)
    page = _page(result, summarize(result), shown, ("A", "B"), labels)
    if result.F is not None:
        page |= {"F": result.F.tolist(), "rays": [first.rays(lens0), second.rays(lens1)]}
    if (H := result.H) is not None:
        back = lens0.distort(transform(np.linalg.inv(H), lens1.undistort(result.points1)))
        step = 1 if lens0.model == lens1.model == "pinhole" else LENS_STEP
        page["residuals"] = _numbers(back - result.points0, 3)
        page["overlay"] = first.overlay(
            second, lambda points: lens1.distort(transform(H, lens0.undistort(points))), step
        )
    if pictures := dense_pictures(result, image1, tuple(first.size.tolist())):
        warped, *maps = (
            first.layer(pixels) | {"caption": name} for name, pixels in pictures.items()
        )
        page |= {"overlay": warped, "maps": maps, "residuals": []}
    return page


def registration_page(found: Registration, sources: Sequence[Source]) -> Page:
    """What the page shows of a registration, or of its failure."""
    from tiepoint.io.images import open_raster
    from tiepoint.registration import windows

    shown = []
    for (path, band, page), points in zip(sources, (found.points0, found.points1), strict=True):
        region = None
        if len(points):  # so that a small overlap in a vast scene keeps its detail
            reach = np.ptp(points, axis=0)
            region = np.array([points.min(0) - 2 * reach, points.max(0) + 2 * reach])
        with open_raster(path, "image", page) as raster:
            cutout = windows.Source(raster, band, None).overview(MAX_SIDE**2, region)
        assert cutout is not None
        shown.append(_Shown(cutout.image, cutout.to_raster))
    labels = [label(*source) for source in sources]
    report = _page(found, summarize_registration(found), shown, ("fixed", "moving"), labels)
    if found.warp is not None:
        report["overlay"] = shown[0].overlay(shown[1], found.warp)
        report["residuals"] = _numbers(found.residuals, 3)
        report["cells"] = _numbers(np.column_stack([found.cells, found.cell_errors]), 2)
        report["supported"] = found.supported.tolist()
    return report


def _page(
    found: Result | Registration,
    summary: str,
    shown: Sequence[_Shown],
    roles: Sequence[str],
    labels: Sequence[str],
) -> Page:
    return {
        "ok": found.ok,
        "summary": summary,
        "names": labels,
        "captions": [f"{role}: {name}" for role, name in zip(roles, labels, strict=True)],
        "layers": [image.layer() for image in shown],
        "points": [_numbers(found.points0, 2), _numbers(found.points1, 2)],
        "maps": [],
    }


def save_report(path: str | os.PathLike[str], page: Page) -> None:
    """Write the page, atomically. Its script puts all text in as text."""
    check_target(path, SUFFIXES)
    data = json.dumps(page, separators=(",", ":")).replace("<", "\\u003c")
    with atomic_path(path) as partial:
        partial.write_text(TEMPLATE.read_text("utf-8").replace("{{data}}", data), "utf-8")
