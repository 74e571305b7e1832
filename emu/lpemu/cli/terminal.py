"""Exit codes and tables on a terminal."""

import sys
from collections.abc import Iterable, Sequence

BAD_INPUT, INTERNAL_ERROR = 2, 4
EXIT_CODES = {"pass": 0, "fail": 1, "blind": 3}
SUITE_EXIT_CODES = EXIT_CODES | {"missing": EXIT_CODES["fail"], "unreadable": BAD_INPUT}


def printable(text: str) -> str:
    """Text from a user's file, with control characters spelled out so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 240)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
