"""Faults that can be planted in the kernels' sources, under the names by which `explain` knows them.

Each is an edit that is made before compiling, so the sources themselves stay free of them. The first five are
defects that Composable Kernel's gfx1250 attention once had (ROCm/rocm-libraries pull request 11526).
"""

from lpemu.base.checks import look_up
from lpemu.kernels.build import Edit

PLANTED: dict[str, dict[str, Edit]] = {
    "attention": {
        "sink-descale-unfolded": Edit("divide(sink[head], c)", "divide(sink[head], plain_c)"),
        "sink-wrong-frame": Edit("(biased ? raw_sink * c : raw_sink) * LOG2_E", "raw_sink * LOG2_E"),
        "descale-index-drift": Edit("smaller(j0 + key,", "smaller(walk.first_key(0) + tile * KEYS + key,"),
        "late-k-jump": Edit(
            "k + k_rows.at(j0), k_rows.stride, sequence.keys - j0,",
            "k + k_rows.at(tile == walk.prefix_tiles && tile ? tile * KEYS : j0), k_rows.stride,"
            " sequence.keys - (tile == walk.prefix_tiles && tile ? tile * KEYS : j0),",
        ),
        "zero-group-nan": Edit("scale_code = larger(scale_code, 1);", ""),
        "sink-dropped": Edit("if (sink) raw_sink", "if (false) raw_sink"),
        "sink-counted-twice": Edit("fused(l, rescale, weight)", "fused(l, rescale, 2 * weight)"),
        "window-off-by-one": Edit("j > i - behind ||", "j > i - behind + 1 ||"),
        "gqa-head-mapping": Edit("head / (shape.heads / shape.kv_heads)", "head % shape.kv_heads"),
    },
    "gemm": {
        "k-tail-dropped": Edit("k0 < shape.k; k0 += DEPTH", "!k0 || k0 + DEPTH <= shape.k; k0 += DEPTH"),
        "scale-index": Edit("blocks, n0, k0 / S::ELEMENTS,", "blocks, n0, 0,"),
    },
    "rope": {
        "wrong-partner": Edit("neighbours = shape.interleaved", "neighbours = !shape.interleaved"),
        "unsigned-sine": Edit("x2 * -sin1", "x2 * sin1"),
    },
    "convert": {
        "bf16-truncated": Edit("(bits + 0x7FFF + (bits >> 16 & 1)) >> 16", "bits >> 16"),
        "unsaturated": Edit("cvt_pk_fp8_f32(clamp(x, F::LARGEST),", "cvt_pk_fp8_f32(x,"),
    },
}


def planted_fault(source: str, name: str) -> Edit:
    return look_up(f"fault to inject in {source}", name, PLANTED[source])
