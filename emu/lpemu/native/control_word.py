"""The routine that reads and writes the CPU's floating-point control register."""

import platform
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from lpemu.native.compiler import operation
from lpemu.native.float_mode import ControlWord

_ON_ARM = platform.machine().lower() in ("arm64", "aarch64")
# FPCR.FZ on Arm; MXCSR.FTZ and MXCSR.DAZ on x86.
_FLUSH_BITS = 1 << 24 if _ON_ARM else 1 << 15 | 1 << 6
_WORD = ir.IntType(64)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


@operation
def _read(_: Any) -> Any:
    def generate(_: Any, builder: Any, *unused: Any) -> Any:
        if _ON_ARM:
            return _call(builder, "llvm.aarch64.get.fpcr", _WORD)
        slot = cgutils.alloca_once_value(builder, _WORD(0))
        _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        return builder.load(slot)

    return types.int64(), generate


@operation
def _write(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        if _ON_ARM:
            _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), given[0])
        else:
            _call(
                builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, given[0])
            )
        return context.get_dummy_value()

    return types.void(types.int64), generate


def stop_flushing(arguments: ControlWord, start: int, stop: int) -> None:
    arguments.saved[0] = _read()
    _write(arguments.saved[0] & ~_FLUSH_BITS)


def restore(arguments: ControlWord, start: int, stop: int) -> None:
    _write(arguments.saved[0])
