"""The tiny models and texts that these tests share."""

import copy
import functools
import sys

import torch
import transformers

from tests.corpus.tiny_models import tiny_model

TEXTS = torch.randint(2, 96, (3, 24), generator=torch.Generator().manual_seed(0))
# Between them: grouped heads, Conv1D, sinks, sliding windows, a soft cap and experts.
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "gpt_oss": {},
    "gemma2": {"attn_implementation": "eager", "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
}


@functools.cache
def tiny(name):
    return tiny_model(name, **ARCHITECTURES.get(name, {}))


def e4m3(x, *axes):
    scale = x.abs().amax(axes, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def with_attention(model, attend):
    """A copy whose attention is `attend(eager, module, q, k, v, mask, ...)`."""
    eager = sys.modules[type(model).__module__].eager_attention_forward
    transformers.AttentionInterface.register("imitation", functools.partial(attend, eager))
    transformers.AttentionMaskInterface.register("imitation", transformers.masking_utils.eager_mask)
    twin = copy.deepcopy(model)
    twin.config._attn_implementation = "imitation"
    return twin
