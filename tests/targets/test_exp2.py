import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.arrays import codes_of
from lpemu.targets.exp2_tables import rdna_table
from lpemu.targets.record import Exp2, Target
from reference import exp2 as slow

RDNA_COEFFICIENTS = rdna_table().reshape(4, 32).T.tolist()
# Inputs and outputs that AMD captured on gfx1100 and gfx1201.
RDNA_SILICON = """
    337FFFFF 3F800000  33800000 3F800000  33800001 3F800000  B37FFFFF 3F800000  B3800000 3F7FFFFF
    B3800001 3F7FFFFF  42FFFFFF 7F7FFFA7  43000000 7F800000  C2FC0000 00800000  C2FC0001 00000000
    3F0567EC 3FB7B03D  C114ED44 3ACECC1E  35500000 3F800004  3E000090 3F8B95D0  3E80001E 3F9837F6
    3EC0001A 3FA5FEDC  3F000013 3FB504FC  3F20002A 3FC56740  3F40006F 3FD7453E  3F600022 3FEAC0DC
"""


def fast(bits, target):
    return codes_of(lp.exp2(np.array(bits, np.uint32).view(np.float32), target)).tolist()


def inputs(count):
    rng = np.random.default_rng(0)
    whole = np.arange(-152, 131, dtype=np.float32)
    edges = np.concatenate(
        [whole, 2.0 ** np.arange(-26.0, -20), -(2.0 ** np.arange(-26.0, -20))], dtype=np.float32
    )
    spread = (rng.normal(size=count) * 2.0 ** rng.uniform(-26, 8, count)).astype(np.float32)
    specials = [0, 1, 0x007FFFFF, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC12345]
    specials += [bits | 1 << 31 for bits in specials]
    beside_edges = [(codes_of(edges).astype(np.int64) + step) % 2**32 for step in (-1, 0, 1)]
    return np.concatenate(
        [*beside_edges, codes_of(spread), rng.integers(0, 2**32, count // 8), specials]
    ).tolist()


def test_rdna_gives_the_listed_values():
    words = [int(word, 16) for word in RDNA_SILICON.split()]
    assert fast(words[::2], "gfx1201") == words[1::2]
    assert [slow.rdna(bits, RDNA_COEFFICIENTS) for bits in words[::2]] == words[1::2]


@pytest.mark.parametrize(("sign", "checksum"), [(1, 0x68959BB684F42E5F), (-1, 0x88B75684494DB8D3)])
def test_rdna_gives_the_checksums_of_silicon(sign, checksum):
    digest = 0xCBF29CE484222325
    for start in range(0, 2**24, 2**20):
        x = np.arange(start, start + 2**20, dtype=np.float32) * np.float32(sign * 2**-24)
        for word in codes_of(lp.exp2(x, "gfx1100")).tolist():
            digest = (digest ^ word) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    assert digest == checksum


def test_rdna_equals_its_twin():
    bits = inputs(20000)
    assert fast(bits, "gfx1250") == [slow.rdna(x, RDNA_COEFFICIENTS) for x in bits]


def test_hopper_follows_from_its_values_between_0_and_1():
    table = codes_of(lp.exp2(np.arange(2**23, dtype=np.float32) * np.float32(2**-23), "sm90"))
    bits = inputs(20000)
    assert fast(bits, "sm90") == [slow.nvidia(x, table.item) for x in bits]


def test_the_rounded_model_is_correctly_rounded():
    target = Target("ideal", lp.get_target("sm90").units, Exp2("rounded"))
    bits = [x for x in inputs(2000) if x & 0x7FFFFFFF <= 0x7F800000]
    assert fast(bits, target) == [slow.rounded(x) for x in bits]


def test_the_shape_is_kept():
    assert lp.exp2(np.zeros((2, 0, 3)), "gfx1250").shape == (2, 0, 3)
    assert lp.exp2([[1, 2], [3, -1]], "gfx1250").tolist() == [[2, 4], [8, 0.5]]


def test_a_target_without_a_model_is_refused():
    with pytest.raises(ValueError, match="no model of exp2"):
        lp.exp2(1.0, Target("bare", lp.get_target("sm90").units))
