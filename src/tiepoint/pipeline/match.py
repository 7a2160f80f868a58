"""The two public calls: `match` and `extract`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tiepoint.core.errors import InputError, check_choice, check_count
from tiepoint.core.result import Result
from tiepoint.core.threads import parallel_map
from tiepoint.features.runtime import SHIPPED_WEIGHTS
from tiepoint.filters import FILTERS
from tiepoint.geometry.estimate import MODELS, Problem
from tiepoint.io.cameras import read_camera
from tiepoint.io.images import read_image, with_mask
from tiepoint.matchers.registry import resolve
from tiepoint.pipeline.attempts import first_shot
from tiepoint.pipeline.conclude import conclude
from tiepoint.pipeline.prepare import Prepared, prepare
from tiepoint.pipeline.presets import PRESETS, Preset
from tiepoint.pipeline.search import Search


def match(
    image0: Any,
    image1: Any,
    *,
    model: str = "auto",
    camera0: Any = None,
    camera1: Any = None,
    mask0: Any = None,
    mask1: Any = None,
    band0: int | None = None,
    band1: int | None = None,
    page0: int | None = None,
    page1: int | None = None,
    preset: str = "default",
    method: Any = None,
    filter: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    seed: int = 0,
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
        preset: fast, default or best: how long to go on trying.
        method: net, sift, rootsift, orb, names joined by "+", a callable or a list of these, in
            place of the preset's matchers. A callable takes two (H, W) uint8 views and returns
            (points0, points1) or (points0, points1, scores) in their pixels.
        filter: none, ratio, adalam or learned. By default, the last two together.
        weights: A folder written by `tiepoint train`.
        seed: Of the random sampling. The same input and seed give the same result.

    Returns:
        A `Result`. No match is a result whose `ok` is false, not an exception.

    Raises:
        InputError: For a file, array or option that cannot be used.
    """
    check_choice("model", model, MODELS)
    plan = plan_search(preset, method, filter, weights)
    seed = check_count("seed", seed)

    first, second = prepare_pair((image0, mask0, band0, page0), (image1, mask1, band1, page1))
    cameras = []
    for side, (given, image) in enumerate(((camera0, first), (camera1, second))):
        given = "exif" if given is None and model == "essential" else given
        try:
            cameras.append(None if given is None else read_camera(given, image.image))
        except InputError as error:
            raise InputError(f"camera{side}: {error}") from error

    problem = Problem(model, first.size, second.size, cameras[0], cameras[1], seed)
    *_, search = plan(first, second, problem)
    return conclude(search)


def plan_search(
    preset: str | Preset = "default",
    method: Any = None,
    filter: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Callable[[Prepared, Prepared, Problem], Iterator[Search]]:
    """Check these options of `match`. The result searches a pair, yielding after each attempt."""
    plan = (
        preset if isinstance(preset, Preset) else PRESETS[check_choice("preset", preset, PRESETS)]
    )
    keep = FILTERS[check_choice("filter", "auto" if filter is None else filter, FILTERS)]
    folder = SHIPPED_WEIGHTS if weights is None else Path(weights)
    chosen = None if method is None else resolve(method, folder)
    matchers = {name: chosen or resolve(name, folder) for _, name in plan.steps}

    def run(first: Prepared, second: Prepared, problem: Problem) -> Iterator[Search]:
        search = Search(first, second, problem, keep)
        return (search for _ in plan.run(search, matchers))

    return run


def extract(
    image: Any,
    *,
    mask: Any = None,
    band: int | None = None,
    page: int | None = None,
    method: Any = None,
    weights: str | os.PathLike[str] | None = None,
) -> Prepared:
    """Read an image and compute its features once, for use in many calls of `match`.

    The options are those of `match`. The result is the same as with the image itself.
    """
    matchers = resolve(
        "net" if method is None else method, SHIPPED_WEIGHTS if weights is None else Path(weights)
    )
    prepared = _prepared(image, mask, band, page)
    for matcher in matchers:
        if (shot := first_shot(prepared, matcher)).renderable:
            shot.describe(matcher)
    return prepared


def prepare_pair(first: tuple, second: tuple) -> list[Prepared]:
    """Read two images side by side, each given as (image, mask, band, page)."""
    return parallel_map(lambda given: _prepared(*given), [first, second])


def _prepared(source: Any, mask: Any, band: int | None, page: int | None) -> Prepared:
    if not isinstance(source, Prepared):
        return prepare(read_image(source, mask, band, page))
    if band is not None or page is not None:
        raise InputError("the band and page of an extracted image are chosen in `extract`")
    return source if mask is None else prepare(with_mask(source.image, mask))
