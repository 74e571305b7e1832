"""What follows the loop: FlashAttention-2's LSE, and the merge of splits."""

import functools
from collections.abc import Callable

import numpy as np

from lpemu.formats.arrays import Array
from lpemu.formats.convert import cast, to_float32
from lpemu.formats.fma import fma
from lpemu.kinds.attention.emulate import cuda_math
from lpemu.kinds.attention.emulate.plan import Plan, in_log2_units
from lpemu.kinds.attention.problem import heads_first
from lpemu.targets.exp2 import elementary

_KERNEL_DIMS = (32, 64, 96, 128, 192, 256)
_NAN = np.float32("nan")
_FUNCTIONS: dict[str, tuple[Callable[[Array], Array], ...]] = {
    "rounded": (functools.partial(elementary, "exp"), functools.partial(elementary, "log")),
    "cuda": (cuda_math.exp, cuda_math.log),
}


def flash_lse(plan: Plan, maxima: Array, sums: Array) -> Array:
    """fma(m, scale, log2(l) ⊗ ln 2). A row without any weight keeps −Inf, where the library writes +Inf."""
    problem = plan.problem
    plain = problem.descales in ("none", "mx") and not in_log2_units(problem, plan.recipe)
    plain &= plan.recipe.prescale_q == "none"
    scale = problem.softmax_scale if plain else plan.rows.multiplier * cuda_math.LN_2
    lse = fma(maxima, scale, cuda_math.log2(sums) * cuda_math.LN_2)
    return np.where(sums == 0, np.float32(-np.inf), np.where(np.isnan(lse), _NAN, lse))


def merge(plan: Plan, outs: Array, split_logs: Array) -> tuple[Array, Array]:
    """Weigh each split by exp(its LSE − the whole LSE). The sink is a last part with no values."""
    problem, is_flash = plan.problem, plan.recipe.merge_sums == "flash"
    exp, log = _FUNCTIONS[plan.recipe.merge_functions]
    logs = list(split_logs)
    if plan.merged_sink is not None:
        logs.append(np.full(problem.lse_shape, -np.inf, np.float32))
        for batch, queries, _ in problem.sequences:
            logs[-1][batch, :, queries.slice] = plan.merged_sink[batch, :, queries.slice]
    dim = next((dim for dim in _KERNEL_DIMS if dim >= problem.dim), _KERNEL_DIMS[-1])
    threads = 1 if not is_flash else 32 if dim % 128 == 0 else 16 if dim % 64 == 0 else 8
    peak = np.max(logs, axis=0)
    peak[peak == -np.inf] = 0
    # The splits are dealt to the threads in turn, and the threads' sums are joined between far ones first.
    sums = np.zeros((threads, *peak.shape), np.float32)
    for split, term in enumerate(exp(np.array(logs) - peak)):
        sums[split % threads] += term
    while len(sums) > 1:
        sums = np.add(*np.split(sums, 2))
    lse = log(sums[0]) + peak
    merged = np.zeros(problem.out_shape, np.float32)
    if plan.recipe.split_format != "fp32":
        outs = to_float32(cast(outs, plan.recipe.split_format))
    weights = np.where(lse == -np.inf, np.float32(0), exp(split_logs - lse))
    for out, by_row in zip(outs, weights, strict=True):
        weight = heads_first(by_row[..., None], problem.out_layout)
        merged = fma(weight, out, merged) if is_flash else merged + weight * out
    return np.where(np.isnan(merged), _NAN, merged), np.where(np.isnan(lse), _NAN, lse)
