"""The one exception that bad input raises."""


class InputError(ValueError):
    """A file, array or option that Tiepoint cannot use. The message names the cause in one line."""
