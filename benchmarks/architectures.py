"""Runs `lp.model_cost` on a tiny random model of every causal architecture in transformers.

    python -m benchmarks.architectures [MODEL_TYPE ...]

An architecture is followed if float32 "narrowing" leaves a KL divergence below 10⁻⁶ and a real format does not,
and if every nn.Linear that runs is either narrowed or reported as left.
"""

import collections
import contextlib
import sys
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lpemu as lp
from lpemu.base.checks import is_refusal

TOKENS, _MOST_PARAMETERS = 24, 30_000_000
_SIZES = {
    96: ("vocab_size", "vocab_size_per_layer_input"),
    64: ("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "emb_dim"),
    48: ("intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner", "decoder_ffn_dim", "dff"),
    16: ("head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"),
    8: ("sliding_window", "rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim"),
    4: (
        "num_attention_heads",
        "n_head",
        "n_heads",
        "decoder_attention_heads",
        "num_hidden_layers",
        "n_layer",
    ),
    3: ("num_local_experts", "num_experts", "n_routed_experts", "decoder_layers", "n_layers", "num_layers"),
    2: ("num_key_value_heads", "num_experts_per_tok"),
    1: ("n_group", "topk_group", "pad_token_id", "bos_token_id", "eos_token_id", "first_k_dense_replace"),
}


def tiny_model(model_type: str, **options: Any) -> Any:
    """`options` go to its configuration."""
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names if name in usual}
    sizes |= {"num_key_value_heads": 4, "head_dim": 8} if "kv_lora_rank" in usual else {}
    sizes |= {"is_decoder": True} if "is_decoder" in usual else {}
    # The usual small weights would leave every softmax flat.
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"initializer_range": 0.15} | options)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it is not tiny")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def _modules_run(model: Any, tokens: Any, kind: Any) -> list[str]:
    names: list[str] = []
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, kind):
                stack.enter_context(module.register_forward_hook(lambda *_, name=name: names.append(name)))
        model(tokens[None], use_cache=False)
    return names


def outcome(model: Any, tokens: Any, part: str) -> tuple[str, str]:
    try:
        exact, narrow = (
            lp.model_cost(model, tokens, lp.Narrowing(**{part: format}), rank=format != "fp32")
            for format in ("fp32", "int4")
        )
    except Exception as error:
        return "refused" if is_refusal(error) else "ERROR", f"{type(error).__name__}: {error}"[:170]
    seen = {*narrow.layer_errors, *narrow.left}
    kind = torch.nn.Linear if part == "weights" else ()
    if missed := [name for name in _modules_run(model, tokens, kind) if name not in seen]:
        return "MISSED", ", ".join(missed)
    is_right = exact.kl.value < 1e-6 and narrow.kl.value > 100 * abs(exact.kl.value)
    return (
        "followed" if is_right else "WRONG",
        f"{exact.kl:.1e} and {narrow.kl:.1e}, {len(narrow.layers)} layers",
    )


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    tokens = torch.randint(2, 96, (TOKENS,), generator=torch.Generator().manual_seed(0))
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        logits = None
        with contextlib.suppress(Exception), torch.no_grad():
            logits = (model := tiny_model(model_type))(tokens[None], use_cache=False).logits
        is_built = logits is not None and bool(logits.isfinite().all())
        counts["architectures"]["built" if is_built else "not built at these sizes"] += 1
        for part in ("attention", "weights") if is_built else ():
            status, detail = outcome(model, tokens, part)
            counts[part][status] += 1
            print(f"{model_type:28}{part:11}{status:10}{detail}", flush=True)
    for part, count in counts.items():
        print(f"{part}: {dict(count)}")


if __name__ == "__main__":
    main(sys.argv[1:])
