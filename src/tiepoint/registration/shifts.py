"""Aligning two images without the networks: by correlation, and then by their pixels."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from tiepoint.core.transforms import affine, corners, jacobians, scales, transform
from tiepoint.io.grid import Window
from tiepoint.io.tones import to_8bit
from tiepoint.registration.correlate import Detail, Peak, best_shift
from tiepoint.registration.direct import Direct, Overlap, align_pixels, smoothed
from tiepoint.registration.warp import mapped_grid
from tiepoint.registration.windows import Source, window_around

SEARCH_AREA = 25_000  # samples in which a shift is looked for
MIN_STRIP = 16  # samples across an expected overlap
WHOLE_AREA = 2**20  # an overlap of more pixels is refined in patches
PATCHES = 5  # a side
SAMPLES, FEW_SAMPLES = 500_000, 60_000  # that refine a map
SIGMAS = (0.7, 1.2, 2.0)  # samples of blur: more is tried for as long as it helps against noise
ALIKE = 0.8  # the likeness of a block that shows the same spot in both images
PRECISE = 0.04  # px: a standard error that needs no help


@dataclass(frozen=True, eq=False)
class Part:
    """Grey float32 `values` (H, W), NaN where unknown, and the 3×3 map to the image's pixels."""

    values: np.ndarray
    to_image: np.ndarray


def read_grey(source: Source, window: Window, factor: int = 1) -> Part:
    """A window of an image, reduced by `factor`. One band keeps its values, and so does colour."""
    decoded = source.samples(window, factor)
    bands = np.abs(decoded.bands) if decoded.bands.dtype.kind == "c" else decoded.bands
    if bands.shape[2] > 1 and not decoded.colour:
        bands = to_8bit(bands, decoded.valid, False)[..., None]
    with np.errstate(over="ignore"):
        values: np.ndarray = bands.astype(np.float32, order="C")
    values = values[..., 0] if bands.shape[2] == 1 else cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)
    if decoded.valid is not None:
        values[~decoded.valid] = np.nan
    return Part(values, affine(factor * np.eye(2), np.add(window[:2], (factor - 1) / 2)))


class Reader:
    """Parts of one image, read as they are asked for."""

    def __init__(self, source: Source) -> None:
        self.source, self.size = source, source.size

    def grey(self, points: np.ndarray, factor: int, margin: float = 0) -> Part | None:
        """The `window_around` (N, 2) `points`."""
        found = window_around(points, self.size, factor, margin)
        return found and read_grey(self.source, *found[:2])

    def smooth(self, points: np.ndarray, factor: int, sigma: float) -> Part | None:
        """The same, or more, `smoothed`."""
        part = self.grey(points, factor, 4 + 3 * sigma)
        return part and replace(part, values=smoothed(part.values, sigma))

    def detail(self, points: np.ndarray, factor: int) -> tuple[Detail, np.ndarray] | None:
        """The same, band-passed, and the map from it to the image's pixels."""
        part = self.grey(points, factor)
        return None if part is None else (Detail.of(part.values), part.to_image)


def overlap_box(
    size0: tuple[int, int], size1: tuple[int, int], H: np.ndarray, margin: float = 0
) -> np.ndarray | None:
    """The (4, 2) corners of the box in the first image that `H` takes to within `margin` px of the
    second, or None if there is none."""
    outline, back = corners(size1) + margin * np.sign(corners((1, 1))), np.linalg.inv(H)
    whole, depths = corners(size0), outline @ back[2, :2] + back[2, 2]
    if (depths > 0).all():
        seen = transform(back, outline)
    else:  # the outline crosses the horizon, so the first image's own points are tried
        xs, ys = np.linspace(whole[0], whole[2], 33).T
        there = mapped_grid(H, xs, ys).transpose(1, 2, 0)
        rows, columns = np.nonzero(((there >= outline[0]) & (there <= outline[2])).all(2))
        if not len(rows):
            return None
        seen = np.column_stack([xs[columns], ys[rows]])
    low, high = np.maximum(seen.min(0), whole[0]), np.minimum(seen.max(0), whole[2])
    return low + (corners((1, 1)) + 0.5) * (high - low) if (high > low).all() else None


def search_factor(box: np.ndarray) -> int:
    """The pixels to a sample at which a shift is looked for, in an overlap with these corners."""
    span = np.ptp(box, axis=0)
    return max(1, int(min(np.sqrt(span.prod() / SEARCH_AREA) + 0.75, span.min() / MIN_STRIP)))


