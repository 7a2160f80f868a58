"""All tracks into a model whose cameras are known, which costs far less than mapping with them."""

from dataclasses import dataclass

import numpy as np
import pycolmap

from tiepoint.collection.tracks import Keypoints

ROUNDS = 6  # each drops a track's worst observation, if that is an outlier
OUTLIER = 5.0  # times the median error
LEAST_TOLERANCE, MOST_TOLERANCE = 0.75, 4.0  # px


@dataclass(frozen=True, eq=False)
class _View:
    """A registered image, and the `rows` of all observations that are its."""

    image: pycolmap.Image
    camera: pycolmap.Camera
    rows: slice
    pixels: np.ndarray


def triangulate(
    model: pycolmap.Reconstruction, keypoints: dict[int, Keypoints], min_degrees: float
) -> None:
    """Replace the model's points by those of the tracks in `keypoints`, which are given by image id
    and in COLMAP's coordinates.

    A point needs rays that differ by `min_degrees`. It also needs three views, since two cannot
    tell a match that slid along the epipolar line, unless an image would be left with few points.
    """
    ids = sorted(model.reg_image_ids())
    counts = [len(keypoints[i].tracks) for i in ids]
    starts = np.cumsum([0, *counts])
    views = [
        _View(
            image,
            model.cameras[image.camera_id],
            slice(start, end),
            keypoints[image.image_id].points.astype(float),
        )
        for image, start, end in zip(map(model.image, ids), starts, starts[1:], strict=False)
    ]
    owners = np.repeat(np.arange(len(ids)), counts)
    tracks = np.unique(np.concatenate([keypoints[i].tracks for i in ids]), return_inverse=True)[1]
    centres = np.array([view.image.projection_center() for view in views])[owners]
    focals = np.array([view.camera.mean_focal_length() for view in views])[owners]
    rays = np.concatenate([_rays(view) for view in views])
    used = np.isfinite(rays).all(1)
    rays[~used] = 0

    weights, tolerance = np.ones(len(tracks)), 0.0
    for step in range(ROUNDS + 1):
        points = _intersect(tracks, centres, rays, weights * used)
        seen = points[tracks]
        # So weighted, distances from the rays are errors in pixels.
        weights = focals**2 / (np.square(seen - centres).sum(1) + 1e-12)
        errors = np.concatenate([_errors(view, seen[view.rows]) for view in views])
        lengths = np.bincount(tracks, used)[tracks]
        if step == 1:
            typical = np.median(errors[used & (lengths >= min(3, lengths.max()))])
            tolerance = float(np.clip(OUTLIER * typical, LEAST_TOLERANCE, MOST_TOLERANCE))
        if 0 < step < ROUNDS:
            worst = np.zeros(len(points))
            np.maximum.at(worst, tracks[used], errors[used])
            used &= (errors <= tolerance) | (errors < worst[tracks])

    lengths = np.bincount(tracks, used)
    mean = np.column_stack([np.bincount(tracks, used * axis) for axis in rays.T])
    mean = mean / (np.linalg.norm(mean, axis=1, keepdims=True) + 1e-12)
    wide = np.einsum("ij,ij->i", rays, mean[tracks]) < np.cos(np.radians(min_degrees) / 2)
    sound = (np.bincount(tracks, used & wide) > 0) & (lengths > 1)
    sound &= np.bincount(tracks, used & (errors > tolerance)) == 0
    poor = np.bincount(owners, used & (sound & (lengths > 2))[tracks]) < 100
    sound &= (lengths > 2) | (np.bincount(tracks, used & poor[owners]) > 0)

    for number in list(model.point3D_ids()):
        model.delete_point3D(number)
    rows = np.flatnonzero(used & sound[tracks])
    rows = rows[np.argsort(tracks[rows], kind="stable")]
    images, indices = np.array(ids)[owners[rows]], rows - starts[owners[rows]]
    elements = list(map(pycolmap.TrackElement, images.tolist(), indices.tolist(), strict=True))
    ends = np.cumsum([0, *lengths[sound].astype(int)]).tolist()
    for point, start, end in zip(points[sound], ends, ends[1:], strict=False):
        model.add_point3D(point, pycolmap.Track(elements[start:end]))
    model.update_point_3d_errors()


def _rays(view: _View) -> np.ndarray:
    """(N, 3) unit directions in the world; NaN where the lens gives none."""
    flat = np.reshape(view.camera.cam_from_img(view.pixels), (-1, 2))
    rays = np.column_stack([flat, np.ones(len(flat))])
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return rays @ view.image.cam_from_world().rotation.matrix()


def _errors(view: _View, points: np.ndarray) -> np.ndarray:
    """(N,) reprojection errors in px; infinite behind the camera."""
    projected = view.camera.img_from_cam(view.image.cam_from_world() * points)
    return np.nan_to_num(
        np.hypot(*(np.asarray(projected).reshape(-1, 2) - view.pixels).T), nan=np.inf
    )


def _intersect(
    tracks: np.ndarray, centres: np.ndarray, rays: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(T, 3): for each track, the point nearest to its rays by weighted least squares."""
    total = np.bincount(tracks, weights)
    normal = (total * (1 + 1e-12) + 1e-300)[:, None, None] * np.eye(3)
    for a, b in zip(*np.triu_indices(3), strict=True):
        normal[:, a, b] -= np.bincount(tracks, weights * rays[:, a] * rays[:, b])
        normal[:, b, a] = normal[:, a, b]
    across = centres - rays * np.einsum("ij,ij->i", rays, centres)[:, None]
    sums = np.column_stack([np.bincount(tracks, weights * axis) for axis in across.T])
    return np.linalg.solve(normal, sums[..., None])[..., 0]
