"""Outputs of the `cuda` builds on a Hopper GPU, which reference/captures/kernels/capture.py kept."""

from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.kinds.gemm.shipped import GemmKernel

CAPTURES = Path(__file__).parents[2] / "reference" / "captures" / "kernels"


@pytest.mark.parametrize("kernel_type", [AttentionKernel, GemmKernel])
def test_the_emulator_gives_the_gpus_bits(kernel_type, tmp_path):
    recipe = kernel_type("sm90", "cuda").recipe
    with np.load(CAPTURES / f"{kernel_type.source}.npz") as archive:
        files = list(archive.values())
    assert len(files) >= 10
    unlike_the_truth = 0
    for content in files:
        content.tofile(tmp_path / "case.safetensors")
        captured = lp.load(tmp_path / "case.safetensors")
        assert captured.origin.startswith("NVIDIA H")
        result = lp.emulate(captured.problem, recipe)
        np.testing.assert_array_equal(result.out.astype(np.float32), captured.out.astype(np.float32))
        np.testing.assert_array_equal(result.lse, captured.lse)
        rounded_truth = lp.cast(lp.truth(captured.problem).out, captured.problem.out_format)
        unlike_the_truth += rounded_truth.tobytes() != captured.out.tobytes()
    assert unlike_the_truth >= 3
