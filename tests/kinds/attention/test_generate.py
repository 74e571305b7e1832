import hashlib
import math
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import lpemu as lp
from lpemu.core.random_numbers import Stream, portable_cos, portable_log
from lpemu.kinds.attention.truth import real_values

SMALL = {"heads": 2, "queries": 70, "keys": 150, "dim": 32}


def test_portable_functions_agree_with_the_c_library():
    x = np.concatenate([np.geomspace(1e-300, 1e300, 999), np.linspace(0.5, 2, 999)])
    assert np.allclose(portable_log(x), [math.log(value) for value in x], rtol=1e-15, atol=0)
    angles = np.concatenate([np.arange(999.0), np.arange(0, 2.0**32, 4_999_999)])
    assert np.allclose(portable_cos(angles), [math.cos(value) for value in angles], rtol=0, atol=1e-12)


def test_bell_is_the_sum_of_a_words_quarters():
    words = np.random.PCG64([3, *b"q"]).random_raw(40_000).tolist()
    sums = [sum(word >> shift & 0xFFFF for shift in (0, 16, 32, 48)) for word in words]
    values = Stream(3, "q").bell((40_000,), 2.0)
    assert np.allclose(values, (np.array(sums) / 131070 - 1) * 2 * math.sqrt(12), rtol=2e-7, atol=1e-12)
    assert abs(values.mean()) < 0.04
    assert abs(values.std() - 2) < 0.03


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("kind", "mode"), [("ph", "group"), ("bs", "batch"), ("bs", "group")])
def test_neighbouring_descales_differ(seed, kind, mode):
    problem = lp.random_attention(seed, descales=kind, mode=mode, dim=16)
    for descale in (problem.q_descale, problem.k_descale, problem.v_descale):
        for axis in range(descale.ndim):
            assert (np.abs(np.diff(np.log(descale), axis=axis)) > 0.09).all()
    fractions = np.frexp(problem.v_descale)[0]
    assert (fractions == 0.5).all() if kind == "bs" else (fractions > 0.57).all()


@pytest.mark.parametrize("options", [{}, {"mask": "b:16,0"}, {"keys": 3000, "queries": 9}, {"scale": 2.0}])
@pytest.mark.parametrize("format", ["e4m3fn", "e5m2", "bf16", "e2m1"])
def test_the_sink_takes_a_fair_share(options, format):
    problem = lp.random_attention(sink=True, dim=32, format=format, **options)
    share = np.exp(problem.sink[:, None] - lp.truth(problem).lse).mean(axis=(0, 2))
    assert ((share > 0.08) & (share < 0.7)).all()
    assert len(set(problem.sink)) == 4


@pytest.mark.parametrize("mask", ["b:128,0,4", "t:40,8,130", "b:300,30,128"])
@pytest.mark.parametrize("mode", [pytest.param("batch", marks=pytest.mark.slow), "group"])
def test_default_lengths_expose_the_faults_that_ck_fixed(mask, mode):
    problem = lp.random_attention(mask=mask, mode=mode, sink=True, dim=64, batch=1)
    for fault in ("sink-descale-unfolded", "descale-index-drift", "late-k-jump", "gqa-head-mapping"):
        assert lp.check(problem, lp.inject(problem, "ck-gfx1250", fault).out, "ck-gfx1250").status == "fail"


def test_keywords_reach_the_problem():
    problem = lp.random_attention(
        format="fp16",
        heads=6,
        kv_heads=3,
        queries=[5, 9, 2],
        keys=40,
        dim=24,
        v_dim=8,
        layout="bshd",
        bias="full",
    )
    assert (problem.q.shape, problem.v.shape, problem.bias.shape) == (
        (3, 9, 6, 24),
        (3, 40, 3, 8),
        (3, 6, 9, 40),
    )
    assert (problem.q_lengths, problem.kv_lengths, problem.descales) == ((5, 9, 2), None, "none")
    assert np.array_equal(problem.bias, problem.bias.astype(np.float16))
    packed = lp.random_attention(mode="group", batch=3, queries=90, descales="mx", dim=32, bias="alibi")
    assert (packed.q_lengths, packed.kv_padded_lengths) == ((90, 80, 70), (96, 96, 96))
    assert packed.alibi is not None


def test_the_seed_decides_and_a_sink_changes_no_other_tensor():
    plain, with_sink = lp.random_attention(1, **SMALL), lp.random_attention(1, sink=True, bias=True, **SMALL)
    assert plain.v.tobytes() == with_sink.v.tobytes() != lp.random_attention(2, **SMALL).v.tobytes()
    assert plain.k.tobytes() != plain.v.tobytes()


_DIGEST = """
import hashlib, lpemu as lp
from lpemu.files.golden import make_golden
problems = [lp.random_attention(5, sink=True, bias=True, descales=kind, dim=64) for kind in ("bs", "ph")]
problems += [lp.ck_attention(f"-b=1 -h=2 -s=99 -d=32 -init={init} -bias=e") for init in ("nf", "tf")]
digest = hashlib.sha256(b"".join(b"".join(make_golden(x, "ck-gfx1250").parts()) for x in problems)).hexdigest()
"""


def test_bytes_depend_on_neither_simd_level_nor_threads():
    from numpy._core._multiarray_umath import __cpu_dispatch__

    here = {"hashlib": hashlib}
    with lp.threads(1):
        exec(_DIGEST, here)
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__), "LPEMU_THREADS": "3"}
    there = subprocess.check_output(
        [sys.executable, "-c", _DIGEST + "print(digest)"], env=environment, text=True
    )
    assert there.strip() == here["digest"]


