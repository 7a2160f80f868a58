"""A camera that stands still while an object turns: masks that leave only the object."""

from dataclasses import replace

import cv2
import numpy as np

from tiepoint.collection.graph import Graph
from tiepoint.collection.photos import Photo
from tiepoint.collection.tasks import recent
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import digest

SIDE = 400  # px: photos are compared at about this size
SAMPLE = 25  # photos, whose median is the background
PROBES, MIN_UNMOVED = 6, 0.15  # photos, and the share of their detail that must stay in place
MIN_CHANGE = 6  # grey levels
SHARES = (0.005, 0.9)  # of a photo, that an object may take


def masked_to_object(graph: Graph) -> list[Photo] | None:
    """The photos with masks of what changes, if much of their detail stays in place."""
    sizes = {tuple(facts["size"]) for facts in graph.facts}
    if len(sizes) > 1 or len(graph.photos) < 3:
        return None
    [size] = sizes
    small = np.maximum(np.rint(np.multiply(size, SIDE / max(*size, SIDE))), 1).astype(int).tolist()

    def thumbnail(photo: Photo) -> np.ndarray:
        grey = recent.get(graph.job, photo).pyramid[0].pixels
        return cv2.resize(grey, small, interpolation=cv2.INTER_AREA).astype(np.float32)

    # By pixels, since a pair with two motions may well have been refused.
    if _unmoved(list(map(thumbnail, _sample(graph.photos, PROBES)))) < MIN_UNMOVED:
        return None
    sample = _sample(graph.photos, SAMPLE)
    background = np.median([thumbnail(photo) for photo in sample], axis=0)
    folder = graph.job.store.folder / "masks" / digest([photo.key for photo in sample])
    make_folder(folder)
    photos = []
    for photo in graph.photos:
        mask = _changed(thumbnail(photo), background)
        if not SHARES[0] < mask.mean() / 255 < SHARES[1]:
            photos.append(photo)
            continue
        mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
        if (valid := recent.get(graph.job, photo).image.valid) is not None:
            mask = cv2.bitwise_and(mask, valid)
        with atomic_path(path := folder / f"{photo.key}.png") as partial:
            partial.write_bytes(cv2.imencode(".png", mask)[1].tobytes())
        photos.append(replace(Photo.at(photo.name, photo.path, path), camera=photo.camera))
    changed = sum(new is not old for new, old in zip(photos, graph.photos, strict=True))
    return photos if changed > len(photos) / 2 else None


def _sample(photos: list[Photo], most: int) -> list[Photo]:
    return photos[:: -(-len(photos) // most)]


def _unmoved(greys: list[np.ndarray]) -> float:
    """The median correlation of the fine detail in successive (H, W) pictures."""
    details = np.array([(grey - cv2.GaussianBlur(grey, (0, 0), 2)).ravel() for grey in greys])
    details /= np.linalg.norm(details, axis=1, keepdims=True) + 1e-6
    return float(np.median(np.einsum("ij,ij->i", details[1:], details[:-1])))


def _changed(grey: np.ndarray, background: np.ndarray) -> np.ndarray:
    """(H, W) uint8: 255 within the outline of what differs, whatever the exposure."""
    gain = np.median((background + 8) / (grey + 8))
    change = cv2.GaussianBlur(np.abs((grey + 8) * gain - background - 8), (0, 0), 1.5)
    mask = (change > max(MIN_CHANGE, 3 * np.quantile(change, 0.2))).astype(np.uint8) * 255
    for step, side in ((cv2.MORPH_CLOSE, 11), (cv2.MORPH_OPEN, 7)):
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
        mask = cv2.morphologyEx(mask, step, disc)
    outlines = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(mask, outlines, -1, 255, cv2.FILLED)
