"""A matched collection in the files of COLMAP and hloc, which count in the pixels as stored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pycolmap

from tiepoint.collection.gps import pose_prior
from tiepoint.collection.graph import Graph
from tiepoint.collection.keypoints import Tracks
from tiepoint.collection.lenses import colmap_camera, file_size, to_colmap
from tiepoint.collection.photos import colmap_name, hloc_name, hloc_pair
from tiepoint.collection.tracks import view_unit
from tiepoint.core.transforms import transform
from tiepoint.io.exif import to_stored

CSV_COLUMNS = ("image0", "image1", "ok", "tie_points", "confidence", "case", "search", "reason")


@contextmanager
def disk_errors() -> Iterator[None]:
    """For libraries that report a full disk in errors of their own."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(" ".join(str(error).split())) from error


def colmap_points(tracks: Tracks, image: int) -> np.ndarray:
    """(N, 2) float32: an image's keypoints as the database has them."""
    change = to_colmap(tracks.graph.facts[image])
    return transform(change, tracks.of(image).points).astype(np.float32)


def write_database(
    path: Path, tracks: Tracks, cameras: str, matches_of: Callable[[int], np.ndarray]
) -> None:
    """With the (N, 2) matches that `matches_of` gives for each pair. Image i gets the id i + 1."""
    graph, lenses = tracks.graph, []
    with (
        disk_errors(),
        pycolmap.Database.open(path) as database,
        pycolmap.DatabaseTransaction(database),
    ):
        sensors: dict[Any, tuple[Any, int]] = {}
        for i, (photo, facts) in enumerate(zip(graph.photos, graph.facts, strict=True)):
            lenses.append(camera := colmap_camera(facts, photo.camera))
            # Without EXIF, nothing says that two photos of one size had the same zoom.
            kind: Any = i
            if cameras == "one" or (cameras == "auto" and photo.camera):
                kind = None
            elif cameras == "auto" and facts["focal"]:
                kind = facts["maker"], facts["focal"]
            if (key := (kind, camera.width, camera.height)) not in sensors:
                camera.camera_id = database.write_camera(camera)
                rig = pycolmap.Rig()
                rig.add_ref_sensor(camera.sensor_id)
                sensors[key] = camera.camera_id, database.write_rig(rig)
            image = pycolmap.Image(colmap_name(photo.name), image_id=i + 1)
            image.camera_id = sensors[key][0]
            database.write_image(image, use_image_id=True)
            frame = pycolmap.Frame(rig_id=sensors[key][1])
            frame.add_data_id(image.data_id)
            database.write_frame(frame)
            database.write_keypoints(i + 1, colmap_points(tracks, i))
            if prior := pose_prior(image, facts):
                database.write_pose_prior(prior)
        for pair in np.flatnonzero(graph.matched).tolist():
            if len(matches := matches_of(pair).astype(np.uint32)):
                i, j = graph.pairs[pair].tolist()
                geometry = _geometry(graph, pair, lenses[i], lenses[j])
                geometry.inlier_matches = matches
                database.write_matches(i + 1, j + 1, matches)
                database.write_two_view_geometry(i + 1, j + 1, geometry)


def _geometry(
    graph: Graph, pair: int, camera0: pycolmap.Camera, camera1: pycolmap.Camera
) -> pycolmap.TwoViewGeometry:
    record, geometry = graph.record(pair), pycolmap.TwoViewGeometry()
    kinds = pycolmap.TwoViewGeometryConfiguration
    back0, back1 = (np.linalg.inv(to_colmap(graph.facts[i])) for i in graph.pairs[pair])
    if record["F"] is None:
        geometry.config = kinds.PLANAR_OR_PANORAMIC
        geometry.H = np.linalg.inv(back1) @ record["H"] @ back0
        return geometry
    geometry.config, geometry.F = kinds.UNCALIBRATED, back1.T @ record["F"] @ back0
    if graph.photos[0].camera:
        geometry.config = kinds.CALIBRATED
        geometry.E = camera1.calibration_matrix().T @ geometry.F @ camera0.calibration_matrix()
    return geometry


def write_hloc(
    folder: Path,
    tracks: Tracks,
    matches_of: Callable[[int], np.ndarray],
    asked: Iterable[Sequence[str]],
) -> None:
    """features.h5; matches.h5, with an entry for every pair that was tried or whose names are
    `asked`; and the matched pairs in pairs.txt."""
    graph = tracks.graph
    names, counts = [photo.name for photo in graph.photos], {}
    with disk_errors(), (folder / "features.h5").open("w+b") as raw, h5py.File(raw, "w") as file:
        for i, (name, facts) in enumerate(zip(names, graph.facts, strict=True)):
            stored = transform(to_stored(facts["size"], facts["orientation"]), tracks.of(i).points)
            group, counts[name] = file.create_group(hloc_name(name)), len(stored)
            group["keypoints"], group["image_size"] = stored.astype(np.float32), file_size(facts)
            group["keypoints"].attrs["uncertainty"] = view_unit(facts["size"]) / 2
    with disk_errors(), (folder / "matches.h5").open("w+b") as raw, h5py.File(raw, "w") as file:
        for pair in np.flatnonzero(graph.matched).tolist():
            (i, j), (ours, theirs) = graph.pairs[pair].tolist(), matches_of(pair).T
            partners = np.full(counts[names[i]], -1, np.int32)
            scores = np.zeros(len(partners), np.float16)
            partners[ours] = theirs
            scores[ours] = np.minimum(tracks.of(i).scores[ours], tracks.of(j).scores[theirs])
            group = file.create_group(hloc_pair(names[i], names[j]))
            group["matches0"], group["matching_scores0"] = partners, scores
        failed = ((names[i], names[j]) for i, j in graph.pairs[~graph.matched])
        for first, second in chain(failed, asked):
            if hloc_pair(first, second) not in file and hloc_pair(second, first) not in file:
                # Never written, so they take no room.
                group, count = file.create_group(hloc_pair(first, second)), counts.get(first, 0)
                group.create_dataset("matches0", (count,), np.int32, fillvalue=-1)
                group.create_dataset("matching_scores0", (count,), np.float16)
    with (folder / "pairs.txt").open("w", encoding="utf-8", newline="\n") as text:
        for i, j in graph.pairs[graph.matched]:
            text.write(f"{hloc_name(names[i])} {hloc_name(names[j])}\n")
