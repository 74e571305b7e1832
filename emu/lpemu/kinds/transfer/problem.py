"""One transfer as a problem, and the check of what a device made of it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lpemu.core.problem import Output
from lpemu.formats.arrays import Array
from lpemu.kinds.transfer.access import Access, Indexed, Strided
from lpemu.kinds.transfer.elements import Pad
from lpemu.kinds.transfer.memory import Memory, as_memory
from lpemu.kinds.transfer.operations import planned_writes, read, valid_codes, write

_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Transfer:
    """A load or gather from `memory`, or with a `tile` a store or scatter to it. It keeps a copy of the memory."""

    kind: ClassVar[str] = "tile"

    memory: Any
    access: Access
    tile: Any = None
    pad: Pad = "null"

    def __post_init__(self) -> None:
        if not isinstance(self.access, Strided | Indexed):
            raise TypeError(f"access must be Strided(...) or Indexed(...), not {type(self.access).__name__}")
        self.access.element.pad_code(self.pad)
        tile = None if self.tile is None else valid_codes(self.access, self.tile, "tile").copy()
        vars(self).update(memory=as_memory(self.memory).copy(), tile=tile)

    def describe(self) -> str:
        names = ("load", "store") if isinstance(self.access, Strided) else ("gather", "scatter")
        return f"{names[self.tile is not None]} of {self.access.element} {list(self.access.shape)}"

    @property
    def outputs(self) -> dict[str, Output]:
        access = self.access
        tile = (isinstance(access, Indexed) and access.physical) or access.shape
        return {"out": Output(tile if self.tile is None else self.memory.data.shape, None)}

    def result(self) -> Array:
        """The tile that is read, or the bytes of the memory after the write."""
        if self.tile is None:
            return read(self.memory, self.access, self.pad)
        after = self.memory.copy()
        write(after, self.access, self.tile)
        return np.asarray(after.data)


class Mismatch(NamedTuple):
    # A lane (row, column) of a tile that was read, or an address in memory that was written.
    where: tuple[int, int] | int
    found: int
    allowed: tuple[int, ...]

    def __str__(self) -> str:
        place = f"address {self.where:#x}" if isinstance(self.where, int) else f"lane {self.where}"
        allowed = " or ".join(f"{code:#x}" for code in self.allowed[:_SHOWN])
        return f"{place} holds {self.found:#x}, not {allowed}{' or …' * (len(self.allowed) > _SHOWN)}"


@dataclass(frozen=True, eq=False)
class TransferCheck:
    """`wrong` marks the lanes of a tile that was read, or the bytes of a memory that was written."""

    wrong: Array
    # The first few.
    mismatches: tuple[Mismatch, ...]

    @property
    def ok(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        counts = f"{np.count_nonzero(self.wrong)} of {self.wrong.size} {'lanes' if self.wrong.ndim == 2 else 'bytes'}"
        return "\n  ".join(
            [f"{'pass' if self.ok else 'fail'}: {counts} are wrong", *map(str, self.mismatches)]
        )


def check(transfer: Transfer, observed: Any) -> TransferCheck:
    """Compare bits with every outcome that the ISA allows. `observed` is the tile, or the memory afterwards.

    Any of the lanes that collide in a scatter or a store may win, and a "null" pad may hold anything.
    """
    if not isinstance(transfer, Transfer):
        raise TypeError(f"transfer must be a Transfer, not {type(transfer).__name__}")
    return (
        _check_read(transfer, observed)
        if transfer.tile is None
        else _check_write(transfer, as_memory(observed))
    )


def _check_read(transfer: Transfer, observed: Any) -> TransferCheck:
    access = transfer.access
    expected = access.element.codes(transfer.result(), "the result")
    found = valid_codes(access, observed, "observed")
    if isinstance(access, Indexed) and transfer.pad != "null":
        found = access.element.codes(observed, "observed")
    wrong = found != expected[: found.shape[0], : found.shape[1]]
    if isinstance(access, Indexed) and transfer.pad == "null":
        wrong &= access.unmasked
    lanes = [(row, column) for row, column in np.argwhere(wrong)[:_SHOWN].tolist()]
    return TransferCheck(
        wrong, tuple(Mismatch(lane, int(found[lane]), (int(expected[lane]),)) for lane in lanes)
    )


def _check_write(transfer: Transfer, after: Memory) -> TransferCheck:
    before, element = transfer.memory, transfer.access.element
    if after.data.size != before.data.size:
        raise ValueError(
            f"observed has {after.data.size} bytes; it must be all {before.data.size} of the memory"
        )
    writes = planned_writes(before, transfer.access, transfer.tile)
    places, found = writes.places, after.words(element.size)[writes.offsets]
    if element.bits == 4:
        found = (found >> writes.shifts) & 15
    lost = np.flatnonzero(~np.isin(places, places[found == writes.codes]))

    spans = writes.offsets[:, None] + np.arange(element.size)
    written = np.zeros_like(before.data)
    np.bitwise_or.at(written, spans, np.uint8(15 if element.bits == 4 else 255) << writes.shifts[:, None])
    wrong = ((before.data ^ after.data) & ~written) != 0
    mismatches = [
        Mismatch(before.start + offset, int(after.data[offset]), (int(before.data[offset]),))
        for offset in np.flatnonzero(wrong)[:_SHOWN].tolist()
    ]
    wrong[spans[lost]] = True
    for lane in lost[np.unique(places[lost], return_index=True)[1][:_SHOWN]]:
        allowed = tuple(np.unique(writes.codes[places == places[lane]]).tolist())
        mismatches.append(Mismatch(before.start + int(writes.offsets[lane]), int(found[lane]), allowed))
    return TransferCheck(wrong, tuple(sorted(mismatches)[:_SHOWN]))
