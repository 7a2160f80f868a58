"""Models from a matched collection. COLMAP's mappers place the cameras with a thin, even choice of
the longest tracks; all the others are triangulated afterwards."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pycolmap

from tiepoint.collection.export import colmap_points, write_database
from tiepoint.collection.gps import georeference
from tiepoint.collection.graph import Progress
from tiepoint.collection.keypoints import Tracks
from tiepoint.collection.summary import Georeference
from tiepoint.collection.triangulate import triangulate
from tiepoint.core.camera import CENTRED
from tiepoint.core.threads import thread_count

GRID = 20  # cells along each side of an image; the mapper gets each cell's longest track
PAIR_MATCHES = 60  # and at least so many of each pair
MIN_DEGREES = 0.75  # of parallax, under which a pair cannot start a model
MIN_SHIFT = 0.002  # of the diagonal: nor can one that a rotation explains as well as this
SHARED_BY = 8  # images a camera, from which its principal point is estimated too
GLOBAL_FROM = 50  # images


@dataclass(frozen=True, eq=False)
class Mapped:
    """A model, and its `place` on Earth, or why its GPS fixes give none."""

    model: pycolmap.Reconstruction
    place: Georeference | str | None


@dataclass(frozen=True)
class _Start:
    """A pair of image ids that could start a model: its parallax, how much of its motion is along
    the optical axis, and its number of matches."""

    ids: tuple[int, int]
    degrees: float
    forward: float
    matches: int


@contextmanager
def quiet_colmap() -> Iterator[None]:
    """Without COLMAP's log, which tells of every attempt that fails."""
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = level


def reconstruct(
    tracks: Tracks,
    cameras: str,
    scratch: Path,
    earlier: pycolmap.Reconstruction | None,
    seed: int,
    report: Progress,
) -> list[Mapped] | str:
    """The models, largest first; or why there is none, and what to try.

    An `earlier` model of some of the images is continued, and keeps its frame.
    """
    graph, seed = tracks.graph, seed % 2**31
    total, fixed = len(graph.photos), graph.photos[0].camera is not None
    if not graph.matched.any():
        return "no two photos match. Take them with more overlap, or try the preset best"
    report("reconstructing", 0, total)
    database = scratch / "thin.db"
    write_database(database, tracks, cameras, _thinned(tracks))
    starts = _starts(database, tracks, fixed)
    if not starts:
        return (
            "the photos show no parallax: the camera turned or stood still, or the scene is too far"
            " away. Move sideways between photos; for a panorama or a mosaic, use align"
        )
    possible, done = graph.largest(), count(3)
    found: list[pycolmap.Reconstruction] = []
    for attempt in _attempts(database, scratch, starts, earlier, fixed, possible, seed):
        models = attempt(lambda: report("reconstructing", min(next(done), total), total))
        models.sort(key=lambda model: -model.num_reg_images())
        found = max(found, models, key=lambda all_: [m.num_reg_images() for m in all_])
        if found and found[0].num_reg_images() >= 0.95 * possible:
            break

    adjustment = _adjustment(fixed)
    mapped: list[Mapped] = []
    for model in found:
        if not set(model.reg_image_ids()).difference(*(m.model.reg_image_ids() for m in mapped)):
            continue  # a false start
        first = not mapped
        _adjust(model, adjustment)
        if not fixed and model.num_reg_images() >= SHARED_BY * model.num_cameras():
            model = _recentred(model)
        if fixed and first and (fault := _contradiction(model)):
            return fault
        place = georeference(model, graph.facts, adjustment, seed)
        if earlier and not isinstance(place, Georeference) and first:
            reach = np.ptp([i.projection_center() for i in earlier.images.values()], axis=0).max()
            if back := pycolmap.align_reconstructions_via_proj_centers(model, earlier, reach / 10):
                model.transform(back)
        keypoints = {
            i: replace(tracks.of(i - 1), points=colmap_points(tracks, i - 1))
            for i in model.reg_image_ids()
        }
        triangulate(model, keypoints, _least_parallax(starts))
        if model.num_points3D():
            mapped.append(Mapped(model, place))
    return mapped or (
        f"the mapper could not place the {possible} connected photos together. Take more between"
        " them, so that each point is seen in three" + ("" if fixed else ", or give the camera")
    )


def _freed(model: pycolmap.Reconstruction, fixed: bool) -> tuple[pycolmap.Reconstruction, float]:
    """A copy, adjusted with free focal lengths and principal points; and the share of the median
    error that it has left."""
    freed, options = pycolmap.Reconstruction(model), _adjustment(fixed)
    options.refine_focal_length = options.refine_principal_point = True
    _adjust(freed, options)
    errors = []
    for each in (model, freed):
        each.update_point_3d_errors()
        errors.append(np.median([point.error for point in each.points3D.values()]))
    return freed, float(errors[1] / (errors[0] + 1e-9))


