"""`lpemu golden rope`"""

import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lpemu.core.recipes import get_recipe
from lpemu.files.inputs import Source, parse_source, read_inputs
from lpemu.files.request import Request, flag, given_options, origin_of
from lpemu.files.stored import check_destination
from lpemu.formats.arrays import dtype_of
from lpemu.formats.convert import cast
from lpemu.formats.record import get_format
from lpemu.kinds.rope.cbtable import TileBytes, read_cbtable
from lpemu.kinds.rope.generate import random_rope, with_tables
from lpemu.kinds.rope.problem import Rope
from lpemu.kinds.rope.recipe import OUTPUT, ROLES, RopeRecipe
from lpemu.kinds.rope.recipes import RECIPES
from lpemu.targets.catalogue import get_target
from lpemu.targets.rules import TensixPhases
from lpemu.targets.tenstorrent import describe_mode

app = typer.Typer()

_FOR_GENERATED = ("seed", "tokens", "heads")
_FOR_MADE_TABLES = ("rotated", "first_position", "theta")
_INPUTS_HELP = (
    "A file or folder with x, and perhaps cos and sin; or, repeated, NAME=FILE[,format=F][,shape=AxB]."
)
_READER_HELP = "The tile size that the reader moves: N for buffers 0 to 3, or INDEX=N,INDEX=N."


