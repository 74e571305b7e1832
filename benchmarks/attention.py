"""Attention against plain numpy, its scaling with threads and keys, and the cost of a check."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import lpemu as lp
from benchmarks.timing import Row, best_times, slowdown
from lpemu.kinds.attention.truth import real_values

RECIPE = "ck-gfx1250"
_PEAK_MEMORY = """
import sys, lpemu as lp
from benchmarks.timing import peak_megabytes
problem = lp.random_attention(batch=1, heads=1, queries=int(sys.argv[1]))
lp.emulate(problem, "ck-gfx1250"), lp.truth(problem)
print(round(peak_megabytes()))
"""


def case(heads: int, kv_heads: int, queries: int, keys: int) -> lp.Attention:
    return lp.random_attention(
        batch=1, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys, descales="bs"
    )


def naive_attention(problem: lp.Attention):
    """The reference that people write, on inputs that are already float64. A KV head's queries share one product."""
    q, k, v = (real_values(problem, name, 0) for name in "qkv")
    q = q.reshape(problem.kv_heads, -1, problem.dim)

    def attend() -> np.ndarray:
        logits = q @ k.mT * problem.softmax_scale
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return weights @ v / weights.sum(axis=-1, keepdims=True)

    return attend


def emulation(problem: lp.Attention):
    return lambda: lp.emulate(problem, RECIPE)


def two_threads(work: str, job) -> Row:
    (one,), (two,) = best_times(job, repeats=15), best_times(job, repeats=15, threads=2)
    return Row(
        f"two threads, {work}",
        one / two,
        1.8,
        "the speed of one",
        detail=f"{two * 1e3:.1f} ms against {one * 1e3:.1f} ms",
    )


def megabytes_at(length: int) -> int:
    return int(
        subprocess.run(
            [sys.executable, "-c", _PEAK_MEMORY, str(length)], capture_output=True, check=True
        ).stdout
    )


def check_rows() -> Iterator[Row]:
    for shape in (
        (1, 1, 2048, 2048),
        (16, 16, 512, 512),
        (16, 16, 99, 256),
        (16, 16, 128, 128),
        (16, 16, 33, 97),
    ):
        problem = case(*shape)
        out = lp.emulate(problem, RECIPE).out
        for recipe in (RECIPE, None):
            work = f"`check`, {shape[0]} × {shape[2]} × {shape[3]}, {'with' if recipe else 'no'} recipe"
            yield slowdown(
                work,
                lambda p=problem, o=out, r=recipe: lp.check(p, o, r),
                "an emulation",
                emulation(problem),
                5,
            )


def rows() -> Iterator[Row]:
    square, decode = case(1, 1, 2048, 2048), case(64, 8, 1, 32768)
    baseline = "numpy's float64 attention"
    yield slowdown(
        "fp8 attention, 2048 × 2048, per block", emulation(square), baseline, naive_attention(square), 1
    )
    yield slowdown(
        "one query, 32,768 keys, 64 heads on 8", emulation(decode), baseline, naive_attention(decode), 2
    )
    operand = lp.cast(np.random.default_rng(0).standard_normal((1024, 1024)), "e4m3fn")
    yield two_threads("1024³ fp8 product on `sm90`", lambda: lp.matmul(operand, operand, target="sm90"))
    yield two_threads("that attention", emulation(square))
    short, long = emulation(case(1, 1, 1024, 2048)), emulation(case(1, 1, 1024, 20480))
    yield slowdown("ten times the keys", long, "2,048 keys", short, 11)
    small, large = megabytes_at(16384), megabytes_at(32768)
    detail = f"{large} MB against {small} MB, for the whole process"
    yield Row("memory, emulation and truth, 32,768²", large / small, 2, "that at 16,384²", False, detail)
    tiny = emulation(case(1, 1, 33, 97))
    (seconds,) = best_times(lambda: [tiny() for _ in range(200)])
    yield Row(
        "a fuzz-sized case, 33 × 97",
        200 / seconds,
        1000,
        "a second",
        detail=f"{seconds / 200 * 1e6:.0f} µs each",
    )
    yield from check_rows()
