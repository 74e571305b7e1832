"""The host back end's speed under the fuzzer, and how soon it finds the faults planted in the attention kernel.

python -m benchmarks.host_backend [SEEDS]
"""

import os
import statistics
import sys
import tempfile

import lpemu as lp
from benchmarks.timing import Row
from lpemu.kernels.planted import PLANTED
from lpemu.kernels.runner import worker_for
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.testing.fuzzer import Fuzzer

EXAMPLES_TO_FIND = 30


def run(kernel: AttentionKernel, examples: int, seed: int):
    with tempfile.TemporaryDirectory() as folder, lp.threads(1):
        fuzzer = Fuzzer(kernel, **kernel.comparison(), failures=folder)
        return fuzzer.run(kernel.limits().problems(), examples, seed)


def cpu_seconds() -> float:
    """Of this process and of the one that runs the kernels, which counts once it has ended."""
    worker_for("host").stop()
    return sum(os.times()[:4])


def rows() -> list[Row]:
    """Whole examples on one core: draw, launch, emulate and check."""
    measured = []
    for arch in ("gfx1250", "gfx950", "gfx942"):
        kernel = AttentionKernel(arch)
        run(kernel, 30, seed=100)
        start = cpu_seconds()
        report = run(kernel, 500, seed=0)
        assert report.ok, report
        rate = report.examples / (cpu_seconds() - start)
        work = f"fuzzing attention on the host build for {arch}"
        measured.append(Row(work, rate, 20, "one example a second", detail=f"{report.examples} examples"))
    return measured


def fault_line(name: str, seeds: int) -> str:
    kernel = AttentionKernel(edits=[PLANTED["attention"][name]])
    reports = [run(kernel, EXAMPLES_TO_FIND, seed) for seed in range(seeds)]
    found = [report for report in reports if report.failure]
    named = sum(report.failure.suspects[:1] == (name,) for report in found)

    def scores(case) -> int:
        return sum(q.length * k.length for _, q, k in case.problem.sequences) * case.problem.heads

    cases = [report.examples for report in found] or [0]
    first, smallest = (
        statistics.median([scores(getattr(report.failure, which)) for report in found] or [0])
        for which in ("first", "smallest")
    )
    return (
        f"| `{name}` | {len(found)} of {seeds} | {statistics.median(cases):g}, {max(cases)} "
        f"| {first:,.0f} to {smallest:,.0f} | {named} of {seeds} |"
    )


if __name__ == "__main__":
    print(*rows(), sep="\n", end="\n\n")
    print("| Planted fault | Found | At case: median, worst | Median scores, shrunk | First suspect |")
    print("|---|---|---|---|---|")
    for fault in PLANTED["attention"]:
        print(fault_line(fault, int(sys.argv[1]) if len(sys.argv) > 1 else 10), flush=True)
