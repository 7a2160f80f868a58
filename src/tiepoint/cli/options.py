"""Short ways to declare options."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from tiepoint.core.options import Option, takes_options


def option(metavar: str, text: str, *names: str) -> Any:
    """An option that takes a value."""
    return typer.Option(*names, metavar=metavar, help=text)


def second(metavar: str) -> Any:
    """The twin of the option before it."""
    return option(metavar, "The same for the other image.")


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that ends in `**options: Unpack[record]` a flag for each of those fields."""

    def flag(_: object, field: Option) -> object:
        return Annotated[field.typed, option(field.placeholder, field.help)]

    return takes_options(command, flag)
