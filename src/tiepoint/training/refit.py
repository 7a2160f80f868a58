"""Refit what depends on the shipped network, in place: `python -m tiepoint.training.refit`."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import typer
from rich.progress import track

from tiepoint.core.weights import SHIPPED_WEIGHTS, VERDICT_FILE, write_manifest
from tiepoint.training import calibrate
from tiepoint.training.pictures import load_pictures
from tiepoint.training.recipe import RECIPES, train_network

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command("filter")
def refit_filter(images: Path, aligned: Path, steps: int = 1000) -> None:
    """Train the outlier-removal network further, on the shipped network's matches."""
    with tempfile.TemporaryDirectory() as out:
        run = train_network(load_pictures(images, aligned, print), Path(out), steps, name="filter")
        for _ in track(run, "training", steps + 1):
            pass
        for file in RECIPES["filter"].files:
            shutil.copyfile(Path(out, file), SHIPPED_WEIGHTS / file)
    write_manifest(SHIPPED_WEIGHTS)


@app.command("verdict")
def refit_verdict(images: Path, aligned: Path, pairs: int = 600) -> None:
    """Calibrate the verdict on this many related pairs, and as many unrelated ones."""
    pictures = load_pictures(images, aligned, print)
    outcomes = [
        outcome
        for seed in track(range(pairs), "matching")
        for draw in (calibrate.related_outcomes, calibrate.unrelated_outcomes)
        for outcome in draw(pictures, np.random.default_rng(seed))
    ]
    calibrate.write_calibration(outcomes, SHIPPED_WEIGHTS / VERDICT_FILE)
    write_manifest(SHIPPED_WEIGHTS)


if __name__ == "__main__":
    app()
