"""What every benchmark shares: timing on one thread, and the record of one row of the table."""

import importlib.util
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import lpemu as lp


@dataclass(frozen=True)
class Row:
    """A ratio of two times from one run, and the bound that it should keep."""

    work: str
    ratio: float  # NaN if it could not be measured.
    target: float
    unit: str  # Completes "3.1×", as in "ml_dtypes' speed" or "numpy's time".
    at_least: bool = True  # False if the target is an upper bound.
    detail: str = ""

    @property
    def met(self) -> bool:
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target

    def __str__(self) -> str:
        measured = "not measured" if math.isnan(self.ratio) else f"{self.ratio:,.2f}× {self.unit}"
        bound = f"{'≥' if self.at_least else '≤'} {self.target:g}"
        return f"| {self.work} | {measured} | {bound} | {'met' if self.met else 'MISSED'} | {self.detail} |"


def best_times(*jobs: Callable[[], object], repeats: int = 5, threads: int = 1) -> list[float]:
    """Each job's shortest time in seconds, after a call that compiles and warms it.

    The jobs take turns, so that a change in the machine's load falls on all of them. One thread is timed
    by CPU time, and several by the clock. numpy's BLAS needs OPENBLAS_NUM_THREADS=1 from outside.
    """
    clock = time.process_time if threads == 1 else time.perf_counter
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    best = [math.inf] * len(jobs)
    with lp.threads(threads):
        for job in jobs:
            job()
        for _ in range(repeats):
            for index, job in enumerate(jobs):
                start = clock()
                job()
                best[index] = min(best[index], clock() - start)
    return best


def speedup(
    work: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object], target: float
) -> Row:
    """How many times as fast as a peer lpemu is."""
    own, other = best_times(ours, theirs)
    return Row(work, other / own, target, f"the speed of {peer}", True, _both(own, other))


def slowdown(
    work: str, ours: Callable[[], object], baseline: str, theirs: Callable[[], object], target: float
) -> Row:
    """How many times as long as a baseline lpemu takes."""
    own, other = best_times(ours, theirs)
    return Row(work, own / other, target, f"the time of {baseline}", False, _both(own, other))


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def unmeasured(work: str, peer: str, target: float) -> Row:
    return Row(work, math.nan, target, f"the speed of {peer}", detail=f"{peer} is not installed")


def _both(own: float, other: float) -> str:
    return f"{own * 1e3:,.1f} ms against {other * 1e3:,.1f} ms"


def peak_megabytes() -> float:
    """This process's peak resident memory, on Linux. `getrusage` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
