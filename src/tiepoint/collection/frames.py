"""A video's keyframes, as photos in the store."""

from dataclasses import dataclass
from pathlib import Path

import cv2

from tiepoint.collection.graph import Progress
from tiepoint.collection.photos import Photo
from tiepoint.collection.tasks import Job
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import digest
from tiepoint.core.errors import InputError
from tiepoint.io.video import keyframes, read_frames

QUALITY = 95  # of JPEG


@dataclass(frozen=True)
class Keyframes:
    """Their `folder`, and the `seconds` of each file in it. `fault` says if the video broke off."""

    folder: Path
    seconds: dict[str, float]
    fault: str | None


def extract_keyframes(job: Job, video: Path, report: Progress) -> Keyframes:
    """Unless the store has them already. A file is named after its frame's number."""
    key = digest(job.key, Photo.at(video.name, video).key)
    folder = job.store.folder / "frames" / key
    if not job.store.has("video", key):
        seconds, counts = {}, [0, 0]

        def read(done: int, promised: int) -> None:
            counts[:] = done, promised
            report("reading the video", done, promised)

        for frame in keyframes(read_frames(video, read)):
            make_folder(folder)
            seconds[name := f"frame{frame.number:06d}.jpg"] = frame.seconds
            with atomic_path(folder / name) as partial:
                quality = cv2.IMWRITE_JPEG_QUALITY, QUALITY
                partial.write_bytes(cv2.imencode(".jpg", frame.pixels, quality)[1].tobytes())
        job.store.write("video", key, {"seconds": seconds, "counts": counts})
    with job.store.read("video", key) as stored:
        seconds, (done, promised) = stored["seconds"], stored["counts"]
    # Some containers only estimate their length.
    short = done < 0.9 * promised - 2
    fault = f"the video {video} breaks off after {done} of its {promised} frames" if short else None
    if len(seconds) < 2:
        raise InputError(
            fault or f"nothing moves in the {done} frames of {video}, or they show nothing to match"
        )
    return Keyframes(folder, seconds, fault)
