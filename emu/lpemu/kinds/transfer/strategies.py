"""Hypothesis strategies for tile transfers: an access, a memory that fits it, and for a write its tile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from hypothesis import strategies as st

from lpemu.base.checks import unknown, whole_number
from lpemu.core.limits import Limits
from lpemu.core.strategies import generators, lengths, weighted
from lpemu.kinds.transfer.access import Access, Indexed, Strided
from lpemu.kinds.transfer.elements import ELEMENTS, Element, Pad, get_element
from lpemu.kinds.transfer.indices import ByteOffsets, ElementOffsets, Index, LinearIndices, RowIndices
from lpemu.kinds.transfer.memory import Memory
from lpemu.kinds.transfer.problem import Transfer
from lpemu.kinds.transfer.strides import ByteStride, ElementStride, Stride

Operation = Literal["load", "store", "gather", "scatter"]
IndexForm = Literal["byte", "element", "row", "linear"]

_OPERATIONS, _INDEX_FORMS = get_args(Operation), get_args(IndexForm)
_LARGEST_EXTENT = 1024
# Addresses are drawn from here on, so that negative displacements stay above zero.
_ORIGINS = (1 << 28, 1 << 32, 1 << 63)
_MARGIN = 16


def _stride(draw: st.DrawFn, element: Element, columns: int, may_overlap: bool) -> Stride:
    pitches = (columns, 4), (columns + 1, 2), (2 * columns, 2), (columns // 2, may_overlap), (0, may_overlap)
    stride = ElementStride(draw(weighted(*pitches)))
    return ByteStride(stride.in_bytes(element)) if draw(st.booleans()) else stride


def _index(draw: st.DrawFn, element: Element, shape: tuple[int, int], form: IndexForm) -> Index:
    dtype = np.dtype(draw(st.sampled_from(["int32", "uint32", "int64", "uint64"])))
    rng, lanes = draw(generators()), (shape[0],) if form == "row" else shape
    # A narrow range makes lanes collide.
    reach = draw(st.sampled_from([4 * int(np.prod(lanes)), 3]))
    index = rng.integers(-reach if dtype.kind == "i" else 0, reach, lanes).astype(dtype)
    if form in ("byte", "element"):
        return ByteOffsets(index * element.size) if form == "byte" else ElementOffsets(index)
    stride = _stride(draw, element, shape[1], may_overlap=False)
    return RowIndices(index, shape[1], stride) if form == "row" else LinearIndices(index, stride)


def _memory(rng: np.random.Generator, access: Access, margin: int) -> Memory:
    """Random bytes around the active lanes. Masked lanes may point outside them."""
    addresses, active, _ = access.lanes()
    touched = addresses[active] if active.any() else addresses
    first, end = int(touched.min()) - margin, int(touched.max()) + access.element.size + margin
    return Memory(rng.integers(0, 256, end - first, np.uint8), first)


@st.composite
def _transfers(
    draw: st.DrawFn,
    operations: Sequence[str],
    elements: Sequence[Element],
    forms: Sequence[IndexForm],
    largest: tuple[int, int],
    faults: bool,
) -> Transfer:
    operation = draw(st.sampled_from(operations))
    is_strided = operation in ("load", "store")
    element = draw(st.sampled_from([element for element in elements if is_strided or element.bits > 4]))
    rows, columns = (draw(lengths(most, (8,))) for most in largest)
    physical = 1 << (rows - 1).bit_length(), 1 << (columns - 1).bit_length()
    base, rng = draw(st.sampled_from(_ORIGINS)) + element.size * draw(st.integers(0, 9)), draw(generators())
    access: Access
    if is_strided:
        stride = _stride(draw, element, columns, may_overlap=True) if draw(weighted((1, 4), (0, 1))) else None
        access = Strided(element, (rows, columns), stride, base, physical)
    else:
        index = _index(draw, element, (rows, columns), draw(st.sampled_from(forms)))
        mask = rng.random((rows, columns)) < 0.6 if draw(st.booleans()) else None
        access = Indexed(element, index, base, mask, physical)
    memory = _memory(rng, access, draw(st.sampled_from([0, _MARGIN])))
    if faults and draw(st.booleans()):
        access = replace(
            access, base=base + draw(st.sampled_from([1, -element.size, _MARGIN + element.size]))
        )
    if operation in ("store", "scatter"):
        codes = rng.integers(0, 1 << element.bits, (rows, columns), f"u{element.size}")
        return Transfer(memory, access, codes.view(element.dtype))
    pads: Sequence[Pad] = get_args(Pad)[: 4 if element.limits else 2]
    return Transfer(memory, access, pad="null" if is_strided else draw(st.sampled_from(pads)))


def _names(what: str, given: str | Sequence[str], known: Sequence[str]) -> tuple[Any, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in set(names) - set(known) if names else [given]:
        raise unknown(what, name, known)
    return names


def tile_transfers(
    operations: Operation | Sequence[Operation] = _OPERATIONS,
    elements: str | Sequence[Any] = tuple(ELEMENTS),
    index_forms: IndexForm | Sequence[IndexForm] = _INDEX_FORMS,
    *,
    max_rows: int = 32,
    max_columns: int = 64,
    faults: bool = False,
) -> st.SearchStrategy[Transfer]:
    """Transfers aimed at padded and overlapping rows, odd 4-bit widths, negative indices and colliding lanes.

    With `faults`, some are misaligned or leave the memory, so that `result()` raises an AccessFault.
    """
    chosen = _names("operation", operations, _OPERATIONS)
    types = [get_element(element) for element in ([elements] if isinstance(elements, str) else elements)]
    possible = [name for name in chosen if any(name in ("load", "store") or x.bits > 4 for x in types)]
    if not possible:
        raise ValueError(
            f"elements {elements!r} has no type for {' or '.join(chosen)}; 4-bit types need a stride"
        )
    rows = whole_number("max_rows", max_rows, 1, _LARGEST_EXTENT)
    columns = whole_number("max_columns", max_columns, 1, _LARGEST_EXTENT)
    forms = _names("index form", index_forms, _INDEX_FORMS)
    return _transfers(possible, types, forms, (rows, columns), faults)


@dataclass(frozen=True, kw_only=True)
class TransferLimits(Limits):
    """The arguments of `tile_transfers`."""

    operations: tuple[Operation, ...] = _OPERATIONS
    elements: tuple[str, ...] = tuple(ELEMENTS)
    index_forms: tuple[IndexForm, ...] = _INDEX_FORMS
    max_rows: int = 32
    max_columns: int = 64

    def problems(self) -> st.SearchStrategy[Transfer]:
        return tile_transfers(**vars(self))
