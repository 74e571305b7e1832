"""Loads a kernel's machine code, compiling it first if the cache lacks it.

Importing numba takes several times as long as a small check, so a cached kernel is loaded without it,
and without importing the module that defines the kernel.
"""

import ctypes
import os
import threading
from typing import Any, NamedTuple

from lpemu.base import progress
from lpemu.native.cache import cache_key, read_cached, write_cached

# numba's own convention: status = function(result*, exception*, arguments*, start, stop).
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_char_p] * 3, ctypes.c_int64, ctypes.c_int64)
_SLOT_BYTES = 8


class MachineCode(NamedTuple):
    address: int
    function: Any
    engine: Any  # Owns the memory that the code lies in.

    def call(self, words: bytes, start: int, stop: int) -> None:
        """Run with the GIL released."""
        unread = ctypes.create_string_buffer(_SLOT_BYTES)
        if self.function(unread, unread, words, start, stop):
            raise RuntimeError("a compiled kernel raised an exception")


_loaded: dict[tuple[object, ...], MachineCode] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def machine_code(module: str, function: str, constants: tuple[object, ...] = ()) -> MachineCode:
    name = (module, function, constants)
    if name not in _loaded:
        with _lock:
            if name not in _loaded:
                _loaded[name] = _link(_object_code(module, function, constants))
    return _loaded[name]


def _object_code(module: str, function: str, constants: tuple[object, ...]) -> bytes:
    key = cache_key(module, repr((function, constants)))
    content = read_cached(key)
    if content is None:
        progress.note("compiling for this CPU; later runs reuse the result")
        from lpemu.native.compiler import compile_kernel

        symbol, code = compile_kernel(module, function, constants)
        content = symbol.encode() + b"\n" + code
        write_cached(key, content)
    return content


def _link(content: bytes) -> MachineCode:
    import llvmlite.binding as llvm

    symbol, code = content.split(b"\n", 1)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context=llvm.create_context()), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(symbol.decode())
    return MachineCode(address, _PROTOTYPE(address), engine)
