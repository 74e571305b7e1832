from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.kernels.build import build
from lpemu.kernels.errors import KernelError
from lpemu.kernels.runner import Output, launch

X = np.arange(128 * 12, dtype=np.float32)
SHUFFLED = 2 * X.reshape(-1, 128)[:, ::-1].reshape(-1, 2)[:, ::-1].ravel()
FOUR = Output((4,), np.float32)


@pytest.fixture(scope="module", params=["gfx1250", "gfx942"])
def binary(request, compiler):
    compiler("host")
    return build(Path(__file__).with_name("misbehaving.hip"), request.param)


def shuffle(binary, wait=1):
    return launch(binary, "shuffle", (2, 3, 2), 128, [X, Output(X.shape, np.float32), 2.0, wait])[0]


def test_grid_barrier_shared_memory_and_lane_reads(binary):
    np.testing.assert_array_equal(shuffle(binary), SHUFFLED)


def test_a_missing_barrier_reads_garbage_in_every_workgroup(binary):
    assert np.isnan(shuffle(binary, wait=0).reshape(12, 128)[:, :64]).all()


def test_unwritten_outputs_and_reads_past_an_input_are_nan(binary):
    (out,) = launch(binary, "copy_one", 1, 1, [X, FOUR, 7, 2])
    np.testing.assert_array_equal(out, [np.nan, np.nan, 7, np.nan])
    assert np.isnan(launch(binary, "copy_one", 1, 1, [X, FOUR, X.size, 2])[0]).all()
    assert np.isnan(launch(binary, "copy_one", 0, 1, [X, FOUR, 7, 2])[0]).all()


@pytest.mark.parametrize(
    ("entry", "threads", "arguments", "message"),
    [
        ("copy_one", 1, [X, FOUR, 7, 4], "4 bytes past the end of argument 1"),
        ("copy_one", 1, [X, FOUR, -1, -1], "4 bytes before the start of argument 1"),
        ("write_input", 1, [X], "changed argument 0 of write_input"),
        ("write_input", 1, [None], "crashed .*Segmentation fault"),
        ("diverge", 64, [FOUR], "only 5 of the (32|64) lanes of wave 0"),
        ("write_input", 128, [X], "more threads"),
        ("copy_one", 1, [X, FOUR, 0], "differ from the kernel's parameters"),
        ("copy_one", 1, [X, FOUR, 0, np.int64(0)], "differ from the kernel's parameters"),
    ],
)
def test_misbehaviour_is_reported_and_the_next_launch_works(binary, entry, threads, arguments, message):
    with pytest.raises(KernelError, match=message):
        launch(binary, entry, 1, threads, arguments)
    np.testing.assert_array_equal(shuffle(binary), SHUFFLED)


def test_a_hang_is_reported_and_the_next_launch_works(binary):
    with pytest.raises(KernelError, match=r"hung: it gave no result in 0\.3 s"):
        launch(binary, "spin", 1, 1, [np.zeros(1, np.int32)], timeout=0.3)
    np.testing.assert_array_equal(shuffle(binary), SHUFFLED)


@pytest.mark.parametrize(
    ("entry", "grid", "arguments", "error", "message"),
    [
        ("absent", 1, [], ValueError, "has no entry 'absent'"),
        ("spin", (1, 1, 1, 1), [], ValueError, "one to three extents"),
        ("spin", (1, 70000), [], ValueError, r"grid\[1\] must be from 0 to 65535"),
        ("spin", 1, ["text"], TypeError, "argument 0 must be an array"),
        ("spin", 1, [2**31], ValueError, "argument 0 must be from"),
    ],
)
def test_bad_launches_are_refused(binary, entry, grid, arguments, error, message):
    with pytest.raises(error, match=message):
        launch(binary, entry, grid, 1, arguments)


def test_a_users_kernel_on_the_shipped_headers_gives_the_targets_bits(compiler, tmp_path):
    compiler("host")
    (source := tmp_path / "tile.hip").write_text("""
#include "matrix.h"
KERNEL(tile, WAVE, const u8* a, const u8* b, float* out) {
  Accumulator acc = {};
  for (int k = 0; k < 64; k += STEP<BF16>) multiply_add<BF16, BF16>(acc, {a, 128}, {b, 128}, k);
  for (int s = 0; s < acc.SLOTS; ++s) out[16 * acc.row(s) + acc.column(s)] = acc.slot[s];
}""")
    binary = build(source, "gfx942", "host")
    a, b = lp.cast(np.random.default_rng(0).standard_normal((2, 16, 64)), "bf16")
    (out,) = launch(binary, "tile", 1, binary.arch.wave, [a, b, Output((16, 16), np.float32)])
    np.testing.assert_array_equal(out, lp.matmul(a, b.T, target="gfx942"))
