"""Running COLMAP's mappers, with a thin choice of tracks and limits that suit the pairs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pycolmap

from tiepoint.collection.keypoints import Tracks
from tiepoint.core.threads import thread_count

GRID = 20  # cells along each side of an image; the mapper gets each cell's longest track
PAIR_MATCHES = 60  # and at least so many of each pair
MIN_DEGREES = 0.75  # of parallax, under which a pair cannot start a model
MIN_SHIFT = 0.002  # of the diagonal: nor can one that a rotation explains as well as this
GLOBAL_FROM = 50  # images


@dataclass(frozen=True)
class Start:
    """A pair of image ids that could start a model: its parallax, how much of its motion is along
    the optical axis, and its number of matches."""

    ids: tuple[int, int]
    degrees: float
    forward: float
    matches: int


def thinned(tracks: Tracks) -> Callable[[int], np.ndarray]:
    """For each pair, the matches of the tracks that the mapper gets."""
    graph = tracks.graph
    images = range(len(graph.photos))
    numbers, lengths = np.unique(
        np.concatenate([tracks.of(i).tracks for i in images]), return_counts=True
    )
    chosen = np.zeros(len(numbers), bool)
    for i in tracks.order:
        own = np.searchsorted(numbers, tracks.of(i).tracks)
        cells = (tracks.of(i).points / graph.facts[i]["size"] * GRID).astype(int) @ [1, GRID]
        # One that is chosen already costs nothing more, if it is nearly as long.
        order = np.argsort(-lengths[own] * (1 + 0.3 * chosen[own]), kind="stable")
        chosen[own[order[np.unique(cells[order], return_index=True)[1]]]] = True

    def rows(pair: int) -> tuple[np.ndarray, np.ndarray]:
        matches = tracks.matches(pair)
        own = tracks.of(int(graph.pairs[pair, 0])).tracks[matches[:, 0]]
        return matches, np.searchsorted(numbers, own)

    for pair in np.flatnonzero(graph.matched).tolist():
        own = rows(pair)[1]
        if chosen[own].sum() < PAIR_MATCHES:
            chosen[own[np.argsort(-lengths[own], kind="stable")[:PAIR_MATCHES]]] = True

    def matches_of(pair: int) -> np.ndarray:
        matches, own = rows(pair)
        return matches[chosen[own]]

    return matches_of


def find_starts(path: Path, tracks: Tracks, fixed: bool) -> list[Start]:
    """The pairs that have parallax, best first."""
    graph, starts = tracks.graph, []
    with pycolmap.Database.open(path) as database:
        for pair in np.flatnonzero(graph.matched).tolist():
            ids = tuple((graph.pairs[pair] + 1).tolist())
            if not database.exists_two_view_geometry(*ids):
                continue
            geometry = database.read_two_view_geometry(*ids)
            first, second = (database.read_camera(database.read_image(i).camera_id) for i in ids)
            ours, theirs = (database.read_keypoints(i)[:, :2].astype(float) for i in ids)
            matches, sides = geometry.inlier_matches, (first, ours, second, theirs)
            if len(matches) < 30 or only_turned(*sides, matches, fixed):
                continue
            if (
                pycolmap.estimate_two_view_geometry_pose(*sides, geometry)
                and geometry.cam2_from_cam1
            ):
                motion = geometry.cam2_from_cam1.translation
                forward = float(abs(motion[2]) / (np.linalg.norm(motion) + 1e-12))
                starts.append(Start(ids, math.degrees(geometry.tri_angle), forward, len(matches)))
    starts = [start for start in starts if start.degrees > MIN_DEGREES]
    return sorted(starts, key=lambda start: -min(start.degrees, 16) * start.matches)


def only_turned(
    camera0: pycolmap.Camera,
    points0: np.ndarray,
    camera1: pycolmap.Camera,
    points1: np.ndarray,
    matches: np.ndarray,
    fixed: bool,
) -> bool:
    """Whether a rotation explains a pair's (N, 2) matches. Under a wrong focal length it would pass
    for a flat scene from two places, so unless that is `fixed`, all likely ones are tried."""
    matches = matches[:: 1 + len(matches) // 200]
    flat = np.array(
        [camera0.cam_from_img(points0[matches[:, 0]]), camera1.cam_from_img(points1[matches[:, 1]])]
    )
    flat = flat[:, np.isfinite(flat).all((0, 2))]

    def miss(zoom: float) -> float:
        rays = np.concatenate([flat, np.full((*flat.shape[:2], 1), zoom)], axis=2)
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
        left, _, right = np.linalg.svd(rays[0].T @ rays[1])
        return zoom * np.quantile(np.linalg.norm(rays[0] @ left @ right - rays[1], axis=1), 0.8)

    zoom = 1.0
    for steps in [] if fixed else [np.geomspace(0.3, 2.5, 9), np.geomspace(0.85, 1.18, 9)]:
        zoom = min(zoom * steps, key=miss)
    diagonal = np.hypot(camera1.width, camera1.height) / camera1.mean_focal_length()
    return bool(miss(zoom) < MIN_SHIFT * diagonal)


def least_parallax(starts: list[Start]) -> float:
    """The degrees that a point needs: COLMAP's usual, or less where no pair has much."""
    return min(1.5, max(start.degrees for start in starts) / 3)


