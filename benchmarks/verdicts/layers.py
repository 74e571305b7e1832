"""Records real inputs from a language model: `python -m benchmarks.verdicts.layers FILE.safetensors`."""

import sys
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lpemu as lp

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    # Python's own manual is prose that every installation has.
    ids = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt").input_ids[:, :TOKENS]
    tensors = {}
    for index in (2, 15, 28):
        linear = model.model.layers[index].mlp.down_proj
        tensors[f"mlp{index}.w"] = linear.weight[:256].detach()
        linear.register_forward_pre_hook(lambda _, x, i=index: tensors.update({f"mlp{i}.x": x[0][0, :256]}))
    for index, problem in list(enumerate(lp.capture(model, ids)))[1::3]:
        group = problem.kv_heads // model.config.num_key_value_heads
        for name, x in zip("qkv", problem.inputs, strict=True):
            tensors[f"attention{index:02}.{name}"] = torch.from_numpy(x[:, :: 1 if name == "q" else group])
    save_file({name: x.bfloat16().contiguous() for name, x in tensors.items()}, sys.argv[1])


if __name__ == "__main__":
    main()