@app.command()
def rope(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The golden file to write.")],
    cbtable: Annotated[Path | None, typer.Option(help="The .cbtable of a Tensix kernel.")] = None,
    recipe: Annotated[
        str | None, typer.Option(help="A name (default: rope-float32), a .toml file or a .cbtable.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="With --cbtable: blackhole (default) or wormhole.")
    ] = None,
    reader_tile_bytes: Annotated[str | None, typer.Option(help=_READER_HELP)] = None,
    writer_tile_bytes: Annotated[
        int | None, typer.Option(help="Likewise for the writer and buffer 16.")
    ] = None,
    inputs: Annotated[list[str] | None, typer.Option(help=_INPUTS_HELP)] = None,
    tokens: Annotated[int | None, typer.Option(help="Generated. Default: 64.")] = None,
    heads: Annotated[int | None, typer.Option(help="Generated. Default: 2.")] = None,
    head_dim: Annotated[int | None, typer.Option(help="Default: 128, or the last of x's three axes.")] = None,
    rotated: Annotated[int | None, typer.Option(help="Features that turn. Default: --head-dim.")] = None,
    first_position: Annotated[int | None, typer.Option(help="Of the first token. Default: 0.")] = None,
    theta: Annotated[float | None, typer.Option(help="The base of the frequencies. Default: 10000.")] = None,
    pairing: Annotated[str | None, typer.Option(help="half (the default) or interleaved.")] = None,
    format: Annotated[
        str | None, typer.Option(help="Of x. Default: its file's, its buffer's or bf16.")
    ] = None,
    table_format: Annotated[
        str | None, typer.Option(help="Of cos and sin. Default: likewise, or x's.")
    ] = None,
    out_format: Annotated[str | None, typer.Option(help="Default: its buffer's, or x's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Generated. Default: 0.")] = None,
) -> Request:
    """Write a golden file for RoPE, from your tensors (--inputs) or from generated ones."""
    options = given_options(context.params, "cbtable", "reader_tile_bytes", "writer_tile_bytes")
    if cbtable is None and recipe is not None and recipe.lower().endswith(".cbtable"):
        cbtable, recipe = Path(recipe), None
    if cbtable is None:
        _refuse(context.params, ("reader_tile_bytes", "writer_tile_bytes"), "needs --cbtable")
        chosen = _named_recipe(recipe, target)
    else:
        _refuse(
            {"recipe": recipe}, ("recipe",), "cannot be combined with --cbtable, which is a recipe itself"
        )
        reader = _tile_sizes(reader_tile_bytes)
        chosen = read_cbtable(
            cbtable, target or "blackhole", reader_tile_bytes=reader, writer_tile_bytes=writer_tile_bytes
        )
    sources = [parse_source(source) for source in inputs or ()]
    read = (
        cbtable,
        Path(recipe) if recipe else None,
        *(path for source in sources for path in source.files()),
    )
    check_destination(output, *read)
    suited = _formats_of_buffers(chosen)
    problem = _from_files(sources, options, suited) if sources else random_rope(**suited | options)
    origin = origin_of("from files" if sources else "generated", options)
    lines = [f"  settings  {describe_mode(chosen.rule)}"] if chosen.arithmetic == "tensix" else []
    if not chosen.buffers:
        return Request(output, problem, chosen, origin, lines)
    rows = (
        (b.index, ROLES.get(b.index, "not used"), b.format, f"{b.tile_rows}x{b.tile_cols}", b.tile_bytes)
        for b in chosen.buffers
    )
    table = [("cb", "holds", "format", "tile", "tile bytes"), *rows]
    return Request(output, problem, chosen, origin, [*lines, f"  confirmed {chosen.confirmed}", ""], table)


def _refuse(options: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"{flag(name)} {reason}")


def _named_recipe(name: str | None, target: str | None) -> RopeRecipe:
    chip = None if target is None else get_target(target)
    if name is None and chip is not None and isinstance(chip.units[0].rule, TensixPhases):
        name = "rope-wormhole" if chip.units[0].rule.minus_one_defect else "rope-blackhole"
    found = get_recipe(name or "rope-float32")
    if not isinstance(found, RopeRecipe):
        raise ValueError(f"recipe {found} computes {found.family}; for rope use {', '.join(RECIPES)}")
    return found if chip is None or chip == found.target else found.replace(target=chip)


def _tile_sizes(text: str | None) -> TileBytes:
    if text is None or text.strip().isdecimal():
        return None if text is None else int(text)
    if not re.fullmatch(r"\d+=\d+(,\d+=\d+)*", text.replace(" ", "")):
        raise ValueError(f"--reader-tile-bytes must be like 2048 or 0=2048,2=4096, not {text!r}")
    return {int(index): int(size) for index, size in (pair.split("=") for pair in text.split(","))}


def _formats_of_buffers(recipe: RopeRecipe) -> dict[str, Any]:
    if not recipe.buffers:
        return {}
    wide = {buffer.index for buffer in recipe.buffers if buffer.format == "Float32"}
    served = {"format": {0, 1}, "table_format": {2, 3}, "out_format": {OUTPUT}}
    return {name: "fp32" if wide & indices else "bf16" for name, indices in served.items()}


def _from_files(sources: list[Source], options: dict[str, Any], suited: dict[str, Any]) -> Rope:
    _refuse(options, _FOR_GENERATED, "cannot be combined with --inputs, whose x decides it")
    asked = {"x": options.get("format")} | dict.fromkeys(("cos", "sin"), options.get("table_format"))
    of_codes = {"x": asked["x"] or suited.get("format")}
    of_codes |= dict.fromkeys(("cos", "sin"), asked["cos"] or suited.get("table_format") or asked["x"])
    tensors = read_inputs(sources, asked, required=("x",), format=of_codes)
    for name, array in tensors.items():
        if (format := asked[name]) and array.dtype != dtype_of(get_format(format)):
            tensors[name] = cast(array, format)
        elif array.dtype == np.float64:
            raise ValueError(
                f"{name} is float64; give {'--format' if name == 'x' else '--table-format'} to round it"
            )
    x, options = tensors.pop("x"), suited | options
    options.pop("format", None)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"x has shape {x.shape}; it must be [tokens, heads*head_dim] or [tokens, heads, head_dim]"
        )
    if x.ndim == 2 and "head_dim" not in options:
        raise ValueError("x has two axes, which do not say where its heads end; give --head-dim")
    options.setdefault("head_dim", x.shape[-1])
    if not tensors:
        return with_tables(x, **options)
    if len(tensors) == 1:
        raise ValueError(f"the inputs have {next(iter(tensors))} alone; give both cos and sin, or neither")
    _refuse(options, _FOR_MADE_TABLES, "cannot be combined with cos and sin among the inputs")
    options.pop("table_format", None)
    return Rope(x, tensors["cos"], tensors["sin"], **options)
