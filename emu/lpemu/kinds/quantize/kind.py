"""Quantization's record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lpemu.base.exports import on_first_use
from lpemu.core.fault import Fault
from lpemu.core.kind import Cases, Exact, Kind
from lpemu.kinds.quantize.compare import compare, idle, nearest
from lpemu.kinds.quantize.problem import Quantize
from lpemu.kinds.quantize.truth import truth

if TYPE_CHECKING:
    from typer import Typer

    from lpemu.core.limits import Limits


@on_first_use
def _faults() -> Sequence[Fault]:
    from lpemu.kinds.quantize.faults import FAULTS

    return FAULTS


@on_first_use
def _fitted() -> Callable[[Quantize, Mapping[str, Any]], Iterable[Fault]]:
    from lpemu.kinds.quantize.causes import fitted_faults

    return fitted_faults


@on_first_use
def _limits() -> "Limits":
    from lpemu.kinds.quantize.strategies import QuantizeLimits

    return QuantizeLimits()


@on_first_use
def _cases() -> Cases[Quantize]:
    from lpemu.kinds.quantize.cases import CASES

    return CASES


@on_first_use
def _command() -> "Typer":
    from lpemu.kinds.quantize.command import app

    return app


@on_first_use
def _shipped() -> type[Any]:
    from lpemu.kinds.quantize.shipped import ConvertKernel

    return ConvertKernel


KIND = Kind[Quantize, Any](
    problem=Quantize,
    truth=truth,
    judging=Exact(compare, "every result that float32 arithmetic can give", idle, nearest, fitted=_fitted),
    faults=_faults,
    limits=_limits,
    cases=_cases,
    command=_command,
    shipped=_shipped,
    operands=("x",),
)
