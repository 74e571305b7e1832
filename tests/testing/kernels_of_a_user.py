"""A user's test module, which other tests copy and run in processes of their own."""

import ctypes
import time

import numpy as np
import pytest

from lpemu.testing import fuzz, gemm_problems

GEMMS = gemm_problems(max_m=8, max_n=8, max_k=100)


def product(p, k=None):
    return p.a[:, :k].astype(np.float64) @ p.b[:k].astype(np.float64)


@fuzz(GEMMS, shrink_seconds=1)
def test_crashes(p):
    return ctypes.string_at(0) if p.k > 40 else product(p)


@fuzz(GEMMS, timeout=0.5, shrink_seconds=0)
def test_hangs(p):
    time.sleep(100 * (p.k > 40))
    return product(p)


@pytest.mark.parametrize("tile", [1, 32])
@fuzz(GEMMS)
def test_tiles(p, tile):
    return product(p, p.k // tile * tile or None)


@fuzz(GEMMS, isolate=False)
def test_in_this_process(p, request):
    assert request.node.name == "test_in_this_process"
    return product(p)


class TestAsAMethod:
    @fuzz(GEMMS)
    def test_product(self, p):
        assert isinstance(self, TestAsAMethod)
        return product(p)


def drops_a_tail(p):
    print("a kernel's own chatter")
    return product(p, p.k // 32 * 32 or None)