def _recentred(model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """With estimated principal points, if they fit better and are where a lens could have them."""
    freed, share = _freed(model, False)
    shifts = [
        np.abs(c.params[c.principal_point_idxs()] / [c.width, c.height] - 0.5).max()
        for c in freed.cameras.values()
    ]
    return freed if share < 0.99 and max(shifts) < CENTRED else model


def _contradiction(model: pycolmap.Reconstruction) -> str | None:
    """What is wrong with a given camera, if the model fits far better with another."""
    freed, share = _freed(model, True)
    given, better = (m.cameras[min(m.cameras)].calibration_matrix() for m in (model, freed))
    if share > 0.7 or np.abs(better - given).max() < 0.1 * given[0, 0]:
        return None
    return (
        f"the photos contradict the camera: they suggest fx {better[0, 0]:.0f} and the centre"
        f" ({better[0, 2]:.0f}, {better[1, 2]:.0f}). Is it for another image size? Try without it"
    )


def _thinned(tracks: Tracks) -> Callable[[int], np.ndarray]:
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


def _starts(path: Path, tracks: Tracks, fixed: bool) -> list[_Start]:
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
            if len(matches) < 30 or _only_turned(*sides, matches, fixed):
                continue
            if (
                pycolmap.estimate_two_view_geometry_pose(*sides, geometry)
                and geometry.cam2_from_cam1
            ):
                motion = geometry.cam2_from_cam1.translation
                forward = float(abs(motion[2]) / (np.linalg.norm(motion) + 1e-12))
                starts.append(_Start(ids, math.degrees(geometry.tri_angle), forward, len(matches)))
    starts = [start for start in starts if start.degrees > MIN_DEGREES]
    return sorted(starts, key=lambda start: -min(start.degrees, 16) * start.matches)


def _only_turned(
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


def _least_parallax(starts: list[_Start]) -> float:
    """The degrees that a point needs: COLMAP's usual, or less where no pair has much."""
    return min(1.5, max(start.degrees for start in starts) / 3)


def _attempts(
    database: Path,
    scratch: Path,
    starts: list[_Start],
    earlier: pycolmap.Reconstruction | None,
    fixed: bool,
    possible: int,
    seed: int,
) -> Iterator[Callable[[Callable[[], None]], list[pycolmap.Reconstruction]]]:
    """Ways to map, likeliest first. Each takes a function to call for each image that it places."""
    folders = (scratch / f"attempt{n}" for n in count())

    def incremental(start: _Start, lenient: bool, given: Path | str = "") -> Callable:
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
        mapper.filter_min_tri_angle = triangulation.min_angle = _least_parallax(starts)
        mapper.init_min_tri_angle = min(16, start.degrees * (0.3 if lenient else 0.7))
        mapper.init_min_num_inliers = min(100, start.matches // 2)
        if lenient or start.forward > 0.9:
            mapper.init_max_forward_motion = 1
        if lenient:
            mapper.abs_pose_min_num_inliers, triangulation.ignore_two_view_tracks = 15, False
            options.init_image_id1, options.init_image_id2 = start.ids
        folder = next(folders)
        return lambda placed: list(
            pycolmap.incremental_mapping(
                database, scratch, folder, options, given, next_image_callback=placed
            ).values()
        )

    def at_once(_: Callable[[], None]) -> list[pycolmap.Reconstruction]:
        options = pycolmap.GlobalPipelineOptions(random_seed=seed, num_threads=thread_count())
        options.mapper.min_tri_angle_deg = _least_parallax(starts)
        # It need only come close, since the last adjustment is ours.
        options.mapper.ba_num_iterations, options.mapper.keep_max_num_tracks = 1, 60 * possible
        options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 10
        options.mapper.skip_retriangulation = True
        options.mapper.bundle_adjustment.refine_focal_length = not fixed
        options.mapper.bundle_adjustment.refine_extra_params = not fixed
        return list(pycolmap.global_mapping(database, scratch, next(folders), options).values())

    if earlier:
        yield incremental(starts[0], False, _thin_copy(earlier, database, next(folders)))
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
    folder.mkdir()
    model.write(folder)
    return folder


def _adjust(model: pycolmap.Reconstruction, options: pycolmap.BundleAdjustmentOptions) -> None:
    config = pycolmap.BundleAdjustmentConfig()
    for number in model.reg_image_ids():
        config.add_image(number)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()


def _adjustment(fixed: bool) -> pycolmap.BundleAdjustmentOptions:
    """For the last adjustment, whose loss gives little weight to a track that has slipped."""
    options = pycolmap.BundleAdjustmentOptions(
        refine_focal_length=not fixed, refine_extra_params=not fixed, print_summary=False
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = 0.5
    solver = options.ceres.solver_options
    solver.max_num_iterations, solver.function_tolerance = 30, 1e-4
    solver.num_threads = thread_count()
    return options
