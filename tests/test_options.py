"""Each option of the search has its effect, in Python and on the command line."""

import inspect
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from scenes import (
    DATA,
    LEFT,
    RIGHT,
    STEREO,
    about_centre,
    grey,
    noisy,
    resized,
    transfer_error,
    warped,
)

import tiepoint
from tiepoint.core.options import Options, SearchOptions, declared
from tiepoint.core.transforms import affine, transform
from tiepoint.core.weights import has_cuda


@pytest.mark.parametrize("call", ["match", "register", "batch", "localize", "evaluate"])
def test_every_call_and_command_takes_the_options_of_the_search(run, call):
    names = set(declared(Options if call == "match" else SearchOptions))
    names -= {"method", "preset"} if call == "evaluate" else set()  # it compares several
    assert names <= set(inspect.signature(getattr(tiepoint, call)).parameters)
    text = run("eval" if call == "evaluate" else call, "--help")[1]
    assert [name for name in names if f"--{name.replace('_', '-')} " not in text] == []


def test_many_points_are_true_and_change_no_geometry(stereo):
    result = tiepoint.match(LEFT, RIGHT, max_points=10_000, **STEREO)
    x, y = np.rint(result.points0).astype(int).T
    true = np.asarray(PIL.Image.open(DATA / "motorcycle_disparity.png"))[y, x] / 32
    errors = np.hypot(*(result.points0 - result.points1 - true[:, None] * [1, 0]).T)[true > 0]
    assert 8000 <= len(x) <= 10_000
    assert np.mean(errors < 1) >= 0.95
    assert np.array_equal(result.F, stereo.F)
    assert result.confidence == stereo.confidence


def test_few_points_are_spread_out(stereo):
    points = tiepoint.match(LEFT, RIGHT, max_points=30, **STEREO).points0
    assert len(points) == 30
    assert (np.ptp(points, axis=0) > 0.6 * np.ptp(stereo.points0, axis=0)).all()


def test_min_confidence_moves_the_verdict():
    pair = [noisy(grey(name)[:200, :300], "gaussian", 0.1) for name in ("left", "right")]
    usual = tiepoint.match(*pair)
    assert usual.ok
    assert not tiepoint.match(*pair, min_confidence=1).ok


def test_a_prior_finds_what_the_search_would_not():
    first = grey("left")
    H = about_centre(first, 70) @ affine(np.diag([1, 0.12]), np.array([0, 220]))
    second = warped(resized(resized(first, (741, 100))[0], (741, 500))[0], H)
    rough = about_centre(first, 4, 1.05, (9, -6)) @ H
    assert not tiepoint.match(first, second, preset="fast")
    assert transfer_error(tiepoint.match(first, second, preset="fast", prior=rough), H) < 1


@pytest.mark.parametrize("period", [0, 1])
def test_a_bound_chooses_among_repeats(period):
    tiles = np.tile(resized(grey("astronaut"), (120, 120))[0], (5, 7))
    first, second = tiles[:480, :640], tiles[7:487, 11:651]
    H = affine(np.eye(2), np.array([120 * period - 11, -7]))
    prior = affine(np.eye(2), np.array([120, 0])) if period else None
    assert not tiepoint.match(first, second)
    assert transfer_error(tiepoint.match(first, second, prior=prior, max_shift=30), H) < 0.05


def test_nothing_is_accepted_outside_the_bound():
    H = about_centre(grey("left"), shift=(60, 0))
    assert not tiepoint.match(grey("left"), warped(grey("left"), H), max_shift=25)
    H = about_centre(grey("left"), 8)
    result = tiepoint.match(grey("left"), warped(grey("left"), H), max_shift=25)
    assert 15 < np.hypot(*(result.points1 - result.points0).T).max() <= 25


@pytest.mark.parametrize("prior", ["1,0,-40,0,1,0,0,0,1", "1,0,-40,0,1,0", "prior.txt"])
def test_the_command_reads_a_prior(run, prior):
    Path("prior.txt").write_text("\ufeff# A to B\r\n1 0 -40\r\n0 1 0\r\n0 0 1\r\n", "utf-8")
    status, out, _ = run("match", LEFT, RIGHT, "--prior", prior, "--max-shift", 8, "--json")
    found = json.loads(out)
    expected = transform(affine(np.eye(2), np.array([-40, 0])), np.array(found["points0"]))
    assert status == 0
    assert np.hypot(*(expected - found["points1"]).T).max() <= 8


@pytest.mark.parametrize(
    "given",
    [
        {"prior": np.zeros((3, 3))},
        {"prior": np.eye(4)},
        {"prior": "1,2,3"},
        {"max_shift": 0},
        {"max_shift": np.nan},
        {"min_confidence": 1.5},
        {"max_points": 0},
        {"max_points": 10**9},
        {"device": "tpu"},
    ],
)
def test_bad_values_are_named(given):
    with pytest.raises(tiepoint.InputError, match=next(iter(given))):
        tiepoint.match(LEFT, RIGHT, **given)


def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(tiepoint.InputError, match="GPU"):
        tiepoint.match(LEFT, RIGHT, device="cuda:99" if has_cuda() else "cuda")
