"""The output folder: which of its files are ours, and replacing them safely."""

import csv
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pycolmap

from tiepoint.collection.export import CSV_COLUMNS
from tiepoint.core.atomic import atomic_path, make_folder
from tiepoint.core.digests import digest, file_digest
from tiepoint.core.errors import InputError
from tiepoint.core.locks import locked
from tiepoint.io.colmap import read_model

MANIFEST, FORMAT_VERSION = ".tiepoint.json", 1
OUTPUTS = ("database.db", "features.h5", "matches.h5", "pairs.txt", "pairs.csv", "summary.json")
PRODUCTS = ("points.ply", "trajectory.txt", "transforms.json", "model.html")  # of sparse/0
_JOURNALS = ("-wal", "-shm", "-journal")


class Folder:
    """`files` has the digests that each file of ours may have; `run`, what the last run left for
    the next. New files are made in `staged`, and `scratch` is for those that are not kept."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.scratch, self.staged = path, scratch, scratch / "staged"
        self.staged.mkdir()
        self.files: dict[str, list[str]] = {}
        self.run: dict[str, Any] = {}
        if not (manifest := path / MANIFEST).exists():
            self.files = {name: [_digest(path / name)] for name in self._unlisted()}
            return
        try:
            stored = json.loads(manifest.read_bytes())
            version, self.files, self.run = (stored[k] for k in ("format_version", "files", "run"))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{manifest} is damaged: delete it") from error
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}: upgrade Tiepoint to use it")

    def _unlisted(self) -> Iterator[str]:
        """Our files in a folder without a manifest, as 0.1.0 and 0.2.0 left it: those that agree
        with our summary."""
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
            names = sorted(name for group in summary["components"] for name in group)
            matched, tried = summary["matched"], summary["pairs"]
        except OSError, ValueError, KeyError, TypeError:
            return

        def agrees(name: str) -> bool:
            if name == "database.db":
                facts = self._database_facts()
                return (sorted(facts["names"]), facts["descriptors"]) == (names, 0)
            if name.endswith(".h5"):
                with (self.path / name).open("rb") as raw, h5py.File(raw) as file:
                    if name == "matches.h5":
                        return matched <= sum(map(len, file.values())) <= tried
                    return all(set(file[n]) == {"keypoints", "image_size"} for n in names)
            with (self.path / name).open(encoding="utf-8-sig", newline="") as text:
                if name == "pairs.csv":
                    rows = list(csv.reader(text))
                    return (rows[:1], len(rows)) == ([list(CSV_COLUMNS)], tried + 1)
                return name == "summary.json" or len(text.readlines()) == matched

        for name in OUTPUTS:
            try:
                if agrees(name):
                    yield name
            except OSError, ValueError, KeyError, RuntimeError, csv.Error:
                continue

    def _database_facts(self, path: Path | None = None) -> dict[str, Any]:
        """What a person could have changed in a database. Merely opening one may write to it, so
        the published one is read from a copy."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as spare:
            path = path or Path(shutil.copyfile(self.path / "database.db", Path(spare, "copy.db")))
            with pycolmap.Database.open(path) as database:
                return {
                    "names": [image.name for image in database.read_all_images()],
                    "cameras": [camera.params.tolist() for camera in database.read_all_cameras()],
                    "descriptors": database.num_descriptors(),
                    "counts": [database.num_keypoints(), database.num_inlier_matches()],
                    "priors": [str(prior.position) for prior in database.read_all_pose_priors()],
                }

    def owns(self, name: str) -> bool:
        """Whether a file is there, and is as we left it."""
        if name not in self.files or not os.path.lexists(path := self.path / name):
            return False
        if ("/" in name and path.is_symlink()) or _digest(path) in self.files[name]:
            return True
        try:
            return name == "database.db" and digest(self._database_facts()) in self.files[name]
        except RuntimeError, ValueError:
            return False

    def check(self, names: Iterable[str]) -> None:
        """Refuse if writing these files would destroy anyone else's."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.owns(name):
                raise InputError(
                    f"{self.path / name} is not from Tiepoint, or has been edited, and would be"
                    " overwritten: move it, or choose another folder"
                )

    def waiting(self) -> dict[str, Path]:
        """The staged files, by their names in the folder."""
        paths = [path for path in self.staged.rglob("*") if not path.is_dir()]
        return {path.relative_to(self.staged).as_posix(): path for path in paths}

    def publish(self, renewed: Sequence[str] = ()) -> None:
        """Move the staged files into place. Older files of ours in the folders `renewed` go."""
        self.check(new := self.waiting())
        digests: dict[str, list[str]] = {name: [] for name in new}
        if "database.db" in new:
            digests["database.db"].append(digest(self._database_facts(new["database.db"])))
        for name, path in new.items():
            if "/" not in name:  # the rest are links to photos, or copies of them
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            digests[name].append(_digest(path))
        # A kill from here on may leave either version.
        self._save({name: self.files.get(name, []) + digests[name] for name in new})
        for name, path in new.items():
            make_folder((self.path / name).parent)
            if name == "database.db":  # SQLite would replay an earlier file's journal into it
                for suffix in _JOURNALS:
                    (self.path / f"{name}{suffix}").unlink(missing_ok=True)
            path.replace(self.path / name)
            path.unlink(missing_ok=True)  # it stays if both were links to one file
        for name in [n for n in self.files if n not in new and n.partition("/")[0] in renewed]:
            if ".." not in Path(name).parts and self.owns(name):
                (self.path / name).unlink()
            del self.files[name]
        self._save(digests)

    def _save(self, digests: dict[str, list[str]]) -> None:
        self.files |= digests
        stored = {"format_version": FORMAT_VERSION, "files": self.files, "run": self.run}
        with atomic_path(self.path / MANIFEST) as partial:
            partial.write_text(json.dumps(stored))

    def fitting_model(self) -> pycolmap.Reconstruction | None:
        """The first model in `sparse`, if all there are models of the staged database's images."""
        try:
            folders = sorted({path.parent for path in self.path.glob("sparse/**/images.*")})
            models = [read_model(folder) for folder in folders]
        except InputError:
            return None
        with pycolmap.Database.open(self.staged / "database.db") as database:
            fit = all(_fits(m, image, database) for m in models for image in m.images.values())
        return models[0] if models and fit else None

    def set_model_aside(self) -> str | None:
        """Rename any `sparse`, which may have been worked on since, and move what was made from it
        in there. Returns its new name."""
        if not (sparse := self.path / "sparse").is_dir() or not any(sparse.iterdir()):
            return None
        spare = next(p for n in count(1) if not os.path.lexists(p := self.path / f"sparse.{n}"))
        for name in filter(self.owns, PRODUCTS):
            if not os.path.lexists(sparse / name):
                shutil.move(self.path / name, sparse / name)
        return sparse.rename(spare).name


def _fits(
    model: pycolmap.Reconstruction, image: pycolmap.Image, database: pycolmap.Database
) -> bool:
    """Whether COLMAP could go on with this image of a model."""
    if not database.exists_image(image.image_id):
        return False
    stored, points = database.read_image(image.image_id), database.read_keypoints(image.image_id)
    ours = stored.name, stored.camera_id, database.read_camera(stored.camera_id).model, len(points)
    if ours != (
        image.name,
        image.camera_id,
        model.cameras[image.camera_id].model,
        image.num_points2D(),
    ):
        return False
    sample = range(0, len(points), 1 + len(points) // 100)
    return all(np.abs(image.point2D(i).xy - points[i, :2]).max() < 0.01 for i in sample)


def _digest(path: Path) -> str:
    return file_digest(path) if path.is_file() else ""


@contextmanager
def claimed(out: Path, names: Sequence[str]) -> Iterator[Folder]:
    """The output folder, for this run alone, which will write the files `names`."""
    with locked(out):
        for leftover in out.glob(".partial-*"):
            if leftover.is_dir() and not leftover.is_symlink():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            folder = Folder(out, Path(scratch))
            folder.check(names)
            yield folder
