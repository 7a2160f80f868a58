"""`tiepoint align`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from tiepoint.cli.options import option, search_options
from tiepoint.cli.register import Force, Resampling
from tiepoint.core.options import SearchOptions

if TYPE_CHECKING:
    from tiepoint.alignment.result import Aligned

MAX_LISTED = 10
MODELS = "translation, rigid, similarity, affine, homography; or rotation, for a panorama."


@search_options
def align(
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGES...", help="Files, a folder, or one stack.")
    ],
    out: Annotated[
        Path | None, option("OUT", "A .ome.tif, .tif, .png or .jpg file.", "--out", "-o")
    ] = None,
    model: Annotated[str, option("NAME", MODELS)] = "translation",
    positions: Annotated[
        Path | None, option("FILE", "TileConfiguration.txt, or a CSV file of name, x and y.")
    ] = None,
    grid: Annotated[str | None, option("CxR", "Columns and rows of tiles, such as 5x4.")] = None,
    overlap: Annotated[
        float | None, option("SHARE", "Of neighbours in the grid; 0.1 by default.")
    ] = None,
    order: Annotated[str, option("NAME", "rows, snake, columns or snake-columns.")] = "rows",
    max_shift: Annotated[
        float | None, option("PX", "How far images may lie from their positions, or each other.")
    ] = None,
    layout: Annotated[str, option("NAME", "auto, mosaic or stack.")] = "auto",
    reference: Annotated[int | None, option("N", "The image that stays, from 1.")] = None,
    band: Annotated[int | None, option("N", "The one band or channel to match on, from 1.")] = None,
    mask: Annotated[
        Path | None, option("FILE", "Of the images' size; zero means do not match here.")
    ] = None,
    projection: Annotated[str, option("NAME", "A panorama's: auto, plane or cylinder.")] = "auto",
    extent: Annotated[str, option("NAME", "What OUT covers: auto, reference or union.")] = "auto",
    blend: Annotated[str, option("NAME", "auto, none (keeps the values) or feather.")] = "auto",
    resampling: Resampling = "auto",
    transforms: Annotated[
        Path | None, option("FILE", "A .json, .csv or Fiji .txt file; by default OUT.json.")
    ] = None,
    force: Force = False,
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    **options: Unpack[SearchOptions],
) -> None:
    """Bring many images into one frame: a mosaic, a panorama or a steadied stack."""
    import tiepoint
    from tiepoint.alignment.result import SUFFIXES, check_tile_configuration
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.core.atomic import check_target

    if transforms is None and out is not None:
        transforms = out.with_name(f"{out.name}.json")
    if (
        transforms is not None
        and check_target(transforms, SUFFIXES, [*images, positions], force) == ".txt"
    ):
        check_tile_configuration(model, [])
    with compile_notice(), progress_bars() as show:
        found = tiepoint.align(
            images,
            model,
            positions,
            out=out,
            grid=grid,
            overlap=overlap,
            order=order,
            max_shift=max_shift,
            layout=layout,
            reference=reference,
            band=band,
            mask=mask,
            projection=projection,
            extent=extent,
            blend=blend,
            resampling=resampling,
            force=force,
            progress=show,
            **options,
        )
    if found and transforms is not None:
        found.save(transforms)
    print(found.to_json() if json else _summary(found))
    raise typer.Exit(0 if found else 1)


def _summary(found: Aligned) -> str:
    """The verdict, then the images and the links that need a look."""
    if not found:
        return f"No match: {found.reason}."
    errors = [link.sigma_px or 0 for link in found.links if link.state in ("good", "weak")]
    lines = [f"Aligned as a {found.layout}, model {found.model}: {found.reason}."]
    lines.append(
        f"Links: {len(errors)}, with a standard error of up to {max(errors):.2f} px."
        f" They miss the fit by {found.rmse_px:.2f} px (root mean square)."
    )
    headings = {"aligned": "Apart", "position": "Kept at its position", "left out": "Left out"}
    columns = zip(found.names, found.states, found.notes, strict=True)
    notes = [
        (state, f"{headings[state]}: {name}: {note}.") for name, state, note in columns if note
    ]
    images = [text for _, text in sorted(notes, key=lambda note: note[0] != "left out")]
    links = [
        f"{link.state.capitalize()} link: {found.names[link.first]} and {found.names[link.second]}"
        + (
            "."
            if link.misfit_px is None
            else f", {link.misfit_px:.2f} ± {link.sigma_px:.2f} px off."
        )
        for link in found.weak_links
    ]
    for kind, listed in (("images", images), ("links", links)):
        lines += listed[:MAX_LISTED]
        if len(listed) > MAX_LISTED:
            lines.append(f"And {len(listed) - MAX_LISTED} more {kind}: see --json.")
    return "\n".join(lines)
