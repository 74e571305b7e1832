"""One attention of a model, under a narrowing."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from lpemu.core.compute import emulate
from lpemu.core.storage import WIDE, read_back
from lpemu.formats.narrowing import BLOCK_SCHEMES
from lpemu.kinds.attention.budget.inputs import scaled_values, through_storage
from lpemu.kinds.attention.generate import quantize_attention
from lpemu.kinds.attention.problem import Attention
from lpemu.kinds.attention.suited import suited_to
from lpemu.kinds.attention.torch_call import Call
from lpemu.models.narrowing import Narrowing
from lpemu.models.tensors import as_float32, like

_LOGITS_AT_ONCE = 1 << 22


def narrowed_attention(call: Call, out: Any, narrowing: Narrowing) -> tuple[Any, str | None]:
    """What takes the place of the model's `out`, in float32, and the evidence of a recipe."""
    shared = narrowing.shared_format
    if narrowing.recipe is not None:
        real = call.problem()
        if shared:
            problem = _quantized(real, narrowing)
        else:
            wide = through_storage(real, narrowing.qkv, for_kernel=True)
            problem = dataclasses.replace(wide, out_format=wide.formats[0])
        result = emulate(problem, narrowing.recipe)
        # No kernel that widens its operands was measured.
        is_widened = not shared and any(x.scheme not in WIDE for x in narrowing.qkv.values())
        return like(out, result.out).reshape(out.shape), "assumed" if is_widened else result.evidence
    if shared:
        problem = _quantized(call._replace(bias=None).problem(), narrowing)
        values = {name: scaled_values(problem, name) for name in "qkv"}
    else:
        values = {name: read_back(as_float32(getattr(call, name)), x) for name, x in narrowing.qkv.items()}
    narrow = _attend(call._replace(**{name: like(out, x) for name, x in values.items()})).reshape(out.shape)
    if out.element_size() < 4:
        # A 16-bit model keeps its own rounding errors, so that a format which changes no value costs nothing.
        narrow = out + (narrow - _attend(call).reshape(out.shape))
    return narrow, None


def _quantized(real: Attention, narrowing: Narrowing) -> Attention:
    scheme, scales, _ = narrowing.qkv["q"]
    return quantize_attention(
        real.q,
        real.k,
        real.v,
        {"": "mx", "token": "row"}.get(scales, scales),
        **({} if narrowing.recipe is None else suited_to(narrowing.recipe))
        | {"format": BLOCK_SCHEMES.get(scheme, {}).get("format", scheme)},
        **{name: getattr(real, name) for name in ("scale", "mask", "sink", "bias", "softcap")},
        out_format="fp16" if real.codes[0].dtype == np.float16 else "bf16",
    )


def _attend(call: Call) -> Any:
    """In float32 on the model's device, a band of queries at a time."""
    (batch, heads, queries, dim), keys = call.q.shape, call.k.shape[2]
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (call.k, call.v))
    bands, positions = [], torch.arange(max(queries, keys), device=k.device)
    for rows in positions[:queries].split(max(1, _LOGITS_AT_ONCE // (batch * heads * keys))):
        logits = call.q[:, :, rows].float() @ k.mT * (call.scale or 1 / math.sqrt(dim))
        if call.softcap is not None:
            logits = call.softcap * (logits / call.softcap).tanh()
        if call.bias is not None:
            logits += call.bias.expand(-1, -1, queries, -1)[:, :, rows]
        if call.is_causal:
            logits.masked_fill_(positions[:keys] > rows[:, None], -torch.inf)
        if call.sink is not None:
            logits = torch.cat([logits, call.sink.float()[:, None, None].expand(*logits.shape[:3], 1)], -1)
        bands.append(logits.softmax(-1)[..., :keys].nan_to_num(0) @ v)
    return torch.cat(bands, 2)
