"""`tiepoint train`."""

from pathlib import Path
from typing import Annotated

import typer

from tiepoint.core.extras import require


def train(
    images: Annotated[Path, typer.Option(metavar="DIR", help="Pictures, in any subfolders.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="For the weights and the checkpoint.")
    ],
    aligned: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Pairs NAME_a and NAME_b on one pixel grid.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Start from these weights, not from nothing.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Length of the run.")] = 20_000,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Pairs a step.")] = 6,
    workers: Annotated[
        int, typer.Option(min=0, metavar="N", help="Processes that make pairs.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seed of the whole run.")] = 0,
) -> None:
    """Train the network, on a GPU if there is one. Run it again to resume."""
    require("train")
    from rich.console import Console
    from rich.progress import Progress

    from tiepoint.training.recipe import load_pictures, train_network

    console = Console(stderr=True, markup=False, highlight=False)
    pictures = load_pictures(images, aligned, console.print)
    with Progress(console=console) as bar:
        task = bar.add_task("training", total=steps)
        for now in train_network(pictures, out, steps, batch, seed, weights, workers):
            state = f"loss {now.loss:.2f}, {now.matched:.0%} matched"
            bar.update(task, completed=now.step, description=state)
            if now.step % 100 == 0 and not console.is_terminal:
                console.print(f"step {now.step} of {steps}: {state}")
    print(f"Wrote the weights to {out}")
