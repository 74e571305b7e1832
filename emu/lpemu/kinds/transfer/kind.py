"""The tile transfer's record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lpemu.base.exports import on_first_use
from lpemu.core.fault import Fault
from lpemu.core.kind import Exact, Kind
from lpemu.core.result import Result
from lpemu.formats.arrays import codes_of
from lpemu.kinds.transfer.access import Indexed, Strided
from lpemu.kinds.transfer.compare import compare, idle
from lpemu.kinds.transfer.indices import Index
from lpemu.kinds.transfer.memory import Memory
from lpemu.kinds.transfer.problem import Transfer
from lpemu.kinds.transfer.strides import ByteStride, ElementStride

if TYPE_CHECKING:
    from lpemu.core.limits import Limits


@on_first_use
def _faults() -> Sequence[Fault]:
    from lpemu.kinds.transfer.faults import FAULTS

    return FAULTS


@on_first_use
def _fitted() -> Callable[[Transfer, Mapping[str, Any]], Iterable[Fault]]:
    from lpemu.kinds.transfer.faults import fitted_faults

    return fitted_faults


@on_first_use
def _limits() -> "Limits":
    from lpemu.kinds.transfer.strategies import TransferLimits

    return TransferLimits()


KIND = Kind[Transfer, Any](
    problem=Transfer,
    truth=lambda transfer: Result(codes_of(transfer.result())),
    judging=Exact(compare, "every outcome that the PTO ISA allows", idle, fitted=_fitted),
    faults=_faults,
    limits=_limits,
    records=(Memory, Strided, Indexed, ByteStride, ElementStride, *Index.__subclasses__()),
)
