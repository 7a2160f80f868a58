"""Short ways to declare options."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    """An option that takes a value."""
    return typer.Option(*names, metavar=metavar, help=text)


def second(metavar: str) -> Any:
    """The twin of the option before it."""
    return option(metavar, "The same for the other image.")


Weights = Annotated[
    Path | None, option("DIR", "From `tiepoint train`, or a pretrained method's files.")
]
Device = Annotated[str, option("NAME", "cpu or cuda, for the pretrained methods.")]
Seed = Annotated[int, option("N", "Seed of the random sampling.")]
Preset = Annotated[str, option("NAME", "fast, default or best.")]
Method = Annotated[str | None, option("NAME", "Matchers to use instead, such as spot or sift+net.")]
Ensemble = Annotated[str, option("RULE", "pool, agree, average, weighted or variance.")]
Augment = Annotated[str | None, option("MAPS", "Also match under these, such as flip,turn:30.")]
