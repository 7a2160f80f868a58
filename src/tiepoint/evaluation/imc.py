"""The Image Matching Challenge 2022: its training scenes, and a submission for its test pairs."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

from tiepoint.core.atomic import check_target
from tiepoint.core.camera import Camera
from tiepoint.core.errors import InputError
from tiepoint.core.options import Options, takes_options
from tiepoint.evaluation.pairs import Pair, as_stored, between
from tiepoint.evaluation.posed import at, rotation
from tiepoint.io.tables import numbers, read_columns, write_table
from tiepoint.pipeline.match import match
from tiepoint.pipeline.prepare import prepare

MIN_COVISIBILITY = 0.1


def scene(folder: Path) -> Iterator[Pair]:
    """The pairs of one training scene whose covisibility is at least 0.1."""
    metres = None
    if (factors := folder.parent / "scaling_factors.csv").exists():
        for where, (name, factor) in read_columns(factors, ("scene", "scaling_factor")):
            value = float(numbers(where, [factor], 1)[0])
            metres = value if name == folder.name else metres
    views = {}
    columns = "image_id", "camera_intrinsics", "rotation_matrix", "translation_vector"
    for where, (name, *fields) in read_columns(folder / "calibration.csv", columns):
        K, R, t = (
            numbers(where, field.split(), count)
            for field, count in zip(fields, (9, 9, 3), strict=True)
        )
        with at(where):
            views[name] = np.column_stack([rotation(R), t]), Camera.from_matrix(K.reshape(3, 3))
    for where, (names, share) in read_columns(
        folder / "pair_covisibility.csv", ("pair", "covisibility")
    ):
        if numbers(where, [share], 1)[0] >= MIN_COVISIBILITY:
            first, _, second = names.partition("-")
            if not {first, second} <= views.keys():
                raise InputError(f"{where}: calibration.csv lacks an image of the pair {names}")
            (pose0, camera0), (pose1, camera1) = views[first], views[second]
            paths = (folder / "images" / f"{name}.jpg" for name in (first, second))
            yield Pair(
                f"{folder.name}/{names}",
                folder.name,
                next(paths),
                next(paths),
                between(pose0, pose1, camera0, camera1, metres),
            )


@takes_options
def submit(
    dataset: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str = "fundamental",
    progress: Callable[[str, int, int], None] | None = None,
    **options: Unpack[Options],
) -> dict[str, str]:
    """Write the submission for the test.csv `dataset`, or the folder that holds it, to `out`.

    `options` are those of `match`. Every sample gets a row; one without an F gets nine zeros, which
    is scored as a failure. Returns why, for each such sample.
    """
    table = Path(dataset, "test.csv") if os.path.isdir(dataset) else Path(dataset)
    check_target(out, (".csv",), [table])
    samples = {}
    for where, (name, batch, *images) in read_columns(
        table, ("sample_id", "batch_id", "image_1_id", "image_2_id")
    ):
        if name in samples or not name[:1].isalnum():
            raise InputError(
                f"{where}: a sample_id must be unique, and begin with a letter or a digit"
            )
        samples[name] = [table.parent / "test_images" / batch / f"{image}.png" for image in images]
    if not any(path.exists() for paths in samples.values() for path in paths):
        raise InputError(f"none of the images of {table} is in {table.parent / 'test_images'}")
    rows, failures = [], {}
    for name, paths in samples.items():
        F = None
        try:
            first, second = (prepare(as_stored(path)) for path in paths)
        except InputError as error:
            reason = str(error)
        else:
            result = match(first, second, model=model, **options)
            F, reason = result.F, result.reason
        if F is None:
            failures[name], F = reason, np.zeros(9)
        rows.append([name, " ".join(f"{value:.10e}" for value in F.ravel())])
        if progress:
            progress("matching", len(rows), len(samples))
    write_table(out, ("sample_id", "fundamental_matrix"), rows, guard=False)
    return failures
