"""`tiepoint match`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tiepoint import InputError


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _second(metavar: str) -> Any:
    return _option(metavar, "The same for B.")


def match(
    image0: Annotated[Path, typer.Argument(metavar="A", help="The first image.")],
    image1: Annotated[Path, typer.Argument(metavar="B", help="The second image.")],
    model: Annotated[
        str, _option("NAME", "auto, similarity, affine, homography, fundamental or essential.")
    ] = "auto",
    camera0: Annotated[
        str | None, _option("CAMERA", "A's camera: fx,fy,cx,cy[,distortion], a file, or exif.")
    ] = None,
    camera1: Annotated[str | None, _second("CAMERA")] = None,
    mask0: Annotated[
        Path | None, _option("FILE", "An image of A's size; zero means ignore.")
    ] = None,
    mask1: Annotated[Path | None, _second("FILE")] = None,
    band0: Annotated[int | None, _option("N", "The one band of A to use, from 1.")] = None,
    band1: Annotated[int | None, _second("N")] = None,
    page0: Annotated[int | None, _option("N", "The page or frame of A to use, from 1.")] = None,
    page1: Annotated[int | None, _second("N")] = None,
    preset: Annotated[str, _option("NAME", "fast, default or best.")] = "default",
    method: Annotated[
        str | None, _option("NAME", "Matchers to use instead, such as sift or sift+net.")
    ] = None,
    filter: Annotated[str | None, _option("NAME", "none, ratio, adalam or learned.")] = None,
    weights: Annotated[Path | None, _option("DIR", "A folder written by `tiepoint train`.")] = None,
    seed: Annotated[int, _option("N", "Seed of the random sampling.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write a .npz or .csv file.")
    ] = None,
    plot: Annotated[Path | None, _option("FILE", "Write a picture of the matches.")] = None,
) -> None:
    """Find tie points between two images, and their geometry."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice
    from tiepoint.core import result as results
    from tiepoint.viz import plot as plots
    from tiepoint.viz.summary import summarize

    inputs = [Path(p) for p in (image0, image1, mask0, mask1, camera0, camera1) if p is not None]
    _check_output(out, results.SUFFIXES, inputs)
    _check_output(plot, plots.SUFFIXES, inputs)
    with compile_notice():
        from tiepoint.pipeline.match import prepare_pair

        first, second = prepare_pair((image0, mask0, band0, page0), (image1, mask1, band1, page1))
        result = tiepoint.match(
            first,
            second,
            model=model,
            camera0=camera0,
            camera1=camera1,
            preset=preset,
            method=method,
            filter=filter,
            weights=weights,
            seed=seed,
        )
    if out:
        result.save(out)
    if plot:
        plots.save_plot(result, first.image, second.image, plot)
    print(result.to_json() if json else summarize(result))
    raise typer.Exit(0 if result.ok else 1)


def _check_output(path: Path | None, suffixes: tuple[str, ...], inputs: list[Path]) -> None:
    """Refuse, before any work is done, what could not or must not be written."""
    from os.path import exists

    from tiepoint.core.atomic import check_target

    if path is not None:
        check_target(path, suffixes)
        if any(exists(path) and exists(given) and path.samefile(given) for given in inputs):
            raise InputError(f"cannot write {path}: it is one of the inputs")
