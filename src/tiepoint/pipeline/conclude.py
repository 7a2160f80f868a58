"""From the chosen alignment to the result that users see."""

from dataclasses import replace
from typing import Any

import numpy as np

from tiepoint.core.result import Candidates, Result
from tiepoint.core.view import SIDE_MULTIPLE
from tiepoint.geometry.depth import find_depth
from tiepoint.geometry.estimate import MIN_MATCHES, PLANAR_MODELS, Geometry
from tiepoint.geometry.models import Essential, Planar
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.ensembles import found_by
from tiepoint.pipeline.views import standard_view

MISFIT_CAUSES = "were the images resized, or bent by a lens or a rolling shutter?"


def conclude(alignment: Alignment, triangulate: bool = True) -> Result:
    """The geometry and its inliers if the verdict accepts them, and the reason either way."""
    geometry = alignment.geometry if alignment.accepted else None
    context, matches = alignment.context, alignment.matches
    # How well the patches agree where they could be aligned; otherwise the matcher's own opinion.
    scores = np.where(matches.correlations > 0, matches.correlations, matches.scores / 2).clip(0, 1)
    inliers = alignment.reported & (geometry is not None)
    order = np.argsort(-scores, kind="stable")
    depth = None
    posed = geometry and geometry.direction_known and not isinstance(geometry.fit.model, Planar)
    if triangulate and geometry and posed and not (context.mirrored or alignment.deformed):
        problem, exif = context.problem, (context.first.image.camera, context.second.image.camera)
        points = matches[order[inliers[order]]]
        if alignment.cameras_contradicted:
            points, exif = problem.undistorted(points), (None, None)
            problem = replace(problem, camera0=None, camera1=None)
        depth = find_depth(geometry.fit, points, problem, exif)
    finders = (
        found_by(matches, list(alignment.members.values()))[order] if alignment.members else None
    )
    return Result(
        ok=geometry is not None,
        reason=_describe(geometry, alignment) if geometry else _refusal(alignment),
        confidence=alignment.verdict.confidence,
        candidates=Candidates(
            matches.points0[order], matches.points1[order], scores[order], inliers[order], finders
        ),
        members=tuple(alignment.members),
        depth=depth,
        mirrored=geometry is not None and context.mirrored,
        size0=context.first.size,
        size1=context.second.size,
        noise0=context.first.noise,
        noise1=context.second.noise,
        **(_matrices(geometry) if geometry else {}),
    )


def _matrices(geometry: Geometry) -> dict[str, Any]:
    if geometry.case == "deformed":
        return {"case": geometry.case}
    model = geometry.fit.model
    found = {
        "model": model.name if model.name != "rotation" else "homography",
        "case": geometry.case,
    }
    plane = model if isinstance(model, Planar) else geometry.plane
    matrices = {}
    if plane is not None:
        matrices["H"] = plane.matrix / (plane.matrix[2, 2] or 1)
    if isinstance(model, Essential) and not geometry.direction_known:
        return found | matrices | {"R": model.R}
    if not isinstance(model, Planar):
        matrices["F"] = model.matrix / np.linalg.norm(model.matrix)
    if isinstance(model, Essential):
        matrices |= {"E": model.core, "R": model.R, "t": model.t}
    elif geometry.plane is not None and geometry.plane.name == "rotation":
        matrices["R"] = geometry.plane.core
    return found | matrices


def _describe(geometry: Geometry, alignment: Alignment) -> str:
    problem = alignment.context.problem
    if alignment.deformed:
        return "the tie points hold, but no rigid scene explains them: it has bent or moved"
    if alignment.context.mirrored:
        return "one image is a mirror image, so no pose relates them"
    if alignment.cameras_contradicted:
        guessed = any(camera and camera.guessed for camera in (problem.camera0, problem.camera1))
        cause = "the focal length in EXIF" if guessed else "the cameras that were given"
        return f"the tie points contradict {cause}, so there is no pose: {MISFIT_CAUSES}"
    if not geometry.direction_known:
        return "the camera moved too little to tell in which direction, so F and t are undetermined"
    if geometry.case == "identical":
        return "identical viewpoints: nothing moved, so F and t are undetermined"
    if geometry.case == "rotation":
        return "rotation only: the camera turned without moving, so F and t are undetermined"
    if geometry.case == "general":
        return "a 3D scene from two viewpoints"
    if problem.model in PLANAR_MODELS:
        return "a planar map fits the tie points"
    if isinstance(geometry.fit.model, Essential):
        return "a planar scene, with one pose that puts it in front of both cameras"
    if problem.camera0 and problem.camera1 and problem.model != "fundamental":
        return "a planar scene that more than one pose explains, so the pose is undetermined"
    return "a planar scene, or rotation only: a homography fits, so F is undetermined"


def _refusal(alignment: Alignment) -> str:
    for side, image in enumerate(alignment.context.images):
        if image.image.valid is not None and not image.image.valid.any():
            return f"every pixel of image {side} is masked"
        if not standard_view(image).renderable:
            return (
                f"image {side} is too small or too narrow: it needs about {SIDE_MULTIPLE} px a side"
            )
        if np.ptp(image.uncleaned().pyramid[0].pixels) == 0:
            return f"image {side} is blank"
    evidence = alignment.verdict.evidence
    close = evidence.lead < 0.5 and evidence.contested > 0.1
    if evidence.support > MIN_MATCHES and (close or evidence.tied):
        return "the scene repeats: rival geometries explain the images about equally well"
    if alignment.verdict.related >= 0.5:
        return "the images seem to overlap, but the matches do not pin the geometry down"
    if alignment.overlay is not None:
        return "the images share only a small graphic, such as a logo, a timestamp or a frame"
    if evidence.support > MIN_MATCHES:
        return "the images agree in parts, as look-alikes or a shared logo do, but not as one scene"
    if alignment.geometry is None:
        return "too few points match"
    return "the matches agree no better than chance"
