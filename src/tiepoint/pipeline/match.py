"""The public calls on one pair."""

from collections.abc import Callable
from typing import Unpack

from tiepoint.core.errors import InputError, check_choice
from tiepoint.core.image import CameraLike, ImageLike
from tiepoint.core.options import FilePath, Options, SearchOptions, takes_options
from tiepoint.core.result import Result
from tiepoint.core.threads import parallel_map
from tiepoint.dense.field import check_size
from tiepoint.geometry.estimate import MODELS
from tiepoint.io.cameras import read_camera
from tiepoint.io.clouds import write_cloud
from tiepoint.io.images import read_image, with_mask
from tiepoint.matchers.methods import net
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.densify import densify
from tiepoint.pipeline.flow import with_flow
from tiepoint.pipeline.plan import plan_search
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.pipeline.views import first_view


@takes_options
def match(
    image0: ImageLike | Prepared,
    image1: ImageLike | Prepared,
    *,
    model: str = "auto",
    camera0: CameraLike | None = None,
    camera1: CameraLike | None = None,
    mask0: ImageLike | None = None,
    mask1: ImageLike | None = None,
    band0: int | None = None,
    band1: int | None = None,
    page0: int | None = None,
    page1: int | None = None,
    dense: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find tie points between two images, and the geometry that relates them.

    Args:
        image0, image1: Paths, PIL images, H×W or H×W×C arrays (RGB, any numeric dtype), or what
            `extract` returns.
        model: auto, similarity, affine, homography, fundamental or essential. `essential` takes a
            missing camera from EXIF.
        camera0, camera1: A `Camera`, a 3×3 matrix, a file, "fx,fy,cx,cy[,distortion]" or "exif".
        mask0, mask1: Images of the upright size; zero means "ignore".
        band0, band1, page0, page1: The one band, and the page or frame, to use, counted from 1.
        dense: Also find a `flow` and a `certainty` for every pixel, and with a pose a `depth_map`.
        progress: Called with the share of the dense matching that is done.
        preset: fast, default or best: how long to go on trying.
        method: In place of the preset's matchers: a name that `tiepoint methods` lists, a file of
            matches or a callable; or several, joined by "+" or in a list. A callable takes two
            (H, W) uint8 views and returns (points0, points1[, scores]) in their pixels.
        filter: none, ratio, adalam or learned. By default, the last two together.
        ensemble: How several methods are combined: pool, agree, average, weighted or variance.
        augment: Maps under which to match too, each as one more member, such as "flip,turn:30".
        weights: A folder written by `tiepoint train`, or one with a pretrained method's files.
        device: Where the networks run: cpu, cuda or cuda:N.
        min_confidence: The least `confidence` that counts as a match.
        max_points: How many tie points are wanted. Those beyond the search's own are grown from
            them by patch alignment. By default, the search's own: some hundreds.
        prior: A rough 3×3 map from image 0 to image 1, which the search starts from.
        max_shift: How many pixels of image 1 a tie point may lie from where the prior, or else the
            identity, puts it.
        seed: Of the random sampling. The same input and seed give the same result.

    Returns:
        A `Result`. No match is a result whose `ok` is false, not an exception.

    Raises:
        InputError: For a file, array or option that cannot be used.
    """
    check_choice("model", model, MODELS)
    plan = plan_search(**options)

    first, second = prepare_pair((image0, mask0, band0, page0), (image1, mask1, band1, page1))
    for image in (first, second) if dense else ():
        check_size(image.size)
    cameras = []
    for side, (given, image) in enumerate(((camera0, first), (camera1, second))):
        given = "exif" if given is None and model == "essential" else given
        try:
            cameras.append(None if given is None else read_camera(given, image.image))
        except InputError as error:
            raise InputError(f"camera{side}: {error}") from error

    alignment = plan.search(first, second, model, cameras[0], cameras[1])
    result = conclude(densify(alignment, plan.options["max_points"]))
    return with_flow(result, alignment, progress) if dense and result.ok else result


@takes_options
def extract(
    image: ImageLike,
    *,
    mask: ImageLike | None = None,
    band: int | None = None,
    page: int | None = None,
    **options: Unpack[SearchOptions],
) -> Prepared:
    """Read an image and compute its features once, for use in many calls of `match`.

    The options are those of `match`. The result is the same as with the image itself.
    """
    plan, prepared = plan_search(**options), _prepared(image, mask, band, page)
    matchers = [member.matcher for member in plan.members] or [net(plan.weights)]
    for matcher in filter(None, (m for own in matchers for m in (own, own.view_selector))):
        if (spec := first_view(prepared, matcher)).renderable:
            spec.describe(matcher)
    return prepared


def save_cloud(path: FilePath, result: Result, image0: ImageLike | Prepared) -> None:
    """Write a result's `depth_map`, or else its `depth`, to a .ply file.

    The points take the colours of `image0`, the pair's first.
    """
    write_cloud(path, result, image0.image if isinstance(image0, Prepared) else read_image(image0))


def prepare_pair(first: tuple, second: tuple) -> list[Prepared]:
    """Read two images side by side, each given as (image, mask, band, page)."""
    return parallel_map(lambda given: _prepared(*given), [first, second])


def _prepared(
    source: ImageLike | Prepared, mask: ImageLike | None, band: int | None, page: int | None
) -> Prepared:
    if not isinstance(source, Prepared):
        return prepare(read_image(source, mask, band, page))
    if band is not None or page is not None:
        raise InputError("the band and page of an extracted image are chosen in `extract`")
    return source if mask is None else prepare(with_mask(source.image, mask))
