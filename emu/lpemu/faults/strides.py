"""A row stride that counts elements, handed to something that counts bytes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from lpemu.faults.fault import Forms, fault
from lpemu.formats.arrays import Array, codes_of, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.packing import pack, unpack
from lpemu.formats.record import Format
from lpemu.pipelines.emulate import emulate
from lpemu.problems.result import Result
from lpemu.tiles.access import Strided
from lpemu.tiles.indices import ByteOffsets, ElementOffsets
from lpemu.tiles.strides import ByteStride, ElementStride
from lpemu.tiles.transfer import Transfer

_INPUTS = {"attention": ("q", "k", "v"), "gemm": ("a", "b"), "rope": ("x",)}
# A kernel that finds each tile through a typed pointer goes wrong only within the tile.
_TILE_ROWS = (16, 32, 64, 128)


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


def _format(tensor: Array | Quantized) -> Format:
    return tensor.format if isinstance(tensor, Quantized) else format_of(tensor)


def _misread(tensor: Array | Quantized, row_axis: int, tile_rows: int | None) -> Array | Quantized:
    """Each run of `tile_rows` along `row_axis` starts where it should; with None, only the tensor does.

    4-bit rows lie twice too far apart, and what is read past the end is zero, as from a buffer load.
    """
    format, array = _format(tensor), tensor.codes if isinstance(tensor, Quantized) else tensor
    stored = pack(array, format) if format.bits == 4 else np.ascontiguousarray(array).view(np.uint8)
    row_bytes, columns = stored.shape[-1], array.shape[-1]
    # Rows are numbered as they lie in memory.
    numbers: Array = np.arange(array.size // columns).reshape(array.shape[:-1])
    astray = numbers
    if tile_rows is not None:
        within = np.indices(numbers.shape)[row_axis] % tile_rows
        astray = within * (numbers.strides[row_axis] // numbers.itemsize)
    starts = np.minimum((numbers - astray) * row_bytes + astray * columns, stored.size)
    memory = np.pad(stored.ravel(), (0, row_bytes))
    rows = np.lib.stride_tricks.sliding_window_view(memory, row_bytes)[starts]
    codes = unpack(rows, format, count=columns) if format.bits == 4 else rows.view(codes_of(array).dtype)
    return (
        dataclasses.replace(tensor, codes=codes) if isinstance(tensor, Quantized) else codes.view(array.dtype)
    )


@fault(
    "stride-in-elements",
    "A row stride that counts elements is taken for bytes",
    "an input of several rows whose elements do not take one byte each",
    *_INPUTS,
    "tile",
)
def stride_in_elements(problem: Any, recipe: Any, correct: Result) -> Forms:
    if isinstance(problem, Transfer):
        yield from ((form, Result(faulty.result())) for form, faulty in faulty_transfers(problem))
        return
    tensors = {name: getattr(problem, name) for name in _INPUTS[problem.kind]}
    tensors = {name: x for name, x in tensors.items() if _format(x).bits not in (6, 8)}
    if not tensors:
        return
    axes = {name: _row_axis(problem, len(x.shape)) for name, x in tensors.items()}
    tallest = max(x.shape[axes[name]] for name, x in tensors.items())

    def replayed(names: list[str], how: str, tile_rows: int | None) -> tuple[str, Result]:
        misread = {name: _misread(tensors[name], axes[name], tile_rows) for name in names}
        return f"{', '.join(names)}{how}", emulate(dataclasses.replace(problem, **misread), recipe)

    for names in [list(tensors), *([name] for name in tensors if len(tensors) > 1)]:
        yield replayed(names, "", tallest)
        if any(np.prod(tensors[name].shape[:-1]) > tensors[name].shape[axes[name]] for name in names):
            yield replayed(names, ", along every axis", None)
    for tile_rows in (rows for rows in _TILE_ROWS if rows < tallest):
        yield replayed(list(tensors), f", within tiles of {tile_rows} rows", tile_rows)


def _row_axis(problem: Any, rank: int) -> int:
    return (
        int(problem.layout.index("s"))
        if problem.kind == "attention"
        else rank - 2
        if problem.kind == "gemm"
        else 0
    )


FAULTS = (stride_in_elements,)
