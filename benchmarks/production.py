"""Checks at the sizes that people ship: their time beside a float64 reference, and their memory.

The rows for a GPU are printed where torch has one.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import lpemu as lp
from benchmarks.timing import Row, best_times, installed

SIZE = 4096
_PEAK_OF_COMMAND = """
import sys
from benchmarks.timing import peak_megabytes
from lpemu.cli.main import main
assert main(sys.argv[1:]) == 0
print(peak_megabytes())
"""


def normal(format: str, *shape: int) -> np.ndarray:
    return lp.cast(np.random.default_rng(shape).standard_normal(shape, np.float32), format)


def ratio_row(work: str, times: list[float], baseline: str, target: float) -> Row:
    detail = f"{times[0]:.3g} s against {times[1]:.3g} s"
    return Row(work, times[0] / times[1], target, f"the time of {baseline}", False, detail)


def gemm_rows() -> Iterator[Row]:
    """Making the problem counts as a part of the check."""
    a = normal("bf16", SIZE, SIZE)
    b = a[::-1, ::-1].copy()
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    out = lp.cast(a.astype(np.float32) @ b.astype(np.float32), "bf16")
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        with threadpool_limits(threads):
            times = best_times(
                lambda: lp.assert_ok(lp.Gemm(a, b, "bf16"), out),
                lambda: wide_a @ wide_b,
                repeats=2,
                threads=threads,
            )
        yield ratio_row(
            f"`check`, bf16 GEMM of {SIZE}³, on {threads} of the cores", times, "numpy's float64 product", 3
        )
    problem, recipe = lp.Gemm(a, b, "bf16"), "cublas-sm90"
    out = lp.emulate(problem, recipe).out
    times = best_times(
        lambda: lp.assert_ok(problem, out, recipe), lambda: lp.emulate(problem, recipe), repeats=2
    )
    yield ratio_row("the same under a measured recipe", times, "the emulation", 1.2)


def fp8_product(size: int) -> tuple[lp.Gemm, str]:
    a = normal("e4m3fn", size, size)
    return lp.Gemm(a, a[::-1, ::-1], "bf16"), "cublas-sm90"


def fp8_decode(keys: int) -> tuple[lp.Attention, str]:
    k = normal("e4m3fn", 1, 8, keys, 128)
    return lp.Attention(normal("e4m3fn", 1, 64, 1, 128), k, k[:, :, ::-1, ::-1]), "ck-gfx1250"


def peaks(problem, recipe: str) -> tuple[float, list[float]]:
    """In MB: the golden file, and the whole process of `lpemu check` with its recipe and without."""
    with tempfile.TemporaryDirectory() as folder:
        case, out = Path(folder, "case.safetensors"), Path(folder, "out.bin")
        lp.save(case, problem, recipe).out.tofile(out)
        command = [sys.executable, "-c", _PEAK_OF_COMMAND, "check", case, out]
        runs = (subprocess.check_output([*command, *options], text=True) for options in ([], ["--no-recipe"]))
        return case.stat().st_size / 1e6, [float(said.split()[-1]) * 2**20 / 1e6 for said in runs]


def memory_rows() -> Iterator[Row]:
    """What the process needs beyond a check of a small case, which is mostly Python and LLVM."""
    for name, make, small, large in (
        (f"fp8 GEMM of {SIZE}³", fp8_product, 128, SIZE),
        ("fp8 decode of 131,072 keys", fp8_decode, 128, 131072),
    ):
        # The first run may compile.
        peaks(*make(small))
        (_, least), (tensors, most) = peaks(*make(small)), peaks(*make(large))
        for how, base, peak in zip(("with its recipe", "no recipe"), least, most, strict=True):
            detail = f"{peak - base:.0f} MB beyond a small check's {base:.0f}; the tensors have {tensors:.0f}"
            used = (peak - base) / (2 * tensors + 100)
            yield Row(
                f"memory of `lpemu check`, {name}, {how}",
                used,
                1,
                "twice the tensors and 100 MB",
                False,
                detail,
            )


def gpu_rows() -> Iterator[Row]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    def timed(*jobs) -> list[float]:
        def seconds(job) -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            job()
            torch.cuda.synchronize()
            return time.perf_counter() - start

        return [min(seconds(job) for _ in range(3)) for job in jobs]

    def reference():
        heads = zip(*(x[0].double() for x in (q, k, v)), strict=True)
        return [torch.softmax(q @ k.T * 128**-0.5, -1) @ v for q, k, v in heads]

    if torch.cuda.is_available():
        q, k, v = torch.randn(3, 1, 32, 8192, 128, dtype=torch.bfloat16, device="cuda")
        out = sdpa(q, k, v)
        times = timed(lambda: lp.assert_ok(lp.sdpa(q, k, v), out), reference)
        yield ratio_row("`check` on the GPU, 32 heads of 8,192", times, "torch's float64 attention", 4)
        a, b = torch.randn(2, SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
        product = a @ b
        times = timed(lambda: lp.assert_ok(lp.Gemm(a, b, "bf16"), product), lambda: a.double() @ b.double())
        yield ratio_row(f"`check` on the GPU, bf16 GEMM of {SIZE}³", times, "torch's float64 product", 4)


def rows() -> Iterator[Row]:
    if installed("torch"):
        yield from gpu_rows()
    yield from gemm_rows()
    yield from memory_rows()
