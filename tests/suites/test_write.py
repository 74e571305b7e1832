import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.base import progress

SUITE = """
recipe = "ck-gfx1250"
seeds = 6
options = { heads = 2, queries = 20, keys = 70, dim = 32, sink = true }
matrix = { descales = ["pt", "bs"], mode = ["batch", "group"] }
"""
CASES = 24


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class At(progress.Listener):
    """Acts once, when that many cases are done."""

    def __init__(self, done, action):
        self.done, self.action = done, action

    def advance(self, task, done, total):
        if task == "writing cases" and done == self.done:
            self.action()


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The files that one process writes. The suite lies in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("suite.toml").write_text(SUITE)
    assert lp.write_suite("suite.toml", "one") == (CASES, 0, CASES)
    return contents("one")


def test_two_processes_write_the_same_bytes(expected):
    lp.write_suite("suite.toml", "two", jobs=2)
    assert contents("two") == expected
    assert len(expected) == CASES + 1


def test_a_cluster_that_loses_a_worker_writes_the_same_bytes(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    elsewhere, here = tmp_path / "workers", tmp_path / "client"
    for folder in (elsewhere, here):
        folder.mkdir()
    monkeypatch.chdir(elsewhere)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        # Every path below is relative, and so means nothing to the workers.
        monkeypatch.chdir(here)
        np.savez("qkv.npz", **dict.fromkeys("qkv", np.linspace(-1, 1, 640).reshape(1, 1, 20, 32)))
        Path("suite.toml").write_text(SUITE)
        Path("files.toml").write_text(
            'recipe = "ck-gfx1250"\noptions = { inputs = "qkv.npz", quantize = "bs" }'
        )
        victim, address = cluster.workers[0].pid, cluster.scheduler_address
        with progress.listening(At(CASES // 3, lambda: os.kill(victim, signal.SIGKILL))):
            lp.write_suite("suite.toml", "cluster", scheduler=address)
        assert cluster.workers[0].pid != victim
        lp.write_suite("files.toml", "cluster-files", scheduler=address)

        Path("outputs").mkdir()
        for n, path in enumerate(sorted(Path("cluster").glob("*.safetensors"))[:3]):
            np.save(f"outputs/{path.stem}.npy", [lp.load(path).out, -lp.load(path).out, np.zeros(3)][n])
        report = lp.check_suite("cluster", "outputs", scheduler=address)
    lp.write_suite("suite.toml", "one")
    lp.write_suite("files.toml", "one-files")
    assert contents("cluster") == contents("one")
    assert contents("cluster-files") == contents("one-files")
    assert report == lp.check_suite("cluster", "outputs")
    assert report.counts == {"pass": 1, "fail": 1, "blind": 0, "missing": CASES - 3, "unreadable": 1}
    assert not list(elsewhere.iterdir())


_KILLED_IN_A_WRITE = """
import os, signal, lpemu as lp
calls = iter(range(8))
os.fsync = lambda file: next(calls, None) is None and (os.ftruncate(file, 999), os.kill(os.getpid(), signal.SIGKILL))
lp.write_suite("suite.toml", "killed", jobs=2)
"""


def test_a_killed_run_resumes_and_leaves_no_worker(expected):
    # The pipe closes only when the workers, which share it, have gone too.
    run = subprocess.run([sys.executable, "-c", _KILLED_IN_A_WRITE], capture_output=True, timeout=120)
    assert run.returncode == -signal.SIGKILL
    whole = {name: data for name, data in contents("killed").items() if not name.startswith(".")}
    assert len(whole) == 8
    assert whole.items() <= expected.items()
    with pytest.raises(ValueError, match="once every case is done"):
        lp.check_suite("killed", ".")
    assert lp.write_suite("suite.toml", "killed")[:2] == (CASES - 8, 8)
    assert contents("killed") == expected


def test_a_full_disk_harms_no_earlier_file(expected, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fills_up = At(5, lambda: monkeypatch.setattr(os, "fsync", no_space))
    with progress.listening(fills_up), pytest.raises(OSError, match="No space"):
        lp.write_suite("suite.toml", "one", force=True)
    assert contents("one") == expected


def test_only_what_is_damaged_or_changed_is_written_again(expected):
    assert lp.write_suite("suite.toml", "one")[:2] == (0, CASES)
    cut, swapped, other = sorted(Path("one").glob("*.safetensors"))[:3]
    cut.write_bytes(cut.read_bytes()[:-1])
    swapped.write_bytes(other.read_bytes())
    assert lp.write_suite("suite.toml", "one")[:2] == (2, CASES - 2)
    assert contents("one") == expected
    Path("suite.toml").write_text(SUITE.replace("keys = 70", "keys = 71"))
    assert lp.write_suite("suite.toml", "one")[:2] == (CASES, 0)
    Path("suite.toml").write_text(SUITE.replace('"ck-gfx1250"', '"mine.toml"'))
    for key_tile in (32, 64):
        Path("mine.toml").write_text(f'base = "ck-gfx1250"\nkey_tile = {key_tile}')
        assert lp.write_suite("suite.toml", "one")[:2] == (CASES, 0)


def test_a_folder_is_never_shared_with_another_run_or_manifest(expected):
    def second_run():
        with (
            progress.listening(progress.Listener()),
            pytest.raises(ValueError, match="another `lpemu suite`"),
        ):
            lp.write_suite("suite.toml", "one")

    with progress.listening(At(1, second_run)):
        lp.write_suite("suite.toml", "one")
    Path("manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not a suite's"):
        lp.write_suite("suite.toml", ".")
    assert Path("manifest.json").read_text() == "{}"


def test_a_case_that_cannot_be_made_is_named(expected):
    Path("suite.toml").write_text(SUITE.replace("sink = true", "kv_block = 48"))
    with pytest.raises(ValueError, match="case bs-batch-seed0: kv_block is 48"):
        lp.write_suite("suite.toml", "other")
    assert "manifest.json" not in contents("other")


def test_memory_stays_flat_at_ten_times_the_cases(expected):
    peaks = []
    for seeds in (3, 30):
        Path("suite.toml").write_text(SUITE.replace("seeds = 6", f"seeds = {seeds}"))
        tracemalloc.start()
        lp.write_suite("suite.toml", f"seeds{seeds}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("force", [False, True])
def test_a_users_file_with_a_cases_name_is_left_alone(expected, force):
    Path("mine").mkdir()
    lp.save("mine/bs-batch-seed1.safetensors", lp.random_rope(), "rope-float32")
    before = contents("mine")
    with pytest.raises(ValueError, match=r"seed1\.safetensors exists and is not a suite's"):
        lp.write_suite("suite.toml", "mine", force=force)
    assert contents("mine") == before
