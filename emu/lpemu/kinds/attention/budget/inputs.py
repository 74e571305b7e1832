"""Q, K and V in other formats, and the output with more and more of them quantized."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lpemu.core.storage import WHOLE, Storage, Tile, kernel_format, parse_storage, read_back
from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast
from lpemu.formats.operands import is_wide
from lpemu.kinds.attention.generate import live_values
from lpemu.kinds.attention.problem import Attention, heads_first
from lpemu.kinds.attention.truth import real_values, truth

# Of [batch, heads, length, dim].
TILES: dict[str, Tile | None] = {
    "tensor": (WHOLE,) * 4,
    "head": (WHOLE, 1, WHOLE, WHOLE),
    "token": (WHOLE,),
    "channel": (WHOLE, 1, WHOLE, 1),
}


def through_storage(problem: Attention, storages: Mapping[str, Storage], for_kernel: bool) -> Attention:
    """With the named operands stored and read back. For a kernel, all three are then rounded to 16 bits."""
    problem = problem.gathered
    if problem.descales != "none" or not all(map(is_wide, problem.inputs)):
        raise ValueError(f"a cache format needs a problem of real values, not {problem!r}")
    fields: dict[str, Any] = {}
    format = kernel_format(storages.values(), problem.codes[0].dtype == np.float16)
    for name in "qkv" if for_kernel else storages:
        values = live_values(problem, name).astype(np.float32)
        values = read_back(values, storages[name]) if name in storages else values
        fields[name] = heads_first(cast(values, format) if for_kernel else values, problem.layout)
    return dataclasses.replace(problem, **fields)


def with_cache(problem: Attention, cache: object, for_kernel: bool) -> Attention:
    return through_storage(problem, dict.fromkeys("kv", parse_storage("cache", cache, TILES)), for_kernel)


def scaled_values(problem: Attention, name: str) -> Array:
    """One operand with its scales applied, as float64 [batch, heads, length, dim]. Padding is zero."""
    values = np.zeros(problem.codes["qkv".index(name)].shape)
    for index, (batch, queries, keys) in enumerate(problem.sequences):
        values[batch, :, (queries if name == "q" else keys).slice] = real_values(problem, name, index)
    return values


def input_parts(problem: Attention, source: Attention) -> dict[str, Array | None]:
    """The truth after Q is quantized, then K too, then V too. None stands for the problem's own truth."""
    source = source.gathered
    if [x.shape for x in problem.codes] != [x.shape for x in source.codes]:
        return {}

    def operand(of: Attention, name: str) -> dict[str, Any]:
        return {name: heads_first(scaled_values(of, name), source.layout), f"{name}_descale": None}

    real = operand(source, "q") | operand(source, "k") | operand(source, "v")
    with_q = real | operand(problem, "q")
    with_k = with_q | operand(problem, "k")
    return {
        "Q quantization": truth(dataclasses.replace(source, **with_q)).out,
        "K quantization": truth(dataclasses.replace(source, **with_k)).out,
        "V quantization": None,
    }
