"""`tiepoint methods`."""


def methods() -> None:
    """List the matchers, with what each needs and its licence."""
    from rich.console import Console
    from rich.table import Column, Table

    from tiepoint.matchers.methods import DESCRIPTORS, METHODS

    table = Table(
        Column("method", no_wrap=True),
        "what it is",
        Column("extra", no_wrap=True),
        Column("licence", min_width=13),
        box=None,
        pad_edge=False,
    )
    for method in (method for method in METHODS.values() if method.listed):
        table.add_row(
            method.name,
            method.summary,
            "pretrained" if method.checkpoints else "none",
            method.licence,
        )
    Console().print(table)
    print(f"\nsift-top-bottom and its kin also take {', '.join(DESCRIPTORS[1:])},")
    print("and a number of scales, as in net-top-bottom@3. Join methods with + for an ensemble.")
