"""Video files, read a frame at a time, and their keyframes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiepoint.core.errors import InputError

# MP4 and QuickTime, AVI, Matroska and WebM, MPEG streams, FLV, Ogg and ASF. FFmpeg would also take
# playlists, which name other files and addresses.
_CONTAINERS = re.compile(
    rb"....(ftyp|moov|mdat|wide|free|skip)|RIFF....AVI |\x1aE\xdf\xa3|(....)?G[@-_]|\0\0\x01\xba"
    rb"|FLV|OggS|0&\xb2u",
    re.DOTALL,
)
TRACKING_SIDE = 320  # px: the longer side of the frames in which motion is measured
CORNERS = 120
# A keyframe is due after so much parallax or so much travel, as shares of the frame's diagonal, or
# when this share of the corners has been lost.
PARALLAX, TRAVEL, LOSS = 0.015, 0.15, 0.5
EARLIEST = 0.6  # of the way to being due: from here on, the sharpest frame is remembered
BLANK = 10  # corners: a frame with fewer shows nothing to match


@dataclass(frozen=True, eq=False)
class Frame:
    """Its `number` from 0, its time in `seconds`, and its upright (H, W, 3) BGR `pixels`."""

    number: int
    seconds: float
    pixels: np.ndarray


def read_frames(path: Path, report: Callable[[int, int], None]) -> Iterator[Frame]:
    """The frames, up to the end or to any damage. `report` is told how many have been read, and how
    many the file says that it has."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its log would repeat our error
    try:
        with path.open("rb") as file:
            if not _CONTAINERS.match(head := file.read(16)):
                cause = "it is no folder, nor a video such as MP4, MOV, AVI, MKV or WebM"
                raise InputError(f"cannot read {path}: {cause if head else 'the file is empty'}")
            file.seek(0)
            level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
            capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
            cv2.utils.logging.setLogLevel(level)
            try:
                number, promised = 0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
                while (pixels := capture.read()[1]) is not None:
                    yield Frame(number, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels)
                    report(number := number + 1, max(promised, number))
            finally:
                capture.release()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not number:
        raise InputError(f"cannot read the video {path}: it is damaged, or has no frames to decode")


def keyframes(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The first frame that shows anything; then the sharpest of the last few, whenever the view has
    changed enough; and the end. Only one earlier frame is held at a time."""
    previous: np.ndarray = np.zeros((0, 0), np.uint8)
    starts: np.ndarray = np.zeros((0, 2), np.float32)
    places, count, credit = starts, 0, 0.0
    best: tuple[float, float, Frame] | None = None
    for frame in frames:
        small = _shrunk(frame.pixels)
        change, lost = 0.0, count < BLANK
        if not lost:
            starts, places = _tracked(previous, small, starts, places)
            change = credit + _change(starts, places, count, float(np.hypot(*small.shape)))
            # Of frames that are too early, the latest is the best; it serves only at the end.
            merit = _sharpness(small) if change >= EARLIEST else change - 1
            if change > 0.2 and (best is None or (change < 1.4 and merit > best[0]) or best[0] < 0):
                best = merit, change, frame
        if best and change >= 1:
            yield best[2]
            credit, best = min(change - best[1], 0.9), None
            lost = len(places) < BLANK and credit > 0
        if lost or change >= 1:
            corners = cv2.goodFeaturesToTrack(small, CORNERS, 0.005, TRACKING_SIDE / 40)
            starts = places = starts[:0] if corners is None else corners.reshape(-1, 2)
            count = len(starts)
            if lost and count >= BLANK:
                credit = 0.0
                yield frame
        previous = small
    if best:
        yield best[2]


def _shrunk(pixels: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    while max(grey.shape) > 1.5 * TRACKING_SIDE:
        grey = cv2.pyrDown(grey)
    return grey


def _sharpness(grey: np.ndarray) -> float:
    return float(cv2.norm(cv2.Laplacian(grey, cv2.CV_16S)))


def _tracked(
    before: np.ndarray, after: np.ndarray, starts: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the corners that began at `starts` and were at `places`, those that go there and back."""
    options: dict[str, Any] = {"winSize": (11, 11), "maxLevel": 3}
    moved, found, _ = cv2.calcOpticalFlowPyrLK(before, after, places, None, **options)
    back, _, _ = cv2.calcOpticalFlowPyrLK(after, before, moved, None, **options)
    kept = (found.ravel() > 0) & (np.abs(back - places).max(1) < 1)
    return starts[kept], moved[kept]


def _change(starts: np.ndarray, places: np.ndarray, count: int, diagonal: float) -> float:
    """How far the view has come since the `count` corners were found; at 1 a keyframe is due."""
    if len(places) < BLANK / 2:
        return 1 / LOSS
    # What no shift, turn and zoom explain is parallax. A tenth of the corners may show it, as on a
    # turntable.
    before, after = ((points - points.mean(0)) @ [1, 1j] for points in (starts, places))
    explained = before * np.vdot(before, after) / np.vdot(before, before)
    parallax = np.quantile(np.abs(after - explained), 0.9) / PARALLAX
    travel = np.median(np.hypot(*(places - starts).T)) / TRAVEL
    return float(max(parallax / diagonal, travel / diagonal, (1 - len(places) / count) / LOSS))
