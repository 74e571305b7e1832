"""Compiles the narrowing kernels for Hopper, with no GPU: `python -m tests.corpus.for_hopper [SCHEME ...]`."""

import functools
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import lpemu as lp
from lpemu.formats.on_gpu import kernels
from lpemu.formats.on_gpu.launch import narrowed_on_gpu
from tests.corpus.schemes import SCHEMES

HOPPER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
)


def compile_only(run, *given, **options):
    run(*given, **options | {"warmup": True})


if __name__ == "__main__":
    triton.runtime.driver.set_active(HOPPER)
    for kernel in (kernels.narrow, kernels.draw_words):
        kernel.run = functools.partial(compile_only, kernel.run)
    x = torch.zeros(256, 2048, dtype=torch.bfloat16)
    for scheme in (chosen := sys.argv[1:] or SCHEMES):
        narrowed_on_gpu(x, lp.Scheme(scheme), 0, True, x.dtype)
    print(f"{len(chosen)} schemes compile under Triton {triton.__version__}")
