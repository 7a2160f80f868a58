"""`tiepoint train`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from tiepoint.cli.options import option
from tiepoint.core.extras import require

FINE_TUNING_PACE = 0.5  # of the learning rates from scratch


def train(
    images: Annotated[Path | None, option("DIR", "Unlabelled pictures, in any subfolders.")] = None,
    aligned: Annotated[
        Path | None, option("DIR", "Pairs NAME_a and NAME_b on one pixel grid.")
    ] = None,
    scenes: Annotated[
        Path | None, option("DIR", "Folders of overlapping photos, one for each place.")
    ] = None,
    rgbd: Annotated[
        Path | None, option("DIR", "Frames with depth and pose, in TUM's layout.")
    ] = None,
    out: Annotated[
        Path, option("DIR", "For the weights and the checkpoint.", "--out", "-o")
    ] = Path("weights"),
    network: Annotated[str, option("NAME", "net, spot, aslfeat, dkm, dense or filter.")] = "net",
    weights: Annotated[
        Path | None, option("DIR", "Start from these weights, not the shipped ones.")
    ] = None,
    scratch: Annotated[bool, typer.Option("--scratch", help="Start from nothing.")] = False,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Length of the run.")] = 20_000,
    minutes: Annotated[
        float | None, typer.Option(min=0.01, metavar="M", help="End by then, if that is sooner.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Pairs a step: 4, or 3 for spot.")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=0, metavar="N", help="Processes that make pairs.")
    ] = 0,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="What to train on.")] = "cpu",
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seed of the whole run.")] = 0,
) -> None:
    """Fine-tune a network on your own pictures. Run it again to resume."""
    require("train")
    from tiepoint.cli.notice import progress_bars
    from tiepoint.training.loop import Effort
    from tiepoint.training.pictures import load_pictures
    from tiepoint.training.recipe import train_network
    from tiepoint.training.sequences import load_frames, load_scenes

    def say(line: str) -> None:
        typer.echo(line, err=True)

    with progress_bars() as progress:
        views = load_scenes(scenes, out / "labels", say, progress) if scenes else []
        pictures = load_pictures(
            images, aligned, say, views + ([load_frames(rgbd)] if rgbd else [])
        )
        effort = Effort(steps, minutes or math.inf, workers, 1 if scratch else FINE_TUNING_PACE)
        run = train_network(pictures, out, effort, batch, seed, weights, network, scratch, device)
        for now in run:
            progress("training", round(now.done * steps), steps)
            if now.validation is not None:
                loss = f"loss {now.loss:.2f}, " * (now.step > 0)
                say(f"step {now.step}: {loss}validation score {100 * now.validation:.1f}")
    print(f"Wrote the weights to {out}")
