"""One linear layer of a model, under a narrowing."""

import itertools
from typing import Any

import torch

from lpemu.core.compute import emulate
from lpemu.core.storage import WHOLE, Storage, kernel_format, read_back, stored
from lpemu.kinds.gemm.problem import Gemm
from lpemu.models.narrowing import Narrowing
from lpemu.models.tensors import as_float32, like
from lpemu.targets.record import weakest


def narrowed_linear(
    x: Any, weight: Any, bias: Any, ends: Any, narrowing: Narrowing
) -> tuple[Any, str | None]:
    """x[..., K] @ weight[..., K, N] + bias, and the evidence of a recipe.

    Each matrix of a stack of weights, such as an expert's, has its own scales. It takes the matrix of x with its index,
    or with `ends` the rows of x up to its end.
    """
    if weight.ndim == 2:
        return _product(x.reshape(-1, x.shape[-1]), weight.mT, bias, narrowing)
    if ends is None:
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
        inputs, weight = (t.expand(*batch, -1, -1).flatten(0, -3) for t in (x, weight))
    else:
        inputs = [x[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]
    pairs = [(rows, matrix) for rows, matrix in zip(inputs, weight, strict=True) if len(rows)]
    outs, evidence = zip(*(_product(rows, matrix.mT, bias, narrowing) for rows, matrix in pairs), strict=True)
    return torch.cat(outs), evidence[0] and weakest(evidence)


def _product(x: Any, weight: Any, bias: Any, narrowing: Narrowing) -> tuple[Any, Any]:
    """x[M, K] and weight[N, K]."""
    tensors, storages = {"activations": x, "weights": weight}, narrowing.operands
    if narrowing.linear_recipe is None:
        for what, storage in storages.items():
            tensors[what] = like(x, read_back(as_float32(tensors[what]), storage)).to(x.dtype)
        return torch.nn.functional.linear(*tensors.values(), bias), None
    wide = kernel_format(storages.values(), x.dtype == torch.float16)
    blocks = {one.tile[-1] for one in storages.values() if one.tile} - {WHOLE}
    if len(blocks) > 1:
        raise ValueError(f"a GEMM takes one size of group for both operands, not {sorted(blocks)}")
    fields: dict[str, Any] = {"descale_block": blocks.pop()} if blocks else {}
    for side, (what, tensor) in zip("ab", tensors.items(), strict=True):
        parts = stored(as_float32(tensor), storages.get(what, Storage(wide)))
        fields |= dict(zip((side, f"{side}_descale", f"{side}_zero_point"), parts, strict=True))
    result = emulate(Gemm(**fields, out_format=wide, layout="rcr", bias=bias), narrowing.linear_recipe)
    return like(x, result.out), result.evidence
