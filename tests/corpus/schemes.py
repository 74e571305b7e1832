"""Schemes that between them use every field, and tensors on which a slip shows.

`TRITON_INTERPRET=1 python -m tests.corpus.schemes` holds the Triton kernels to the CPU's bits.
"""

import sys

import numpy as np

import lpemu as lp
from tests.corpus import training

SCHEMES = [
    *("mxfp4", "mxfp6", "mxfp8", "nvfp4", "nvfp4-torchao", "e3m2/32/e8m0/rceil", "mxfp4/even", "mxfp8/ceil"),
    *("e2m1/16/e5m3", "e2m1/8/e4m3/rceil", "e2m1/16/e8m0/nearest", "e2m1/16/e4m3/floor/tensor_scale=0.3"),
    *("nvfp4/16x16", "nvfp4/axis=-2", "e2m3/24/e5m3/tensor_scale=auto", "mxfp4/4x32/up", "mxfp8/down"),
    *(
        "e4m3/tensor",
        "e5m2/head",
        "e4m3fnuz/token",
        "e4m3/block",
        "e4m3/32",
        "e4m3/-1x1",
        "e4m3/none",
        "bf16/none",
    ),
    *("int8/tensor", "int8/token/nearest_away", "int4/32", "int4/16/e4m3", "int8/32/e8m0/toward_zero"),
    *("uint4/32", "uint8/tensor", "uint4/token/fp16/stochastic", "e5m2/token/reciprocal=true"),
    *("nvfp4/stochastic/seed=3", "mxfp4/rceil/stochastic/axis=-2", "fp16/stochastic"),
    *(
        "fp32/rotate=8",
        "e2m1/16/e5m3/rotate=32",
        "nvfp4/rotate=16/signs=5/stochastic",
        "mxfp4/rotate=4/signs=+--+",
    ),
    *("nvfp4/16x16/rotate=16/axis=-2", "e4m3/tensor/rotate=64/signs=1", "int4/token/rotate=2"),
]


def four_or_six(x):
    """Cook et al.'s choice for a block of NVFP4: the scale that sends its peak to 6, or to 4, whichever errs less."""
    blocks = np.asarray(x).reshape(-1, 16)
    outer, peaks = abs(blocks).max() / (6 * 256), abs(blocks).max(1, keepdims=True)
    scales = (lp.cast(peaks / top / outer, "ue4m3").astype(np.float32) * outer for top in (6, 4))
    six, four = (lp.cast(blocks / scale, "e2m1").astype(np.float32) * scale for scale in scales)
    errors = [np.square(y - blocks).sum(1, keepdims=True) for y in (six, four)]
    return np.where(errors[0] <= errors[1], six, four).reshape(x.shape)


def unclipped_stochastic(x):
    """The stochastic NVFP4 of Panferov et al., whose scales are 17/16 too large, so that nothing clips."""
    blocks = np.asarray(x).reshape(-1, 16)
    ideal = abs(blocks).max(1, keepdims=True) / (6 * 16 / 17)
    scales = lp.cast(ideal / (outer := ideal.max() / 448), "ue4m3").astype(np.float32) * outer
    return (lp.cast(blocks / scales, "e2m1", "stochastic", seed=1).astype(np.float32) * scales).reshape(
        x.shape
    )


# 1000 times the mean squared error on N(0, 1), from Panferov et al., "Quartet II", arXiv 2601.22813, as
# stored in notebooks/unbiasedness.ipynb of their repository IST-DASLab/Quartet-II at 8776a90.
PUBLISHED = {
    "to nearest, 1 × 16": (lp.Scheme("nvfp4"), 9.0),
    "to nearest, 16 × 16": (lp.Scheme("nvfp4/16x16"), 12.4),
    "stochastic, 1 × 16": (unclipped_stochastic, 23.5),
    "four over six, 1 × 16": (four_or_six, 7.6),
}


def awkward(shape, seed=0, reach=12):
    """Blocks of many sizes, zeros, and a half with so few bits that many quotients are ties."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(-reach, reach // 2, (*shape[:-1], -(-shape[-1] // 8))).repeat(8, -1)[
        ..., : shape[-1]
    ]
    x = rng.standard_normal(shape) * np.where(rng.random((*shape[:-1], 1)) < 0.5, 1, 2.0**sizes)
    x = np.where(rng.random((*shape[:-1], 1)) < 0.5, np.round(x * 4) / 4, x).astype(np.float32)
    x[..., 0, :32], x[..., -1, :] = 0, abs(x[..., -1, :])
    return x


def judged_quantizer(seed, numbers, **sizes):
    """The verdict on a stochastic quantizer that draws these numbers, in a format that the seed picks."""
    rng = np.random.default_rng(seed)
    format, block = str(rng.choice(list(training.TYPES))), int(rng.choice([16, 32, 128]))
    problem = lp.random_quantize(
        seed, format=f"{format}/{block}/stochastic", input_format=("bf16", "fp32")[seed % 2], **sizes
    )
    drawn = numbers(rng, problem.x.shape)
    return lp.check(problem, training.stochastic_quantizer(problem.x, format, block, drawn, seed % 4 > 1))


def judged_fp8_backward(seed, fault=""):
    q, k, v, dout, is_causal = case = training.fp8_backward_case(seed)
    descales = {"q_descale": q[1], "k_descale": k[1], "v_descale": v[1]}
    attention = lp.Attention(q[0], k[0], v[0], mask="t" if is_causal else None, **descales)
    return lp.check(lp.AttentionBackward(attention, *dout), training.fp8_backward(*case, fault))


def differing_on(device, scheme, shapes, dtype="float32"):
    """How many values differ from the CPU's in any bit, for tensors that lie row by row and column by column."""
    import torch

    from lpemu.formats.narrowing import narrowed
    from lpemu.formats.on_gpu.launch import narrowed_on_gpu

    scheme, dtype, count = lp.Scheme(scheme), getattr(torch, dtype), 0
    for number, shape in enumerate(shapes):
        x = torch.from_numpy(awkward(shape, number, 140 if number % 2 else 12)).to(dtype)
        x = x.mT.contiguous().mT if number % 2 else x
        undo = scheme.along != -1 or not number % 2
        found = narrowed_on_gpu(x.to(device), scheme, number, undo, dtype).cpu()
        wanted = narrowed(x, scheme, number, undo, dtype)
        assert found.shape == wanted.shape
        count += int((found.float().view(torch.int32) != wanted.float().view(torch.int32)).sum())
    return count


if __name__ == "__main__":
    wrong = {x: n for x in SCHEMES if (n := differing_on("cpu", x, [(2, 5, 40), (18, 36)]))}
    print(wrong or f"{len(SCHEMES)} schemes have the CPU's bits")
    sys.exit(bool(wrong))
