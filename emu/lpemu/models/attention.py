"""One attention of a model, under a narrowing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lpemu.core.compute import emulate
from lpemu.formats.devices import Device
from lpemu.formats.narrowing import kernel_format, narrowed
from lpemu.kinds.attention.narrowing import narrowed_attention as narrowed_problem
from lpemu.kinds.attention.torch_call import Call
from lpemu.models.narrowing import Narrowing
from lpemu.models.tally import Tally
from lpemu.models.tensors import for_torch, like


def narrowed_attention(call: Call, own: Callable[[], Any], narrowing: Narrowing, tally: Tally) -> Any:
    """What takes the place of the model's own output, in its shape and type."""
    tally.count((x, getattr(call, name)) for name, x in narrowing.qkv.items())
    recipe: Any = narrowing.recipe
    if recipe is not None:
        real, out = call.problem(), own()
        made = narrowed_problem(real, for_torch(narrowing.qkv, out.device), recipe, next(tally.draws))
        wide = kernel_format(narrowing.qkv.values(), real.codes[0].dtype == np.float16)
        result = emulate(dataclasses.replace(made.problem, out_format=wide), recipe)
        tally.emulated(result.evidence, (*made.widened, *result.widened))
        return like(out, result.out).reshape(out.shape).to(out.dtype)
    dtype = call.q.dtype if call.is_fused else torch.float32
    values = {
        name: narrowed(getattr(call, name), x, next(tally.draws), undo_rotation=name == "v", dtype=dtype)
        for name, x in narrowing.applied_to_qkv.items()
    }
    # A rotation may lengthen Q and K.
    if call.scale is None:
        call = call._replace(scale=1 / math.sqrt(call.q.shape[-1]))
    if call.is_fused:
        return _fused(call._replace(**values)).reshape(call.out_shape)
    out = own()
    narrow = _attend(call._replace(**values)).reshape(out.shape)
    if out.element_size() < 4:
        # A 16-bit model keeps its own rounding errors, so that a format which changes no value costs nothing.
        narrow = out + (narrow - _attend(call).reshape(out.shape))
    return narrow.to(out.dtype)


def _fused(call: Call) -> Any:
    """With the model's own kernel."""
    return torch.nn.functional.scaled_dot_product_attention(
        *call[:3],
        None if call.bias is None else call.bias.to(call.q.dtype),
        is_causal=call.is_causal,
        scale=call.scale,
        enable_gqa=call.q.shape[1] != call.k.shape[1],
    )


def _attend(call: Call) -> Any:
    """In float32 on the model's device, a band of queries at a time."""
    (batch, heads, queries, _), keys = call.q.shape, call.k.shape[2]
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (call.k, call.v))
    bands, positions = [], torch.arange(max(queries, keys), device=k.device)
    for rows in positions[:queries].split(max(1, Device(k.device).piece(64) // (batch * heads * keys))):
        logits = call.q[:, :, rows].float() @ k.mT * call.scale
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
