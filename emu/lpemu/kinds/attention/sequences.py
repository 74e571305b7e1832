"""Where each sequence of an attention problem lies in its tensors."""

from typing import Any, NamedTuple

import numpy as np

from lpemu.base.checks import whole_number


class Span(NamedTuple):
    """One sequence's queries, or its keys: their place along the length axis, and their first descale block."""

    start: int
    length: int
    first_block: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.length)


class Sequence(NamedTuple):
    # Its entry of the batch axis, which is 0 for all sequences in group mode.
    batch: int
    queries: Span
    keys: Span


def as_lengths(what: str, lengths: Any) -> tuple[int, ...] | None:
    if lengths is None:
        return None
    if np.ndim(lengths) != 1 or len(lengths) == 0:
        raise (ValueError if np.ndim(lengths) else TypeError)(
            f"{what} must list one length per sequence, not {lengths!r}"
        )
    return tuple(whole_number(f"each of {what}", length, 0) for length in np.asarray(lengths).tolist())


def batch_spans(what: str, lengths: tuple[int, ...] | None, batch: int, extent: int) -> list[Span]:
    if lengths is not None and (len(lengths) != batch or max(lengths) > extent):
        raise ValueError(f"{what} is {list(lengths)}; batch mode needs {batch} lengths of at most {extent}")
    return [Span(0, length, 0) for length in lengths or [extent] * batch]


def group_spans(
    what: str, lengths: tuple[int, ...] | None, padded: tuple[int, ...] | None, extent: int, block: int
) -> list[Span]:
    if lengths is None:
        raise ValueError(f"group mode needs {what}")
    slots = padded or lengths
    if len(slots) != len(lengths) or any(slot < length for slot, length in zip(slots, lengths, strict=True)):
        raise ValueError(f"the padded lengths {list(slots)} must match and cover {what} {list(lengths)}")
    if sum(slots) != extent:
        raise ValueError(f"{what} {list(slots)} add up to {sum(slots)}, but the tensor's length is {extent}")
    spans, start, first_block = [], 0, 0
    for length, slot in zip(lengths, slots, strict=True):
        spans.append(Span(start, length, first_block))
        start, first_block = start + slot, first_block + -(-length // block)
    return spans
