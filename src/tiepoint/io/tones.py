"""From samples of any type and any number of bands to 8-bit grey or RGB."""

from collections.abc import Iterator

import numpy as np

CLIPPED_SHARE = 0.001  # at each end of the range
MIN_SPREAD = 0.05  # of a band's range: one that is nearly all background has only noise there
MAX_RANGE_RATIO = 4  # between colours that are taken to have one unit
SAMPLES = 250_000
CHUNK_PIXELS = 1 << 20


def is_alpha(band: np.ndarray) -> bool:
    """Whether a last band is transparency. Near infrared is often tagged as such."""
    sample = _thinned(band)
    return bool(((sample == 0) | (sample == sample.max())).mean() > 0.5)


def to_8bit(bands: np.ndarray, valid: np.ndarray | None, colour: bool = True) -> np.ndarray:
    """(H, W, C) real samples to uint8: RGB for three bands of `colour`, and otherwise grey.

    Only pixels where (H, W) bool `valid` is true set the stretch. Data that already fills 0-255 or
    0-1 keeps its tones. Where bands are mixed, each counts alike whatever its unit or outliers.
    """
    count = bands.shape[2]
    rgb, mixed = count == 3 and colour, count != 1 and not (count == 3 and colour)
    if bands.dtype == np.uint8 and not mixed:
        return np.ascontiguousarray(bands if rgb else bands[..., 0])
    if valid is None:
        sample = _thinned(bands).reshape(-1, count)
    else:
        sample = _thinned(bands)[_thinned(valid)]
        sample = sample if len(sample) > SAMPLES // 100 else bands[valid]
    # Halved, so that no difference of two finite values overflows.
    exact = np.result_type(bands, np.float32)
    low, high = np.array([_range(band) for band in sample.T], exact).T / 2
    one_unit = (high - low).min() >= (high - low).max() / MAX_RANGE_RATIO
    if not mixed and one_unit and sample.size and sample.min() >= 0:
        for top in (1, 255):
            if sample.max() <= top and high.max() - low.min() > top / 4:
                low, high = np.zeros(count, exact), np.full(count, top / 2, exact)
                break
    span = np.where(high > low, high - low, 1)

    def tones(values: np.ndarray, k: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.fmin(np.fmax((values[..., k].astype(exact) / 2 - low[k]) / span[k], 0), 1)

    weights: np.ndarray = np.ones(count, np.float32)
    black = 0.0
    if mixed and sample.size:
        # Clouds or bright specks take up most of a band's range, so its middle sets its weight.
        few = np.array([tones(sample[:: 1 + len(sample) // 20_000], k) for k in range(count)])
        spreads = np.ptp(np.quantile(few, [0.1, 0.9], axis=1, method="nearest"), axis=0)
        weights = 1 / np.maximum(spreads, MIN_SPREAD)
        black, white = _range(weights @ few)
        weights, black = weights / (white - black or 1), black / (white - black or 1)
    pixels = np.empty((*bands.shape[:2], 3) if rgb else bands.shape[:2], np.uint8)
    for rows in _chunks(bands):
        layers = (tones(bands[rows], k) * weights[k] for k in range(count))
        levels = np.dstack(list(layers)) if rgb else np.clip(sum(layers) - black, 0, 1)
        pixels[rows] = levels * 255 + 0.5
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
