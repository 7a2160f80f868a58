"""`tiepoint match`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import typer

from tiepoint.cli.options import option, search_options, second
from tiepoint.core.options import Options


@search_options
def match(
    image0: Annotated[Path, typer.Argument(metavar="A", help="The first image.")],
    image1: Annotated[Path, typer.Argument(metavar="B", help="The second image.")],
    model: Annotated[
        str, option("NAME", "auto, similarity, affine, homography, fundamental or essential.")
    ] = "auto",
    camera0: Annotated[
        str | None, option("CAMERA", "A's camera: fx,fy,cx,cy[,distortion], a file, or exif.")
    ] = None,
    camera1: Annotated[str | None, second("CAMERA")] = None,
    mask0: Annotated[
        Path | None, option("FILE", "An image of A's size; zero means ignore.")
    ] = None,
    mask1: Annotated[Path | None, second("FILE")] = None,
    band0: Annotated[int | None, option("N", "The one band of A to use, from 1.")] = None,
    band1: Annotated[int | None, second("N")] = None,
    page0: Annotated[int | None, option("N", "The page or frame of A to use, from 1.")] = None,
    page1: Annotated[int | None, second("N")] = None,
    dense: Annotated[
        bool, typer.Option("--dense", help="Match every pixel; --cloud is then dense too.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write a .npz or .csv file.")
    ] = None,
    plot: Annotated[Path | None, option("FILE", "Write a picture of the matches.")] = None,
    report: Annotated[Path | None, option("FILE", "Write an HTML page to look at.")] = None,
    cloud: Annotated[Path | None, option("FILE", "Write the points in 3D to a .ply file.")] = None,
    flow: Annotated[Path | None, option("FILE", "Write every pixel's flow to a .flo file.")] = None,
    depth: Annotated[
        Path | None, option("FILE", "Write every pixel's depth to a .tif file.")
    ] = None,
    **options: Unpack[Options],
) -> None:
    """Find tie points between two images, and their geometry."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.core import result as results
    from tiepoint.core.atomic import check_target
    from tiepoint.io import clouds
    from tiepoint.io.cameras import read_camera
    from tiepoint.viz import plot as plots
    from tiepoint.viz import report as reports
    from tiepoint.viz.summary import summarize

    method, prior = str(options["method"]), options["prior"]
    inputs = image0, image1, mask0, mask1, camera0, camera1, prior, method, *method.split("+")
    for path, suffixes in (
        (out, results.SUFFIXES),
        (plot, plots.SUFFIXES),
        (report, reports.SUFFIXES),
        (cloud, clouds.SUFFIXES),
        (flow, results.FLOW_SUFFIXES),
        (depth, results.DEPTH_SUFFIXES),
    ):
        if path is not None:
            check_target(path, suffixes, inputs)
    with compile_notice(), progress_bars() as show:
        from tiepoint.pipeline.match import prepare_pair

        a, b = prepare_pair((image0, mask0, band0, page0), (image1, mask1, band1, page1))
        result = tiepoint.match(
            a,
            b,
            model=model,
            camera0=camera0,
            camera1=camera1,
            dense=dense or bool(flow or depth),
            progress=partial(show, "dense matching"),
            **options,
        )
    if out:
        result.save(out)
    if flow and result.ok:
        result.save(flow)
    if plot:
        plots.save_plot(result, a.image, b.image, plot)
    if report:
        labels = reports.label(image0, band0, page0), reports.label(image1, band1, page1)
        cameras = [read_camera(c, i.image) if c else None for c, i in ((camera0, a), (camera1, b))]
        reports.save_report(report, reports.match_page(result, a.image, b.image, labels, cameras))
    print(result.to_json() if json else summarize(result))
    if depth and result.ok:
        result.save(depth)
    if cloud and result.ok:
        clouds.write_cloud(cloud, result, a.image)
    raise typer.Exit(0 if result.ok else 1)