def find_shift(
    first: Reader, second: Reader, H: np.ndarray, bound: float, factor: int, moved: bool = False
) -> tuple[np.ndarray, Peak] | None:
    """`H` with the best shift of up to `bound` px of the second image, and the correlation's peak.

    `moved` rules out the identity, where whatever sticks to the camera agrees with itself.
    """
    zoom = float(scales(H[:2, :2]))
    box = overlap_box(first.size, second.size, H, min(bound, 1e7))
    if box is None:
        return None
    around = transform(H, box) + min(bound, 1e7) * np.sign(
        transform(H, box) - transform(H, box).mean(0)
    )
    own, other = first.detail(box, factor), second.detail(around, max(1, round(factor * zoom)))
    if own is None or other is None:
        return None
    (detail0, to_first), (detail1, to_second) = own, other
    local = np.linalg.solve(to_second, H @ to_first)
    expected = local[:2, 2]
    if not np.allclose(local[:, :2], np.eye(3)[:, :2], atol=1e-4):
        # The second is brought onto the first's samples, with room for the shift.
        room = int(np.ceil(min(bound / (factor * zoom), max(detail0.values.shape))))
        local, expected, moved = local @ affine(np.eye(2), -room), np.full(2, room), False
        size = tuple(side + 2 * room for side in detail0.values.shape[::-1])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        detail1 = replace(
            detail1, values=cv2.warpPerspective(detail1.values, local, size, flags=flags)
        )
    banned = (to_first[:2, 2] - to_second[:2, 2]) / factor if moved else None
    if (peak := best_shift(detail0, detail1, expected, bound / (factor * zoom), banned)) is None:
        return None
    return H @ affine(np.eye(2), (peak.shift - expected) * factor), peak


def refine_pixels(
    first: Reader,
    second: Reader,
    H: np.ndarray,
    model: str,
    factor: int,
    samples: int = SAMPLES,
    unique: bool = False,
    quick: bool = False,
) -> Direct | None:
    """`H`, which is good to about `factor` px, improved within `model` at full resolution.

    None if too little of the overlap agrees. One spot will do for a map known to be `unique`.
    If `quick`, a part of a large overlap is tried first, and will do if it is precise.
    """
    # A correlation's peak places a shift to a fifth of its samples; other models start coarser.
    factor, stride = (factor // 3, 4) if model == "translation" else (factor, 2)
    middle = np.divide([first.size], 2)
    finest = max(1, int(np.nan_to_num(1 / scales(jacobians(H, middle))[0], posinf=1) + 0.01))
    while factor > finest:
        if (coarse := _aligned(first, second, H, model, factor, 1.0, samples // 4)) is None:
            return None
        H, factor = coarse.H, factor // stride
    box = overlap_box(first.size, second.size, H) if quick else None
    if box is not None and np.ptp(box, axis=0).prod() > 1.5 * FEW_SAMPLES * finest**2:
        found = _aligned(first, second, H, model, finest, SIGMAS[0], FEW_SAMPLES)
        if found and found.convincing and found.sigma < PRECISE:
            return found
    best = None
    for sigma in SIGMAS:
        found = _aligned(first, second, best.H if best else H, model, finest, sigma, samples)
        if found and (found.convincing or (unique and found.likeness.max() > ALIKE)):
            if best and found.sigma > best.sigma:
                break
            best = found
            if best.sigma < PRECISE:
                break
    return best


def _aligned(
    first: Reader,
    second: Reader,
    H: np.ndarray,
    model: str,
    factor: int,
    sigma: float,
    samples: int,
) -> Direct | None:
    """At one sample per `factor` px of the first image, blurred by `sigma` samples."""
    if (box := overlap_box(first.size, second.size, H)) is None:
        return None
    step, overlaps = factor * float(scales(jacobians(H, box.mean(0, keepdims=True))[0])), []
    other = max(1, int(step + 0.01))
    sigma0, sigma1 = sigma * max(1, other / step), sigma * max(1, step / other)
    for part in _patches(box, factor, samples):
        a, b = first.smooth(part, factor, sigma0), second.smooth(transform(H, part), other, sigma1)
        if a and b:
            overlaps.append(Overlap(a.values, b.values, a.to_image, b.to_image, sigma0))
    return align_pixels(overlaps, H, model, samples) if overlaps else None


def _patches(box: np.ndarray, factor: int, samples: int) -> list[np.ndarray]:
    """The box itself, or if it is far larger than so many samples, patches spread over it."""
    span = np.ptp(box, axis=0)
    if span.prod() <= max(2 * samples, WHOLE_AREA) * factor**2:
        return [box]
    side = np.minimum(span, np.sqrt(samples) / PATCHES * factor)
    counts = np.minimum(span // side, PATCHES).astype(int)
    steps = (np.linspace(0, room, count) for room, count in zip(span - side, counts, strict=True))
    starts = np.stack(np.meshgrid(*steps), 2).reshape(-1, 2)
    return [box[0] + start + (corners((1, 1)) + 0.5) * side for start in starts]
