"""A table for notebooks. Every cell is text, never markup."""

import html
from collections.abc import Iterable, Sequence


def html_table(
    caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]], note: str = ""
) -> str:
    """The first column names the rows. No colours are set, so it suits light and dark themes."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "".join(
            f'<{tag} style="text-align:{"right" if index else "left"}">{html.escape(str(cell))}</{tag}>'
            for index, cell in enumerate(cells)
        )

    head = f"<thead><tr>{line('th', headings)}</tr></thead>" if headings else ""
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    footer = f"<p><small>{html.escape(note)}</small></p>" if note else ""
    return (
        f"<div><p><b>{html.escape(caption)}</b></p><table>{head}<tbody>{body}</tbody></table>{footer}</div>"
    )
