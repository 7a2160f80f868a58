"""Steadying 60 frames of 384×384 that wander, jump and fade, against pystackreg."""

import time

import numpy as np
from pystackreg import StackReg
from scipy import ndimage
from skimage import color, data

import tiepoint

SIDE, COUNT = 384, 60


def series(scene, rng):
    """Frames with vignetting and photon noise, and the true corner of each."""
    true = 50 + np.cumsum(rng.normal(0, 1.5, (COUNT, 2)), 0)
    true[35:] += (25, -15)
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    spectrum, light = np.fft.fft2(scene), 500 * (1 - 0.2 * (x**2 + y**2))
    moved = (np.fft.ifft2(ndimage.fourier_shift(spectrum, -at[::-1])).real for at in true)
    frames = [rng.poisson(0.96**k * light * m[:SIDE, :SIDE].clip(0)) for k, m in enumerate(moved)]
    return np.uint16(frames) + 400, true


def ours(frames):
    return tiepoint.align(frames).transforms[:, :2, 2]


def pystackreg(frames):
    return -StackReg(StackReg.TRANSLATION).register_stack(frames, reference="previous")[:, :2, 2]


scenes = {
    "tissue": 1 - color.rgb2gray(data.immunohistochemistry()),
    "cell": data.cell()[:512, :512] / 255,
    "gravel": data.gravel() / 255,
}
for name, scene in scenes.items():
    frames, true = series(scene, np.random.default_rng(0))
    for method in (ours, pystackreg):
        method(frames[:8])
        start = time.perf_counter()
        offsets = method(frames) - true
        each = 1000 * (time.perf_counter() - start) / COUNT
        errors = np.hypot(*(offsets - np.median(offsets, 0)).T)
        figures = f"median {np.median(errors):.3f} px, worst {errors.max():.3f} px"
        print(f"{name}, {method.__name__}: {each:.1f} ms a frame, {figures}")
