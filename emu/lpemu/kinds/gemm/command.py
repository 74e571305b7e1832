"""`lpemu golden gemm`"""

from pathlib import Path
from typing import Annotated

import typer

from lpemu.core.recipes import on_target
from lpemu.files.inputs import parse_source
from lpemu.files.request import Request, given_options, listed_numbers, origin_of
from lpemu.files.stored import check_destination
from lpemu.kinds.gemm.cases import build, read_case_inputs

app = typer.Typer()


@app.command()
def gemm(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The golden file to write.")],
    recipe: Annotated[
        str,
        typer.Option(
            help="A name from `lpemu recipes`, a target or its file, a CK kernel's name, or a .toml file."
        ),
    ] = "gfx1250",
    target: Annotated[
        str | None,
        typer.Option(help="Alone: one chain of this GPU's instructions. Else: run --recipe on it."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(help="A file or folder with a and b; or, repeated, NAME=FILE[,format=F][,shape=AxB]."),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="Make scales for float inputs: tensor, row, block, mx or nvfp4.")
    ] = None,
    rule: Annotated[str | None, typer.Option(help="With --quantize mx: floor, ceil, rceil or even.")] = None,
    m: Annotated[int | None, typer.Option("-m", "--m", help="Generated: rows. Default: 100.")] = None,
    n: Annotated[int | None, typer.Option("-n", "--n", help="Generated: columns. Default: 144.")] = None,
    k: Annotated[int | None, typer.Option("-k", "--k", help="Generated: depth. Default: 528.")] = None,
    batch: Annotated[int | None, typer.Option(help="Generated: a leading axis.")] = None,
    format: Annotated[str | None, typer.Option(help="Of a and b. fp8 is the target's e4m3.")] = None,
    b_format: Annotated[str | None, typer.Option(help="Default: --format.")] = None,
    out_format: Annotated[str | None, typer.Option(help="Default: fp32, or the kernel's own.")] = None,
    layout: Annotated[
        str | None, typer.Option(help="r or c for each of a, b and the output. Default: rrr.")
    ] = None,
    scales: Annotated[
        str | None, typer.Option(help="Generated: none, tensor, row, block, mx or nvfp4.")
    ] = None,
    block: Annotated[int | None, typer.Option(help="The k per scale. Default: 128, 32 or 16.")] = None,
    scale_format: Annotated[str | None, typer.Option(help="Of MX scales: e8m0, ue4m3 or ue5m3.")] = None,
    b_scale_format: Annotated[str | None, typer.Option(help="Default: --scale-format.")] = None,
    fill: Annotated[
        str | None,
        typer.Option(help="Generated: normal, exact (no sum is rounded), or ck (CK's scale fill)."),
    ] = None,
    swizzled: Annotated[
        bool | None, typer.Option("--swizzled", help="The inputs' scales are in 128 × 4 tiles.")
    ] = None,
    weight_format: Annotated[
        str | None,
        typer.Option(help="Narrow b under a 16-bit a: fp8, int8, int4, uint4, mxfp4, nvfp4 and others."),
    ] = None,
    weight_block: Annotated[int | None, typer.Option(help="The k per descale of b. Default: all.")] = None,
    groups: Annotated[str | None, typer.Option(help="The rows of each of b's matrices, with commas.")] = None,
    bias: Annotated[bool | None, typer.Option("--bias", help="Draw a bias.")] = None,
    alpha: Annotated[float | None, typer.Option(help="Multiplies the product.")] = None,
    beta: Annotated[float | None, typer.Option(help="Multiplies c, which is drawn if no input is.")] = None,
    seed: Annotated[int | None, typer.Option(help="For generated inputs. Default: 0.")] = None,
) -> Request:
    """Write a golden file from your matrices (--inputs), or from generated ones."""
    options = given_options(context.params)
    origin = origin_of("from files" if inputs else "generated", options)
    if groups is not None:
        options["groups"] = listed_numbers("groups", groups, int, "whole numbers with commas between")
    chosen = on_target(recipe, target)
    sources = [parse_source(source) for source in inputs or ()]
    named = Path(recipe), Path(target) if target else None
    check_destination(output, *named, *(path for source in sources for path in source.files()))
    if sources:
        options["inputs"] = read_case_inputs(sources, options, chosen)
    return Request(output, *build(options, chosen), origin)
