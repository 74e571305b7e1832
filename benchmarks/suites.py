"""Time per case and peak memory of a suite of 1,200 cases, against one of 120."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lpemu as lp
from benchmarks.timing import Row, peak_megabytes

_USUAL, _MANY = 120, 1200
_FLAT = 1.25
_SUITE = """
recipe = "ck-gfx1250"
seeds = {seeds}
options = {{ heads = 2, queries = 100, keys = 200, dim = 64, mask = "b:64,0,4", sink = true }}
matrix = {{ descales = ["pt", "bs"], mode = ["batch", "group"] }}
"""


def _measure(cases: int, folder: Path) -> dict[str, tuple[float, float]]:
    """For each step, CPU milliseconds per case and this process's peak megabytes so far."""
    suite, golden, outputs = folder / "suite.toml", folder / "golden", folder / "outputs"
    suite.write_text(_SUITE.format(seeds=cases // 4))
    outputs.mkdir(parents=True)

    def measured(step) -> tuple[float, float]:
        start = time.process_time()
        assert step()
        peak = peak_megabytes()
        return 1000 * (time.process_time() - start) / cases, peak

    writing = measured(lambda: lp.write_suite(suite, golden).written == cases)
    for path in golden.glob("*.safetensors"):
        lp.load(path).out.tofile(outputs / f"{path.stem}.bin")
    return {"Writing": writing, "Checking": measured(lambda: lp.check_suite(golden, outputs).ok)}


def rows() -> list[Row]:
    # Each size gets a process, and so a peak, of its own. The first run only fills the compile cache.
    command = [sys.executable, "-m", "benchmarks.suites"]
    _, usual, many = (json.loads(subprocess.check_output([*command, str(n)])) for n in (4, _USUAL, _MANY))
    return [
        Row(
            f"{step} {_MANY:,} cases: {what}",
            many[step][n] / usual[step][n],
            _FLAT,
            f"that of {_USUAL}",
            at_least=False,
            detail=f"{many[step][n]:.1f} against {usual[step][n]:.1f} {unit}",
        )
        for step in usual
        for n, (what, unit) in enumerate([("time per case", "ms"), ("peak memory", "MB")])
    ]


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*rows(), sep="\n")
    else:
        with tempfile.TemporaryDirectory() as scratch, lp.threads(1):
            _measure(4, Path(tempfile.mkdtemp(dir=scratch)))
            print(json.dumps(_measure(int(sys.argv[1]), Path(scratch))))
