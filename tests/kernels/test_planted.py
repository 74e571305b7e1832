"""Faults in the kernels' own source, which the fuzzer must find, shrink and name."""

import pytest

import lpemu as lp
from lpemu.kernels.planted import PLANTED
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.kinds.gemm.shipped import GemmKernel
from lpemu.kinds.quantize.shipped import ConvertKernel
from lpemu.testing import Fuzzer
from lpemu.testing.search import search

ON_MORE_SEEDS = [
    "sink-descale-unfolded",
    "sink-wrong-frame",
    "descale-index-drift",
    "late-k-jump",
    "zero-group-nan",
    "sink-dropped",
]


@pytest.fixture(autouse=True)
def host_compiler(compiler):
    compiler("host")


def fuzzer_with(kernel_type, fault, folder):
    kernel = kernel_type("gfx1250", edits=[PLANTED[kernel_type.source][fault]])
    return Fuzzer(kernel, **kernel.comparison(), failures=folder), kernel.limits().problems()


@pytest.mark.parametrize(
    "fault",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ON_MORE_SEEDS)) for x in PLANTED["attention"]],
)
def test_an_attention_fault_is_found_shrunk_and_named(fault, tmp_path):
    fuzzer, problems = fuzzer_with(AttentionKernel, fault, tmp_path)
    failure = fuzzer.run(problems, 30).failure
    assert failure.suspects[0] == fault
    problem = lp.load(failure.golden_file).problem
    assert len(problem.sequences) == 1 and problem.lse_shape[2] <= 2 and problem.dim == 16
    assert problem.heads == (4 if fault == "gqa-head-mapping" else 1)
    assert fuzzer.rerun(failure.golden_file).status == "fail"
    # benchmarks/host_backend.py finds and shrinks each fault on ten seeds.
    for seed in range(1, 3 if fault in ON_MORE_SEEDS else 0):
        assert search(fault, fuzzer.judge, problems, 30, seed, shrink_seconds=0).status == "fail"


@pytest.mark.parametrize("fault", PLANTED["gemm"])
def test_a_gemm_fault_is_found_shrunk_and_named(fault, tmp_path):
    fuzzer, problems = fuzzer_with(GemmKernel, fault, tmp_path)
    failure = fuzzer.run(problems, 30).failure
    assert failure.suspects[0] == fault and failure.problem.m == failure.problem.n == 1


@pytest.mark.parametrize("fault", PLANTED["convert"])
def test_a_conversion_fault_is_found_and_named(fault, tmp_path):
    kernel = ConvertKernel(edits=[PLANTED["convert"][fault]])
    report = Fuzzer(kernel, failures=tmp_path).run(kernel.limits().problems(), 100, shrink_seconds=0)
    assert report.failure.suspects[0] in fault, report
