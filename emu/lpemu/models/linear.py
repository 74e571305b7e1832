"""One linear layer of a model, under a narrowing."""

import itertools
from typing import Any

import torch

from lpemu.core.compute import emulate
from lpemu.formats.narrowing import narrowed
from lpemu.kinds.gemm.narrowing import narrowed_gemm
from lpemu.models.narrowing import PRODUCTS, Narrowing
from lpemu.models.tally import Tally
from lpemu.models.tensors import for_torch, like
from lpemu.models.training import gemm_of
from lpemu.models.weights import Product


def narrowed_linear(product: Product, narrowing: Narrowing, tally: Tally) -> Any:
    """What takes the place of the product's result, in its shape and type.

    Each matrix of a stack of weights, such as an expert's, has its own scales. It takes the matrix of x with its index,
    or with `ends` the rows of x up to its end.
    """
    _, x, weight, bias, ends, is_transposed = product
    multiply: Any = _Trained.apply if torch.is_grad_enabled() else _forward

    def each(inputs: Any, weights: Any) -> list[Any]:
        pairs = zip(inputs, weights, strict=True)
        return [multiply(rows, matrix, bias, narrowing, tally) for rows, matrix in pairs if len(rows)]

    if weight.ndim == 2:
        out = multiply(x.reshape(-1, x.shape[-1]), weight, bias, narrowing, tally).view(*x.shape[:-1], -1)
    elif ends is None:
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
        out = torch.stack(each(*(t.expand(*batch, -1, -1).flatten(0, -3) for t in (x, weight))))
        out = out.unflatten(0, batch)
    else:
        edges = [0, *ends.tolist()]
        outs = each([x[start:end] for start, end in itertools.pairwise(edges)], weight)
        # Rows past the last expert's belong to none.
        out = torch.cat([*outs, x.new_zeros(len(x) - edges[-1], weight.shape[-2])])
    return out.mT.contiguous() if is_transposed else out


def _forward(x: Any, weight: Any, bias: Any, narrowing: Narrowing, tally: Tally) -> Any:
    return _product("forward", x, weight, bias, narrowing, tally)


class _Trained(torch.autograd.Function):  # type: ignore[misc]
    """The backward products narrow the tensors that the forward one got, and not those that it made of them."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, narrowing: Narrowing, tally: Tally) -> Any:
        context.save_for_backward(x, weight)
        context.how = narrowing, tally
        return _forward(x, weight, bias, narrowing, tally)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (x, weight), needs = context.saved_tensors, context.needs_input_grad
        return (
            _product("dgrad", gradient, weight.mT, None, *context.how) if needs[0] else None,
            _product("wgrad", gradient.mT, x.mT, None, *context.how) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
            None,
            None,
        )


def _product(name: str, a: Any, b: Any, bias: Any, narrowing: Narrowing, tally: Tally) -> Any:
    """a[M, K] and b[N, K]."""
    if name not in narrowing.products:
        return torch.nn.functional.linear(a, b, bias)
    given, applied = narrowing.products[name]
    tally.count(zip(given, (a, b), strict=True))
    if narrowing.linear_recipe is None:
        pairs = zip((a, b), applied, strict=True)
        operands = [
            x if how is None else narrowed(x, how, next(tally.draws), dtype=a.dtype) for x, how in pairs
        ]
        return torch.nn.functional.linear(*operands, bias)
    real, narrowers = gemm_of(a, b, bias, narrowing, name)
    made = narrowed_gemm(real, for_torch(narrowers, a.device), True, next(tally.draws))
    result = emulate(made.problem, narrowing.linear_recipe)
    tally.emulated(result.evidence, (PRODUCTS[name]["AB".index(x)] for x in (*made.widened, *result.widened)))
    return like(a, result.out).to(a.dtype)
