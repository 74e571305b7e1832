"""`lpemu cost`"""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import lpemu as lp
from lpemu.base import progress
from lpemu.cli.options import Json, as_json, say
from lpemu.cli.pictures import Plot, check_picture, write_picture
from lpemu.files.stored import regular_file

app = typer.Typer()


def _repeated(purpose: str, *names: str, metavar: str = "SCHEME") -> Any:
    return typer.Option(*names, metavar=metavar, help=purpose)


@app.command()
def cost(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name or folder.")],
    texts: Annotated[list[Path], typer.Argument(help="UTF-8 text files. Several give honest intervals.")],
    cache: Annotated[list[str] | None, _repeated("K and V, such as e4m3, int8/token or mxfp4.")] = None,
    attention: Annotated[list[str] | None, _repeated("Q, K and V, such as e4m3/head.")] = None,
    q: Annotated[list[str] | None, _repeated("Q alone.", "--q")] = None,
    k: Annotated[list[str] | None, _repeated("K alone.", "--k")] = None,
    v: Annotated[list[str] | None, _repeated("V alone.", "--v")] = None,
    recipe: Annotated[list[str] | None, _repeated("Emulate this attention kernel.", metavar="RECIPE")] = None,
    weights: Annotated[list[str] | None, _repeated("Of the linear layers, such as uint4/128.")] = None,
    activations: Annotated[list[str] | None, _repeated("The linear layers' inputs.")] = None,
    gradients: Annotated[
        list[str] | None, _repeated("The gradients of their outputs, such as nvfp4/rceil/stochastic.")
    ] = None,
    linear_recipe: Annotated[list[str] | None, _repeated("Emulate this GEMM.", metavar="RECIPE")] = None,
    head: Annotated[bool, typer.Option("--head", help="Narrow the output head too.")] = False,
    only: Annotated[
        list[str] | None, _repeated("Narrow only these, as in '*.mlp'.", metavar="MODULE")
    ] = None,
    skip: Annotated[list[str] | None, _repeated("Leave these as they are.", metavar="MODULE")] = None,
    window: Annotated[
        int | None, typer.Option(help="The tokens that the model reads at once. Default: 512.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Read only this many tokens of each text.")] = None,
    rank: Annotated[
        bool | None, typer.Option(help="Find the layers that cost most. Default: unless comparing.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the model runs, such as cuda.")] = "cpu",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="The type in which it is loaded.")
    ] = "float32",
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Measure what formats cost a language model, in KL divergence and perplexity.

    A scheme is a name and, after slashes, what to change: mxfp6, e2m1/16/e5m3 or nvfp4/rotate=16.
    Repeat a scheme's or a recipe's option to compare. Every combination is run.
    """
    check_picture(plot, *texts)
    options = {"cache": cache, "attention": attention, "q": q, "k": k, "v": v, "recipe": recipe}
    options |= {"weights": weights, "activations": activations, "gradients": gradients}
    options |= {"linear_recipe": linear_recipe}
    given = {name: values for name, values in options.items() if values}
    if not given:
        raise ValueError("give a format, such as --cache e4m3 or --weights mxfp4 (see `lpemu cost --help`)")
    combinations: list[dict[str, Any]] = [
        dict(zip(given, values, strict=True)) for values in itertools.product(*given.values())
    ]
    narrowings = [lp.Narrowing(**x, head=head, only=only or (), skip=skip or ()) for x in combinations]
    contents = [_read(path) for path in texts]
    progress.keep_talking("loading the model")
    rank = len(narrowings) == 1 if rank is None else rank

    from lpemu.models.loading import loaded

    network, tokenizer = loaded(model, None, device, dtype)
    costs = lp.model_cost(
        network, contents, narrowings, tokenizer=tokenizer, window=window, max_tokens=max_tokens, rank=rank
    )
    say(as_json(costs.to_dict()) if json else costs)
    write_picture(plot, "model_cost", costs)


def _read(path: Path) -> str:
    try:
        text = regular_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text
