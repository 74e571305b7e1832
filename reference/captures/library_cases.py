"""Random calls of cuBLAS and of attention kernels, each a few plain values from which its inputs follow."""

import hashlib
import math
from pathlib import Path

import numpy as np

import lpemu as lp
from lpemu.core.random_numbers import Stream

RECIPES = {
    "scaled_mm": "cublas-sm90",
    "scaled_mm_fast": "cublas-sm90-fast",
    "matmul_bf16": "cublas-sm90",
    "matmul_fp16": "cublas-sm90",
    "linear": "cublas-sm90",
    "flash": "torch-flash-sm90",
    "flash3": "flash3-sm90",
    "flash3_fp8": "flash3-sm90",
    "cudnn": "cudnn-sm90",
    "triton": str(Path(__file__).parents[2] / "examples" / "triton_attention.toml"),
}
ATTENTION = ("flash", "flash3", "flash3_fp8", "cudnn", "triton")
_FP8_PAIRS = (("e4m3fn", "e4m3fn"), ("e4m3fn", "e4m3fn"), ("e4m3fn", "e5m2"), ("e5m2", "e4m3fn"))
# "cancelling" sums to zero, so that even a 16-bit output shows every rounding of the accumulator.
_GEMM_STYLES = ("normal", "normal", "normal", "wide", "wide", "cancelling", "cancelling", "sparse", "special")
# "peaked" rows give subnormal weights, and its sparse V lets them show.
_FLASH_STYLES = ("normal", "normal", "normal", "normal", "wide", "peaked", "special")
_DIMS = {
    "flash": (64, 128, 256) * 4 + (8, 32, 36, 80, 96, 112, 160, 192, 224),
    "flash3": (64, 128) * 5 + (32, 80, 96, 160, 192, 256, 256),
    "flash3_fp8": (64, 128) * 5 + (32, 80, 96, 160, 192, 256, 256),
    "cudnn": (64, 128) * 5 + (32, 80, 96, 192, 256),
    "triton": (64, 128),
}
_MOST_WORK = 1 << 32


