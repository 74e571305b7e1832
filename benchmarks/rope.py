"""RoPE on 4,096 tokens × 32 heads × 128 in bf16, against numpy's float64 RoPE of the same input."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import lpemu as lp
from benchmarks.timing import Row, slowdown

TOKENS, HEADS, DIM = 4096, 32, 128


def numpy_rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


def rows() -> Iterator[Row]:
    x = lp.cast(np.random.default_rng(0).standard_normal((TOKENS, HEADS, DIM), np.float32), "bf16")
    cos, sin = lp.rope_tables(TOKENS, DIM)
    problem = lp.Rope(x, cos, sin)
    # numpy is spared the conversion to float64.
    baseline = partial(numpy_rope, *(array.astype(np.float64) for array in (x, cos[:, None], sin[:, None])))
    tensix = lp.get_recipe("rope-blackhole")
    for name, recipe in (
        ("Tensix, HiFi4 and 32-bit Dst", tensix),
        ("Tensix, HiFi4 and 16-bit Dst", tensix.replace(dst_bits=16)),
        ("float32", "rope-float32"),
        ("stepwise", "rope-stepwise"),
    ):
        work = f"RoPE of 4,096 × 32 × 128, {name}"
        yield slowdown(work, partial(lp.emulate, problem, recipe), "numpy's float64", baseline, 1)


if __name__ == "__main__":
    print(*rows(), sep="\n")
