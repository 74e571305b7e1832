"""Keeps results independent of the CPU's flush-to-zero flags, which torch and other libraries can set."""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np

from lpemu.native.arguments import I64s, pack
from lpemu.native.loader import machine_code

P = ParamSpec("P")
T = TypeVar("T")


class ControlWord(NamedTuple):
    saved: I64s


def _flushes() -> bool:
    smallest_normal = sys.float_info.min
    return smallest_normal / 2 * 2 != smallest_normal


def ieee_mode(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with subnormals honoured on this thread, and with numpy silent about Inf and NaN."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):
            if not _flushes():
                return function(*args, **kwargs)
            word = ControlWord(np.zeros(1, np.int64))
            machine_code("lpemu.native.control_word", "stop_flushing").call(pack(word), 0, 0)
            try:
                return function(*args, **kwargs)
            finally:
                machine_code("lpemu.native.control_word", "restore").call(pack(word), 0, 0)

    return guarded
