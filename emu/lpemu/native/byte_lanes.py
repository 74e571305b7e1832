"""Arithmetic on int32 blocks whose every word holds four signed bytes."""

from typing import Any

from llvmlite import ir

from lpemu.native.block import llvm_call, rowwise
from lpemu.native.compiler import operation
from lpemu.native.cpu import LANES

_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)


def _bytewise(name: str, a: Any, b: Any) -> Any:
    def emit(builder: Any, _: Any, x: Any, y: Any) -> Any:
        return builder.bitcast(
            llvm_call(builder, name, *(builder.bitcast(v, _BYTES) for v in (x, y))), x.type
        )

    return (a if a.rows >= b.rows else b)(a, b), rowwise(emit)


@operation
def add_bytes(_: Any, a: Any, b: Any) -> Any:
    """Sums saturate at −128 and 127."""
    return _bytewise("sadd.sat", a, b)


@operation
def larger_bytes(_: Any, a: Any, b: Any) -> Any:
    return _bytewise("smax", a, b)
