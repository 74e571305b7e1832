"""`lpemu formats`: list the number formats, or write them out for test benches."""

from pathlib import Path
from typing import Annotated

import typer

from lpemu.cli.terminal import print_table

app = typer.Typer()


@app.callback(invoke_without_command=True)
def formats(context: typer.Context) -> None:
    """List the number formats, or export them as tables."""
    if context.invoked_subcommand:
        return
    from lpemu.formats.codec import ROUNDINGS
    from lpemu.formats.describe import LEGEND, facts
    from lpemu.formats.record import FORMATS

    rows = [facts(format) for format in FORMATS.values()]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    typer.echo(f"\n{LEGEND}")
    typer.echo("Aliases: e4m3 = e4m3fn, e5m3 = ue5m3, and the ml_dtypes names.")
    typer.echo(f"Rounding: {', '.join(ROUNDINGS)}.")


@app.command()
def export(
    names: Annotated[list[str] | None, typer.Argument(help="Formats to write. Default: all.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("formats"),
    full: Annotated[bool, typer.Option("--full", help="List every code of the 16-bit formats.")] = False,
) -> None:
    """Write code tables and rounding vectors in plain text, for C++ and RTL test benches."""
    from lpemu.formats.export import export_formats
    from lpemu.formats.record import FORMATS

    typer.echo(f"wrote {len(export_formats(output, names or FORMATS, full))} files to {output}")


@app.command()
def ck() -> None:
    """List Composable Kernel's conversions, which lp.ck_encode takes by name."""
    from lpemu.formats.ck import CK_CONVERSIONS

    print_table(
        ["name", "behaviour"], [[name, conversion.summary] for name, conversion in CK_CONVERSIONS.items()]
    )
