"""The handle by which Python code runs a routine.

A routine is a plain function `name(arguments: SomeNamedTuple, start: int, stop: int) -> None` that handles
items `start` to `stop` of a job. It lives in a module of its own, which is imported only to compile it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from lpemu.native.arguments import pack
from lpemu.native.cpu import round_up
from lpemu.native.float_mode import ieee_mode
from lpemu.native.loader import MachineCode, machine_code
from lpemu.native.threads import share

_CACHE_LINE = 64


class Routine:
    """`Routine("lpemu.x.y", "f")`; with constants, the routine is what `f(*constants)` returns."""

    def __init__(self, module: str, function: str, *constants: object) -> None:
        self._name = (module, function, constants)

    @ieee_mode
    def _code(self) -> MachineCode:
        return machine_code(*self._name)

    @property
    def address(self) -> int:
        """For `call_routine` in another routine."""
        return self._code().address

    def run(
        self,
        arguments: tuple[Any, ...] | Callable[[], tuple[Any, ...]],
        count: int,
        work: float = 0,
        task: str = "",
    ) -> None:
        """Handle items 0 to `count`, on several threads if `work` (in multiply-adds) repays it.

        Where the arguments include scratch memory, give a function that makes them: each thread calls it.
        """
        code = self._code()

        def make_worker() -> Callable[[int, int], None]:
            own = arguments if isinstance(arguments, tuple) else arguments()
            words = pack(own)

            def worker(start: int, stop: int, keep_alive: object = own) -> None:
                code.call(words, start, stop)

            return worker

        share(count, work, make_worker, task)


def scratch(count: int, dtype: npt.DTypeLike = np.float32) -> npt.NDArray[Any]:
    """Uninitialised memory that starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype)


def carve(**counts: int) -> dict[str, npt.NDArray[np.float32]]:
    """Named float32 scratch arrays, from one allocation."""
    padded = [round_up(count, _CACHE_LINE // 4) for count in counts.values()]
    memory, starts = scratch(sum(padded)), itertools.accumulate(padded, initial=0)
    return {
        name: memory[start : start + count]
        for (name, count), start in zip(counts.items(), starts, strict=False)
    }
