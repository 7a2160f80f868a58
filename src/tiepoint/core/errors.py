"""The one exception that bad input raises, and checks of options."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """A file, array or option that Tiepoint cannot use. The message names the cause in one line."""


def check_choice(option: str, value: Any, choices: Collection[str]) -> str:
    """`value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {option} {value!r}; choose from {', '.join(choices)}")
    return value


def check_count(option: str, value: Any, least: int = 0) -> int:
    """`value`, if it is a whole number of at least `least`."""
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{option} must be a whole number, {least} or more, not {value!r}")
    return int(value)
