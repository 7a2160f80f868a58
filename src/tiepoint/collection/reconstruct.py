"""Models from a matched collection. COLMAP's mappers place the cameras with a thin, even choice of
the longest tracks; all the others are triangulated afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pycolmap

from tiepoint.collection.adjust import (
    adjusted,
    adjustment,
    contradiction,
    has_one_lens,
    with_own_cameras,
)
from tiepoint.collection.export import colmap_points, write_database
from tiepoint.collection.gps import georeference
from tiepoint.collection.graph import Progress
from tiepoint.collection.keypoints import Tracks
from tiepoint.collection.lenses import file_size
from tiepoint.collection.mapping import (
    Start,
    attempts,
    find_starts,
    least_parallax,
    only_turned,
    thinned,
)
from tiepoint.collection.summary import Georeference
from tiepoint.collection.triangulate import triangulate

ENOUGH = 0.95  # of the connected images: a model with so many spares further attempts
NO_PARALLAX = (
    "the photos show no parallax: the camera turned or stood still, or the scene is too far away."
    " Move sideways between photos; for a panorama or a mosaic, use align"
)


@dataclass(frozen=True, eq=False)
class Mapped:
    """A model, and its `place` on Earth, or why its GPS fixes give none."""

    model: pycolmap.Reconstruction
    place: Georeference | str | None


@contextmanager
def quiet_colmap() -> Iterator[None]:
    """Without COLMAP's log, which tells of every attempt that fails."""
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = level


def reconstruct(
    tracks: Tracks,
    cameras: str,
    scratch: Path,
    earlier: pycolmap.Reconstruction | None,
    seed: int,
    report: Progress,
) -> list[Mapped] | str:
    """The models, largest first; or why there is none, and what to try.

    An `earlier` model of some of the images is continued, and keeps its frame.
    """
    graph, seed = tracks.graph, seed % 2**31
    total, fixed = len(graph.photos), graph.photos[0].camera is not None
    if not graph.matched.any():
        return "no two photos match. Take them with more overlap, or try the preset best"
    report("reconstructing", 0, total)
    matches_of, possible, done = thinned(tracks), graph.largest(), count(3)

    def placed() -> None:
        report("reconstructing", min(next(done), total), total)

    def keypoints_of(number: int) -> np.ndarray:
        return colmap_points(tracks, number - 1).astype(float)

    def models(sharing: str) -> tuple[list[pycolmap.Reconstruction], list[Start]]:
        write_database(database := scratch / f"{sharing}.db", tracks, sharing, matches_of)
        best: list[pycolmap.Reconstruction] = []
        starts = find_starts(database, tracks, fixed)
        for attempt in attempts(database, starts, earlier, fixed, possible, seed) if starts else []:
            best = max(best, _distinct(attempt(placed)), key=_sizes)
            if _sizes(best) >= [ENOUGH * possible]:
                break
        return [adjusted(model, fixed) for model in best], starts

    # Photos of one size without EXIF are mostly from one camera, which is far better determined.
    alike = len({file_size(facts) for facts in graph.facts}) == 1
    unknown = not (fixed or earlier or any(facts["focal"] for facts in graph.facts))
    as_one = cameras == "auto" and alike and unknown
    found, starts = models("one" if as_one else cameras)
    one_lens = as_one and bool(found) and has_one_lens(found[0], keypoints_of)
    if as_one and starts and not (_sizes(found) >= [ENOUGH * possible] and one_lens):
        apart, _ = models(cameras)
        sizes = _sizes(apart)[:1], _sizes(found)[:1]
        if sizes[0] > sizes[1] or (sizes[0] == sizes[1] != [] and not one_lens):
            found, as_one = apart, False
    if not starts or (found and not _moved(found[0], tracks, matches_of)):
        return NO_PARALLAX
    if fixed and found and (fault := contradiction(found[0])):
        return fault

    mapped: list[Mapped] = []
    for model in found:
        place = georeference(model, graph.facts, adjustment(fixed), seed)
        if earlier and not mapped and not isinstance(place, Georeference):
            reach = np.ptp([i.projection_center() for i in earlier.images.values()], axis=0).max()
            if back := pycolmap.align_reconstructions_via_proj_centers(model, earlier, reach / 10):
                model.transform(back)
        if as_one:  # the database has a camera for each
            model = with_own_cameras(model, keypoints_of)
        keypoints = {
            i: replace(tracks.of(i - 1), points=keypoints_of(i)) for i in model.reg_image_ids()
        }
        triangulate(model, keypoints, least_parallax(starts))
        if model.num_points3D():
            mapped.append(Mapped(model, place))
    return mapped or (
        f"the mapper could not place the {possible} connected photos together. Take more between"
        " them, so that each point is seen in three" + ("" if fixed else ", or give the camera")
    )


def _sizes(models: list[pycolmap.Reconstruction]) -> list[float]:
    return [model.num_reg_images() for model in models]


def _distinct(models: list[pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    """Largest first, without the false starts that add no image."""
    kept, seen = [], set[int]()
    for model in sorted(models, key=lambda model: -model.num_reg_images()):
        if model.num_points3D() and not seen.issuperset(model.reg_image_ids()):
            kept.append(model)
            seen.update(model.reg_image_ids())
    return kept


def _moved(
    model: pycolmap.Reconstruction, tracks: Tracks, matches_of: Callable[[int], np.ndarray]
) -> bool:
    """Whether any pair has parallax now that its lenses are known: distortion can pass for it."""
    graph, posed = tracks.graph, set(model.reg_image_ids())
    for pair in np.flatnonzero(graph.matched).tolist():
        i, j = graph.pairs[pair].tolist()
        if posed.issuperset([i + 1, j + 1]) and len(matches := matches_of(pair)) >= 15:
            first, second = (model.cameras[model.images[n + 1].camera_id] for n in (i, j))
            ours, theirs = (colmap_points(tracks, n).astype(float) for n in (i, j))
            if not only_turned(first, ours, second, theirs, matches, False):
                return True
    return False
