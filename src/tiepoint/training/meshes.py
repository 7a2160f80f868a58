"""Triangle meshes to furnish rendered scenes: Sweet Home 3D's libraries, and plain shapes."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

MAX_MODEL_BYTES = 300_000  # larger models take longer to draw than they are worth


@dataclass(frozen=True, eq=False)
class Part:
    """`vertices` (N, 9) float32: position, normal, texture coordinates and grey level.
    `faces` (M, 3) int32. `texture` is uint8 grey."""

    vertices: np.ndarray
    faces: np.ndarray
    texture: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """Parts that fill x and z in ±0.5 and y, which is up, in 0-1; and its true `size` in metres."""

    parts: list[Part]
    size: np.ndarray
    category: str = ""


def _part(mesh: trimesh.Trimesh) -> Part:
    material = getattr(mesh.visual, "material", None)
    image, uv = getattr(material, "image", None), getattr(mesh.visual, "uv", None)
    textured = image is not None and uv is not None and min(image.size) > 4
    grey = 1 if textured or material is None else np.mean(material.main_color[:3]) / 255
    count = len(mesh.vertices)
    columns: list = [mesh.vertices, mesh.vertex_normals, uv if textured else np.zeros((count, 2))]
    return Part(
        np.column_stack([*columns, np.full(count, grey)]).astype(np.float32),
        np.asarray(mesh.faces, np.int32),
        np.asarray(image.convert("L"))[::-1].copy() if image and textured else None,
    )


def _model(meshes: list[trimesh.Trimesh], size: np.ndarray, category: str = "") -> Model:
    parts = [_part(mesh) for mesh in meshes]
    positions = np.vstack([part.vertices[:, :3] for part in parts])
    low, extent = positions.min(0), np.ptp(positions, axis=0) + 1e-6
    for part in parts:
        part.vertices[:, :3] = (part.vertices[:, :3] - low) / extent - [0.5, 0, 0.5]
        part.vertices[:, 3:6] *= extent / extent.max()
    return Model(parts, size, category)


def box() -> Model:
    """A cube with flat faces."""
    mesh = trimesh.creation.box()
    mesh.unmerge_vertices()
    return _model([mesh], np.ones(3))


def sculpture(rng: np.random.Generator) -> Model:
    """A smooth lump with folds, ridges and knobs, such as a carving or a stone."""
    mesh = trimesh.creation.icosphere(5)
    points = np.array(mesh.vertices)
    radius = np.ones(len(points))
    for frequency in (1.5, 3, 6, 12, 24):
        waves = rng.normal(0, frequency, (3, 8))
        field = np.sin(points @ waves + rng.uniform(0, 7, 8)).sum(1) / 2
        field = [field, np.abs(field), -np.abs(field), np.tanh(3 * field)][rng.integers(4)]
        where = np.sin(points @ rng.normal(0, 2, 3) + rng.uniform(0, 7)) / 2 + 0.6
        radius += field * where * rng.uniform(0.05, 0.35) / frequency
    lump = trimesh.Trimesh(points * np.maximum(radius, 0.2)[:, None], mesh.faces, process=False)
    return _model([lump], rng.uniform(0.5, 1, 3))


def shrub(rng: np.random.Generator) -> Model:
    """Clumps of leaves, with gaps between them."""
    count, width = int(rng.integers(300, 2500)), rng.uniform(0.03, 0.12)
    clumps = rng.normal(0, 0.5, (int(rng.integers(3, 14)), 3))
    middles = clumps[rng.integers(len(clumps), size=count)] + rng.normal(0, 0.2, (count, 3))
    tips = middles[:, None] + rng.normal(0, width, (count, 3, 3))
    faces = np.arange(3 * count).reshape(-1, 3)
    model = _model([trimesh.Trimesh(tips.reshape(-1, 3), faces, process=False)], np.ones(3))
    model.parts[0].vertices[:, 8] = rng.uniform(0.3, 1, count).repeat(3)
    return model


def read_furniture(folder: Path) -> Iterator[Model]:
    """The lighter models of the .sh3f libraries in a folder."""
    for path in sorted(folder.glob("*.sh3f")):
        with zipfile.ZipFile(path) as library:
            catalogue = library.read("PluginFurnitureCatalog.properties").decode("latin-1")
            entries: dict[str, dict[str, str]] = {}
            for key, number, value in re.findall(r"^(\w+)#(\d+)=(.*?)\s*$", catalogue, re.M):
                entries.setdefault(number, {})[key] = value
            for entry in entries.values():
                name = entry["model"].lstrip("/")
                if name.endswith(".obj") and library.getinfo(name).file_size < MAX_MODEL_BYTES:
                    yield _read_model(library, name, entry)


def _read_model(library: zipfile.ZipFile, name: str, entry: dict[str, str]) -> Model:
    home = posixpath.dirname(name) + "/"
    beside = {n.removeprefix(home): library.read(n) for n in library.namelist() if home in n}
    scene = trimesh.load_scene(
        io.StringIO(library.read(name).decode("latin-1")), "obj", resolver=beside, process=False
    )
    rotation = np.eye(4)
    rotation[:3, :3].flat = entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split()
    meshes = [
        mesh.apply_transform(rotation)
        for mesh in scene.geometry.values()
        if isinstance(mesh, trimesh.Trimesh)
    ]
    size = np.array([float(entry[side]) for side in ("width", "height", "depth")]) / 100
    return _model(meshes, size, entry["category"])
