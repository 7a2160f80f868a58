"""One offline HTML page to judge a match or a registration by."""

import base64
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import PIL.Image

from tiepoint.core.atomic import atomic_path, check_target
from tiepoint.core.image import Image
from tiepoint.core.result import Result
from tiepoint.core.transforms import affine, transform
from tiepoint.viz.summary import summarize, summarize_registration

if TYPE_CHECKING:
    from tiepoint.registration.result import Registration

SUFFIXES = (".html", ".htm")
TEMPLATE = Path(__file__).with_name("report.html")
MAX_SIDE = 2400

Page = dict[str, Any]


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

    def layer(self, pixels: np.ndarray | None = None) -> dict[str, Any]:
        data = io.BytesIO()
        PIL.Image.fromarray(self.pixels if pixels is None else pixels).save(
            data, "JPEG", quality=88
        )
        box = transform(self.to_image, np.array([[0, 0], self.size]) - 0.5)
        source = "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
        return {"source": source, "box": [*box[0], *(box[1] - box[0])]}

    def overlay(self, other: "_Shown", warp: Any) -> dict[str, Any]:
        """`other` on this image's grid, under a function from our pixels (N, 2) to its own."""
        width, height = self.size.tolist()
        rows = []
        for top in range(0, height, 256):
            y, x = np.mgrid[top : min(top + 256, height), :width]
            there = warp(transform(self.to_image, np.column_stack([x.ravel(), y.ravel()])))
            there = np.nan_to_num(transform(np.linalg.inv(other.to_image), there), nan=-9).clip(
                -9, 1e4
            )
            xs, ys = np.ascontiguousarray(there.T, np.float32).reshape(2, *x.shape)
            rows.append(cv2.remap(other.pixels, xs, ys, cv2.INTER_LINEAR))
        return self.layer(np.concatenate(rows))


def match_page(result: Result, image0: Image, image1: Image, names: Sequence[str]) -> Page:
    """What the page shows of a match."""
    first, second, H = _Shown(image0), _Shown(image1), result.H
    page = _page(result, summarize(result), first, second, names) | {"F": result.F}
    if H is not None:
        offsets = transform(np.linalg.inv(H), result.points1) - result.points0
        page |= {
            "overlay": first.overlay(second, lambda p: transform(H, p)),
            "residuals": offsets.round(3),
        }
    return page


def registration_page(
    found: "Registration", sources: Sequence[tuple[Path, int | None, int | None]]
) -> Page:
    """What the page shows of a registration. `sources` are the two images' path, band and page."""
    from tiepoint.io.images import open_raster
    from tiepoint.registration.windows import Source

    shown = []
    for (path, band, page), points in zip(sources, (found.points0, found.points1), strict=True):
        with open_raster(path, "image", page) as raster:
            # Around the tie points, so that a small overlap in a vast scene keeps its detail.
            reach = np.ptp(points, axis=0)
            region = np.array([points.min(0) - 2 * reach, points.max(0) + 2 * reach])
            cutout = Source(raster, band, None).overview(MAX_SIDE**2, region)
        assert cutout is not None
        shown.append(_Shown(cutout.image, cutout.to_raster))
    names = [path.name for path, _, _ in sources]
    extras = {
        "overlay": shown[0].overlay(shown[1], found.warp),
        "residuals": found.residuals.round(3),
    }
    return _page(found, summarize_registration(found), shown[0], shown[1], names) | extras


def _page(found: Any, summary: str, first: _Shown, second: _Shown, names: Sequence[str]) -> Page:
    return {
        "ok": found.ok,
        "summary": summary,
        "names": names,
        "layers": [first.layer(), second.layer()],
        "points": [found.points0.round(2), found.points1.round(2)],
    }


def save_report(path: str | os.PathLike[str], page: Page) -> None:
    """Write the page, atomically. Its script puts all text in as text."""
    check_target(path, SUFFIXES)
    data = json.dumps(page, default=np.ndarray.tolist).replace("<", "\\u003c")
    with atomic_path(path) as partial:
        partial.write_text(TEMPLATE.read_text("utf-8").replace("{{data}}", data), "utf-8")
