"""The winning alignment's last steps: whether its cameras are the true ones, whether its scene is
rigid, and its handedness."""

from dataclasses import replace

from tiepoint.geometry.cameras import contradicts, misfit
from tiepoint.geometry.models import Essential, Fundamental, Planar
from tiepoint.geometry.ordering import coherence
from tiepoint.geometry.verdict import judge
from tiepoint.pipeline.alignment import Alignment, estimated, trusted
from tiepoint.pipeline.evidence import MAX_COHERENT, probe

MIN_RELATED = 0.5
RIGID_SHARE = 0.8  # of the reliable matches: an F that fits so many is of a rigid scene
# Without a geometry to check them, tie points must be many, move with their neighbours, keep their
# order, and align most of the overlap. Repeats and false twins fail one of these.
DEFORMED_MATCHES, DEFORMED_SMOOTH, DEFORMED_HANDED, DEFORMED_AGREEMENT = 200, 0.75, 0.98, 0.55


def choose(alignment: Alignment) -> Alignment:
    """The alignment as callers get it: in their own images, and without a pose if the tie points
    contradict the cameras."""
    if alignment.verdict.related >= MIN_RELATED and _contradicts_cameras(alignment):
        context = alignment.context
        problem = replace(context.problem, model="fundamental")
        free = estimated(replace(alignment, context=replace(context, problem=problem)))
        alignment = replace(free, cameras_contradicted=True)
    return unflipped(alignment if alignment.accepted else _as_deformed(alignment))


def _as_deformed(alignment: Alignment) -> Alignment:
    """Judged by its tie points alone, if no F suits them although they hang together."""
    context, geometry = alignment.context, alignment.geometry
    points = alignment.matches[trusted(alignment.matches)]
    free = geometry and isinstance(geometry.fit.model, Fundamental)
    if not (geometry and free and context.problem.model == "auto"):
        return alignment
    if alignment.fits(points).sum() >= RIGID_SHARE * len(points):
        return alignment
    smooth, handed = coherence(points[:: 1 + len(points) // MAX_COHERENT])
    if len(points) < DEFORMED_MATCHES or smooth < DEFORMED_SMOOTH or handed < DEFORMED_HANDED:
        return alignment
    agreement, nearby = probe(context, None, points)
    if agreement < DEFORMED_AGREEMENT:
        return alignment
    pool = alignment.pool
    share = float(trusted(pool) @ pool.reliabilities / (pool.reliabilities.sum() + 1))
    evidence = replace(alignment.verdict.evidence, agreement=agreement, nearby=nearby, share=share)
    verdict = judge(evidence, context.weights)
    return replace(
        alignment,
        geometry=replace(geometry, case="deformed"),
        verdict=replace(verdict, confidence=verdict.related),
    )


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
