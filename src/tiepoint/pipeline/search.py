"""The search: a preset's attempts in turn, until an alignment is good enough."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tiepoint.matchers.base import Matcher
from tiepoint.pipeline import attempts, policy
from tiepoint.pipeline.alignment import Alignment
from tiepoint.pipeline.context import Context


def search(
    context: Context, preset: policy.Preset, matcher_for: Callable[[str], Matcher]
) -> Iterator[Alignment]:
    """The best alignment so far: an empty one, and then after each attempt that was made.

    `matcher_for` takes the method that a step names to the matcher to use for it.
    """
    best, done = Alignment(context), set()
    yield best
    for steps, stops in ((preset.steps, preset.stops), (preset.checks, ())):
        for step in steps:
            matcher = matcher_for(step.method)
            # With one matcher for all methods, some steps are the same.
            repeats = step.attempt is attempts.quarter_turns and matcher in done
            if not repeats and all(holds(best, matcher) for holds in step.when):
                done |= {matcher} if step.attempt is attempts.quarter_turns else set()
                found = step.attempt(best, matcher)
                if found.context is best.context or policy.replaces(found, best):
                    best = found
                yield replace(best, step=step.name)
            if any(stop.reached(best, matcher) for stop in stops):
                break
