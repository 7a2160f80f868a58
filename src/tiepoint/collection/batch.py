"""`batch`: a folder of photos, or a video, to a COLMAP database and a model."""

import os
from pathlib import Path
from typing import Unpack

import numpy as np

from tiepoint.collection.frames import extract_keyframes
from tiepoint.collection.graph import Graph, Progress, describe_all, stored_signatures
from tiepoint.collection.mirrors import REASON, mirror_images
from tiepoint.collection.pairs import MODES, choose_pairs, read_pair_list, video_pairs
from tiepoint.collection.photos import COPIES, Photo, find_photos, hloc_pair, picture_names
from tiepoint.collection.summary import Summary
from tiepoint.collection.tasks import Job
from tiepoint.collection.turntable import masked_to_object
from tiepoint.collection.workers import SMALL_JOB, open_workers
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.image import CameraLike
from tiepoint.core.options import FilePath, PointOptions, takes_options
from tiepoint.io.colmap import load_pycolmap

CAMERAS = ("auto", "one", "each")
FEWEST_POINTS, MOST_POINTS = 100, 1_000_000  # keypoints an image


@takes_options
def batch(
    images: FilePath,
    out: FilePath,
    *,
    pairs: FilePath = "auto",
    neighbours: int = 20,
    masks: FilePath | None = None,
    camera: CameraLike | None = None,
    cameras: str = "auto",
    reconstruct: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[PointOptions],
) -> Summary:
    """Match the pictures in the folder `images`, or the keyframes of a video, and write COLMAP's
    and hloc's files to `out`.

    Calling it again goes on from the work that `out` holds.

    Args:
        pairs: all, sequential, gps, retrieval, a file with two names a line, or auto: the likeliest
            partners of each image, and more where those do not connect it well.
        neighbours: How many others each image is paired with, where `pairs` chooses.
        masks: A folder in which a/b.jpg.png is the mask of a/b.jpg, or one mask for all; zero means
            "ignore".
        camera: The calibration of all the images, in any form that `match` takes. It is kept fixed.
        cameras: Which images share a camera: auto (those that EXIF says do), one (all of one
            size), or each (none).
        reconstruct: Whether to build a model, in `out`/sparse.
        workers: The number of local processes; by default one a core, or threads for few images.
        scheduler: The address of a Dask scheduler, whose workers are used instead.
        progress: Called with a stage's name, and the number of its steps done and in all.
        max_points: The most keypoints that an image gets; by default 4,000 to 16,000, by its size.
        preset: For the pairs that would join separate groups; the others get a glance.

    The other options are those of `match`.
    """
    load_pycolmap()
    from tiepoint.collection.deliver import Delivery, deliver
    from tiepoint.collection.folder import OUTPUTS, PRODUCTS, claimed
    from tiepoint.collection.lenses import calibrated

    source, out, masks = Path(images), Path(out), None if masks is None else Path(masks)
    check_choice("cameras", cameras, CAMERAS)
    check_count("neighbours", neighbours, 1)
    limit = options.pop("max_points", None)
    if (
        limit is not None
        and (limit := check_count("max_points", limit, FEWEST_POINTS)) > MOST_POINTS
    ):
        raise InputError(f"max_points is over the limit of {MOST_POINTS:,}")
    job, report = Job.plan(out / "store", options), progress or (lambda *_: None)
    if pairs not in MODES and not os.path.exists(pairs):
        raise InputError(f"pairs {os.fspath(pairs)!r} is no file, nor one of {', '.join(MODES)}")
    if pairs not in MODES and any(Path(pairs).resolve() == (out / n).resolve() for n in OUTPUTS):
        raise InputError(f"{pairs} would be overwritten: copy it out of {out}")
    if not (video := source.is_file()):
        names = _names(source, [out, out / "store", *(out / n for n in COPIES), masks or out])
    skipped: dict[str, str] = {}
    skip = skipped.__setitem__
    notes: list[str] = []

    with claimed(out, OUTPUTS + PRODUCTS * reconstruct) as folder:
        seconds = None
        if video:
            frames = extract_keyframes(job, source, report)
            if frames.fault:
                skipped[source.name] = frames.fault
            source, seconds, names = frames.folder, frames.seconds, list(frames.seconds)
            cameras = "one" if cameras == "auto" else cameras
        listed = None if pairs in MODES else read_pair_list(pairs, names)
        photos = list(find_photos(source, names, masks, skip))
        # A user's function need not be safe on several threads.
        small = len(photos) <= SMALL_JOB and isinstance(options.get("method"), str | None)
        # The view at 45° costs twice the upright one, and among few photos retrieval need not be
        # sure: those that it fails are paired with all others.
        oblique = len(photos) > SMALL_JOB or pairs in ("retrieval", "gps")
        with open_workers(workers, scheduler, small) as crew:

            def connect(photos: list[Photo]) -> Graph:
                photos, facts = describe_all(job, photos, crew, report, skip, oblique)
                _check_enough(len(photos), skipped)
                photos = calibrated(photos, facts, camera)
                usable = [photo.name for photo in photos]
                signatures = stored_signatures(job, photos, folder.scratch)
                if listed is not None:
                    kept = np.isin(names, usable)
                    chosen = (np.cumsum(kept) - 1)[listed[kept[listed].all(1)]]
                elif video and pairs == "auto":
                    chosen = video_pairs(neighbours, signatures)
                else:
                    chosen = choose_pairs(str(pairs), neighbours, usable, facts, signatures)
                graph = Graph(job, photos, facts, chosen)
                graph.connect(signatures, pairs == "auto" and not video, crew, report)
                return graph

            graph = connect(photos)
            if masked := masked_to_object(graph):
                turning = connect(masked)
                # What changes may also be passers-by, and then little of it matches.
                enough = max(0.8 * graph.largest(), 2)
                if turning.largest() >= enough and not turning.stood_still():
                    graph = turning
                    notes.append("the camera stood still, so only what moves was matched")

            mirrors = []
            if not video:
                signatures = stored_signatures(job, graph.photos, folder.scratch)
                mirrors = mirror_images(graph, signatures, crew, report)
            for name in (graph.photos[image].name for image in mirrors):
                skipped[name] = f"{name!r} {REASON}"
            graph = graph.select([i for i in range(len(graph.photos)) if i not in mirrors])
            _check_enough(len(graph.photos), skipped)
            delivery = Delivery(
                source,
                seconds,
                [] if listed is None else [(names[i], names[j]) for i, j in listed],
                (str(pairs) if listed is None else "", neighbours),
                limit,
                cameras,
                reconstruct,
            )
            return deliver(folder, graph, delivery, dict(sorted(skipped.items())), notes, report)


def _names(folder: Path, leave_out: list[Path]) -> list[str]:
    names = picture_names(folder, leave_out)
    if len(names) < 2:
        raise InputError(f"found fewer than two pictures in {folder}")
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(hloc_pair(name), name)) != name:
            raise InputError(f"hloc would confuse the names {other!r} and {name!r}: change one")
    return names


def _check_enough(count: int, skipped: dict[str, str]) -> None:
    if count < 2:
        raise InputError(f"fewer than two pictures are usable: {list(skipped.values())[-1]}")
