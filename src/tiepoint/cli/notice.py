"""Telling the user why the first run is slow."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event


class _Notice(event.Listener):
    said = False

    def on_start(self, event: event.Event) -> None:
        if not self.said:
            self.said = True
            print("tiepoint: compiling for this processor; this happens once...", file=sys.stderr)

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def compile_notice() -> Iterator[None]:
    """Print one line to standard error if a kernel has to be compiled within the block."""
    with event.install_listener("numba:compile", _Notice()):
        yield