def floats(*shape, seed=0):
    """Rows whose sizes span many binades."""
    generator = np.random.default_rng(seed)
    return generator.normal(size=shape) * 2.0 ** generator.integers(-4, 4, (*shape[:-1], 1))


def test_each_descale_is_its_blocks_peak_over_the_largest_code():
    q, k, v = floats(2, 2, 200, 8), floats(2, 1, 70, 8, seed=1), floats(2, 1, 70, 8, seed=2)
    k[1, 0, 32:64] = v[1, 0, 64:] = 0
    per_block = lp.quantize_attention(q, k, v, "bs")
    for name, x, block in (("q", q, 128), ("k", k, 32), ("v", v, 32)):
        for (batch, head, n), descale in np.ndenumerate(getattr(per_block, f"{name}_descale")):
            part = x[batch, head, n * block : (n + 1) * block]
            ideal = np.abs(part).max() / 448 or 1
            assert descale == np.float32(2.0 ** math.ceil(math.log2(ideal)) if name == "v" else ideal)
            codes = getattr(per_block, name)[batch, head, n * block : (n + 1) * block]
            assert codes.tobytes() == (part / float(descale)).astype(ml_dtypes.float8_e4m3fn).tobytes()
    assert lp.quantize_attention(q, k, v, "pt").v_descale == np.float32(np.abs(v).max() / 448)
    per_head = lp.quantize_attention(q, k, v, "ph", format="e4m3fnuz")
    assert np.array_equal(per_head.q_descale, np.float32(np.abs(q).max(axis=(2, 3)) / 240))


@pytest.mark.parametrize("kind", ["none", "pt", "ph", "bs", "mx"])
def test_packed_sequences_keep_their_values_whatever_the_padding_holds(kind):
    geometry = {"layout": "bshd", "mode": "group", "q_lengths": [130, 0, 20], "kv_lengths": [40, 0, 33]}
    geometry |= {"kv_padded_lengths": [64, 0, 64]}
    q, k, v = floats(1, 150, 2, 32), floats(1, 128, 1, 32, seed=1), floats(1, 128, 1, 32, seed=2)
    k[:, 40:64] = v[:, 97:] = np.nan
    real, quantized = lp.Attention(q, k, v, **geometry), lp.quantize_attention(q, k, v, kind, **geometry)
    assert quantized.descales == kind
    for name in "qkv":
        for index in (0, 2):
            exact = real_values(real, name, index)
            assert np.linalg.norm(real_values(quantized, name, index) - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("recipe", ["ck-gfx1250", "ck-gfx942", "ck-gfx950"])
@pytest.mark.parametrize("size", [0, 1e-44, 1e-20, 1])
def test_each_recipe_takes_what_is_quantized_for_it(recipe, size):
    q, k, v = (size * floats(1, 1, 140, 32, seed=seed) for seed in range(3))
    for kind in ("pt", "bs"):
        problem = lp.quantize_attention(q, k, v, kind, sink=5.0, **lp.suited_to(recipe))
        assert np.isfinite(lp.emulate(problem, recipe).out.astype(np.float32)).all()
    assert (problem.formats[0].name, problem.kv_block) == {
        "ck-gfx1250": ("e4m3fn", 32),
        "ck-gfx942": ("e4m3fnuz", 128),
        "ck-gfx950": ("e4m3fn", 128),
    }[recipe]


def test_bad_input_is_named():
    x = floats(1, 1, 4, 8)
    spoilt = x.copy()
    spoilt[0, 0, 2, 3] = np.inf
    for call, message in [
        (lambda: lp.quantize_attention(x, spoilt, x), r"k\[0, 0, 2, 3\] is inf"),
        (lambda: lp.quantize_attention(x, x, 1e4 * x, "none"), "v reaches .* beyond e4m3fn's 448"),
        (lambda: lp.quantize_attention(x, x, x, "blocks"), "choose from none, tensor, head, row, block, mx"),
        (lambda: lp.quantize_attention(x, x, x, q_descale=2), "q_descale is given"),
        (lambda: lp.random_attention(batch=3, keys=[4, 5]), "lists 2 lengths"),
        (lambda: lp.random_attention(queries=10**7, heads=64), r"at most 2\^31"),
        (lambda: lp.random_attention(queries=10**5, dim=1, bias=True), r"bias would have shape"),
        (lambda: lp.random_attention(bias="yes"), "unknown bias"),
        (lambda: lp.random_attention(format="e8m0"), "is for scales"),
        (lambda: lp.random_attention(-1), "seed must be from 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(("plain", "ck"), [("tensor", "pt"), ("head", "ph"), ("block", "bs")])
def test_a_scaling_has_a_plain_name_and_cks(plain, ck):
    first, second = lp.random_attention(scales=plain, keys=9), lp.random_attention(descales=ck, keys=9)
    assert first.descales == ck and np.array_equal(first.k_descale, second.k_descale)
    if plain != "head":
        assert lp.random_gemm(scales=ck).descales == lp.random_gemm(scales=plain).descales == plain


def test_a_descale_per_row_sends_each_rows_peak_to_the_largest_value():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 5, 8))
    problem = lp.quantize_attention(q, k, v, scales="row")
    assert np.allclose(problem.k_descale, np.abs(k).max(-1) / 448)


@pytest.mark.parametrize("recipe", ["ck-gfx1250", "ck-gfx942", "ck-gfx950", "torch-flash-sm90"])
def test_a_problem_that_is_drawn_for_a_recipe_suits_it(recipe):
    problem = lp.random_attention(recipe=recipe, keys=40)
    assert lp.emulate(problem, recipe).out.any() and (problem.formats[0].bits == 8) == ("ck" in recipe)
