"""From an accepted alignment to a flow for every pixel."""

from collections.abc import Callable
from dataclasses import replace

from tiepoint.core.result import Result
from tiepoint.dense.depth import depth_map
from tiepoint.dense.field import Field, check_size, dense_field
from tiepoint.dense.pair import Pair, Picture
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.prepare import Prepared


def flow_of(alignment: Alignment, progress: Callable[[float], None] | None = None) -> Field:
    """The dense field of an alignment with a geometry. `progress` is told the share done."""
    assert alignment.geometry is not None
    context = alignment.context
    for image in context.images:
        check_size(image.size)
    matches, inliers = alignment.matches, alignment.inliers
    with context.timed("dense"):
        pictures = picture_of(context.first), picture_of(context.second)
        pair = Pair.of(*pictures, context.weights, matches[inliers])
        report = progress or (lambda _: None)
        return dense_field(pair, matches, inliers, alignment.geometry, context.problem, report)


def with_flow(
    result: Result, alignment: Alignment, progress: Callable[[float], None] | None = None
) -> Result:
    """The `result` of an accepted alignment, with its flow, certainty and depth map."""
    field, problem = flow_of(alignment, progress), alignment.context.problem
    result = replace(result, flow=field.flow, certainty=field.certainty)
    if result.depth is None:
        return result
    return replace(result, depth_map=depth_map(field, result.depth, problem), lens0=problem.camera0)


def picture_of(image: Prepared) -> Picture:
    """A prepared image as dense matching reads it."""
    # Impulses and stripes have been removed from the grey pyramid alone.
    clean = image.image.pixels.ndim == 3 and image.noise.kind not in ("saltpepper", "stripes")
    colours = image.image.pixels if clean else None
    return Picture(image.pyramid, image.levels, image.noise_sigma, colours)
