"""Conversions and block scaling of 2^24 standard-normal float32 values, each into a new array."""

from collections.abc import Iterator
from functools import partial

import ml_dtypes
import numpy as np

import lpemu as lp
from benchmarks.timing import Row, installed, speedup, unmeasured


def rows() -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    fp8 = lp.cast(x, "e4m3fn")
    to_fp8, from_fp8 = partial(lp.encode, x, "e4m3fn"), partial(lp.decode, fp8, "e4m3fn")
    yield speedup("16M float32 to e4m3fn", to_fp8, "ml_dtypes", partial(x.astype, ml_dtypes.float8_e4m3fn), 6)
    yield speedup("16M e4m3fn to float32", from_fp8, "ml_dtypes", partial(fp8.astype, np.float32), 5)
    for name, dtype, target in (("e4m3fn", "float8_e4m3fn", 1.5), ("bf16", "bfloat16", 0.9)):
        yield _against_torch(x, name, dtype, target)
    for work, name, dtype in (("MXFP8", "e4m3fn", "float8_e4m3fn"), ("MXFP4", "e2m1", "float4_e2m1fn_x2")):
        yield _against_torchao(x, f"{work} quantization of 16M float32", name, dtype)


def _against_torch(x: np.ndarray, name: str, dtype: str, target: float) -> Row:
    work = f"16M float32 to {name}"
    if not installed("torch"):
        return unmeasured(work, "torch", target)
    import torch

    theirs = partial(torch.from_numpy(x).to, getattr(torch, dtype))
    return speedup(work, partial(lp.encode, x, name), "torch", theirs, target)


def _against_torchao(x: np.ndarray, work: str, name: str, dtype: str) -> Row:
    target = 4
    if not installed("torchao"):
        return unmeasured(work, "torchao", target)
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def ours() -> np.ndarray:
        # torchao returns fp4 packed, so lpemu packs it too.
        codes = lp.quantize(x, name).codes
        return lp.pack(codes, name) if name == "e2m1" else codes

    theirs = partial(to_mx, torch.from_numpy(x), getattr(torch, dtype), 32)
    return speedup(work, ours, "torchao", theirs, target)


if __name__ == "__main__":
    print(*rows(), sep="\n")
