import numpy as np
import pytest
from scenes import matches_of

from tiepoint.core.transforms import turn
from tiepoint.core.weights import Weights
from tiepoint.filters import adalam as fast
from tiepoint.filters import choose_filter
from tiepoint.matchers.base import Proposals


def proposals(seed, true, false, linear):
    """Matches under a bent map, and then random ones."""
    rng = np.random.default_rng(seed)
    points0 = rng.uniform(0, 600, (true + false, 2))
    points1 = (points0 + 8 * np.sin(points0[:, ::-1] / 150)) @ linear.T
    points1 += rng.normal(0, 0.4 * np.linalg.norm(linear, 2), points1.shape)
    points1[true:] = rng.uniform(0, 600, (false, 2)) @ linear.T
    matches = matches_of(points0, points1, linear=linear)
    matches.scores[:] = rng.uniform(0, 0.3, true + false)
    matches.scores[:true] += 0.15
    found = Proposals(matches, np.ones(len(matches), bool), matches.scores > 0.2)
    return found, (600**2, 600**2 * np.linalg.det(linear))


def slow_adalam(matches, seeds, areas):
    """The paper's method with every pair of matches as a hypothesis, and a sort for the count."""
    radius0, radius1 = np.sqrt(np.divide(areas, np.pi * fast.AREA_RATIO))
    kept = np.zeros(len(matches), bool)

    def inliers(errors):
        order, ranks = np.argsort(errors), np.arange(1, len(errors) + 1) - 3
        dense = errors[order] * len(errors) * fast.MIN_CONFIDENCE < ranks
        return order[: np.flatnonzero(dense).max(initial=-1) + 1]

    for seed in np.flatnonzero(seeds):
        here, there = (points - points[seed] for points in (matches.points0, matches.points1))
        far0, far1 = np.hypot(*here.T), np.hypot(*there.T)
        if (seeds & (far0 < radius0) & (matches.scores > matches.scores[seed])).any():
            continue
        near = np.flatnonzero((far0 < fast.EXPANSION * radius0) & (far1 < fast.EXPANSION * radius1))
        x, u = here[near], there[near] / (fast.EXPANSION * radius1)
        best = near[:0]
        for pair in zip(*np.triu_indices(min(len(near), 16), 1), strict=True):
            A = np.linalg.lstsq(x[list(pair)], u[list(pair)])[0]
            best = max(best, inliers(np.square(x @ A - u).sum(1)), key=len)
        if len(best) >= fast.MIN_INLIERS:
            x = np.column_stack([x, np.ones(len(x))])
            A = np.linalg.lstsq(x[best], u[best])[0]
            kept[near[inliers(np.square(x @ A - u).sum(1))]] = True
    return kept


@pytest.mark.parametrize("seed", range(2))
def test_adalam_agrees_with_the_slow_reference(seed):
    found, areas = proposals(seed, 300, 600, np.eye(2))
    kept = np.isin(found.matches.scores, fast.adalam(found.matches, found.distinct, areas).scores)
    assert (kept == slow_adalam(found.matches, found.distinct, areas)).mean() > 0.985


@pytest.mark.parametrize("name", ["adalam", "learned"])
@pytest.mark.parametrize("linear", [np.eye(2), 4 * turn(2), 0.3 * turn(-1)])
def test_true_matches_are_kept_at_any_turn_and_zoom(name, linear):
    found, areas = proposals(0, 300, 700, linear)
    kept = np.isin(
        found.matches.points0[:, 0], choose_filter(name, Weights())(found, areas).points0[:, 0]
    )
    assert kept[:300].mean() > 0.9
    assert kept[300:].mean() < 0.03


@pytest.mark.parametrize("name", ["adalam", "learned"])
@pytest.mark.parametrize("count", [0, 1, 11, 1000])
def test_random_matches_are_dropped(name, count):
    assert len(choose_filter(name, Weights())(*proposals(1, 0, count, np.eye(2)))) <= count / 100


def test_adalam_keeps_nothing_where_no_map_can_be_fitted():
    line = np.linspace([0, 0], [100, 100], 40)
    for _ in range(20):
        np.full(40, -1, np.float32)  # freed at once, for the kernel's scratch space to land on
        assert not len(fast.adalam(matches_of(line, line), np.ones(40, bool), (600**2, 600**2)))
