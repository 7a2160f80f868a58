"""Running COLMAP's mapper on our database."""

import shutil
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

import pycolmap


def reconstruct(out: Path, images: Path, seed: int, registered: Callable[[], None]) -> list[int]:
    """Write models to `out`/sparse/0, 1, ..., largest first. Returns how many images each has."""
    options = pycolmap.IncrementalPipelineOptions(random_seed=seed % 2**31, min_model_size=3)
    options.mapper.random_seed = options.triangulation.random_seed = seed % 2**31
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.ERROR)
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
        try:
            found = pycolmap.incremental_mapping(
                out / "database.db", images, scratch, options, next_image_callback=registered
            )
        finally:
            pycolmap.logging.minloglevel = level
        order = sorted(found, key=lambda number: -found[number].num_reg_images())
        (staged := Path(scratch, "sparse")).mkdir()
        for rank, number in enumerate(order):
            Path(scratch, str(number)).rename(staged / str(rank))
        if order:
            # An earlier model may have been worked on since, so it is set aside, not deleted.
            if (out / "sparse").exists():
                spare = next(p for n in count(1) if not (p := out / f"sparse.{n}").exists())
                (out / "sparse").rename(spare)
            shutil.move(staged, out / "sparse")
    return [found[number].num_reg_images() for number in order]
