"""`tiepoint methods`."""


def methods() -> None:
    """List the matchers, with what each needs and its licence."""
    from rich.console import Console
    from rich.table import Table

    from tiepoint.matchers.registry import METHODS

    table = Table("method", "what it is", "needs", "licence", box=None, pad_edge=False)
    for method in METHODS:
        table.add_row(method.name, method.summary, method.needs, method.licence)
    Console().print(table)
