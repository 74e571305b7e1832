"""Against vectors from Composable Kernel's host code."""

import numpy as np
import pytest

import lpemu as lp
from lpemu.formats.ck import CK_CONVERSIONS, ck_encode

FP8 = {"e4m3fn": "e4m3_ocp", "e5m2": "e5m2_ocp", "e4m3fnuz": "e4m3_fnuz", "e5m2fnuz": "e5m2_fnuz"}
VECTORS = {
    "bf16-standard": "standard",
    "bf16-truncate-with-nan": "truncate_with_nan",
    "bf16-truncate": "truncate",
    "bf16-standard-cnan": "model_standard_asm",
    "bf16-rta": "model_rta_asm",
    "e8m0-exponent": "code_e8m0",
    "ue4m3-scale": "code_e4m3_scale",
    "ue5m3-scale": "code_e5m3_scale",
} | {
    ours + suffix: prefix + theirs
    for ours, theirs in FP8.items()
    for suffix, prefix in (("", "code_"), ("-noclip", "code_noclip_"), ("-stochastic", "code_sr_"))
}


@pytest.fixture
def vectors(shared):
    return np.load(shared("ck/vectors/conversions.npz"))


@pytest.mark.parametrize("name", CK_CONVERSIONS)
def test_named_conversions_match_bit_for_bit(name, shared):
    vectors = np.load(shared(f"ck/vectors/{'bf16' if 'bf16' in name else 'conversions'}.npz"))
    words = vectors["sr_rng"] if "stochastic" in name else None
    codes = ck_encode(vectors["x_bits"].view(np.float32), name, random_words=words)
    np.testing.assert_array_equal(codes, vectors[VECTORS[name]], strict=True)


@pytest.mark.parametrize("name", [*FP8, "e2m1", "e2m3", "e3m2"])
def test_saturating_encode_matches_ck_but_for_its_lost_sign(name, vectors):
    x = vectors["x_bits"].view(np.float32)
    theirs, x = vectors[f"code_{FP8.get(name, name)}"][~np.isnan(x)], x[~np.isnan(x)]
    lost_sign = x <= {"e2m1": -7, "e2m3": -7.75, "e3m2": -30}.get(name, np.nan)
    ours = lp.encode(x, name, saturate=True)
    np.testing.assert_array_equal(ours[~lost_sign], theirs[~lost_sign])
    assert (lp.decode(ours[lost_sign], name) == -lp.FORMATS[name].max).all()


@pytest.mark.parametrize("name", [*FP8, "e8m0", "ue4m3", "ue5m3"])
def test_decode_matches_ck_but_for_its_defects(name, vectors):
    ours = lp.decode(np.arange(2 ** lp.FORMATS[name].bits), name)
    their_name = (FP8 | {"ue4m3": "e4m3_scale", "ue5m3": "e5m3_scale"}).get(name, name)
    theirs = vectors[f"decode_bits_{their_name}"].view(np.float32)[: ours.size]
    differing = np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    right = {"e5m2": {0x7C: np.inf, 0xFC: -np.inf}, "e8m0": {0: 2.0**-127}}
    assert {int(code): ours[code] for code in differing} == right.get(name, {})


def test_quirks_are_not_defaults():
    low_payload_nan = np.uint32(0x7F800001).view(np.float32)
    assert (ck_encode(low_payload_nan, "bf16-truncate"), lp.encode(low_payload_nan, "bf16")) == (
        0x7F80,
        0x7FC0,
    )
    assert (ck_encode(-1.9, "e8m0-exponent"), lp.encode(1.9, "e8m0")) == (127, 128)
    assert (ck_encode(448.00003, "e4m3fn-noclip"), lp.encode(448.00003, "e4m3fn")) == (0x7F, 0x7E)
    assert (ck_encode(0.75 * 2**-9, "ue4m3-scale"), lp.encode(0.75 * 2**-9, "ue4m3")) == (0, 1)


def test_bad_input():
    with pytest.raises(ValueError, match="did you mean 'bf16-truncate'"):
        ck_encode(1, "bf16_truncate")
    with pytest.raises(ValueError, match="either a seed or random_words"):
        ck_encode(1, "e5m2-stochastic")
