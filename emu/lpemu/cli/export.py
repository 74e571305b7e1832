"""`lpemu export`"""

from pathlib import Path
from typing import Annotated

import typer

from lpemu.base import progress
from lpemu.cli.options import say
from lpemu.files.export import MANIFEST
from lpemu.files.export import export as export_golden
from lpemu.files.golden import load
from lpemu.suites.manifest import read_manifest

app = typer.Typer()


@app.command()
def export(
    golden: Annotated[Path, typer.Argument(help="A golden file, or a suite's folder.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The folder to write. Default: the file's name, less its suffix."
        ),
    ] = None,
    column_major: Annotated[
        list[str] | None,
        typer.Option(metavar="TENSOR", help="Swap a tensor's rows and columns, as -vlayout=c does."),
    ] = None,
    store: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TENSOR=FORMAT", help="Use another format that holds a tensor exactly, as in bias=bf16."
        ),
    ] = None,
) -> None:
    """Write each tensor as a raw .bin file, with a manifest. Each case of a suite gets a folder of its own."""
    formats = {name: format for name, _, format in (item.partition("=") for item in store or ())}
    if golden.is_dir():
        folder, _, cases = read_manifest(golden)
        for done, case in enumerate(cases, 1):
            export_golden(case.load(folder), (output or folder) / case.name, column_major or (), formats)
            progress.advance("exporting cases", done, len(cases))
        return say(f"exported {len(cases):,} cases to {output or folder}")
    folder = output or golden.with_name(golden.stem if golden.suffix else f"{golden.name}-export")
    manifest = export_golden(load(golden), folder, column_major or (), formats)
    files = " ".join(entry["file"] for entry in manifest["tensors"].values())
    say(f"wrote {folder / MANIFEST} and {files} (evidence: {manifest['evidence']})")
