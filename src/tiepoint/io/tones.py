"""From samples of any type and any number of bands to 8-bit grey or RGB."""

from collections.abc import Iterator

import numpy as np

CLIPPED_SHARE = 0.001  # at each end of the range
SAMPLES = 250_000
CHUNK_PIXELS = 1 << 20


def is_alpha(band: np.ndarray) -> bool:
    """Whether a last band is transparency. Near infrared is often tagged as such."""
    sample = _thinned(band)
    return bool(((sample == 0) | (sample == sample.max())).mean() > 0.5)


def to_8bit(bands: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """(H, W, C) real samples to uint8: RGB if C is 3, otherwise the mean of the stretched bands.

    Only pixels where (H, W) bool `valid` is true set the stretch. Data that already fills 0-255 or
    0-1 keeps its tones.
    """
    count = bands.shape[2]
    if bands.dtype == np.uint8 and count in (1, 3):
        return np.ascontiguousarray(bands if count == 3 else bands[..., 0])
    if valid is None:
        sample = _thinned(bands).reshape(-1, count)
    else:
        sample = _thinned(bands)[_thinned(valid)]
        sample = sample if len(sample) > SAMPLES // 100 else bands[valid]
    # Halved, so that no difference of two finite values overflows.
    low, high = np.array([_range(band) for band in sample.astype(float).T]).T / 2
    if count in (1, 3):
        for top in (1, 255):
            natural = sample.size and sample.min() >= 0 and sample.max() <= top
            if natural and high.max() - low.min() > top / 4:
                low, high = np.zeros(count), np.full(count, top / 2)
                break
    span = np.where(high > low, high - low, 1)
    pixels = np.empty((*bands.shape[:2], 3) if count == 3 else bands.shape[:2], np.uint8)
    for rows in _chunks(bands):
        with np.errstate(all="ignore"):
            tones = np.fmin(np.fmax((bands[rows].astype(float) / 2 - low) / span, 0), 1)
        pixels[rows] = (tones if count == 3 else tones.mean(2)) * 255 + 0.5
    return pixels


def _thinned(image: np.ndarray) -> np.ndarray:
    stride = max(1, int(np.sqrt(image.shape[0] * image.shape[1] / SAMPLES)))
    return image[::stride, ::stride]


def _chunks(image: np.ndarray) -> Iterator[slice]:
    rows = max(1, CHUNK_PIXELS // image[0].size)
    return (slice(start, start + rows) for start in range(0, len(image), rows))


def _range(values: np.ndarray) -> tuple[float, float]:
    if not len(values):
        return 0.0, 1.0
    # An undeclared fill value or saturation would use up the whole range.
    inner = values[(values > values.min()) & (values < values.max())]
    if len(inner) > 100:
        low, high = np.quantile(inner, [CLIPPED_SHARE, 1 - CLIPPED_SHARE], method="nearest")
        if high > low:
            return low, high
    return values.min(), values.max()
