"""What holds for any input, and for any number of callers."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scenes import about_centre, grey, transfer_error, warped

import tiepoint

SMALL = grey("astronaut")[:200, 128:368]
MOVED = warped(SMALL, about_centre(SMALL, 30, 1.2))
DTYPES = [
    "bool",
    "u1",
    "i1",
    "<u2",
    ">u2",
    "i4",
    "u8",
    ">i8",
    "f2",
    "f4",
    ">f8",
    "g",
    "c8",
    "U1",
    "O",
]


@pytest.mark.parametrize("seed", range(6))
def test_swapping_the_images_inverts_the_homography(seed):
    rng = np.random.default_rng(seed)
    H = about_centre(SMALL, rng.uniform(0, 360), 1.6 ** rng.uniform(-1, 1), rng.uniform(-20, 20, 2))
    H[2, :2] = rng.normal(0, 2e-4, 2)
    other = warped(SMALL, H)
    there, back = (
        tiepoint.match(*pair, model="homography") for pair in ((SMALL, other), (other, SMALL))
    )
    assert transfer_error(there, np.linalg.inv(back.H)) < 0.3


def any_array(rng):
    sides = rng.choice([0, 1, 2, 3, 7, 16, 17, 33, 64, 90], 2)
    values = [SMALL[: sides[0], : sides[1]], rng.integers(256, size=sides), np.full(sides, 7)][
        rng.integers(3)
    ]
    if rng.random() < 0.5:
        values = np.repeat(values[..., None], rng.choice([0, 1, 2, 3, 4, 9]), axis=2)
    values = values.astype(rng.choice(DTYPES))
    if values.dtype.kind == "f" and values.size:
        extreme = np.finfo(values.dtype).max
        values.flat[rng.integers(values.size, size=3)] = rng.choice(
            [np.nan, np.inf, -np.inf, extreme, -extreme], 3
        )
    layouts = [
        values,
        np.asfortranarray(values),
        values[::-1, ::-2],
        values.swapaxes(0, 1),
        np.broadcast_to(values[:1], values.shape),
        values[None],
    ]
    return layouts[rng.integers(len(layouts))]


@pytest.mark.parametrize("seed", range(12))
def test_any_array_gives_a_result_or_an_input_error(seed):
    rng = np.random.default_rng(seed)
    method = [None, None, "spot", "sift", "orb+net", "sift-top-bottom@2"][seed % 6]
    outcomes = set()
    for _ in range(15):
        first = any_array(rng)
        try:
            result = tiepoint.match(
                first, first if rng.random() < 0.5 else any_array(rng), method=method, preset="fast"
            )
        except tiepoint.InputError as error:
            outcomes.add(bool(str(error)))
        else:
            outcomes.add(
                bool(result.reason)
                and result.points0.shape == (len(result.scores), 2)
                and bool(result.to_json())
            )
    assert outcomes == {True}


@pytest.mark.parametrize("method", ["net", "spot"])
def test_threads_that_share_an_image_agree(method):
    expected, shared = (
        tiepoint.match(SMALL, MOVED, method=method, preset="fast"),
        tiepoint.extract(SMALL),
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(
                lambda _: tiepoint.match(shared, MOVED, method=method, preset="fast"), range(6)
            )
        )
    assert {result.to_json() for result in results} == {expected.to_json()}


@pytest.mark.parametrize(
    "start", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
)
def test_other_processes_agree(start):
    call = partial(tiepoint.match, SMALL, method="net+spot+sift", preset="fast")
    expected = call(MOVED)  # first, so that every pool and session is there to be forked
    with multiprocessing.get_context(start).Pool(1) as pool:
        assert pool.apply_async(call, [MOVED]).get(120).to_json() == expected.to_json()
