"""`align`: link pairs of images, fit all of them at once, and write them as one."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from tiepoint.alignment import compose
from tiepoint.alignment.graph import STACKED, Graph, shared_part
from tiepoint.alignment.inputs import Member, list_sources, open_members
from tiepoint.alignment.links import Linker
from tiepoint.alignment.place import Placement, around_reference, link_reports, on_stage
from tiepoint.alignment.positions import (
    FIJI_NAME,
    expected_transforms,
    listed_sources,
    read_positions,
)
from tiepoint.alignment.result import Aligned
from tiepoint.core.atomic import check_target
from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.image import ImageLike
from tiepoint.core.options import FilePath, Matrix, SearchOptions, takes_options
from tiepoint.io.decoded import check_number
from tiepoint.io.gdal import bounded_cache
from tiepoint.io.grid import Grid
from tiepoint.io.write import SUFFIXES, check_format, is_picture, write_image
from tiepoint.pipeline.plan import plan_search
from tiepoint.registration.resample import choose_method
from tiepoint.registration.warp import GLOBAL_MODELS

MODELS = (*GLOBAL_MODELS, "rotation")


@takes_options
def align(
    images: Sequence[ImageLike] | ImageLike,
    model: str = "translation",
    positions: Matrix | FilePath | None = None,
    *,
    out: FilePath | None = None,
    grid: tuple[int, int] | str | None = None,
    overlap: float | None = None,
    order: str = "rows",
    max_shift: float | None = None,
    layout: str = "auto",
    reference: int | None = None,
    band: int | None = None,
    mask: ImageLike | None = None,
    projection: str = "auto",
    extent: str = "auto",
    blend: str = "auto",
    resampling: str = "auto",
    force: bool = False,
    progress: Callable[[str, float], None] | None = None,
    **options: Unpack[SearchOptions],
) -> Aligned:
    """Bring many images into one frame and, if any of them link, write them to `out`.

    Args:
        images: A list of paths, PIL images or arrays; a folder; or a stack, as a file or an array
            shaped N×H×W[×C].
        model: translation, rigid, similarity, affine, homography; or rotation, for a panorama.
        positions: (N, 2) px at which each image's first pixel is expected, or a file of them. By
            default a folder's TileConfiguration.txt, OME stage positions, or georeferencing.
        out: A .ome.tif, .tif, .png or .jpg file.
        grid, overlap, order: In place of positions: (columns, rows); the share of a tile that its
            neighbour shows, 0.1 by default; and rows, snake, columns or snake-columns.
        max_shift: How many px two images may lie from their positions, or else from each other.
        layout: mosaic, stack, or auto: a stack if the images nearly cover each other.
        reference: The image that stays where it is, counted from 1.
        band: The one band or channel to match on, counted from 1. All of them are moved.
        mask: An image of the images' size; zero means "do not match here".
        projection: A panorama's: plane, cylinder, or auto, which is a plane unless it is wide.
        extent: What `out` covers: the reference, the union, or auto: the reference for a stack.
        blend: none, which keeps the values; feather, which evens out exposure and hides seams; or
            auto: feather for a panorama of 8-bit pictures.
        resampling: As in `register`. For auto, shifted tiles of a mosaic move by whole pixels.
        force: Whether to replace an existing `out`. An input is never replaced.
        progress: Called with the name of a stage, and the share of it that is done.

    The other options are those of `match`. Images that do not belong are left out. That no two
    match is an `Aligned` whose `ok` is false. Bad input raises `InputError`.
    """
    check_choice("model", model, MODELS)
    check_choice("layout", layout, ("auto", "mosaic", "stack"))
    check_choice("projection", projection, ("auto", "plane", "cylinder"))
    check_choice("extent", extent, ("auto", "reference", "union"))
    check_choice("blend", blend, ("auto", "none", "feather"))
    if projection == "cylinder" and model != "rotation":
        raise InputError("a cylinder needs the model rotation")
    if max_shift is not None and not (isinstance(max_shift, Real) and float(max_shift) > 0):
        raise InputError(f"max_shift must be a number of pixels above 0, not {max_shift!r}")
    plan, show = plan_search(**options).without_files(), progress or (lambda *_: None)
    sources, listed = _sources(images, positions, grid, out)
    if out is not None:
        check_target(out, SUFFIXES, [*sources, mask], force)
    with bounded_cache(), ExitStack() as closing:
        members, stack = open_members(sources, band, mask)
        for member in members:
            closing.callback(member.forget)
        chosen = None if reference is None else check_number("image", reference, len(members))
        expected = expected_transforms(members, listed, grid, overlap, order)
        if model == "rotation" and (positions is not None or grid is not None):
            raise InputError("the model rotation takes no positions and no grid")
        choose_method(resampling, members[0].raster)
        if out is not None and is_picture(out):
            whole = compose.stack_content(members, stack) if layout == "stack" else None
            check_format(out, whole or members[0].content, Grid(members[0].size))
        graph = Graph(Linker(members, model, plan), show)
        if expected is None or model == "rotation":
            solution = graph.from_nothing(layout, max_shift)
            placement = around_reference(graph, solution, chosen, middle=False)
            stacked = _is_stack(members, placement.transforms, layout, model, out)
            if (
                model in ("homography", "rotation")
                and not stacked
                and placement.states.count("aligned")
            ):
                placement = around_reference(graph, solution, chosen, middle=True)
        else:
            stacked = _is_stack(members, expected, layout, model, None)
            solution = graph.from_positions(expected, max_shift, stacked)
            stacked = stacked and _is_stack(members, expected, layout, model, out)
            if stacked and chosen is None:
                chosen = int(np.bincount(solution.roots).argmax())
            placement = on_stage(graph, solution, expected, chosen)
        found = Aligned(
            "aligned" in placement.states,
            _reason(placement),
            model,
            "stack" if stacked else "panorama" if model == "rotation" else "mosaic",
            tuple(member.name for member in members),
            placement.transforms,
            tuple(placement.states),
            tuple(placement.notes),
            tuple(link_reports(graph, solution, placement)),
        )
        if not found:
            return found
        k = placement.reference
        framed = extent == "reference" or (extent == "auto" and stacked)
        try:
            canvas = compose.make_canvas(
                members, found.transforms, k if framed else None, placement.rays, projection
            )
        except InputError:
            if out is None:
                return found
            raise
        if out is not None:
            compose.check_canvas(canvas, members, is_picture(out))
            if (
                expected is not None
                and members[0].raster.grid.georeferenced
                and listed is grid is None
            ):
                target = compose.output_grid(members, canvas, np.eye(3), 0)
            else:
                target = compose.output_grid(
                    members, canvas, None if model == "rotation" else found.transforms[k], k
                )
            shifted = np.allclose(
                np.nan_to_num(found.transforms[:, :, :2] - np.eye(3)[:, :2]), 0, atol=1e-9
            )
            usual = "nearest" if shifted and not stacked else "linear"
            method = choose_method(resampling, members[k].raster, usual)
            if stacked:
                output = compose.stacked(members, stack, canvas, target, method)
            else:
                content = members[k].content
                photos = (
                    model == "rotation" and content.dtype == np.uint8 and content.palette is None
                )
                feather = blend == "feather" or (blend == "auto" and photos)
                output = compose.Mosaic(members, canvas, method, feather).output(target)
            write_image(out, output, partial(show, "Writing"))
        return replace(found, canvas=canvas)


def _sources(images: Any, positions: Any, grid: Any, out: FilePath | None) -> tuple[list, Any]:
    """The files or arrays, and the positions with any file of them read."""
    only = images[0] if isinstance(images, list | tuple) and len(images) == 1 else images
    folder = isinstance(only, str | os.PathLike) and os.path.isdir(only)
    sources = list_sources(images, [out])
    if folder and positions is None and grid is None and Path(only, FIJI_NAME).is_file():
        positions = Path(only, FIJI_NAME)
    if isinstance(positions, str | os.PathLike):
        positions = read_positions(positions)
        sources = listed_sources(positions, sources) if folder else sources
    return sources, positions


def _is_stack(
    members: Sequence[Member], transforms: np.ndarray, layout: str, model: str, out: FilePath | None
) -> bool:
    """As asked; or for auto, whether most images cover their predecessor and the first one."""
    if layout != "auto" or model == "rotation" or (out is not None and is_picture(out)):
        return layout == "stack"
    placed = np.flatnonzero(np.isfinite(transforms).all((1, 2))).tolist()

    def covers(pairs: list[tuple[int, int]], share: float) -> bool:
        maps = {
            (a, b): np.linalg.solve(transforms[b], transforms[a])
            for a, b in pairs[:: 1 + len(pairs) // 20]
        }
        shares = [shared_part(members[a], members[b], H).prod() for (a, b), H in maps.items()]
        return bool(shares and np.median(shares) > share)

    from_first = [(placed[0], k) for k in placed[1:]]
    return covers(list(pairwise(placed)), STACKED) and covers(from_first, STACKED / 1.5)


def _reason(placement: Placement) -> str:
    count, aligned = len(placement.states), placement.states.count("aligned")
    if aligned:
        return f"{aligned} of {count} images are aligned"
    unfit = next((note for note in placement.notes if "the model" in note), None)
    if unfit is None:
        return "no two of the images match"
    return f"the images overlap, but{unfit.partition('but')[2]}: try rigid, affine or rotation"
