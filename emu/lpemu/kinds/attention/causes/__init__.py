"""The causes of a wrong attention output that are fitted to it."""

from collections.abc import Iterator

from lpemu.core.lead import Fitting, Lead, Sample
from lpemu.formats.arrays import Array
from lpemu.kinds.attention.causes.keys import key_leads
from lpemu.kinds.attention.causes.rows import Rows
from lpemu.kinds.attention.causes.softmax import softmax_leads
from lpemu.kinds.attention.causes.specials import traces
from lpemu.kinds.attention.problem import Attention

# A search for keys holds each row's terms.
_TERMS_AT_ONCE, _LEAST_ROWS, _MOST_ROWS = 1 << 22, 4, 24


def _leads(problem: Attention, sample: Sample) -> Iterator[Lead]:
    rows = Rows(problem, sample)
    if rows.keys:
        yield from softmax_leads(rows)
        yield from key_leads(rows)


def _terms(problem: Attention, sample: Sample) -> Iterator[Array]:
    rows = Rows(problem, sample)
    for weights, head, out in zip(rows.weights, rows.kv_heads, sample.truth, strict=True):
        yield weights[:, None] * (rows.v[head] - out)


def _sample_rows(problem: Attention) -> int:
    longest = max(keys.length for _, _, keys in problem.sequences)
    return min(max(_TERMS_AT_ONCE // max(longest * problem.v_dim, 1), _LEAST_ROWS), _MOST_ROWS)


FITTING = Fitting(_leads, traces, "key", _terms, _sample_rows, spans_groups=True)
