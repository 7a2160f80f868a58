"""`tiepoint eval` and `tiepoint submit`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Unpack

import typer

from tiepoint.cli.options import option, search_options
from tiepoint.core.options import Options, SearchOptions

MAX_FAULTS_SHOWN = 10


def _grid_options(command: Callable[..., None]) -> Callable[..., None]:
    """Every option of a search but the two whose flags are other names for the grid's lists."""
    signature = inspect.signature(command := search_options(command))
    kept = [p for p in signature.parameters.values() if p.name not in ("method", "filter")]
    command.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return command


@_grid_options
def evaluate(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="A benchmark, or a folder of pictures.")
    ],
    methods: Annotated[
        list[str] | None,
        option(
            "A,B",
            "Presets or methods, with options as in sift:preset=fast.",
            "--methods",
            "--method",
        ),
    ] = None,
    filters: Annotated[
        list[str] | None,
        option("A,B", "auto, none, ratio, adalam or learned.", "--filters", "--filter"),
    ] = None,
    conditions: Annotated[
        list[str] | None,
        option(
            "A,B", "Such as clean,gaussian:0.1,0.2,rotate,scale:4.", "--conditions", "--condition"
        ),
    ] = None,
    protocol: Annotated[
        str, option("NAME", "tiepoint, or published: that of the papers' tables.")
    ] = "tiepoint",
    detail: Annotated[
        bool, typer.Option("--detail", help="Also measure mAP, the filter and the detector.")
    ] = False,
    consistency: Annotated[
        str | None, option("MAPS", "Compare F with that under these, such as flip.")
    ] = None,
    limit: Annotated[int | None, option("N", "The most pairs to take from each scene.")] = None,
    layout: Annotated[
        str, option("NAME", "Such as hpatches, tum, list or pictures, if it cannot be told.")
    ] = "auto",
    images: Annotated[
        Path | None, option("DIR", "The images of a pair list or a COLMAP model.")
    ] = None,
    step: Annotated[int, option("N", "The frames between those of a pair, in TUM's layout.")] = 10,
    camera: Annotated[str | None, option("CAMERA", "That of a sequence in TUM's layout.")] = None,
    model: Annotated[
        str | None, option("NAME", "What to estimate, if not what the truth is.")
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "For CSV, JSON and plots, and to resume from.", "--out", "-o")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
    **options: Unpack[Options],
) -> None:
    """Score methods on a benchmark, or on warps of your own pictures."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars
    from tiepoint.core.extras import available
    from tiepoint.viz.table import tabulate

    with compile_notice(), progress_bars() as progress:
        found = tiepoint.evaluate(
            dataset,
            methods=methods or None,
            filters=filters or None,
            conditions=conditions or "clean",
            protocol=protocol,
            detail=detail,
            consistency=consistency,
            limit=limit,
            layout=layout,
            images=images,
            step=step,
            camera=camera,
            model=model,
            out=out,
            progress=progress,
            **options,
        )
    _report(
        "counted as failed", [record["reason"] for record in found.records if "ms" not in record]
    )
    if out and not available("plot"):
        typer.echo("tiepoint: for plots, run pip install '.[plot]' in Tiepoint's folder", err=True)
    print(found.to_json() if json else tabulate(found.rows))


def _report(what: str, causes: list[str]) -> None:
    causes = list(dict.fromkeys(causes))
    more = [f"{len(causes) - MAX_FAULTS_SHOWN} more"] * (len(causes) > MAX_FAULTS_SHOWN)
    for cause in causes[:MAX_FAULTS_SHOWN] + more:
        typer.echo(f"tiepoint: {what}: {cause}", err=True)


@search_options
def submit(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="test.csv, or its folder.")],
    out: Annotated[Path, option("FILE", "The .csv file to write.", "--out", "-o")] = Path(
        "submission.csv"
    ),
    **options: Unpack[SearchOptions],
) -> None:
    """Write a submission for the Image Matching Challenge 2022."""
    import tiepoint
    from tiepoint.cli.notice import compile_notice, progress_bars

    with compile_notice(), progress_bars() as progress:
        failures = tiepoint.submit(
            dataset,
            out,
            progress=progress,
            **options,
        )
    _report("no F", [f"{name}: {why}" for name, why in failures.items()])
    print(f"Wrote {out}")
