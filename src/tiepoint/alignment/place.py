"""From the fit of the links to every image's place in one frame, or the reason that it has none."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tiepoint.alignment.graph import Graph
from tiepoint.alignment.result import LinkReport
from tiepoint.alignment.solve import Solution, focals, intrinsics
from tiepoint.core.transforms import affine, homogeneous

WEAK_SIGMA, WEAK_MISFIT = 0.25, 0.5  # px
MAX_STAGE_MISS = 0.5  # of a tile's side: positions that scatter by more place nothing
# The ways in which a stage's axes may lie to a camera's.
_AXES = [np.diag(signs)[::order] for order in (1, -1) for signs in product((1.0, -1.0), repeat=2)]


@dataclass(frozen=True, eq=False)
class Placement:
    """`transforms`, `states` and `notes` as in `Aligned`; the `reference` image's index; and for a
    turning camera, (N, 3, 3) maps to the reference's `rays`."""

    transforms: np.ndarray
    states: list[str]
    notes: list[str]
    reference: int
    rays: np.ndarray | None = None


def _largest(solution: Solution) -> np.ndarray:
    return solution.roots == np.bincount(solution.roots).argmax()


def _tried(graph: Graph, k: int) -> list[str]:
    return [reason for pair, reason in graph.linker.failures.items() if k in pair]


def _why(graph: Graph, solution: Solution, k: int) -> str:
    """Why an image is not linked to the rest."""
    if (group := int((solution.roots == solution.roots[k]).sum())) > 1:
        return f"it is one of {group} images that match each other, but none of the rest"
    if any(k in (link.first, link.second) for link in solution.rejected):
        return "its matches contradict each other"
    if "model" in _tried(graph, k):
        return f"it overlaps another image, but the model {graph.linker.model} does not fit"
    if graph.linker.bare(k):
        return "it has no detail"
    return "its detail repeats" if "ambiguous" in _tried(graph, k) else "it matches no other image"


def around_reference(
    graph: Graph, solution: Solution, reference: int | None, middle: bool
) -> Placement:
    """The largest group, or the reference's, in the pixels of that image.

    Without a reference, that is the group's first image, or its `middle` one.
    """
    kept = _largest(solution) if reference is None else solution.roots == solution.roots[reference]
    transforms = np.where(kept[:, None, None], solution.transforms, np.nan)
    if reference is None:
        centres = (transforms @ homogeneous((graph.sizes - 1) / 2)[..., None])[..., 0]
        turning = graph.linker.model == "rotation"
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) if turning else centres[:, 2:]
        apart = np.square(centres - centres[kept].mean(0)).sum(1)
        reference = int(np.nanargmin(apart) if middle else kept.argmax())
    transforms, rays = np.linalg.inv(transforms[reference]) @ transforms, None
    transforms[reference] = np.eye(3)
    if graph.linker.model == "rotation":
        K = intrinsics(graph.sizes[reference], focals(solution.transforms)[reference])
        rays = np.linalg.inv(K) @ transforms
    if kept.sum() == 1:
        kept[:], transforms[:] = False, np.nan
    notes = ["" if on else _why(graph, solution, k) for k, on in enumerate(kept)]
    states = ["aligned" if on else "left out" for on in kept]
    return Placement(transforms, states, notes, reference, rays)


def on_stage(
    graph: Graph, solution: Solution, expected: np.ndarray, reference: int | None
) -> Placement:
    """Every group where its images' `expected` transforms put it on average, or the reference.

    What has no link to the largest group keeps its expected place, unless its detail contradicts
    that, or the largest group shows the positions to be wrong.
    """
    middles = homogeneous((graph.sizes - 1) / 2)[..., None]

    def centres(transforms: np.ndarray) -> np.ndarray:
        mapped = (transforms @ middles)[..., 0]
        return mapped[:, :2] / mapped[:, 2:]

    transforms, main = expected[solution.roots] @ solution.transforms, _largest(solution)
    found, stage = centres(transforms), centres(expected)
    misses = [np.std(found[main] - stage[main] @ axes.T, axis=0).sum() for axes in _AXES]
    if min(misses) < misses[0] / 3:
        stage = stage @ _AXES[int(np.argmin(misses))].T
    counts = np.bincount(solution.roots)[solution.roots]
    for root in np.unique(solution.roots):
        group = solution.roots == root
        by = [reference] if reference is not None and group[reference] else group
        transforms[group] = affine(np.eye(2), (stage - found)[by].mean(0)) @ transforms[group]
    states, notes = ["aligned"] * graph.count, [""] * graph.count
    apart, believed = ~main | (counts == 1), min(misses) < MAX_STAGE_MISS * graph.side
    foreign = {
        root: not believed or _contradicted(graph, expected, solution.roots == root)
        for root in set(solution.roots[apart])
    }
    for k in np.flatnonzero(apart).tolist():
        if foreign[solution.roots[k]]:
            states[k], notes[k], transforms[k] = "left out", _why(graph, solution, k), np.nan
        elif counts[k] > 1:
            notes[k] = f"{_why(graph, solution, k)}; together they keep their given position"
        else:
            repeats = "ambiguous" in _tried(graph, k) and not graph.linker.bare(k)
            states[k] = "position"
            notes[k] = "its detail repeats" if repeats else "its overlaps have too little detail"
    return Placement(
        transforms, states, notes, int(main.argmax()) if reference is None else reference
    )


def _contradicted(graph: Graph, expected: np.ndarray, group: np.ndarray) -> bool:
    """Whether the images of an (N,) bool `group` have detail, and differ from their neighbours
    where there is much to compare."""
    linker = graph.linker
    pairs = [(a, b) for a, b in graph.expected if group[a] != group[b]]
    if not pairs or all(map(linker.bare, np.flatnonzero(group).tolist())):
        return False
    against = 0
    for pair in pairs:
        shown = (
            linker.texture(a, b, np.linalg.solve(expected[b], expected[a]), linker.faint)
            for a, b in (pair, pair[::-1])
        )
        against += linker.failures.get(pair) != "ambiguous" and max(shown) > 0.5
    return against >= max(min(2, len(pairs)), len(pairs) / 2)


def link_reports(graph: Graph, solution: Solution, placement: Placement) -> list[LinkReport]:
    """Every link, and every pair that should have had one."""
    reports = {}
    for link in (*solution.rejected, *solution.links):
        weak = link.sigma > WEAK_SIGMA or link.misfit > WEAK_MISFIT + 2 * link.scatter
        state = "rejected" if link in solution.rejected else "weak" if weak else "good"
        pair = link.first, link.second
        reports[pair] = LinkReport(
            *pair, state, link.method, link.sigma, float(np.hypot(link.misfit, link.scatter))
        )
    for a, b in graph.expected:
        if (a, b) not in reports and np.isfinite(placement.transforms[[a, b]]).all():
            H = np.linalg.solve(placement.transforms[b], placement.transforms[a])
            if (
                min(graph.linker.texture(a, b, H), graph.linker.texture(b, a, np.linalg.inv(H)))
                > 0.2
            ):
                reports[a, b] = LinkReport(a, b, "failed")
    return [reports[pair] for pair in sorted(reports)]
