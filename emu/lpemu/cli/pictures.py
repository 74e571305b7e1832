"""The option --plot."""

import importlib
import io
from pathlib import Path
from typing import Annotated

import typer

from lpemu.base.checks import unknown
from lpemu.cli.options import write_file
from lpemu.files.stored import check_destination

Plot = Annotated[Path | None, typer.Option(help="Draw the result in a .png, .svg or .pdf file.")]
_PICTURES = (".png", ".svg", ".pdf")


def check_picture(path: Path | None, *inputs: Path | None) -> None:
    """Refuses a picture that cannot be made, before the work that it shows."""
    if path is None:
        return
    check_destination(path, *inputs)
    if path.suffix.lower() not in _PICTURES:
        raise unknown("kind of picture", path.suffix, _PICTURES)
    try:
        importlib.import_module("lpemu.plots")
    except ModuleNotFoundError as error:
        raise ValueError(f"--plot: {error}") from None


def write_picture(path: Path | None, function: str, result: object) -> None:
    """`function` is one of `lpemu.plots`."""
    if path is not None:
        draw, stream = getattr(importlib.import_module("lpemu.plots"), function), io.BytesIO()
        draw(result).figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120)
        write_file(path, stream.getvalue())
