"""`localize`: the pose of a new photo in a COLMAP model."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import poselib

from tiepoint.collection.graph import Progress, describe_all
from tiepoint.collection.photos import Photo, find_photos
from tiepoint.collection.poses import Pose, read_intrinsics
from tiepoint.collection.retrieval import similarities
from tiepoint.collection.tasks import Job, search_pair
from tiepoint.collection.workers import open_workers
from tiepoint.core.atomic import make_folder
from tiepoint.core.errors import InputError, check_count
from tiepoint.core.extras import require
from tiepoint.core.options import SearchOptions, takes_options
from tiepoint.core.transforms import transform
from tiepoint.io.colmap import read_model
from tiepoint.io.exif import stored_size
from tiepoint.io.lines import plain_name
from tiepoint.matchers.guided import extended

MIN_INLIERS = 15
MIN_INLIER_SHARE = 0.25
ERROR_PER_DIAGONAL = 1 / 500
REACH_PER_DIAGONAL = 1 / 25  # how far from a tie point its affine map is a good first guess
MIN_CORRELATION = 0.75
FULL_SEARCHES = 3
FOCAL_GUESSES = np.geomspace(0.3, 5, 20)  # of the usual one


@dataclass(frozen=True, eq=False)
class _Reference:
    """A photo of the model: where it sees 3D points, in its upright pixels, and their numbers."""

    photo: Photo
    points: np.ndarray
    ids: np.ndarray


@takes_options
def localize(
    model: str | os.PathLike[str],
    images: str | os.PathLike[str],
    queries: Sequence[str | os.PathLike[str]],
    *,
    intrinsics: str | os.PathLike[str] | None = None,
    neighbours: int = 10,
    cache: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SearchOptions],
) -> list[Pose]:
    """The pose of each of the photos `queries` in a COLMAP `model` of the folder `images`.

    Args:
        intrinsics: A file with a line "name MODEL width height parameters..." for each query, as
            COLMAP writes cameras. Without it, a query's focal length is estimated.
        neighbours: How many of the model's images each query is matched with.
        cache: A folder that keeps the images' features for later calls, such as a batch's store.

    The other options are those of `batch`. An unplaced query's `Pose` is not `ok`.
    """
    require("sfm")
    from tiepoint.collection.export import to_colmap

    check_count("neighbours", neighbours, 1)
    scene, report = read_model(Path(model)), progress or (lambda *_: None)
    paths = [
        Path(query) for query in ([queries] if isinstance(queries, str | os.PathLike) else queries)
    ]
    given = (
        None if intrinsics is None else read_intrinsics(intrinsics, [path.name for path in paths])
    )
    posed = {scene.images[i].name: scene.images[i] for i in scene.reg_image_ids()}

    def fail(_: str, cause: str) -> None:
        raise InputError(f"an image of the model is unusable: {cause}")

    with tempfile.TemporaryDirectory() as scratch, open_workers(workers, None) as crew:
        job = Job.plan(Path(cache or scratch), options)
        make_folder(job.store.folder)
        photos = list(find_photos(Path(images), sorted(posed), None, fail))
        photos, facts = describe_all(job, photos, crew, report, fail)
        for photo, known in zip(photos, facts, strict=True):
            camera = posed[photo.name].camera
            if (camera.width, camera.height) != stored_size(known["size"], known["orientation"]):
                fail("", f"{photo.name!r} was {camera.width}×{camera.height} pixels in the model")

        def reference(i: int) -> _Reference:
            seen = [point for point in posed[photos[i].name].points2D if point.has_point3D()]
            points = transform(
                np.linalg.inv(to_colmap(facts[i])), np.reshape([p.xy for p in seen], (-1, 2))
            )
            return _Reference(photos[i], points, np.array([p.point3D_id for p in seen], np.int64))

        # Numbered, since two queries may have one name.
        faults: dict[str, str] = {}
        numbered = []
        for n, path in enumerate(paths):
            try:
                numbered.append(Photo.at(str(n), path))
            except InputError as error:
                faults[str(n)] = str(error)
        asked, their_facts = describe_all(job, numbered, crew, report, faults.__setitem__)
        poses = {int(n): Pose(paths[int(n)].name, why) for n, why in faults.items()}
        signatures = np.array([known["signature"] for known in facts])
        likeness = similarities(np.array([known["signature"] for known in their_facts]), signatures)
        calls = (
            (job, query, [reference(i) for i in np.argsort(-alike, kind="stable")[:neighbours]])
            for query, alike in zip(asked, likeness, strict=True)
        )
        about = dict(zip(asked, their_facts, strict=True))
        for (_, query, _), (points, ids) in crew.run(sightings, calls):
            name = query.path.name
            places = np.reshape([scene.points3D[i].xyz for i in ids.tolist()], (-1, 3))
            camera = None if given is None else given[plain_name(name)]
            points = transform(to_colmap(about[query]), points)
            poses[int(query.name)] = _solve(name, points, places, about[query], camera, job.seed)
            report("localizing", len(poses), len(paths))
    return [poses[n] for n in range(len(paths))]


def sightings(
    job: Job, query: Photo, references: Sequence[_Reference]
) -> tuple[np.ndarray, np.ndarray]:
    """Where (N, 2) the query shows the model's points, and their (N,) numbers.

    The model's keypoints need not be ours: the tie points near one say where to align its patch.
    """
    points, ids, sigmas = [np.zeros((0, 2))], [np.zeros(0, np.int64)], [np.zeros(0)]
    for thorough in (False, True):
        for reference in references[: FULL_SEARCHES if thorough else None]:
            alignment = search_pair(job, reference.photo, query, thorough)
            anchors = alignment.tie_points
            if alignment.verdict.related < 0.5 or not len(anchors):
                continue
            guesses, distances = extended(anchors, reference.points)
            near = distances < REACH_PER_DIAGONAL * np.hypot(*alignment.context.first.size)
            # Refinement drops matches, so each carries its number in its score.
            found = alignment.context.refine(replace(guesses, scores=np.arange(len(guesses)))[near])
            found = found[found.correlations > MIN_CORRELATION]
            points.append(found.points1)
            ids.append(reference.ids[found.scores])
            sigmas.append(found.sigmas)
        if sum(map(len, ids)) > 6 * MIN_INLIERS:
            break
    order = np.argsort(np.concatenate(sigmas), kind="stable")
    numbers, best = np.unique(np.concatenate(ids)[order], return_index=True)
    return np.concatenate(points)[order[best]], numbers


def _solve(
    name: str, points: np.ndarray, places: np.ndarray, facts: dict, camera: Any, seed: int
) -> Pose:
    import pycolmap

    from tiepoint.collection.export import colmap_camera

    guess = colmap_camera(facts)
    if camera is not None and (camera.width, camera.height) != (guess.width, guess.height):
        sizes = [f"{c.width}×{c.height}" for c in (camera, guess)]
        return Pose(name, f"its intrinsics are for {sizes[0]} pixels, but it is {sizes[1]}")
    if len(points) < MIN_INLIERS:
        return Pose(name, "it matches too little of the model")
    known, camera = camera is not None, camera or guess
    tolerance = max(2, ERROR_PER_DIAGONAL * np.hypot(camera.width, camera.height))
    rays, focal = camera.cam_from_img(points), camera.mean_focal_length()
    usable = np.isfinite(rays).all(1)
    points, places, rays = points[usable], places[usable], rays[usable]
    options = {
        "max_reproj_error": tolerance * (1 if known else 2),
        "seed": seed % 2**31,
        "min_iterations": 100,
        "max_iterations": 3000,
    }

    def solve(factor: float) -> tuple[Any, dict, float]:
        ideal = {
            "model": "SIMPLE_PINHOLE",
            "width": 0,
            "height": 0,
            "params": [focal * factor, 0, 0],
        }
        pose, info = poselib.estimate_absolute_pose(rays * focal, places, ideal, options)
        return pose, info, factor

    factors = [1.0] if known or facts["focal"] else FOCAL_GUESSES
    pose, info, factor = max(map(solve, factors), key=lambda found: found[1]["num_inliers"])
    inliers, placed = np.array(info["inliers"], bool), pycolmap.Rigid3d(pose.Rt)
    if not known:
        camera.focal_length *= factor
    free = pycolmap.AbsolutePoseRefinementOptions(
        refine_focal_length=not known, refine_extra_params=not known and len(points) > 100
    )
    for _ in range(2):
        if inliers.sum() < MIN_INLIERS or not (
            found := pycolmap.refine_absolute_pose(placed, points, places, inliers, camera, free)
        ):
            return Pose(name, "its matches agree on no pose")
        placed = found["cam_from_world"]
        inliers = np.linalg.norm(camera.img_from_cam(placed * places) - points, axis=1) < tolerance
    if inliers.sum() < max(MIN_INLIERS, MIN_INLIER_SHARE * len(points)):
        return Pose(name, "its matches agree on no pose")
    return Pose(
        name,
        "placed",
        placed.rotation.matrix(),
        np.array(placed.translation),
        int(inliers.sum()),
        camera.mean_focal_length(),
    )
