"""The package's own kernels as subjects of a fuzz run."""

from typing import Any

from lpemu.kernels.attention import GROUP, KEYS, MOST_DIM, ROWS, AttentionKernel
from lpemu.kernels.gemm import GemmKernel
from lpemu.kernels.rope import RopeKernel
from lpemu.testing.attention import AttentionLimits
from lpemu.testing.gemm import GemmLimits
from lpemu.testing.rope import RopeLimits


def _output_names(kernel: AttentionKernel | GemmKernel | RopeKernel) -> tuple[str, ...]:
    return tuple(format.name for format in kernel.output_formats)


def _attention_limits(kernel: AttentionKernel) -> AttentionLimits:
    dims = (16, 64, MOST_DIM, 40, 96)
    return AttentionLimits(
        formats=(kernel.arch.e4m3.name,),
        out_formats=_output_names(kernel),
        dims=dims,
        v_dims=(*dims, 7),
        descales=("none", "pt", "ph", "bs"),
        q_blocks=(2 * ROWS, ROWS),
        kv_blocks=(GROUP, 2 * GROUP, KEYS),
        masks=("none", "causal", "window", "prefix"),
        anchors=("bottom_right", "top_left"),
        sink=True,
        bias=True,
        alibi=True,
        scale=True,
        modes=("batch", "ragged", "group"),
        layouts=("bhsd", "bshd"),
        row_tile=ROWS,
        key_tile=KEYS,
    )


def _gemm_limits(kernel: GemmKernel) -> GemmLimits:
    return GemmLimits(
        operands=tuple(
            f"{a}*{b}" + (f"/{scale_format}:{block}" if block else "")
            for a, b, scale_format, block in kernel.operands
        ),
        out_formats=("fp32", *_output_names(kernel)),
        layouts=("rcr", "rrr", "ccc"),
        max_batch=3,
        descales=("none", "none", "tensor", "row", "block"),
        specials=True,
    )


def _rope_limits(kernel: RopeKernel) -> RopeLimits:
    names = _output_names(kernel)
    return RopeLimits(
        formats=("bf16", *names),
        table_formats=names[:3],
        out_formats=("bf16", *names),
        dims=(64, 128, 96, 7),
        pairings=("half", "interleaved"),
        partial=True,
        rotated_multiple=2,
        specials=True,
    )


def limits_of(kernel: AttentionKernel | GemmKernel | RopeKernel) -> AttentionLimits | GemmLimits | RopeLimits:
    if isinstance(kernel, RopeKernel):
        return _rope_limits(kernel)
    return _attention_limits(kernel) if isinstance(kernel, AttentionKernel) else _gemm_limits(kernel)


def comparison_for(kernel: AttentionKernel | GemmKernel | RopeKernel) -> dict[str, Any]:
    """A Fuzzer's arguments. Every bit must match, except on AMD GPUs, where no run has shown that it can."""
    exact = kernel.backend != "amd"
    return {"recipe": kernel.recipe, "exact": exact, "exact_lse": exact}
