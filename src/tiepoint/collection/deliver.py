"""From a collection's matched pairs to the files in its output folder."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pycolmap

from tiepoint.collection import export, products
from tiepoint.collection.copies import as_exported, stage_images
from tiepoint.collection.folder import Folder
from tiepoint.collection.graph import Graph, Progress
from tiepoint.collection.keypoints import Tracks, grow_tracks
from tiepoint.collection.page import write_page
from tiepoint.collection.photos import COPIES, KEYFRAMES, colmap_name
from tiepoint.collection.reconstruct import quiet_colmap, reconstruct
from tiepoint.collection.summary import Georeference, Summary
from tiepoint.core.digests import digest
from tiepoint.core.threads import thread_count
from tiepoint.io.tables import write_table


@dataclass(frozen=True)
class Delivery:
    """What was asked for.

    images: the folder of the photos. seconds: each one's time, if they are a video's keyframes.
    listed: the pairs that the user named; pairing: or else how they were chosen.
    """

    images: Path
    seconds: dict[str, float] | None
    listed: list[tuple[str, str]]
    pairing: tuple[str, int]
    max_points: int | None
    cameras: str
    reconstruct: bool


def deliver(
    folder: Folder,
    graph: Graph,
    asked: Delivery,
    skipped: dict[str, str],
    notes: list[str],
    report: Progress,
) -> Summary:
    """Grow the tracks, and publish the database; and then any model."""
    graph.facts = list(map(as_exported, graph.photos, graph.facts, strict=True))
    graph, earlier = _as_before(graph, asked, folder.run)
    tracks = grow_tracks(graph, asked.max_points, earlier, report)
    names, labels = [photo.name for photo in graph.photos], graph.labels()

    report("writing", 0, 1)
    with quiet_colmap():
        export.write_database(folder.staged / "database.db", tracks, asked.cameras, tracks.matches)
        export.write_hloc(folder.staged, tracks, tracks.matches, asked.listed)
        rows = map(graph.row, range(len(graph.pairs)))
        write_table(folder.staged / "pairs.csv", export.CSV_COLUMNS, rows)
        store, video = graph.job.store.folder, asked.seconds is not None
        copied = stage_images(folder.staged, graph.photos, store, video)
        images = (folder.path / copied if copied else asked.images).absolute()
        folder.check(folder.waiting())
        # A model beside a database of ours was made from it; any other is none of our business.
        ours = "database.db" in folder.files
        model = folder.fitting_model() if ours else None
        if ours and not model and (spare := folder.set_model_aside()):
            notes.append(f"the earlier model does not fit the new database, and is now {spare}")
        groups = [sorted(names[i] for i in np.flatnonzero(labels == n)) for n in np.unique(labels)]
        summary = Summary(
            len(names),
            len(graph.pairs),
            int(graph.matched.sum()),
            sorted(groups, key=lambda group: (-len(group), group)),
            skipped,
            image_folder=os.fspath(images),
            notes=notes,
        )
        folder.run = {
            "settings": _settings(graph, asked, names),
            "photos": [[photo.name, photo.key] for photo in graph.photos],
            "keypoints": [[image, tracks.keys[image]] for image in tracks.order],
        }
        _publish(folder, summary, (*COPIES, KEYFRAMES) if video else COPIES)
        if asked.reconstruct:
            grown = model is not None and earlier and max(model.images) < len(names)
            summary = _model(folder, tracks, asked, model if grown else None, summary, report)
            _publish(folder, summary)
    return summary


def _publish(folder: Folder, summary: Summary, renewed: tuple[str, ...] = ()) -> None:
    (folder.staged / "summary.json").write_text(summary.to_json() + "\n")
    folder.publish(renewed)


def _settings(graph: Graph, asked: Delivery, names: list[str]) -> str:
    """A digest of all that decides the keypoints and cameras of these, the graph's first images."""
    among = set(names)
    return digest(
        graph.job.pairs_key,
        graph.job.options.get("preset", "default"),
        asked.pairing,
        [pair for pair in asked.listed if among.issuperset(pair)],
        asked.max_points,
        asked.cameras,
        repr(graph.photos[0].camera),
    )


def _as_before(graph: Graph, asked: Delivery, run: dict) -> tuple[Graph, list[tuple[int, str]]]:
    """If photos have at most been added since the last `run`: the graph with the earlier ones under
    their old numbers, and their keypoints' keys. Then the earlier model fits the new database."""
    numbers = {(photo.name, photo.key): i for i, photo in enumerate(graph.photos)}
    before = [tuple(photo) for photo in run.get("photos", [])]
    if before and numbers.keys() >= set(before):
        grown = graph.select([numbers.pop(photo) for photo in before] + list(numbers.values()))
        if run["settings"] == _settings(grown, asked, [name for name, _ in before]):
            return grown, [(image, key) for image, key in run["keypoints"]]
    return graph, []


def _model(
    folder: Folder,
    tracks: Tracks,
    asked: Delivery,
    earlier: pycolmap.Reconstruction | None,
    summary: Summary,
    report: Progress,
) -> Summary:
    """Reconstruct, put the models in place, and stage what is made from the largest."""
    graph, notes = tracks.graph, list(summary.notes)
    with export.disk_errors():
        found = reconstruct(tracks, asked.cameras, folder.scratch, earlier, graph.job.seed, report)
    if isinstance(found, str):
        return replace(summary, models=[], reason=found)
    for rank, mapped in enumerate(found):
        mapped.model.extract_colors_for_all_images(summary.image_folder, thread_count())
        products.write_model(folder.scratch / "sparse" / str(rank), mapped.model)
    model, place = found[0].model, found[0].place
    if isinstance(place, str):
        notes.append(f"the model is not in metres: {place}")
    elif place and place.levelled:
        notes.append("the GPS fixes lie along a line, so the model was levelled by its pictures")
    summary = replace(
        summary,
        models=[mapped.model.num_reg_images() for mapped in found],
        points=model.num_points3D(),
        track_length=round(model.compute_mean_track_length(), 2),
        error_px=round(model.compute_mean_reprojection_error(), 3),
        georeference=place if isinstance(place, Georeference) else None,
        notes=notes,
    )
    times = asked.seconds or products.timestamps([colmap_name(p.name) for p in graph.photos])
    images = summary.image_folder
    with suppress(ValueError):  # on another drive
        images = os.path.relpath(Path(images).resolve(), folder.path.resolve())
    products.write_points(folder.staged / "points.ply", model)
    products.write_trajectory(folder.staged / "trajectory.txt", model, times)
    products.write_transforms(folder.staged / "transforms.json", model, Path(images).as_posix())
    write_page(folder.staged / "model.html", model, graph, asdict(summary))
    if spare := folder.set_model_aside():
        summary = replace(summary, notes=[*notes, f"the earlier model is now {spare}"])
    (folder.scratch / "sparse").replace(folder.path / "sparse")
    return summary
