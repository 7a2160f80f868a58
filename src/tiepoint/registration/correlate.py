"""Finding a shift by normalised cross-correlation, and whether it stands clear of chance."""

from dataclasses import dataclass

import cv2
import numpy as np

from tiepoint.core.compiled import kernel

FINE, COARSE = 0.8, 9  # samples: the band-pass's Gaussian, and the side of its box
MIN_SIDE, MIN_AREA = 6, 400  # samples of an overlap
MIN_EXPLAINED = 0.5  # of the detail that is not noise
MIN_LEAD = 1.45  # how many times stronger than any other the best peak must be
MIN_STRENGTH = 25.0  # about six deviations of what band-passed noise gives
REPEATING = 0.8  # a correlation that chance does not reach, however many peaks have it
_LAPLACIAN = np.array([1, -2, 1], np.float32) / np.float32(np.sqrt(6))
_NOISE_GAIN = 0.1  # the share of white noise's variance that the band-pass lets through


@dataclass(frozen=True, eq=False)
class Detail:
    """Band-passed float32 `values` (H, W), zero where unknown, and their `noise` variance."""

    values: np.ndarray
    noise: float

    @classmethod
    def of(cls, grey: np.ndarray) -> Detail:
        """Of (H, W) float32 values, which are NaN where unknown."""
        fine: np.ndarray = cv2.GaussianBlur(grey, (5, 5), FINE)
        if cv2.checkRange(fine)[0]:
            values = fine - cv2.blur(fine, (COARSE, COARSE))
        else:
            known = np.isfinite(fine)
            fine[~known] = 0
            share = cv2.blur(known.astype(np.float32), (COARSE, COARSE)) + 1e-6
            values = (fine - cv2.blur(fine, (COARSE, COARSE)) / share) * known
        rough = np.asarray(cv2.sepFilter2D(grey, -1, _LAPLACIAN, _LAPLACIAN))[1::3, 1::3]
        rough = np.abs(rough[np.isfinite(rough)])
        sigma = 1.48 * np.partition(rough, rough.size // 2)[rough.size // 2] if rough.size else 0
        return cls(values, _NOISE_GAIN * float(sigma) ** 2)

    def textured(self, least: float = 0) -> float:
        """The share of the area whose variance stands above the noise, and above `least`."""
        cells = tuple(max(1, side // 10) for side in self.values.shape[::-1])
        variances = cv2.resize(self.values**2, cells, interpolation=cv2.INTER_AREA)
        return float(np.mean(variances > max(3 * self.noise, least)))


@dataclass(frozen=True, eq=False)
class Peak:
    """Sample p of the first image lies at p + `shift` in the second.

    `correlation` is over their overlap there, and `explained` the same without noise. `lead` is how
    many times stronger it is than the best other shift.
    """

    shift: np.ndarray
    correlation: float
    explained: float
    lead: float

    @property
    def clear(self) -> bool:
        """Whether the images show one scene, at this shift and no other."""
        return self.explained > MIN_EXPLAINED and self.lead > MIN_LEAD

    @property
    def confidence(self) -> float:
        """From 0 to 1, and 0.5 at the least lead that is `clear`."""
        return 1 - 0.5 ** (max(self.lead - 1, 0) / (MIN_LEAD - 1))


def best_shift(
    first: Detail,
    second: Detail,
    expected: np.ndarray | None = None,
    bound: float = np.inf,
    banned: np.ndarray | None = None,
) -> Peak | None:
    """The best shift within `bound` samples of the `expected` (2,), other than the `banned` one.

    Shifts beyond the bound show what chance can do. None if no shift gives an overlap.
    """
    a, b = first.values, second.values
    if min(*a.shape, *b.shape) < MIN_SIDE:
        return None
    expected = np.zeros(2) if expected is None else expected
    sides = np.array([a.shape[::-1], b.shape[::-1]])
    reach = max(bound, 0.2 * sides.min(0).max())
    low = np.ceil(np.maximum(MIN_SIDE - sides[0], expected - reach)).astype(int)
    high = np.floor(np.minimum(sides[1] - MIN_SIDE, expected + reach)).astype(int)
    if (high - low < 2).any():
        return None
    # Just enough padding that none of these shifts wraps around.
    padded = np.maximum(np.maximum(sides[1] - low, sides[0] + high), sides.max(0))
    width, height = map(cv2.getOptimalDFTSize, padded.tolist())
    theirs, ours = (
        cv2.dft(
            cv2.copyMakeBorder(x, 0, height - len(x), 0, width - x.shape[1], cv2.BORDER_CONSTANT),
            nonzeroRows=len(x),
        )
        for x in (b, a)
    )
    products = cv2.idft(
        cv2.mulSpectrums(theirs, ours, 0, conjB=True), flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT
    )
    energies = [cv2.integral(x * x, sdepth=cv2.CV_64F) for x in (a, b)]
    correlations, strengths = _normalized(products, *energies, low, high)
    peaks = (strengths >= cv2.dilate(strengths, np.ones((5, 5), np.uint8))) & (strengths > 0)
    at = np.column_stack(np.divmod(np.flatnonzero(peaks), peaks.shape[1]))[:, ::-1]
    if banned is not None:
        at = at[np.abs(at + low - banned).max(1) > 2]
    heights, near = strengths[at[:, 1], at[:, 0]], np.hypot(*(at + low - expected).T) <= bound + 1
    if not near.any():
        return None
    best = np.where(near, heights, 0).argmax()
    (x, y), strength, heights[best] = at[best], float(heights[best]), 0
    if not (0 < x < strengths.shape[1] - 1 and 0 < y < len(strengths) - 1):
        return None
    correlation = float(correlations[y, x])
    # A pattern that repeats beyond the bound is still placed by the bound.
    rival = heights[near].max() if correlation > REPEATING else heights.max()
    around = correlations[y, x - 1 : x + 2], correlations[y - 1 : y + 2, x]
    shift = at[best] + low
    start, end = np.maximum(-shift, 0), np.minimum(sides[0], sides[1] - shift)
    signal = 1.0
    for image, (left, top), (right, bottom) in (
        (first, start, end),
        (second, start + shift, end + shift),
    ):
        variance = np.square(image.values[top:bottom, left:right]).mean()
        signal *= max(1 - image.noise / (float(variance) + 1e-30), 0.05)
    lead = strength / max(float(rival), MIN_STRENGTH / MIN_LEAD)
    return Peak(
        shift + [_vertex(*three) for three in around], correlation, correlation / signal**0.5, lead
    )


def _vertex(before: float, middle: float, after: float) -> float:
    """Where the parabola through three values peaks, from the middle one."""
    return float(np.clip((after - before) / max(4 * middle - 2 * before - 2 * after, 1e-9), -1, 1))


@kernel
def _normalized(
    products: np.ndarray, first: np.ndarray, second: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The correlation at each shift from `low` to `high`, and its strength as evidence.

    `products` is the circular cross-correlation. `first` and `second` are integral images of the
    squares. The strength is Student's t: it grows with the overlap, and as the correlation nears 1.
    """
    shape = high[1] - low[1] + 1, high[0] - low[0] + 1
    correlations, strengths = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    # An overlap without detail correlates with nothing, whatever rounding makes of it.
    floor0, floor1 = 1e-5 * first[-1, -1] + 1e-30, 1e-5 * second[-1, -1] + 1e-30
    for dy in range(low[1], high[1] + 1):
        top, bottom = max(0, -dy), min(len(first) - 1, len(second) - 1 - dy)
        own, other = first[bottom] - first[top], second[bottom + dy] - second[top + dy]
        row = products[dy]
        for dx in range(low[0], high[0] + 1):
            left, right = max(0, -dx), min(len(own) - 1, len(other) - 1 - dx)
            area = (right - left) * (bottom - top)
            if area >= MIN_AREA and row[dx] > 0:
                energy = (own[right] - own[left] + floor0) * (
                    other[right + dx] - other[left + dx] + floor1
                )
                r = np.float32(row[dx] / np.sqrt(energy))
                correlations[dy - low[1], dx - low[0]] = r
                strengths[dy - low[1], dx - low[0]] = r * np.sqrt(area / (1.02 - r * r))
    return correlations, strengths
