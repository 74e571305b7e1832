"""How long commands take to start, and how long the first run compiles."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lpemu as lp
from benchmarks.timing import Row

LPEMU = Path(sys.executable).with_name("lpemu")


def seconds(*command: object, repeats: int = 9, cache: Path | None = None) -> float:
    environment = os.environ | ({"LPEMU_CACHE_DIR": str(cache)} if cache else {})
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([str(word) for word in command], check=True, capture_output=True, env=environment)
        times.append(time.perf_counter() - start)
    return min(times)


def rows() -> Iterator[Row]:
    # As pip does when it installs a package, numpy included.
    compileall.compile_dir(Path(lp.__file__).parent, quiet=1)
    numpy = seconds(sys.executable, "-c", "import numpy")

    def row(work: str, own: float, target: float, more: str = "") -> Row:
        detail = f"{own * 1e3:.0f} ms against {numpy * 1e3:.0f} ms{more}"
        return Row(work, own / numpy, target, "the time of `import numpy`", False, detail)

    yield row("`lpemu --help`", seconds(LPEMU, "--help"), 2)
    with tempfile.TemporaryDirectory() as name:
        case, out, cache = (Path(name) / file for file in ("case.safetensors", "out.npy", "cache"))
        golden = seconds(
            LPEMU,
            "golden",
            "attention",
            "--recipe",
            "ck-gfx1250",
            "--ck",
            "-prec=fp8bf16 -qscale=bs -s=128 -b=1 -h=2",
            "-o",
            case,
            repeats=1,
            cache=cache,
        )
        np.save(out, lp.load(case).out)
        check = seconds(LPEMU, "check", case, out, repeats=1, cache=cache)
        first = f"; the first `golden` takes {golden:.0f} s and the first `check` {check:.0f} s, compiling"
        yield row(
            "a small `lpemu check`, compiled", seconds(LPEMU, "check", case, out, cache=cache), 10, first
        )
