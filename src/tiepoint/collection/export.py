"""A matched collection in the files of COLMAP and hloc, which count in the pixels as stored."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pycolmap

from tiepoint.collection.keypoints import Keypoints
from tiepoint.core.atomic import atomic_path
from tiepoint.core.transforms import TO_CORNER, transform
from tiepoint.io.exif import stored_size, to_stored

CAMERAS = ("auto", "one", "each")
USUAL_FOCAL = 1.2  # of the longer side, as COLMAP assumes
CSV_COLUMNS = ("image0", "image1", "ok", "tie_points", "confidence", "case", "search", "reason")


def to_colmap(facts: dict[str, Any]) -> np.ndarray:
    """The 3×3 map from a photo's upright pixels to COLMAP's coordinates."""
    return TO_CORNER @ to_stored(facts["size"], facts["orientation"])


def colmap_camera(facts: dict[str, Any]) -> Any:
    """What EXIF implies, or else the usual guess."""
    width, height = stored_size(facts["size"], facts["orientation"])
    focal = facts["focal"] or USUAL_FOCAL * max(width, height)
    return pycolmap.Camera(
        model="SIMPLE_RADIAL",
        width=width,
        height=height,
        params=[focal, width / 2, height / 2, 0],
        has_prior_focal_length=bool(facts["focal"]),
    )


@contextmanager
def _written(path: Path) -> Iterator[Path]:
    """`atomic_path`, for libraries that report a full disk in errors of their own."""
    with atomic_path(path) as partial:
        try:
            yield partial
        except RuntimeError as error:
            raise OSError(" ".join(str(error).split())) from error
        finally:
            for suffix in ("-wal", "-shm", "-journal"):
                Path(f"{partial}{suffix}").unlink(missing_ok=True)
        # SQLite would replay an earlier file's journal into the new one.
        for suffix in ("-wal", "-shm", "-journal"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)


def write_database(
    path: Path,
    names: Sequence[str],
    facts: Sequence[dict],
    keypoints: Keypoints,
    records: Iterable[dict],
    cameras: str,
) -> None:
    """`records` are the stored verdicts of `keypoints.pairs`. Image i gets the id i + 1."""
    maps = [to_colmap(photo) for photo in facts]
    with _written(path) as partial, pycolmap.Database.open(partial) as database:
        sensors: dict[Any, tuple[Any, int]] = {}
        for i, (name, photo) in enumerate(zip(names, facts, strict=True)):
            camera = colmap_camera(photo)
            # Without EXIF, nothing says that two photos of one size had the same zoom.
            kind = (
                ""
                if cameras == "one"
                else (photo["maker"], photo["focal"])
                if cameras == "auto" and photo["focal"]
                else i
            )
            if (key := (kind, camera.width, camera.height)) not in sensors:
                camera.camera_id = database.write_camera(camera)
                rig = pycolmap.Rig()
                rig.add_ref_sensor(camera.sensor_id)
                sensors[key] = camera.camera_id, database.write_rig(rig)
            image = pycolmap.Image(name=name, camera_id=sensors[key][0], image_id=i + 1)
            database.write_image(image, use_image_id=True)
            frame = pycolmap.Frame(rig_id=sensors[key][1])
            frame.add_data_id(image.data_id)
            database.write_frame(frame)
            database.write_keypoints(i + 1, transform(maps[i], keypoints.of(i)).astype(np.float32))
        for pair, ((i, j), record) in enumerate(
            zip(keypoints.pairs.tolist(), records, strict=True)
        ):
            matches = keypoints.matches(pair)[0].astype(np.uint32)
            geometry = pycolmap.TwoViewGeometry(inlier_matches=matches)
            kinds = pycolmap.TwoViewGeometryConfiguration
            if record["F"] is not None:
                geometry.config = kinds.UNCALIBRATED
                geometry.F = np.linalg.inv(maps[j]).T @ record["F"] @ np.linalg.inv(maps[i])
            else:
                geometry.config = kinds.PLANAR_OR_PANORAMIC
                geometry.H = maps[j] @ record["H"] @ np.linalg.inv(maps[i])
            database.write_matches(i + 1, j + 1, matches)
            database.write_two_view_geometry(i + 1, j + 1, geometry)


def hloc_name(name: str) -> str:
    """As hloc spells an image within the name of a pair."""
    return name.replace("/", "-")


def write_hloc(
    folder: Path, names: Sequence[str], facts: Sequence[dict], keypoints: Keypoints
) -> None:
    """features.h5, matches.h5, and the matched pairs in pairs.txt."""
    with (
        _written(folder / "features.h5") as partial,
        partial.open("w+b") as raw,
        h5py.File(raw, "w") as file,
    ):
        for i, (name, photo) in enumerate(zip(names, facts, strict=True)):
            stored = transform(to_stored(photo["size"], photo["orientation"]), keypoints.of(i))
            file[f"{name}/keypoints"] = stored.astype(np.float32)
            file[f"{name}/keypoints"].attrs["uncertainty"] = keypoints.scales[i] / 2
            file[f"{name}/image_size"] = stored_size(photo["size"], photo["orientation"])
    with (
        _written(folder / "matches.h5") as partial,
        partial.open("w+b") as raw,
        h5py.File(raw, "w") as file,
    ):
        for pair, (i, j) in enumerate(keypoints.pairs):
            (matches, scores), count = keypoints.matches(pair), len(keypoints.of(i))
            partners, strengths = np.full(count, -1, np.int32), np.zeros(count, np.float16)
            partners[matches[:, 0]], strengths[matches[:, 0]] = matches[:, 1], scores
            group = file.create_group(f"{hloc_name(names[i])}/{hloc_name(names[j])}")
            group["matches0"], group["matching_scores0"] = partners, strengths
    with atomic_path(folder / "pairs.txt") as partial, partial.open("w", encoding="utf-8") as text:
        text.writelines(f"{names[i]} {names[j]}\n" for i, j in keypoints.pairs)
