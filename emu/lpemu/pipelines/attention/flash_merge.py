"""LSE and the merge of splits as FlashAttention-2 computes them with CUDA's functions."""

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.pipelines.attention import cuda_math
from lpemu.pipelines.attention.plan import Plan, is_biased
from lpemu.pipelines.fma import fma
from lpemu.problems.attention import Attention, heads_first

_KERNEL_DIMS = (32, 64, 96, 128, 192, 256)
_NAN = np.float32("nan")


def flash_lse(plan: Plan, maxima: Array, sums: Array) -> Array:
    """fma(m, scale, log2(l) ⊗ ln 2). A row without any weight keeps −Inf, where the library writes +Inf."""
    problem = plan.problem
    plain = problem.descales in ("none", "mx") and not is_biased(problem)
    scale = problem.softmax_scale if plain else plan.rows.multiplier * cuda_math.LN_2
    lse = fma(maxima, scale, cuda_math.log2(sums) * cuda_math.LN_2)
    return np.where(sums == 0, np.float32(-np.inf), np.where(np.isnan(lse), _NAN, lse))


def flash_merge(problem: Attention, outs: list[Array], logs: list[Array]) -> tuple[Array, Array]:
    """The whole output and LSE from each split's. `logs` may end with a sink, which has no output."""
    dim = next((dim for dim in _KERNEL_DIMS if dim >= problem.dim), _KERNEL_DIMS[-1])
    threads = 32 if dim % 128 == 0 else 16 if dim % 64 == 0 else 8
    peak = np.max(logs, axis=0)
    peak[peak == -np.inf] = 0
    # The splits are dealt to the threads in turn, and the threads' sums are joined between far ones first.
    sums = np.zeros((threads, *peak.shape), np.float32)
    for split, log in enumerate(logs):
        sums[split % threads] += cuda_math.exp(log - peak)
    while len(sums) > 1:
        sums = np.add(*np.split(sums, 2))
    lse = cuda_math.log(sums[0]) + peak
    merged = np.zeros(problem.out_shape, np.float32)
    for out, log in zip(outs, logs, strict=False):
        weight = np.where(lse == -np.inf, np.float32(0), cuda_math.exp(log - lse))
        merged = fma(heads_first(weight[..., None], problem.out_layout), out, merged)
    return np.where(np.isnan(merged), _NAN, merged), np.where(np.isnan(lse), _NAN, lse)
