"""What cameras and other sensors do to a grey picture: tone, blur and noise. In 0-1, float32."""

import cv2
import numpy as np

from tiepoint.training.scenes import smooth_noise

NOISE_KINDS = (
    "gaussian",
    "speckle",
    "radar",
    "photon",
    "correlated",
    "stripes",
    "impulse",
    "camera",
)
NOISE_SHARES = (0.36, 0.1, 0.07, 0.04, 0.1, 0.05, 0.03, 0.25)


def expose(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change gamma, gain and uneven lighting, with hard shadows and clipped highlights."""
    side = max(image.shape)
    gain = np.exp(smooth_noise(rng, side, int(rng.integers(1, 5))) * float(rng.uniform(0, 0.3)))
    if rng.random() < 0.15:
        edge = smooth_noise(rng, side, int(rng.integers(2, 9))) * float(rng.uniform(3, 30))
        gain *= 1 - np.clip(edge, 0, 1) * float(rng.uniform(0.2, 0.7))
    gain = gain[: image.shape[0], : image.shape[1]]
    level = np.exp(rng.uniform(-1.5, 0) if rng.random() < 0.12 else rng.uniform(-0.35, 0.3))
    return np.clip(image * gain * float(level), 1e-4, 1) ** float(np.exp(rng.normal(0, 0.27)))


def change_modality(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep the shapes but not their tones, as between bands, radar, maps, or day and night."""
    low, high = np.percentile(image[::4, ::4], [1, 99])
    image = (image - float(low)) / float(high - low + 1e-3)
    kind = rng.random()
    if kind < 0.2:  # flat regions, as on a map
        flat = cv2.medianBlur(np.clip(image * 255, 0, 255).astype(np.uint8), 5)
        return rng.random(8, np.float32)[flat // int(rng.integers(40, 90))]
    if kind < 0.35:  # edges shine
        edges = np.hypot(cv2.Sobel(image, -1, 1, 0), cv2.Sobel(image, -1, 0, 1))
        return np.clip(0.4 * edges + float(rng.uniform(-0.3, 0.3)) * (image - 0.5) + 0.2, 0, 1)
    if kind < 0.55:
        return np.clip(1 - image, 0, 1)
    knots = rng.integers(3, 6)
    tones = rng.permutation(np.linspace(0.1, 0.9, knots))
    return np.interp(image, np.linspace(0, 1, knots), tones).astype(np.float32)


def blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Defocus, camera shake or sharpening, or none of them."""
    kind = rng.random()
    if kind < 0.2:
        return cv2.GaussianBlur(image, (0, 0), 0.5 + min(rng.exponential(0.6), 2.5))
    if kind < 0.3:
        streak = np.zeros((11, 11), np.float32)
        dx, dy = (int(d) for d in rng.normal(0, 2.5, 2).round().clip(-5, 5))
        cv2.line(streak, (5 - dx, 5 - dy), (5 + dx, 5 + dy), 1)
        return cv2.filter2D(image, -1, streak / streak.sum())
    if kind < 0.4:
        return image + (image - cv2.GaussianBlur(image, (0, 0), 1.2)) * float(rng.uniform(0, 1))
    return image


def through_camera(image: np.ndarray, photons: float, rng: np.random.Generator) -> np.ndarray:
    """As a colour camera records it with so many `photons` at white: photon and read noise under a
    Bayer mosaic, white balance, demosaicing, gamma and, mostly, denoising."""
    red, blue = rng.uniform(0.4, 0.9, 2)
    height, width = image.shape
    mosaic = np.tile(np.array([[red, 1], [1, blue]], np.float32), (height // 2 + 1, width // 2 + 1))
    gains = photons * mosaic[:height, :width]
    counts = rng.poisson(np.maximum(image, 0) ** 2.2 * gains).astype(np.float32)
    counts += rng.standard_normal(image.shape, np.float32) * float(rng.uniform(0, 1))
    raw = np.clip(counts / gains * 16384 + 16384, 0, 65535).astype(np.uint16)  # room on both sides
    colours = cv2.cvtColor(raw, cv2.COLOR_BayerBG2RGB) / np.float32(16384) - 1
    grey = cv2.cvtColor(np.clip(colours, 1e-6, 1) ** (1 / 2.2), cv2.COLOR_RGB2GRAY)
    if rng.random() < 0.7:
        grey = cv2.bilateralFilter(grey, 5, rng.uniform(0.5, 2) / np.sqrt(photons), 2)
    return grey


def add_noise(image: np.ndarray, kind: str, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Noise of one of NOISE_KINDS, with a deviation of about `sigma` at mid-grey."""
    if kind == "camera":
        return through_camera(image, 0.2 / sigma**2, rng)
    white = rng.standard_normal(image.shape, np.float32)
    if kind == "speckle":
        image = image * (1 + 2 * sigma * white)
    elif kind == "radar":
        looks = max(1.0, (4 * sigma) ** -2)
        image = image * np.sqrt(rng.standard_gamma(looks, image.shape, np.float32) / looks)
    elif kind == "photon":
        photons = 0.5 / sigma**2
        image = (rng.poisson(np.maximum(image, 0) * photons) / photons).astype(np.float32)
    elif kind == "correlated":
        grain = cv2.GaussianBlur(white, (0, 0), rng.uniform(0.5, 1.2))
        image = image + grain * (0.6 * sigma / grain.std())
    elif kind == "stripes":
        lines = white[:1] if rng.random() < 0.5 else white[:, :1]
        image = image + sigma * (0.6 * lines + 0.2 * white)
    elif kind == "impulse":
        image = np.where(rng.random(image.shape) < sigma / 2, white > 0, image).astype(np.float32)
    else:
        image = image + sigma * white
    return np.clip(image, 0, 1)


def digitize(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round to 8 bits, sometimes through JPEG."""
    pixels = np.clip(image * 255 + 0.5, 0, 255).astype(np.uint8)
    if rng.random() < 0.25:
        data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(15, 90))])
        pixels = np.asarray(cv2.imdecode(data[1], cv2.IMREAD_GRAYSCALE))
    return pixels.astype(np.float32) / 255
