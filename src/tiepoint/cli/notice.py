"""Telling the user what is taking time."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba.core import event
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class _Notice(event.Listener):
    said = False

    def on_start(self, event: event.Event) -> None:
        if not self.said:
            self.said = True
            print("tiepoint: compiling for this processor...", file=sys.stderr)

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def compile_notice() -> Iterator[None]:
    """Print one line to standard error if a kernel has to be compiled within the block."""
    with event.install_listener("numba:compile", _Notice()):
        yield


@contextmanager
def progress_bars() -> Iterator[Callable[..., None]]:
    """A function that shows on a terminal how much of a named stage is done, and the time left."""
    console, stages = Console(stderr=True), {}
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def show(stage: str, done: float, total: float = 1) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage)
            bars.update(stages[stage], completed=done, total=total)

        yield show
