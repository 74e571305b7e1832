"""An fp8 flash attention with sinks in Triton, fuzzed by lpemu. It needs an NVIDIA GPU with fp8:

pytest examples/triton_attention.py
"""

import pytest

from lpemu.testing import AttentionLimits, attention_problems, fuzz

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

ROWS, KEYS = 64, 64
LOG2_E = tl.constexpr(1.4426950408889634)
# P is at most 1. Lifting it to the top of e4m3's range keeps small weights from rounding to zero.
P_LIFT = tl.constexpr(256.0)


@triton.jit(do_not_specialize=["queries", "keys", "group", "heads", "shift", "left", "right", "prefix"])
def attention_kernel(
    q, k, v, sinks, logit_scales, v_descales, out, lse,
    queries, keys, group, heads, shift, left, right, prefix,
    DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    kv_head = head // group
    i, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)
    rows = (head * queries + i[:, None]) * DIM + d[None, :]
    q_tile = tl.load(q + rows, i[:, None] < queries, 0.0)
    c = tl.load(logit_scales + head) * LOG2_E

    # The sink is one more column of the softmax, with a value of zero.
    sink = tl.load(sinks + head % heads)
    m = tl.zeros([ROWS], tl.float32) + sink * LOG2_E
    total = tl.zeros([ROWS], tl.float32) + tl.where(sink == -float("inf"), 0.0, 1.0)
    o = tl.zeros([ROWS, DIM], tl.float32)
    for j0 in range(0, keys, KEYS):
        j = j0 + tl.arange(0, KEYS)
        columns = (kv_head * keys + j[:, None]) * DIM + d[None, :]
        k_tile = tl.load(k + columns, j[:, None] < keys, 0.0)
        v_tile = tl.load(v + columns, j[:, None] < keys, 0.0)
        distance = j[None, :] - (i[:, None] + shift)
        in_prefix = (j[None, :] < prefix) & (i[:, None] < keys)
        allowed = (j[None, :] < keys) & (distance <= right) & ((distance >= -left) | in_prefix)
        s = tl.where(allowed, tl.dot(q_tile, tl.trans(k_tile)) * c, -float("inf"))

        new_m = tl.maximum(m, tl.max(s, 1))
        reference = tl.where(new_m == -float("inf"), 0.0, new_m)
        p, rescale = tl.exp2(s - reference[:, None]), tl.exp2(m - reference)
        total = total * rescale + tl.sum(p, 1)
        # Hopper sums fp8 products to 14 bits, so each tile starts from zero and is added in float32.
        o = o * rescale[:, None] + tl.dot((p * P_LIFT).to(tl.float8e4nv), v_tile, max_num_imprecise_acc=KEYS)
        m = new_m

    factor = tl.where(total == 0, 0.0, tl.load(v_descales + kv_head) / (P_LIFT * total))
    tl.store(out + rows, (o * factor[:, None]).to(tl.bfloat16), i[:, None] < queries)
    tl.store(lse + head * queries + i, (m + tl.log2(total)) / LOG2_E, i < queries)


def attention(q, k, v, q_descale, k_descale, v_descale, sinks=None, mask=None):
    """q, k and v are e4m3 [batch, heads, length, dim], and each descale is a scalar or [batch, heads]."""
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    group, everything = heads // kv_heads, queries + keys
    logit_scales = q_descale * k_descale.expand(batch, kv_heads).repeat_interleave(group, 1) / dim**0.5
    v_descales = v_descale.expand(batch, kv_heads).contiguous()
    sinks = torch.full((heads,), -torch.inf, device=q.device) if sinks is None else sinks
    window = (
        (0, -1, -1, 0) if mask is None else (mask.offset(queries, keys), mask.left, mask.right, mask.prefix)
    )
    shift, prefix = window[0], window[3]
    left, right = (everything if reach < 0 else reach for reach in window[1:3])
    out = torch.empty(q.shape, dtype=torch.bfloat16, device=q.device)
    lse = torch.empty(q.shape[:3], device=q.device)
    attention_kernel[triton.cdiv(queries, ROWS), batch * heads](
        q, k, v, sinks, logit_scales, v_descales, out, lse,
        queries, keys, group, heads, shift, left, right, prefix, dim, ROWS, KEYS,
    )  # fmt: skip
    return out, lse


LIMITS = AttentionLimits(
    dims=(64, 128),
    descales=("pt", "ph"),
    masks=("none", "causal", "window", "prefix"),
    anchors=("bottom_right", "top_left"),
    sink=True,
    key_tile=KEYS,
)


@fuzz(attention_problems(LIMITS), device="cuda")
def test_attention(p):
    return attention(p.q, p.k, p.v, p.q_descale, p.k_descale, p.v_descale, p.sink, p.mask)
