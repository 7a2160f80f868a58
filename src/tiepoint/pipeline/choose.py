"""The winning alignment's last steps: whether its cameras are the true ones, and its handedness."""

from dataclasses import replace

from tiepoint.geometry.cameras import contradicts, misfit
from tiepoint.geometry.models import Essential, Planar
from tiepoint.pipeline.alignment import Alignment, estimated

MIN_RELATED = 0.5


def choose(alignment: Alignment) -> Alignment:
    """The alignment as callers get it: in their own images, and without a pose if the tie points
    contradict the cameras."""
    if alignment.verdict.related >= MIN_RELATED and _contradicts_cameras(alignment):
        context = alignment.context
        problem = replace(context.problem, model="fundamental")
        free = estimated(replace(alignment, context=replace(context, problem=problem)))
        alignment = replace(free, cameras_contradicted=True)
    return unflipped(alignment)


def _contradicts_cameras(alignment: Alignment) -> bool:
    geometry, problem = alignment.geometry, alignment.context.problem
    if geometry is None or not isinstance(pose := geometry.fit.model, Essential):
        return False
    return contradicts(misfit(pose, alignment.matches, problem), problem)


def unflipped(alignment: Alignment) -> Alignment:
    """An alignment of a flipped image, in the pixels of the caller's. Any other stays as it is."""
    context, geometry = alignment.context, alignment.geometry
    if not context.flipped:
        return alignment
    if geometry is not None:
        model, plane, flip = geometry.fit.model, geometry.plane, context.flip
        model = replace(model, left=(flip if isinstance(model, Planar) else flip.T) @ model.left)
        geometry = replace(
            geometry,
            fit=replace(geometry.fit, model=model),
            case="planar" if geometry.case == "identical" else geometry.case,
            plane=plane and replace(plane, left=flip @ plane.left),
            rivals=(),
        )
    pool, guided = (context.unflipped(own) for own in (alignment.pool, alignment.guided))
    return replace(
        alignment, context=context.flipping(), pool=pool, guided=guided, geometry=geometry
    )
