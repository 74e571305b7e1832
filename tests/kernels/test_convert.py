import numpy as np
import pytest

import lpemu as lp
from lpemu.kinds.quantize.shipped import ConvertKernel
from lpemu.testing import Fuzzer

ELEMENTS = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]


@pytest.fixture(scope="module")
def kernel(device):
    return ConvertKernel(*device)


def format_on(kernel, name):
    return getattr(kernel.arch, name, None) or lp.get_format(name)


def assert_same_values(actual, expected):
    """The same bits, except that any NaN stands for any other."""
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", [*ELEMENTS, "fp16", "bf16"])
def test_every_code_every_tie_and_their_neighbours(kernel, name):
    format = format_on(kernel, name)
    codes = np.arange(2**format.bits).astype(f"u{format.code_bytes}")
    values = lp.decode(codes, format)
    assert_same_values(kernel.decode(codes, format), values)

    grid = np.unique(values[np.isfinite(values)]).astype(np.float64)
    grid = np.concatenate([[2 * grid[0] - grid[1]], grid, [2 * grid[-1] - grid[-2]]])
    points = np.concatenate([grid[1:-1], (grid[:-1] + grid[1:]) / 2]).astype(np.float32)
    extremes = np.float32([-0.0, 1e-45, 3.4e38, np.inf, -np.inf] + [np.nan] * (format.specials != "none"))
    x = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), extremes])
    expected = lp.encode(x, format, saturate=format.bits <= 8)
    assert_same_values(lp.decode(kernel.encode(x, format), format), lp.decode(expected, format))


def test_conversions_and_quantization_equal_the_emulator(kernel):
    report = Fuzzer(kernel, exact=True).run(kernel.limits().problems(), 150)
    assert report.counts["exact"] + report.counts["blind"] == 150 and report.counts["blind"] < 20, str(report)


def test_what_the_kernel_lacks_is_refused():
    kernel, x = ConvertKernel("gfx942"), np.ones(4, np.float32)
    with pytest.raises(ValueError, match=r"takes e4m3fnuz, .* not e4m3fn"):
        kernel.encode(x, "e4m3fn")
    with pytest.raises(ValueError, match="unknown rule 'even'"):
        kernel.quantize(x, "e2m1", "even")
    with pytest.raises(ValueError, match="at most 8 bits"):
        kernel.quantize(x, "bf16")
    with pytest.raises(TypeError, match="must be float32"):
        kernel.encode([1.0], "bf16")
