"""Faults of tile transfers."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from lpemu.core.fault import AnswerTo, Forms
from lpemu.core.result import Result
from lpemu.formats.arrays import codes_of
from lpemu.judge.faults.strides import stride_fault
from lpemu.kinds.transfer.access import Strided
from lpemu.kinds.transfer.indices import ByteOffsets, ElementOffsets
from lpemu.kinds.transfer.memory import AccessFault
from lpemu.kinds.transfer.problem import Transfer
from lpemu.kinds.transfer.strides import ByteStride, ElementStride


def faulty_transfers(transfer: Transfer) -> Iterator[tuple[str, Transfer]]:
    """The transfer with a count of elements where bytes belong."""
    access, element = transfer.access, transfer.access.element
    holder: Any = access if isinstance(access, Strided) else access.index
    changes: dict[str, Any]
    if element.bits == 8:
        return
    if isinstance(holder, ByteOffsets | ElementOffsets):
        base = np.uint64(access.base)
        counts = (access.lanes().addresses - base).astype(np.int64) // element.size
        form, changes = "the index", {"index": ByteOffsets(counts)}
    else:
        size = access.row_bytes if isinstance(access, Strided) else holder.row_bytes(element)
        count = (
            holder.stride.elements if isinstance(holder.stride, ElementStride) else size * 8 // element.bits
        )
        form, stride = f"a stride of {count} bytes for {size}", ByteStride(count)
        changes = (
            {"stride": stride} if holder is access else {"index": dataclasses.replace(holder, stride=stride)}
        )
    yield form, dataclasses.replace(transfer, access=dataclasses.replace(access, **changes))


def _stride_in_elements(transfer: Transfer, recipe: None, correct: Result) -> Forms:
    for form, faulty in faulty_transfers(transfer):
        # Where the device would have faulted too, it leaves no output to explain.
        with contextlib.suppress(AccessFault):
            yield form, AnswerTo(codes_of(faulty.result()), problem=faulty)


FAULTS = (stride_fault(_stride_in_elements),)
