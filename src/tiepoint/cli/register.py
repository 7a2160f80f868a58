"""`tiepoint register` and `tiepoint apply`."""

from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated, Unpack

import typer

from tiepoint import InputError
from tiepoint.cli.options import option, search_options, second
from tiepoint.core.options import PairOptions

Moving = Annotated[list[Path], typer.Argument(metavar="MOVING...", help="The images to align.")]
Write = Annotated[
    str, option("WHAT", "resampled; or the pixels untouched, with a geotransform or gcps.")
]
Resampling = Annotated[str, option("NAME", "auto, nearest (for labels), linear, cubic or lanczos.")]
Force = Annotated[bool, typer.Option("--force", help="Replace outputs that exist.")]
Extent = Annotated[str, option("NAME", "What OUT covers: fixed, or the union of both.")]
Resolution = Annotated[str, option("NAME", "Whose pixel size OUT has: fixed or moving.")]
OUT_HELP = "A .tif, .png or .jpg file; a folder for several images."


@search_options
def register(
    fixed: Annotated[Path, typer.Argument(metavar="FIXED", help="The reference image.")],
    moving: Moving,
    out: Annotated[Path | None, option("OUT", OUT_HELP, "--out", "-o")] = None,
    model: Annotated[
        str,
        option("NAME", "auto, translation, rigid, similarity, affine, homography, local or dense."),
    ] = "auto",
    write: Write = "resampled",
    resampling: Resampling = "auto",
    extent: Extent = "fixed",
    resolution: Resolution = "fixed",
    transform: Annotated[
        Path | None, option("FILE", "Save as .npz for `tiepoint apply`; .tfm or .mha for ITK.")
    ] = None,
    report: Annotated[Path | None, option("FILE", "Write an HTML page to look at.")] = None,
    force: Force = False,
    mask0: Annotated[
        Path | None, option("FILE", "Of FIXED's size; zero means do not match here.")
    ] = None,
    mask1: Annotated[Path | None, second("FILE")] = None,
    band0: Annotated[int | None, option("N", "The one band of FIXED to match on, from 1.")] = None,
    band1: Annotated[int | None, second("N")] = None,
    page0: Annotated[int | None, option("N", "The page of FIXED to use, from 1.")] = None,
    page1: Annotated[int | None, second("N")] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each image.")
    ] = False,
    **options: Unpack[PairOptions],
) -> None:
    """Align images to a reference, keeping their bands, values and metadata."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.io.write import SUFFIXES
    from tiepoint.registration.result import TRANSFORM_SUFFIXES
    from tiepoint.viz import report as reports
    from tiepoint.viz.summary import summarize_registration

    inputs = [fixed, *moving, mask0, mask1]
    targets = [
        _targets(path, moving, suffixes, inputs, force)
        for path, suffixes in (
            (out, SUFFIXES),
            (transform, TRANSFORM_SUFFIXES),
            (report, reports.SUFFIXES),
        )
    ]
    status = 0
    for image, written, saved, page in zip(moving, *targets, strict=True):
        try:
            with compile_notice(), progress_bars() as show:
                found = tiepoint.register(
                    fixed,
                    image,
                    written,
                    model=model,
                    write=write,
                    resampling=resampling,
                    extent=extent,
                    resolution=resolution,
                    force=force,
                    mask0=mask0,
                    mask1=mask1,
                    band0=band0,
                    band1=band1,
                    page0=page0,
                    page1=page1,
                    progress=partial(show, image.name),
                    **options,
                )
            if found and saved:
                found.save(saved)
            if page:
                sources = (fixed, band0, page0), (image, band1, page1)
                reports.save_report(page, reports.registration_page(found, sources))
        except InputError as error:
            # The other images are still worth doing, and each keeps its line.
            if len(moving) == 1:
                raise
            typer.echo(f"tiepoint: {error}", err=True)
            print(dumps({"ok": False, "error": str(error)}) if json else f"{image}: Failed.")
            status = 2
            continue
        name = f"{image}: " if len(moving) > 1 else ""
        print(found.to_json() if json else name + summarize_registration(found))
        status = max(status, not found.ok)
    raise typer.Exit(int(status))


def apply(
    transform: Annotated[
        Path, typer.Argument(metavar="TRANSFORM", help="From `register --transform`.")
    ],
    moving: Moving,
    out: Annotated[Path, option("OUT", OUT_HELP, "--out", "-o")],
    write: Write = "resampled",
    resampling: Resampling = "auto",
    extent: Extent = "fixed",
    resolution: Resolution = "fixed",
    page: Annotated[int | None, option("N", "The page to use, from 1.")] = None,
    inverse: Annotated[
        bool, typer.Option("--inverse", help="From the fixed image to the moving one.")
    ] = False,
    force: Force = False,
) -> None:
    """Apply a saved transform to images of the same size, points in CSV and shapes in GeoJSON."""
    from tiepoint import Registration
    from tiepoint.cli.notice import progress_bars
    from tiepoint.io.write import SUFFIXES

    found = Registration.load(transform)
    for image, target in zip(
        moving, _targets(out, moving, SUFFIXES, [transform, *moving], force), strict=True
    ):
        assert target is not None
        with progress_bars() as show:
            found.apply(
                image,
                target,
                write=write,
                resampling=resampling,
                extent=extent,
                resolution=resolution,
                page=page,
                inverse=inverse,
                force=force,
                progress=partial(show, image.name),
            )


def _targets(
    path: Path | None, images: list[Path], suffixes: tuple[str, ...], inputs: list, force: bool
) -> list[Path | None]:
    """A checked file for each image: `path` itself, or one named after the image in that folder."""
    from tiepoint.core.atomic import check_target
    from tiepoint.registration.annotations import kind_of

    if path is None:
        return [None] * len(images)
    targets = [path]
    if path.is_dir():
        targets = [path / f"{image.stem}{(kind_of(image) or suffixes)[0]}" for image in images]
    elif len(images) > 1:
        raise InputError(f"for several images, {path} must be a folder that exists")
    for image, target in zip(images, targets, strict=True):
        check_target(target, kind_of(image) or suffixes, inputs, force)
        if sum(other.name.casefold() == target.name.casefold() for other in targets) > 1:
            raise InputError(f"two of the images would be written to {target}: rename one")
    return [*targets]
