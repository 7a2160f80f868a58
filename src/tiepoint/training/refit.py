"""Refit what depends on the shipped network, in place: `python -m tiepoint.training.refit`."""

from pathlib import Path

import numpy as np
import torch
import typer
from rich.progress import track

from tiepoint.features.runtime import SHIPPED_WEIGHTS
from tiepoint.geometry.verdict import CALIBRATION
from tiepoint.matchers.registry import resolve
from tiepoint.training import calibrate, outliers
from tiepoint.training.recipe import load_pictures

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command("filter")
def refit_filter(images: Path, aligned: Path, pairs: int = 600, steps: int = 8000) -> None:
    """Train the outlier-removal network on the matcher's output for rendered scenes."""
    pictures, rng = load_pictures(images, aligned, print), np.random.default_rng(0)
    torch.manual_seed(0)
    [matcher] = resolve("net", SHIPPED_WEIGHTS)
    examples = [
        example
        for _ in track(range(pairs), "matching")
        for example in outliers.make_examples(pictures, matcher, rng)
    ]
    outliers.export_filter(outliers.fit_filter(examples, steps, rng), examples[0], SHIPPED_WEIGHTS)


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
    calibrate.write_calibration(outcomes, CALIBRATION)


if __name__ == "__main__":
    app()
