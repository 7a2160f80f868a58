"""`batch`: a folder of photos to a COLMAP database."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from tiepoint.collection.graph import MIN_TIE_POINTS, Graph, Progress, describe_all
from tiepoint.collection.keypoints import share_keypoints
from tiepoint.collection.pairs import MODES, choose_pairs, components, read_pair_list
from tiepoint.collection.photos import find_photos, picture_names
from tiepoint.collection.tasks import Job
from tiepoint.collection.workers import SMALL_JOB, open_workers
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.extras import require
from tiepoint.core.options import SearchOptions, takes_options
from tiepoint.io.tables import write_table

OUTPUTS = ("database.db", "features.h5", "matches.h5", "pairs.txt", "pairs.csv", "summary.json")


@dataclass(frozen=True)
class Summary:
    """What a batch found. True when any pair matched.

    components: the names of images that matched pairs connect, largest group first.
    skipped: why each unusable file was left out. models: the images in each reconstruction.
    """

    images: int
    pairs: int
    matched: int
    components: list[list[str]]
    skipped: dict[str, str]
    models: list[int] | None = None

    def __bool__(self) -> bool:
        return self.matched > 0

    def to_json(self) -> str:
        """Every field under its own name."""
        return json.dumps(asdict(self))


@takes_options
def batch(
    images: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    pairs: str | os.PathLike[str] = "auto",
    neighbours: int = 20,
    masks: str | os.PathLike[str] | None = None,
    cameras: str = "auto",
    reconstruct: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[SearchOptions],
) -> Summary:
    """Match the pictures in the folder `images`, and write COLMAP's and hloc's files to `out`.

    Calling it again goes on from the work that `out` holds.

    Args:
        pairs: all, sequential, gps, retrieval, a file with two names a line, or auto: all for up
            to 40 images, and retrieval for more.
        neighbours: How many others each image is paired with, where `pairs` chooses.
        masks: A folder in which a/b.jpg.png is the mask of a/b.jpg; zero means "ignore".
        cameras: Which images share a camera: auto (those that EXIF says do), one (all of one
            size), or each (none).
        reconstruct: Whether to run COLMAP's mapper, into `out`/sparse.
        workers: The number of local processes; by default one a core, or threads for few images.
        scheduler: The address of a Dask scheduler, whose workers are used instead.
        preset: For the pairs that would join separate groups; the others get a glance.
        progress: Called with a stage's name, and the number of its steps done and in all.

    The other options are those of `match`.
    """
    require("sfm")
    from tiepoint.collection import export

    folder, out, masks = Path(images), Path(out), None if masks is None else Path(masks)
    check_choice("cameras", cameras, export.CAMERAS)
    check_count("neighbours", neighbours, 1)
    job = Job.plan(out / "store", options)
    names = picture_names(folder, [out, masks or out])
    if len(set(map(export.hloc_name, names))) < len(names):
        raise InputError(f"two names in {folder} differ only in / and -, which hloc confuses")
    if len(names) < 2:
        raise InputError(f"found fewer than two pictures in {folder}")
    if pairs not in MODES and not os.path.exists(pairs):
        raise InputError(f"pairs {os.fspath(pairs)!r} is no file, nor one of {', '.join(MODES)}")
    listed = None if pairs in MODES else read_pair_list(pairs, names)
    if listed is not None and any(
        Path(pairs).resolve() == (out / name).resolve() for name in OUTPUTS
    ):
        raise InputError(f"{pairs} would be overwritten: copy it out of {out}")
    report = progress or (lambda *_: None)
    skipped: dict[str, str] = {}
    photos = list(find_photos(folder, names, masks, skipped.__setitem__))

    with _claimed(out):
        # A user's function need not be safe on several threads.
        small = len(photos) <= SMALL_JOB and isinstance(options.get("method"), str | None)
        with open_workers(workers, scheduler, small) as crew:
            photos, facts = describe_all(job, photos, crew, report, skipped.__setitem__)
            if len(photos) < 2:
                raise InputError(
                    f"fewer than two pictures are usable: {next(iter(skipped.values()))}"
                )
            usable = [photo.name for photo in photos]
            if listed is None:
                chosen = choose_pairs(str(pairs), neighbours, usable, facts)
            else:
                kept = np.isin(names, usable)
                chosen = (np.cumsum(kept) - 1)[listed[kept[listed].all(1)]]
            graph = Graph(job, photos, chosen)
            graph.match(np.arange(len(chosen)), False, crew, report)
            graph.match(graph.bridges(facts), True, crew, report)

        report("writing", 0, 1)
        matched = np.flatnonzero(graph.counts >= MIN_TIE_POINTS)
        sizes = [photo["size"] for photo in facts]
        with share_keypoints(
            sizes, graph.pairs[matched], lambda n: graph.record(matched[n])["table"], out
        ) as shared:
            export.write_database(
                out / "database.db",
                usable,
                facts,
                shared,
                map(graph.record, matched.tolist()),
                cameras,
            )
            export.write_hloc(out, usable, facts, shared)
        write_table(out / "pairs.csv", export.CSV_COLUMNS, map(graph.row, range(len(chosen))))
        models = _reconstruct(out, folder, job.seed, len(photos), report) if reconstruct else None

        labels = components(len(photos), graph.pairs[matched])
        groups = [
            [usable[i] for i in np.flatnonzero(labels == label)] for label in np.unique(labels)
        ]
        groups.sort(key=len, reverse=True)
        summary = Summary(
            len(photos), len(chosen), len(matched), groups, dict(sorted(skipped.items())), models
        )
        with atomic_path(out / "summary.json") as partial:
            partial.write_text(summary.to_json() + "\n")
    return summary


def _reconstruct(out: Path, images: Path, seed: int, total: int, report: Progress) -> list[int]:
    from tiepoint.collection.reconstruct import reconstruct

    done = iter(range(3, 2**62))
    report("reconstructing", 0, total)
    return reconstruct(
        out, images, seed, lambda: report("reconstructing", min(next(done), total), total)
    )


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """The output folder, for this run alone. The system frees the lock however the run ends."""
    from filelock import FileLock, Timeout

    if not (out / "store").is_dir():
        for name in OUTPUTS:
            if (out / name).exists():
                raise InputError(f"{out / name} is not from Tiepoint, and would be overwritten")
    make_folder(out / "store")
    try:
        with FileLock(out / "store" / "lock", blocking=False):
            for leftover in out.glob(".partial-*"):
                if leftover.is_file():
                    leftover.unlink()
            yield
    except Timeout as error:
        raise InputError(f"another run is using {out}") from error
    except OSError as error:
        raise InputError(f"cannot write in {out}: {error.strerror or error}") from error
