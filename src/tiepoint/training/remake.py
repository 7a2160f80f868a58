"""Remake every shipped file, in order: `python -m tiepoint.training.remake DATA WORK`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import cv2
import numpy as np
import typer

from tiepoint.core.atomic import make_folder
from tiepoint.core.errors import InputError
from tiepoint.core.weights import SHIPPED_WEIGHTS, VERDICT_FILE, write_manifest
from tiepoint.training import calibrate
from tiepoint.training.loop import Effort
from tiepoint.training.meshes import read_furniture
from tiepoint.training.multiview import RenderedScenes
from tiepoint.training.pictures import Pictures, load_pictures
from tiepoint.training.recipe import RECIPES, copy_files, train_network
from tiepoint.training.rendering import render_scenes
from tiepoint.training.sequences import load_scenes

# The steps of each run, the pairs of a step, and its pace.
RUNS = {
    "net": (40_000, 96, 1.0),
    "spot": (10_000, 32, 0.5),
    "aslfeat": (4000, 48, 1.0),
    "dkm": (8000, 8, 1.0),
    "dense": (10_000, 32, 1.0),
    "filter": (2000, 1, 0.5),
}
SCENES, TRIALS = 4000, 1200
SHARES = (0.22, 0.06, 0.2, 0.52)  # of reliefs, aligned pairs, real scenes and rendered ones
# Whole sites, since two folders of one site can show the same surfaces.
ASIDE = (
    "building_log_cabin",
    "indoor_corridor_*",
    "indoor_flat_*",
    "indoor_green_armchair",
    "object_stone_cairn",
    "object_viking",
    "street_lund_*",
)
FURNITURE = Path("/usr/share/sweethome3d/furniture")


def render(
    photos: Sequence[np.ndarray], furniture: Path, folder: Path, scenes: int, workers: int
) -> RenderedScenes:
    """So many scenes, textured with RGB `photos`. Those that `folder` has are kept."""
    if not (models := list(read_furniture(furniture))):
        raise InputError(f"found no .sh3f libraries in {furniture}: install sweethome3d-furniture")
    textures = [
        cv2.resize(cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), (512, 512), None, 0, 0, cv2.INTER_AREA)
        for photo in photos
    ]
    render_scenes(textures, models, folder, scenes, workers)
    return RenderedScenes(RenderedScenes.inside(folder).paths[:scenes])


def gather(data: Path, work: Path, say: Callable[[str], None]) -> Pictures:
    """The real pictures, with the views labelled into `work`."""
    views = load_scenes(data / "views", work / "labels", say)
    pictures = load_pictures(data / "photos", data / "aligned", say, views)
    return replace(pictures, shares=SHARES, aside=ASIDE)


def remake(
    data: Annotated[Path, typer.Argument(help="With the folders photos, aligned and views.")],
    work: Annotated[Path, typer.Argument(help="For caches, checkpoints and the new weights.")],
    start: Annotated[Path, typer.Option(help="Weights to go on from.")] = SHIPPED_WEIGHTS,
    scratch: Annotated[bool, typer.Option("--scratch", help="Start from nothing.")] = False,
    effort: Annotated[float, typer.Option(min=0, help="Times the usual length of each run.")] = 1,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="What to train on.")] = "cpu",
    workers: Annotated[int, typer.Option(min=0, help="Processes that make scenes and pairs.")] = 0,
    furniture: Annotated[Path, typer.Option(help="Sweet Home 3D's libraries.")] = FURNITURE,
) -> None:
    """Train and export each network, fit the verdict, and write WORK/weights. Rerun to resume."""

    def scaled(count: int) -> int:
        return max(2, round(effort * count))

    typer.echo("labelling")
    pictures = gather(data, work, typer.echo)
    typer.echo("rendering")
    scenes = min(SCENES, scaled(SCENES))
    rendered = render(pictures.photos, furniture, work / "rendered", scenes, workers)
    pictures = replace(pictures, rendered=rendered)
    for name, (steps, batch, pace) in RUNS.items():
        length = Effort(scaled(steps), workers=workers, pace=pace)
        for now in train_network(
            pictures, work / name, length, batch, 0, start, name, scratch, device
        ):
            if now.validation is not None:
                typer.echo(f"{name}, step {now.step}: validation score {100 * now.validation:.1f}")
        start = work / name
    make_folder(out := work / "weights")
    files = [file for recipe in RECIPES.values() for file in recipe.files]
    fitted = (out / VERDICT_FILE).exists() and all(
        (out / file).read_bytes() == (start / file).read_bytes() for file in files
    )
    if not fitted:
        (out / VERDICT_FILE).unlink(missing_ok=True)
        copy_files(files, start, out)
        write_manifest(out)
        typer.echo("fitting the verdict")
        for _ in calibrate.calibrate(pictures, out, trials=scaled(TRIALS)):
            pass
    typer.echo(f"Wrote the weights to {out}")


if __name__ == "__main__":
    try:
        typer.run(remake)
    except InputError as error:
        raise SystemExit(f"error: {error}") from error
