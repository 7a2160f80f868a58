"""Our AdaLAM against kornia's, on the same 4,096 SIFT matches under known homographies."""

import timeit

import cv2
import numpy as np
import torch
from kornia.feature.adalam import AdalamFilter
from skimage import data

from tiepoint.core.features import Matches
from tiepoint.core.transforms import angles, scales, transform
from tiepoint.core.view import View
from tiepoint.features.classic import root_sift
from tiepoint.filters.adalam import adalam
from tiepoint.matchers.nearest import nearest_neighbours

SIDE, COUNT = 1200, 4096


def places(matches):
    """SIFT repeats a keypoint for each of its orientations; a place counts once."""
    return len(np.unique(matches.points1, axis=0))


def compare(picture, tilt, rng):
    first = cv2.resize(picture, (SIDE, SIDE))
    H = np.array([[0.9, 0.2, 0], [-0.15, 1 / tilt, 200], [1e-4, 0, 1]])
    noisy = (
        image + rng.normal(0, 6, image.shape)
        for image in (first, cv2.warpPerspective(first, H, (SIDE, SIDE)))
    )
    a, b = (
        root_sift(View(i.clip(0, 255).astype("u1"), None, np.eye(3)), COUNT)[:COUNT] for i in noisy
    )
    assert len(a) == COUNT
    found = nearest_neighbours(a.descriptors, b.descriptors)
    matches = Matches.between(a, b[found.index], 1 - found.ratio)
    inputs = {"k1": a.points, "k2": b.points, "scores": found.ratio}
    inputs |= {"o1": np.degrees(angles(a.frames)), "o2": np.degrees(angles(b.frames))}
    inputs |= {"s1": scales(a.frames), "s2": scales(b.frames)}
    inputs = {name: torch.tensor(values, dtype=torch.float32) for name, values in inputs.items()}
    inputs |= {"putative_matches": torch.tensor(found.index), "mnn": torch.tensor(found.mutual)}

    def ours():
        return adalam(matches, found.mutual & (found.ratio < 0.64), (SIDE**2, SIDE**2))

    def theirs():
        kept = AdalamFilter().filter_matches(**inputs, im1shape=(SIDE, SIDE), im2shape=(SIDE, SIDE))
        return matches[kept[:, 0].numpy()]

    def true(some):
        return places(some[np.linalg.norm(transform(H, some.points0) - some.points1, axis=1) < 5])

    return [
        (
            1000 * min(timeit.repeat(run, number=1, repeat=4)),
            true(run()) / places(run()),
            true(run()) / true(matches),
        )
        for run in (ours, theirs)
    ]


rng = np.random.default_rng(0)
pictures = data.camera(), data.astronaut()[..., 1], data.coffee()[..., 1], data.gravel()
rows = np.mean([compare(picture, tilt, rng) for picture in pictures for tilt in (1.1, 1.7)], axis=0)
for name, (milliseconds, precision, recall) in zip(("tiepoint", "kornia"), rows, strict=True):
    print(f"{name}: {milliseconds:.1f} ms, precision {precision:.1%}, recall {recall:.1%}")
