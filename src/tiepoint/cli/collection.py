"""`tiepoint batch` and `tiepoint localize`."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

from tiepoint import InputError
from tiepoint.cli.options import option, search_options
from tiepoint.core.options import PointOptions, SearchOptions

Camera = Annotated[
    str | None, option("CAMERA", "Of all the photos: a calibration file, or fx,fy,cx,cy[,k1,...].")
]
Workers = Annotated[int | None, option("N", "Local processes; by default one a core.")]


@search_options
def batch(
    images: Annotated[
        Path, typer.Argument(metavar="DIR|VIDEO", help="Pictures, in any subfolders; or a video.")
    ],
    out: Annotated[Path, option("OUT", "A folder for database.db and the rest.", "--out", "-o")],
    pairs: Annotated[
        str, option("HOW", "auto, all, sequential, gps, retrieval, or a file of pairs.")
    ] = "auto",
    neighbours: Annotated[int, option("N", "How many others each image is paired with.")] = 20,
    masks: Annotated[
        Path | None,
        option("DIR", "Holds a/b.jpg.png for a/b.jpg, or is one mask for all; zero means ignore."),
    ] = None,
    camera: Camera = None,
    cameras: Annotated[str, option("HOW", "auto (shared as EXIF says), one, or each.")] = "auto",
    reconstruct: Annotated[
        bool, typer.Option("--reconstruct", help="Build a model, in OUT/sparse.")
    ] = False,
    workers: Workers = None,
    scheduler: Annotated[str | None, option("ADDRESS", "Use a Dask cluster's workers.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    **options: Unpack[PointOptions],
) -> None:
    """Match a folder of photos, or a video, for COLMAP and hloc. Run it again to resume."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.viz.summary import summarize_batch

    with compile_notice(), progress_bars() as progress:
        summary = tiepoint.batch(
            images,
            out,
            pairs=pairs,
            neighbours=neighbours,
            masks=masks,
            camera=camera,
            cameras=cameras,
            reconstruct=reconstruct,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
            **options,
        )
    for cause in summary.skipped.values():
        typer.echo(f"tiepoint: skipped: {cause}", err=True)
    print(summary.to_json() if json else summarize_batch(summary))
    raise typer.Exit(0 if summary and summary.models != [] else 1)


@search_options
def localize(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A COLMAP model's folder.")],
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="The folder of its images.")],
    queries: Annotated[list[Path], typer.Argument(metavar="QUERY...", help="The photos to place.")],
    out: Annotated[
        Path | None, option("FILE", "Write the poses to a .txt file.", "--out", "-o")
    ] = None,
    camera: Camera = None,
    intrinsics: Annotated[
        Path | None, option("FILE", "Lines of: name MODEL width height parameters.")
    ] = None,
    truth: Annotated[Path | None, option("FILE", "True poses, to score against.")] = None,
    neighbours: Annotated[int, option("N", "How many of the model's images to match with.")] = 10,
    cache: Annotated[
        Path | None, option("DIR", "Keeps features for later runs, as OUT/store does.")
    ] = None,
    workers: Workers = None,
    **options: Unpack[SearchOptions],
) -> None:
    """Find photos' poses in a COLMAP model, as lines of: name qw qx qy qz tx ty tz."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.collection.poses import THRESHOLDS, read_poses, shares_within
    from tiepoint.core.atomic import atomic_path, check_target

    names = [query.name for query in queries]
    if len(set(names)) < len(names):
        raise InputError("two queries have one file name, which the results could not tell apart")
    if out:
        check_target(
            out, (".txt",), [intrinsics, truth, *model.glob("*.txt"), *model.glob("0/*.txt")]
        )
    true = read_poses(truth, names) if truth else None
    with compile_notice(), progress_bars() as progress:
        poses = tiepoint.localize(
            model,
            images,
            queries,
            camera=camera,
            intrinsics=intrinsics,
            neighbours=neighbours,
            cache=cache,
            workers=workers,
            progress=progress,
            **options,
        )
    # A name that is not UTF-8 keeps its own bytes.
    text = "".join(f"{pose.line()}\n" for pose in poses if pose).encode(errors="surrogateescape")
    if out:
        with atomic_path(out) as partial:
            partial.write_bytes(text)
    else:
        typer.echo(text, nl=False)
    for pose in poses:
        if not pose:
            typer.echo(f"tiepoint: {pose.name} is not placed: {pose.reason}", err=True)
    if true:
        for (metres, degrees), share in zip(THRESHOLDS, shares_within(poses, true), strict=True):
            typer.echo(f"Within {metres} m and {degrees} degrees: {share:.1%}", err=not out)
    raise typer.Exit(0 if all(poses) else 1)