class Draw:
    def __init__(self, family, seed):
        self._stream = Stream(seed, family)

    def one_of(self, *choices):
        return choices[int(self._stream.uniform(0, len(choices), ()))]

    def size(self, least, most, multiple=1):
        """Each binade is as likely as any other."""
        binades = [1 << n for n in range(least.bit_length() - 1, (most - 1).bit_length())]
        size = min(int(self.one_of(*binades) * self._stream.uniform(1, 2.05, ())), most)
        return max(size // multiple, 1) * multiple


def random_case(family, seed, largest=4096, most_work=_MOST_WORK):
    draw = Draw(family, seed)
    if family in ATTENTION:
        return {"family": family, "seed": seed} | _attention_case(draw, family, most_work)
    while True:
        make = _linear_case if family == "linear" else _matmul_case if "matmul" in family else _scaled_case
        case = make(draw, family, largest)
        if math.prod(case[size] for size in ("batch", "m", "n", "k")) <= most_work * draw.one_of(1, 1, 1, 8):
            return {"family": family, "seed": seed, "style": draw.one_of(*_GEMM_STYLES)} | case


def _sizes(draw, multiple, largest, row_multiple=1):
    least = draw.one_of(1, 32, 128, 1024)
    return {
        "batch": 1,
        "m": draw.size(least, largest, draw.one_of(row_multiple, multiple)),
        "n": draw.size(least, largest, multiple),
        "k": draw.size(16, 16384, multiple),
    }


def _matmul_case(draw, family, largest):
    format = family.removeprefix("matmul_")
    case = _sizes(draw, draw.one_of(1, 2, 8, 8, 8, 16, 64, 128), largest)
    if draw.one_of(True, *[False] * 6):
        case |= {"batch": draw.one_of(2, 3, 8, 32), "m": min(case["m"], 512), "n": min(case["n"], 512)}
    layout = draw.one_of("rrr", "rrr", "rcr", "rcr", "rcr", "crr", "ccr")
    return case | {"formats": [format, format], "out_format": format, "layout": layout, "scales": None}


def _linear_case(draw, family, largest):
    """x[batch, m, k] @ w[k, n], as a layer of a model has it."""
    format, case = draw.one_of("bf16", "bf16", "fp16"), _sizes(draw, draw.one_of(8, 64, 128), largest)
    case |= {"batch": draw.one_of(2, 3, 8, 32), "m": draw.size(1, 512), "layout": draw.one_of("rrr", "rcr")}
    return case | {"formats": [format, format], "out_format": format, "scales": None}


def _scaled_case(draw, family, largest):
    """`scales` are the (lines, k) that one descale of A, and one of B, covers. 0 stands for all."""
    choices = [[[0, 0], [0, 0]]] * 4 + [[[1, 0], [1, 0]]] * 2
    if family == "scaled_mm":
        choices += [[[1, 128], [128, 128]], [[1, 128], [1, 128]], [[128, 128], [1, 128]]]
    scales = draw.one_of(*choices)
    case = _sizes(draw, draw.one_of(16, 16, 64, 128), largest, 4 if scales[0][1] else 1)
    if scales[0][1]:
        # PyTorch takes 128×128 descales only in rows of a multiple of four.
        case["k"] = draw.size(256, 16384, 512 if [128, 128] in scales else 128)
    formats, out_format = list(draw.one_of(*_FP8_PAIRS)), draw.one_of("fp32", "bf16", "fp16")
    return case | {"formats": formats, "out_format": out_format, "layout": "rcr", "scales": scales}


def _attention_case(draw, family, most_work):
    while True:
        kv_heads, keys, dim = (
            draw.one_of(1, 2, 4, 8),
            draw.size(16, draw.one_of(1024, 16384)),
            draw.one_of(*_DIMS[family]),
        )
        case = {
            "format": draw.one_of("bf16", "fp16"),
            "batch": draw.one_of(1, 1, 2, 8, 32),
            "heads": kv_heads * draw.one_of(1, 1, 2, 4, 7),
            "kv_heads": kv_heads,
            "queries": keys if dim % 8 else draw.one_of(keys, keys, 1, draw.size(1, 1024)),
            "keys": keys,
            "dim": dim,
            "causal": draw.one_of(False, True),
            "scale": draw.one_of(None, None, None, 0.0625, 0.3),
            "layout": draw.one_of("bhsd", "bshd"),
            "style": draw.one_of(*_FLASH_STYLES),
        }
        if family in ("flash3_fp8", "triton"):
            case["format"] = "e4m3fn"
        if family == "flash3":
            case["format"] = "bf16"
        if family != "flash" and case["causal"] and case["style"] == "special":
            # Which rows an Inf or NaN at a hidden key reaches depends on how a kernel packs its rows.
            case["style"] = "normal"
        if family == "triton":
            case |= {"scale": None, "layout": "bhsd", "sink": draw.one_of(False, True)}
            case["mask"] = draw.one_of("b", "t", "b:100,0", "b:40,3,4") if case["causal"] else None
        if 2 * case["batch"] * case["heads"] * max(case["queries"], 64) * keys * dim <= most_work:
            return case


def _values(case, name, shape, format):
    """An input whose last axis is K, or dim."""
    stream, style = Stream(case["seed"], name), case["style"]
    values = stream.bell(shape)
    if style == "wide":
        values = np.ldexp(values, np.floor(stream.uniform(-12, 3, shape)).astype(np.int32))
    elif style == "sparse" or (style, name) == ("peaked", "v"):
        values *= stream.uniform(0, 1, shape) < 0.02
    elif (style, name) == ("peaked", "q"):
        values *= 32
    elif style == "cancelling":
        half = shape[-1] // 2
        values[..., half : 2 * half] = values[..., :half] * (1 if name == "a" else -1)
        values[..., 2 * half :] = 0
        values *= 4
    elif style == "special" and name != "k":
        places = stream.uniform(0, values.size, (3,)).astype(np.int64)
        values.flat[places] = np.nan if name == "q" else (np.inf, -np.inf, np.nan)
    return lp.cast(values, format)


def problem_of(case, hollow=False):
    """With `hollow`, a GEMM's elements are zeros that take no memory."""
    if case["family"] in ATTENTION:
        tensors, fields = [], {}
        for name, heads, length in (
            ("q", "heads", "queries"),
            ("k", "kv_heads", "keys"),
            ("v", "kv_heads", "keys"),
        ):
            tensor = _values(
                case, name, (case["batch"], case[heads], case[length], case["dim"]), case["format"]
            )
            tensors.append(tensor if case["layout"] == "bhsd" else tensor.swapaxes(1, 2))
            if case["format"] == "e4m3fn":
                shape = case["batch"], case["kv_heads"]
                descale = Stream(case["seed"], f"{name}_descale").uniform(0.3, 1.5, shape)
                fields[f"{name}_descale"] = descale.repeat(case[heads] // shape[1], axis=1)
        if case.get("sink"):
            fields["sink"] = Stream(case["seed"], "sink").uniform(-2, 8, (case["heads"],))
        # cuDNN's causal mask starts at the top left.
        mask = case.get("mask", ("t" if case["family"] == "cudnn" else "b") if case["causal"] else None)
        return lp.Attention(*tensors, case["scale"], mask, layout=case["layout"], **fields)
    fields = {}
    for index, (name, lines) in enumerate((("a", case["m"]), ("b", case["n"]))):
        leading = (case["batch"],) * (case["batch"] > 1 and (case["family"], name) != ("linear", "b"))
        format, k_last = case["formats"][index], case["layout"][index] == "rc"[index]
        if hollow:
            shape = (*leading, lines, case["k"]) if k_last else (*leading, case["k"], lines)
            fields[name] = np.zeros(shape, lp.cast(0.0, format).dtype)
        else:
            values = _values(case, name, (*leading, lines, case["k"]), format)
            fields[name] = values if k_last else values.mT
        if case["scales"]:
            covered = zip((lines, case["k"]), case["scales"][index], strict=True)
            shape = tuple(-(-extent // (block or extent)) for extent, block in covered)
            fields[f"{name}_descale"] = Stream(case["seed"], f"{name}_descale").uniform(0.05, 1, shape)
    return lp.Gemm(**fields, out_format=case["out_format"], layout=case["layout"])


def digest_of_inputs(problem):
    inputs = problem.inputs if problem.kind == "attention" else (problem.a, problem.b)
    return hashlib.sha256(b"".join(tensor.tobytes() for tensor in inputs)).hexdigest()[:16]


def _gemm(family, m, n, k, style="normal", out_format=None, layout="rcr", scales=((0, 0), (0, 0)), batch=1):
    formats = ["e4m3fn", "e5m2" if style == "wide" else "e4m3fn"]
    if "matmul" in family:
        formats, out_format, scales = [family[-4:]] * 2, family[-4:], None
    sizes = {"batch": batch, "m": m, "n": n, "k": k, "formats": formats, "out_format": out_format or "fp32"}
    return {"family": family, "style": style, "layout": layout, "scales": scales} | sizes


def _flash(format, batch, heads, kv_heads, queries, keys, dim, causal, style="normal", layout="bhsd"):
    sizes = {
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "queries": queries,
        "keys": keys,
        "dim": dim,
    }
    return {
        "family": "flash",
        "format": format,
        "causal": causal,
        "scale": None,
        "style": style,
        "layout": layout,
    } | sizes


# The cases whose outputs are kept: of attention, the first batch entry's.
SAMPLE = {
    name: case | {"seed": seed}
    for seed, (name, case) in enumerate(
        {
            "promoted": _gemm("scaled_mm", 24, 32, 1040),
            "promoted-wide": _gemm("scaled_mm", 5, 48, 400, "wide", "bf16"),
            "promoted-rows": _gemm("scaled_mm", 17, 32, 528, scales=((1, 0), (1, 0))),
            "promoted-blocks": _gemm("scaled_mm", 8, 144, 512, scales=((1, 128), (128, 128))),
            "promoted-block-lines": _gemm("scaled_mm", 16, 32, 512, scales=((1, 128), (1, 128))),
            "fast": _gemm("scaled_mm_fast", 24, 32, 1040),
            "fast-rows": _gemm("scaled_mm_fast", 9, 64, 272, "wide", "fp16", scales=((1, 0), (1, 0))),
            "fast-split": _gemm("scaled_mm_fast", 16, 80, 10832),
            "bf16": _gemm("matmul_bf16", 33, 40, 1000, "cancelling"),
            "bf16-batch": _gemm("matmul_bf16", 16, 24, 3000, "wide", layout="crr", batch=2),
            "bf16-split": _gemm("matmul_bf16", 5, 32, 11064, "cancelling"),
            "bf16-unaligned": _gemm("matmul_bf16", 55, 56, 89, "cancelling", layout="rrr"),
            "fp16": _gemm("matmul_fp16", 1, 256, 520, "cancelling", layout="rrr"),
            "fp16-special": _gemm("matmul_fp16", 24, 24, 264, "special", layout="ccr"),
            "fp16-unaligned-split": _gemm("matmul_fp16", 83, 2, 2392, layout="rrr"),
            "flash-64": _flash("fp16", 108, 2, 1, 40, 400, 64, False),
            "flash-64-causal": _flash("bf16", 72, 1, 1, 150, 150, 64, True, layout="bshd"),
            "flash-128": _flash("bf16", 108, 2, 2, 24, 300, 128, False),
            "flash-128-peaked": _flash("bf16", 1, 2, 1, 33, 100, 128, True, "peaked"),
            "flash-256-causal": _flash("fp16", 216, 1, 1, 20, 150, 256, True),
            "flash-64-split": _flash("bf16", 1, 2, 1, 30, 1100, 64, True),
            "flash-96-split": _flash("fp16", 1, 1, 1, 9, 2600, 96, False, "wide"),
            "flash-128-decode": _flash("fp16", 2, 14, 2, 1, 1500, 128, False),
            "flash-256-split": _flash("bf16", 1, 1, 1, 12, 2300, 256, False),
            "flash3-64-causal": _flash("bf16", 1, 2, 1, 40, 450, 64, True) | {"family": "flash3"},
            "flash3-128": _flash("bf16", 1, 2, 1, 24, 400, 128, False) | {"family": "flash3"},
            "flash3-64-decode": _flash("bf16", 1, 4, 1, 1, 900, 64, True) | {"family": "flash3"},
            "flash3-fp8-64": _flash("e4m3fn", 1, 2, 2, 40, 500, 64, False) | {"family": "flash3_fp8"},
            "flash3-fp8-128-causal": _flash("e4m3fn", 1, 2, 1, 30, 600, 128, True) | {"family": "flash3_fp8"},
            "cudnn-64-causal": _flash("bf16", 1, 1, 1, 200, 200, 64, True) | {"family": "cudnn"},
            "cudnn-128": _flash("fp16", 1, 2, 1, 30, 700, 128, False) | {"family": "cudnn"},
            "cudnn-decode": _flash("bf16", 1, 8, 8, 1, 16384, 128, False) | {"family": "cudnn"},
            "triton-64": _flash("e4m3fn", 1, 2, 1, 50, 300, 64, True) | {"family": "triton", "sink": True},
            "triton-128": _flash("e4m3fn", 1, 1, 1, 30, 200, 128, False) | {"family": "triton"},
            "linear-split": _gemm("matmul_bf16", 2, 32, 11064, "cancelling", batch=3) | {"family": "linear"},
        }.items()
    )
}
