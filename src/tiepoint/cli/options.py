"""Short ways to declare options."""

from typing import Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    """An option that takes a value."""
    return typer.Option(*names, metavar=metavar, help=text)


def second(metavar: str) -> Any:
    """The twin of the option before it."""
    return option(metavar, "The same for the other image.")
