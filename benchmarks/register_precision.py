"""Registration under Gaussian noise of 0.1, against phase correlation and ECC."""

import cv2
import numpy as np
from scipy import ndimage
from skimage import color, data
from skimage.registration import phase_cross_correlation

import tiepoint
from tiepoint.core.transforms import affine, transform, turn
from tiepoint.registration.grid import lattice

SIDE = 360
POINTS = lattice((SIDE, SIDE), 10)


def view(picture, H, rng):
    """The middle of the picture under `H`, through a quintic spline, with noise."""
    back = affine(np.eye(2), (np.array(picture.shape[::-1]) - SIDE) // 2) @ np.linalg.inv(H)
    image = ndimage.affine_transform(
        picture.T, back, output_shape=(SIDE, SIDE), order=5, mode="mirror"
    ).T
    return (image + rng.normal(0, 0.1, image.shape)).astype(np.float32)


def ours(first, second):
    return tiepoint.register(first, second).warp(POINTS)


def phase(first, second):
    shift = phase_cross_correlation(second, first, upsample_factor=200)[0]
    return POINTS + shift[::-1]


def ecc(first, second):
    start = affine(np.eye(2), np.rint(phase(first, second) - POINTS)[0])[:2].astype(np.float32)
    found = cv2.findTransformECC(first, second, start, cv2.MOTION_TRANSLATION, (3, 200, 1e-7))[1]
    return POINTS + found[:, 2]


rng, errors = np.random.default_rng(0), {}
pictures = [data.camera(), data.gravel(), data.brick(), data.moon()]
pictures = [picture / 255 for picture in pictures]
pictures += [
    color.rgb2gray(p) for p in (data.astronaut(), data.coffee(), data.immunohistochemistry())
]
for picture in pictures:
    for _ in range(6):
        shift = affine(np.eye(2), rng.uniform(-8, 8, 2))
        linear = rng.uniform(0.85, 1.2) * turn(rng.uniform(0, 2 * np.pi))
        turned = shift @ affine(linear, (np.eye(2) - linear) @ [SIDE / 2, SIDE / 2])
        for name, H, methods in (
            ("shift", shift, (ours, phase, ecc)),
            ("turn and zoom", turned, (ours,)),
        ):
            pair = view(picture, np.eye(3), rng), view(picture, H, rng)
            for method in methods:
                try:
                    error = np.linalg.norm(method(*pair) - transform(H, POINTS), axis=1).mean()
                except TypeError, cv2.error:  # no answer
                    error = np.inf
                errors.setdefault(f"{name}, {method.__name__}", []).append(error)
for name, values in errors.items():
    failed = f"{np.sum(np.greater(values, 1))} of {len(values)} failed"
    by_picture = np.median(np.reshape(values, (len(pictures), -1)), axis=1).round(3)
    print(f"{name}: median {np.median(values):.3f} px, {failed}; by picture {by_picture}")
