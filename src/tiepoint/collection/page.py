"""One self-contained HTML page of a model: its cameras, points, match graph and weak images."""

import base64
import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pycolmap

from tiepoint.collection.graph import Graph
from tiepoint.collection.photos import colmap_name
from tiepoint.io.exif import to_stored

MAX_POINTS = 200_000  # that the page draws
FEW_POINTS = 0.15  # of the median image's


def write_page(
    path: Path, model: pycolmap.Reconstruction, graph: Graph, facts: dict[str, object]
) -> None:
    """`facts` are the fields of the run's summary."""
    numbers = sorted(model.point3D_ids())
    points = [model.points3D[n] for n in numbers[:: 1 + len(numbers) // MAX_POINTS]]
    places = np.array([point.xyz for point in points])
    middle = np.median(places, axis=0)
    posed = {i - 1: model.images[i] for i in model.reg_image_ids()}
    usual = np.median([image.num_points3D for image in posed.values()])
    partners = np.bincount(graph.pairs[graph.matched].ravel(), minlength=len(graph.photos))
    images, ups = [], []
    for i, (photo, known) in enumerate(zip(graph.photos, graph.facts, strict=True)):
        row = {"name": colmap_name(photo.name), "partners": int(partners[i]), "points": 0}
        if image := posed.get(i):
            camera, pose = model.cameras[image.camera_id], image.cam_from_world().inverse()
            half = np.array([camera.width, camera.height]) / 2 / camera.mean_focal_length()
            corners = np.column_stack([half * [[-1, -1], [1, -1], [1, 1], [-1, 1]], np.ones(4)])
            row["points"], row["centre"] = image.num_points3D, (pose.translation - middle).tolist()
            row["corners"] = (pose.rotation * corners).round(4).tolist()
            down = to_stored(known["size"], known["orientation"])[:2, 1]
            ups.append(pose.rotation * np.append(-down, 0))
        row["weak"] = (
            ("matches no other image" if not partners[i] else "is not in this model")
            if image is None
            else "sees few points"
            if image.num_points3D < FEW_POINTS * usual
            else "has only one partner"
            if partners[i] < min(2, len(posed) - 1)
            else ""
        )
        images.append(row)
    data = {
        "summary": facts,
        "images": images,
        "pairs": np.column_stack([graph.pairs, graph.counts])[graph.matched].tolist(),
        "up": [0, 0, 1] if facts["georeference"] else np.mean(ups, axis=0).tolist(),
        "radius": float(np.quantile(np.linalg.norm(places - middle, axis=1), 0.9)),
        "places": base64.b64encode((places - middle).astype("<f4").tobytes()).decode(),
        "colours": base64.b64encode(np.array([p.color for p in points]).tobytes()).decode(),
    }
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    # Escaped, so that no name can end the script.
    path.write_text(page.replace("{data}", json.dumps(data).replace("<", "\\u003c")), "utf-8")
