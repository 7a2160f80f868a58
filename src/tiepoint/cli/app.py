"""The `tiepoint` command. Exit status: 0 for a match, 1 for no match, 2 for an error."""

import sys
import traceback
from typing import Annotated

import typer

from tiepoint import InputError, __version__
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
for command in (match, register, apply, batch, localize, evaluate, submit, train, methods):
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


def main() -> None:
    """Run the command, keeping exit status 1 for "no match" alone."""
    try:
        app(prog_name="tiepoint")
    except InputError as error:
        print(f"tiepoint: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("tiepoint: out of memory", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)
