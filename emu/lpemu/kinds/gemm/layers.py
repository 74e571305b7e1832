"""Makes a bare product into a model's layer: with narrow weights, groups, or an epilogue."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lpemu.base.checks import of_type, whole_number
from lpemu.core.random_numbers import Stream
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import cast
from lpemu.formats.narrowing import BLOCK_SCHEMES, checked_scheme, narrowed
from lpemu.formats.operands import is_wide
from lpemu.kinds.gemm.problem import Gemm
from lpemu.native.float_mode import ieee_mode


def transposed(x: Array | Quantized) -> Array | Quantized:
    """Of an operand whose blocks run along its last axis."""
    if isinstance(x, Quantized):
        return dataclasses.replace(x, codes=x.codes.mT.copy(), scales=x.scales.mT.copy(), axis=-2)
    return x.mT


@ieee_mode
def quantize_weights(problem: Gemm, format: str, block: int | None = None) -> Gemm:
    """The problem with b in fp8, "int8", "int4", or with zero points "uint8" or "uint4"; a stays as it is.

    Each column has a descale, or one for each `block` k. "mxfp4", "mxfp8" and "nvfp4" have their own scales.
    """
    scheme, k = checked_scheme("weight format", format), of_type("problem", problem, Gemm, "a Gemm").k
    if problem.descales != "none" or not (is_wide(problem.a) and is_wide(problem.b)):
        raise ValueError(
            f"weights are quantized from floats of 16 bits or more with no descales, not {problem!r}"
        )
    values, fields = problem.real_values("b").astype(np.float32), dict[str, Any]()
    if scheme in BLOCK_SCHEMES:
        if block is not None:
            raise ValueError(f"{scheme} has blocks of its own, so it takes no block={block}")
        fields["b"] = narrowed(values, scheme, ()).operand
    else:
        size = k if block is None else min(whole_number("block", block, 2), k)
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -k % size)])
        parts = narrowed(padded.reshape(*values.shape[:-1], -1, size), scheme, (-1,))
        for name, x in zip(("b", "b_descale", "b_zero_point"), parts, strict=True):
            if isinstance(x, np.ndarray):
                fields[name] = x.reshape(*values.shape[:-1], -1)[..., :k]
    if problem.k_axis("b") == -2:
        fields = {name: transposed(x) for name, x in fields.items()}
    return dataclasses.replace(problem, **fields, descale_block=block or problem.descale_block)


def in_groups(problem: Gemm, sizes: Sequence[int]) -> Gemm:
    """From a problem with a batch entry for each group, whose first matrix of a serves them all."""
    a, descale = problem.a, problem.a_descale
    first = (
        dataclasses.replace(a, codes=a.codes[0], scales=a.scales[0], axis=a.axis - 1)
        if isinstance(a, Quantized)
        else a[0]
    )
    descale = descale[0] if descale is not None and descale.ndim == 3 else descale
    return dataclasses.replace(problem, a=first, a_descale=descale, group_sizes=tuple(sizes))


def with_addends(problem: Gemm, seed: int, bias: bool, beta: float | None) -> Gemm:
    """Draws a bias, and a c for that beta, large enough to matter. Both are exact in bf16 and in fp16."""
    peaks = [np.abs(np.nan_to_num(problem.real_values(name), posinf=0, neginf=0)).max() for name in "ab"]
    size = np.ldexp(1.0, np.clip(np.frexp(peaks[0] * peaks[1] * np.sqrt(problem.k) / 32)[1], -6, 12))

    def drawn(name: str, shape: tuple[int, ...]) -> Array:
        return cast(np.rint(Stream(seed, name).bell(shape, 32)) / 32 * size, "bf16")

    fields: dict[str, Any] = {"bias": drawn("bias", (*problem.matrices, problem.n))} if bias else {}
    fields |= {} if beta is None else {"beta": beta, "c": drawn("c", problem.out_shape)}
    return dataclasses.replace(problem, **fields)
