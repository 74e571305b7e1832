"""The kernel cache, from a copy of the package whose sources a test may change."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lpemu

PROGRAM = "import sys, lpemu as lp; print(lp.exp2([-126.5, 3], 'gfx1250').tolist(), 'numba' in sys.modules)"


@pytest.fixture
def run(tmp_path):
    shutil.copytree(
        Path(lpemu.__file__).parent, tmp_path / "lpemu", ignore=shutil.ignore_patterns("__pycache__")
    )

    def run(cache=tmp_path / "cache"):
        environment = os.environ | {"LPEMU_CACHE_DIR": str(cache), "PYTHONPATH": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
        ).stdout.strip()

    return run


def test_a_warm_run_needs_no_numba_and_nothing_stale_or_damaged_is_loaded(run, tmp_path):
    assert run() == "[0.0, 8.0] True"
    assert run() == "[0.0, 8.0] False"
    (stored,) = (tmp_path / "cache/cpu").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run() == "[0.0, 8.0] True"

    # The kernel's own file stays as it is: only a callee in another file changes.
    callee = tmp_path / "lpemu/native/simd.py"
    callee.write_text(callee.read_text().replace('_intrinsic("floor", x)', '_intrinsic("sqrt", x)'))
    assert not run().startswith("[0.0, 8.0]")


def test_it_runs_without_a_writable_cache(run, tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file/cache") == "[0.0, 8.0] True"