def attempts(
    database: Path,
    starts: list[Start],
    earlier: pycolmap.Reconstruction | None,
    fixed: bool,
    possible: int,
    seed: int,
) -> Iterator[Callable[[Callable[[], None]], list[pycolmap.Reconstruction]]]:
    """Ways to map, likeliest first. Each takes a function to call for each image that it places."""

    scratch = database.parent

    def incremental(start: Start, lenient: bool, given: Path | str = "") -> Callable:
        options = pycolmap.IncrementalPipelineOptions(
            random_seed=seed,
            num_threads=thread_count(),
            min_model_size=min(3, possible),
            extract_colors=False,
            ba_refine_focal_length=not fixed,
            ba_refine_extra_params=not fixed,
            ba_global_frames_ratio=1.4,
            ba_global_points_ratio=1.4,
            ba_global_max_refinements=2,
            ba_local_max_refinements=1,
            ba_global_function_tolerance=1e-4,
            ba_local_function_tolerance=1e-3,
        )
        if fixed:  # COLMAP would take a strong lens or a long one for a failed estimate
            options.max_extra_param = options.max_focal_length_ratio = 1e6
        mapper, triangulation = options.mapper, options.triangulation
        mapper.random_seed = triangulation.random_seed = seed
        mapper.filter_min_tri_angle = triangulation.min_angle = least_parallax(starts)
        mapper.init_min_tri_angle = min(16, start.degrees * (0.3 if lenient else 0.7))
        mapper.init_min_num_inliers = min(100, start.matches // 2)
        if lenient or start.forward > 0.9:
            mapper.init_max_forward_motion = 1
        if lenient:
            mapper.abs_pose_min_num_inliers, triangulation.ignore_two_view_tracks = 15, False
            options.init_image_id1, options.init_image_id2 = start.ids
            options.multiple_models = False  # each would start from that pair, and be the same
        folder = Path(mkdtemp(dir=scratch))
        return lambda placed: list(
            pycolmap.incremental_mapping(
                database, scratch, folder, options, given, next_image_callback=placed
            ).values()
        )

    def at_once(_: Callable[[], None]) -> list[pycolmap.Reconstruction]:
        options = pycolmap.GlobalPipelineOptions(random_seed=seed, num_threads=thread_count())
        options.mapper.min_tri_angle_deg = least_parallax(starts)
        # It need only come close, since the last adjustment is ours.
        options.mapper.ba_num_iterations, options.mapper.keep_max_num_tracks = 1, 60 * possible
        options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 10
        options.mapper.skip_retriangulation = True
        options.mapper.bundle_adjustment.refine_focal_length = not fixed
        options.mapper.bundle_adjustment.refine_extra_params = not fixed
        return list(
            pycolmap.global_mapping(database, scratch, Path(mkdtemp(dir=scratch)), options).values()
        )

    if earlier:
        yield incremental(
            starts[0], False, _thin_copy(earlier, database, Path(mkdtemp(dir=scratch)))
        )
    if fixed and possible >= GLOBAL_FROM:
        yield at_once
    yield incremental(starts[0], False)
    yield incremental(starts[0], True)


def _thin_copy(earlier: pycolmap.Reconstruction, path: Path, folder: Path) -> Path:
    """Write the model to `folder`, with those points only that the database matches."""
    model, wanted = pycolmap.Reconstruction(earlier), set[int]()
    with pycolmap.Database.open(path) as database:
        for pair, geometry in zip(*database.read_two_view_geometries(), strict=True):
            ends = pycolmap.pair_id_to_image_pair(pair)
            for i, indices in zip(ends, geometry.inlier_matches.T.tolist(), strict=True):
                if model.exists_image(i):
                    points = model.images[i].points2D
                    wanted.update(points[index].point3D_id for index in indices)
    for number in set(model.point3D_ids()) - wanted:
        model.delete_point3D(number)
    model.write(folder)
    return folder
