"""The `tiepoint` command. Exit status: 0 for a match, 1 for no match, 2 for an error."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from tiepoint import InputError, __version__
from tiepoint.cli.align import align
from tiepoint.cli.collection import batch, localize
from tiepoint.cli.evaluation import evaluate, submit
from tiepoint.cli.match import match
from tiepoint.cli.methods import methods
from tiepoint.cli.register import apply, register
from tiepoint.cli.train import train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (match, register, apply, align, batch, localize, evaluate, submit, train, methods):
    app.command("eval" if command is evaluate else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tiepoint {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tie points and the geometry between two images, on a CPU.

    Exit status is 0 for a match, 1 for no match and 2 for an error.
    """


class _Terminated(BaseException):
    """Unwinds the stack on SIGTERM, so that partial files are removed and workers are stopped."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _die_of(name: str) -> NoReturn:
    """End as a program does that does not handle this signal."""
    if os.name == "posix":
        signal.signal(signal.Signals[name], signal.SIG_DFL)
        signal.raise_signal(signal.Signals[name])
    os._exit(2)


def _run() -> None:
    try:
        app(prog_name="tiepoint")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Click would exit with 1 for it
            raise stop.__context__ from None
        if sys.stdout is not None:
            sys.stdout.flush()
        raise


def main() -> None:
    """Run the command, keeping exit status 1 for "no match" alone."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    atexit.register(gc.freeze)  # sweeping Numba's objects at exit would take a third of a short run
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        _run()
    except _Terminated:
        _die_of("SIGTERM")
    except BrokenPipeError:
        _die_of("SIGPIPE")
    except InputError as error:
        print(f"tiepoint: {error}", file=sys.stderr)
    except MemoryError:
        print("tiepoint: out of memory", file=sys.stderr)
    except OSError as error:
        print(f"tiepoint: {error}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # it is what failed, and would fail again as Python exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(2)
