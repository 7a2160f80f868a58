"""`localize`: the pose of a new photo in a COLMAP model."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from tiepoint.collection.graph import Progress, describe_all, stored_signatures
from tiepoint.collection.mirrors import BETTER, FLAWLESS, REASON, glance_flipped
from tiepoint.collection.photos import Photo, colmap_name, find_photos
from tiepoint.collection.poses import Pose, read_intrinsics
from tiepoint.collection.retrieval import similarities
from tiepoint.collection.tasks import Job, search_pair
from tiepoint.collection.workers import SMALL_JOB, open_workers
from tiepoint.core.atomic import make_folder
from tiepoint.core.errors import InputError, check_count
from tiepoint.core.image import CameraLike
from tiepoint.core.options import FilePath, SearchOptions, takes_options
from tiepoint.core.transforms import transform
from tiepoint.geometry.verdict import Evidence
from tiepoint.io.colmap import load_pycolmap, read_model
from tiepoint.io.lines import plain_name
from tiepoint.matchers.guided import extended

REACH_PER_DIAGONAL = 1 / 25  # how far from a tie point its affine map is a good first guess
MIN_CORRELATION = 0.75
FULL_SEARCHES = 3
ENOUGH, PLENTY = 90, 3000  # sightings: that spare the full searches, and further glances
OWN_CAMERAS = 3  # of the model, that are tried on a photo of their size


@dataclass(frozen=True, eq=False)
class _Reference:
    """A photo of the model: where it sees 3D points, in its upright pixels, and their numbers."""

    photo: Photo
    points: np.ndarray
    ids: np.ndarray


@takes_options
def localize(
    model: FilePath,
    images: FilePath,
    queries: Sequence[FilePath],
    *,
    camera: CameraLike | None = None,
    intrinsics: FilePath | None = None,
    neighbours: int = 10,
    cache: FilePath | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SearchOptions],
) -> list[Pose]:
    """The pose of each of the photos `queries` in a COLMAP `model` of the folder `images`.

    Args:
        camera: The calibration of all the queries, in any form that `match` takes.
        intrinsics: Or a file with a line "name MODEL width height parameters..." for each query, as
            COLMAP writes cameras. Without either, a query gets a camera of the model if one fits
            it, and otherwise its focal length is estimated.
        neighbours: How many of the model's images each query is matched with.
        cache: A folder that keeps the images' features for later calls, such as a batch's store.

    The other options are those of `batch`. An unplaced query's `Pose` is not `ok`.
    """
    load_pycolmap()
    from tiepoint.collection.copies import as_exported
    from tiepoint.collection.lenses import calibrated, colmap_camera, file_size, to_colmap
    from tiepoint.collection.resection import resect

    check_count("neighbours", neighbours, 1)
    if camera is not None and intrinsics is not None:
        raise InputError("give either camera or intrinsics, not both")
    scene, report = read_model(Path(model)), progress or (lambda *_: None)
    single = isinstance(queries, str | os.PathLike)
    paths = [Path(query) for query in ([queries] if single else queries)]  # type: ignore[arg-type]
    given = read_intrinsics(intrinsics, [path.name for path in paths]) if intrinsics else {}
    registered = (scene.images[i] for i in scene.reg_image_ids())
    posed = {_original(Path(images), image.name): image for image in registered}

    def fail(_: str, cause: str) -> None:
        raise InputError(f"an image of the model is unusable: {cause}")

    small = len(posed) + len(paths) <= SMALL_JOB and isinstance(options.get("method"), str | None)
    with tempfile.TemporaryDirectory() as scratch, open_workers(workers, None, small) as crew:
        job = Job.plan(Path(cache or scratch), options)
        make_folder(job.store.folder)
        photos = list(find_photos(Path(images), sorted(posed), None, fail))
        photos, facts = describe_all(job, photos, crew, report, fail, len(photos) > SMALL_JOB)
        for i, photo in enumerate(photos):
            if (image := posed[photo.name]).name != photo.name:
                facts[i] = as_exported(photo, facts[i])
            if (size := (image.camera.width, image.camera.height)) != file_size(facts[i]):
                fail("", f"{photo.name!r} was {size[0]}×{size[1]} pixels in the model")

        def reference(i: int) -> _Reference:
            seen = posed[photos[i].name].get_observation_points2D()
            points = np.reshape([point.xy for point in seen], (-1, 2))
            ids = np.array([point.point3D_id for point in seen], np.int64)
            return _Reference(photos[i], transform(np.linalg.inv(to_colmap(facts[i])), points), ids)

        # Numbered, since two queries may have one name.
        faults: dict[str, str] = {}
        numbered = []
        for n, path in enumerate(paths):
            try:
                numbered.append(Photo.at(str(n), path))
            except InputError as error:
                faults[str(n)] = str(error)
        asked, their_facts = describe_all(job, numbered, crew, report, faults.__setitem__)
        asked = calibrated(asked, their_facts, camera)
        poses = {int(n): Pose(paths[int(n)].name, why) for n, why in faults.items()}
        likeness = similarities(
            *(stored_signatures(job, p, Path(scratch)) for p in (asked, photos))
        )
        about = {
            query: (known, np.argsort(-alike, kind="stable")[:neighbours].tolist())
            for query, known, alike in zip(asked, their_facts, likeness, strict=True)
        }
        calls = ((job, query, list(map(reference, about[query][1]))) for query in asked)
        for (_, query, _), (points, ids, mirrors) in crew.run(sightings, calls):
            name, (known, nearest) = query.path.name, about[query]
            lens = given.get(plain_name(name)) or colmap_camera(known, query.camera)
            own = {(c := posed[photos[i].name].camera).camera_id: c for i in nearest}
            if (size := (lens.width, lens.height)) != file_size(known):
                sizes = ["{}×{}".format(*s) for s in (size, file_size(known))]
                pose = Pose(name, f"its intrinsics are for {sizes[0]} pixels, but it is {sizes[1]}")
            elif mirrors:
                pose = Pose(name, f"it {REASON}")
            else:
                pose = resect(
                    name,
                    transform(to_colmap(known), points),
                    np.reshape([scene.points3D[i].xyz for i in ids.tolist()], (-1, 3)),
                    lens,
                    bool(given or query.camera),
                    [c for c in own.values() if (c.width, c.height) == size][:OWN_CAMERAS],
                    job.seed,
                )
            poses[int(query.name)] = pose
            report("localizing", len(poses), len(paths))
    return [poses[n] for n in range(len(paths))]


def _original(images: Path, name: str) -> str:
    """The photo in `images` that has this name in a model, which may know it by its copy."""
    shorter = name.removesuffix(".jpg")
    copied = colmap_name(shorter) == name and not (images / name).exists()
    return shorter if copied and (images / shorter).exists() else name


def sightings(
    job: Job, query: Photo, references: Sequence[_Reference]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Where (N, 2) the query shows the model's points; their (N,) numbers; and whether it fits the
    model better as a mirror image.

    The model's keypoints need not be ours: the tie points near one say where to align its patch.
    """
    points, ids = [np.zeros((0, 2))], [np.zeros(0, np.int64)]
    best, mirrored = Evidence(), []
    for thorough in (False, True):
        for reference in references[: FULL_SEARCHES if thorough else None]:
            alignment = search_pair(job, reference.photo, query, thorough)
            anchors, evidence = alignment.tie_points, alignment.verdict.evidence
            if alignment.verdict.related < 0.5 or not len(anchors):
                continue
            if alignment.context.mirrored:
                mirrored.append((evidence.support, evidence.agreement))
                continue
            if evidence.support > best.support:
                best = evidence
            guesses, distances = extended(anchors, reference.points)
            near = distances < REACH_PER_DIAGONAL * np.hypot(*alignment.context.first.size)
            near &= ~np.isin(reference.ids, np.concatenate(ids))
            # Refinement drops matches, so each carries its number in its score.
            found = alignment.context.refine(replace(guesses, scores=np.arange(len(guesses)))[near])
            found = found[found.correlations > MIN_CORRELATION]
            points.append(found.points1)
            ids.append(reference.ids[found.scores])
            if sum(map(len, ids)) > PLENTY:
                break
        if sum(map(len, ids)) > ENOUGH:
            break
    if best.agreement <= FLAWLESS:
        mirrored.append(glance_flipped(job, query, [r.photo for r in references])[1:])
    flip = any(s > BETTER * best.support and agreed > best.agreement for s, agreed in mirrored)
    return np.concatenate(points), np.concatenate(ids), flip
