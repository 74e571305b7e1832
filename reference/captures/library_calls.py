"""Runs the cases of library_cases.py on a GPU."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from lpemu.formats.arrays import as_array

DEVICE = "cuda"
_TORCH_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def on_gpu(array, hollow=False):
    dtype = getattr(torch, array.dtype.name)
    if hollow:
        return torch.empty(array.shape, dtype=dtype, device=DEVICE)
    return torch.from_numpy(array.view(np.uint8)).to(DEVICE).view(dtype)


def _descale_on_gpu(descale, lines_and_k):
    """[line blocks, k blocks], in the memory order that `_scaled_mm` asks for."""
    tensor = torch.from_numpy(np.atleast_2d(descale)).to(DEVICE)
    if list(lines_and_k) == [1, 128]:
        return tensor.t().contiguous().t()
    return tensor


def call_gemm(case, problem, hollow=False):
    a, b = (
        on_gpu(x, hollow) if letter == "r" else on_gpu(x, hollow).mT
        for x, letter in zip((problem.a, problem.b), problem.layout, strict=False)
    )
    if case["scales"] is None:
        return torch.matmul(a, b)
    a_descale, b_descale = map(_descale_on_gpu, (problem.a_descale, problem.b_descale), case["scales"])
    fast = case["family"] == "scaled_mm_fast"
    dtype = _TORCH_TYPES[case["out_format"]]
    return torch._scaled_mm(a, b, a_descale, b_descale.t(), out_dtype=dtype, use_fast_accum=fast)


def call_flash(case, problem):
    """SDPA's output, and LSE from the operator below it, which alone takes a causal mask on unequal lengths."""

    def heads_first(tensor):
        return tensor if problem.layout == "bhsd" else tensor.transpose(1, 2)

    tensors = [heads_first(on_gpu(x)) for x in problem.inputs]
    options, out, lse = {"is_causal": case["causal"], "scale": case["scale"]}, None, None
    if case["dim"] % 8 == 0:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention(*tensors, **options)[:2]
    if not case["causal"] or case["queries"] == case["keys"]:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(*tensors, **options, enable_gqa=True)
    return heads_first(out), lse


def call_flash3(case, problem):
    from fa3_fwd_interface import flash_attn_func

    def heads_second(tensor):
        return tensor if problem.layout == "bshd" else tensor.transpose(1, 2)

    descales, group = {}, problem.heads // problem.kv_heads
    if problem.descales != "none":
        given = problem.q_descale[:, ::group], problem.k_descale, problem.v_descale
        descales = {
            f"{name}_descale": torch.tensor(x, device=DEVICE) for name, x in zip("qkv", given, strict=True)
        }
    tensors = (heads_second(on_gpu(x)) for x in problem.inputs)
    out, lse = flash_attn_func(*tensors, case["scale"], case["causal"], **descales, return_attn_probs=True)
    return heads_second(out), lse


def call_cudnn(case, problem):
    """The operator below SDPA's cuDNN back end, which gives the LSE too."""

    def heads_first(tensor):
        return tensor if problem.layout == "bhsd" else tensor.transpose(1, 2)

    tensors = [heads_first(on_gpu(x)) for x in problem.inputs]
    options = {"is_causal": case["causal"], "scale": case["scale"]}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*tensors, **options, enable_gqa=True)
    lse = torch.ops.aten._scaled_dot_product_cudnn_attention(*tensors, None, True, **options)[1]
    return heads_first(out), lse.reshape(problem.lse_shape)


def call_triton(case, problem):
    from examples.triton_attention import attention

    rest = problem.q_descale, problem.k_descale, problem.v_descale, problem.sink
    tensors = [
        *map(on_gpu, problem.inputs),
        *(x if x is None else torch.tensor(x, device=DEVICE) for x in rest),
    ]
    return attention(*tensors, problem.mask)


_ATTENTION_CALLS = {
    "flash": call_flash,
    "flash3": call_flash3,
    "flash3_fp8": call_flash3,
    "cudnn": call_cudnn,
    "triton": call_triton,
}


def call(case, problem):
    attend = _ATTENTION_CALLS.get(case["family"])
    out, lse = attend(case, problem) if attend else (call_gemm(case, problem), None)
    return as_array(out.contiguous()), None if lse is None else as_array(lse)


def kernels_of(calls):
    """For each call, the name and grid of every library kernel that it launches."""
    marker = torch.zeros(1, device=DEVICE)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for launch in calls:
            marker.cos_()
            launch()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    launched = []
    for event in sorted(
        (x for x in events if x.get("cat") == "kernel"), key=lambda x: x["args"]["correlation"]
    ):
        if "cos_kernel" in event["name"]:
            launched.append([])
        elif "at::native" not in event["name"][:40]:
            launched[-1].append([event["name"].removeprefix("void ")[:100], event["args"]["grid"]])
    return launched
