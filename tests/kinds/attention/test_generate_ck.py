import json
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lpemu as lp
from lpemu.core.ck_fills import Mersenne, fill, integer_fill, normal_fill, scale_fill, uniform_fill
from lpemu.kinds.attention.ck.flags import parse_ck_flags
from lpemu.kinds.attention.ck.problem import ck_attention

COUNT = 40_000
SMALL = "-b=2 -h=4 -h_k=2 -s=70 -s_k=150 -d=32"


@pytest.fixture(scope="module")
def cpp(require, tmp_path_factory):
    """The C++ library's own streams."""
    require(shutil.which("g++"), "g++ is not installed")
    program = tmp_path_factory.mktemp("streams") / "streams"
    source = Path(__file__).with_name("standard_streams.cpp")
    subprocess.run(["g++", "-ffp-contract=off", source, "-o", program], check=True)

    def stream(kind, seed, count, a=0, b=1):
        arguments = [program, kind, *map(str, (seed, count, float(a), float(b)))]
        return np.frombuffer(subprocess.run(arguments, check=True, capture_output=True).stdout)

    return stream


def test_fills_match_the_vectors_from_ck(shared):
    vectors = np.load(shared("ck/vectors/fills.npz"))
    assert np.array_equal(uniform_fill((256,), -448, 448), vectors["uniform_m448_448_seed11939"])
    cases = json.loads(str(vectors["meta"]))
    assert len(cases) == 6
    for n, case in enumerate(cases):
        format = {"e8m0": "e8m0", "e4m3": "ue4m3", "e5m3": "ue5m3"}[case["type"]]
        assert np.array_equal(
            scale_fill((64,), format, case["lo"], case["hi"], case["seed"]), vectors[f"scale{n}"]
        )


@pytest.mark.parametrize("seed", [0, 11939, 2**31 - 1, 2**32 - 1])
def test_fills_match_the_cpp_library(cpp, seed):
    assert np.array_equal(uniform_fill((COUNT,), 0.1, 3, seed), cpp("uniform", seed, COUNT, 0.1, 3))
    assert np.array_equal(integer_fill((COUNT,), -3, 3, seed), cpp("integer", seed, COUNT, -3, 3))
    ours, theirs = normal_fill((COUNT,), 0, 3, seed), cpp("normal", seed, COUNT, 0, 3)
    assert np.allclose(ours, theirs, rtol=3e-7, atol=0)
    assert (ours == theirs).mean() > 0.99
    # With a bound of 3·2^30 + 1, a quarter of the words are discarded.
    engine = Mersenne(seed)
    assert [engine.below(3 * 2**30 + 1) for _ in range(200)] == list(cpp("whole", seed, 200, 0, 3 * 2**30))


def test_init_methods(cpp):
    assert np.array_equal(fill("tf", (COUNT,), "fp32"), cpp("cos", 0, COUNT).astype(np.float32))
    assert np.array_equal(fill("0", (99,), "fp16", 5), cpp("integer", 5, 99, -3, 3))
    assert np.array_equal(fill("uf", (99,), "fp16", 5), cpp("uniform", 5, 99).astype(np.float16))
    assert np.array_equal(fill("ni", (999,), "fp16", 5), np.round(cpp("normal", 5, 999, -3, 3)))
    with pytest.raises(ValueError, match="overflows float32"):
        fill("3", (4,), "bf16")


@pytest.mark.parametrize("format", ["e8m0", "ue4m3", "ue5m3"])
def test_the_scale_fill_never_gives_zero_or_nan(format):
    scales = lp.decode(scale_fill((COUNT,), format, 1e-44, 3e38), format)
    assert np.isfinite(scales).all()
    assert scales.min() > 0
    with pytest.raises(ValueError, match="has no scale from"):
        scale_fill((4,), format, 1e-44, 1e-43)


def test_each_tensor_takes_its_seed_in_cks_order(cpp):
    problem = ck_attention(
        f"{SMALL} -prec=fp8bf16 -qscale=bs -init=3 -bias=e -init_sink=1 -seed=7 -vlayout=c"
    )
    _rotary, q, k, _, v, _, bias, q_descale, k_descale, v_descale, sink = map(int, cpp("words", 7, 11))
    largest = np.float32(3) / np.float32(448)
    for array, seed, low, high in [
        (problem.q, q, -448, 448),
        (problem.k, k, -448, 448),
        (problem.v.swapaxes(2, 3), v, -448, 448),
        (problem.bias, bias, 0, 1),
        (problem.q_descale, q_descale, largest * np.float32(0.8), largest),
        (problem.k_descale, k_descale, largest * np.float32(0.8), largest),
        (problem.sink, sink, -1, 1),
    ]:
        assert np.array_equal(array.ravel(), cpp("uniform", seed, array.size, low, high).astype(array.dtype))
    assert np.array_equal(problem.v_descale.ravel(), 2.0 ** (cpp("whole", v_descale, 20, 0, 3) - 11))


def test_flags_reach_the_problem():
    problem = ck_attention(
        f"{SMALL} -d_v=16 -prec=fp8 -qscale=ph -mask=t:9,3,2 -iperm=0 -scale_s=0.25 -logits_soft_cap=30 -bias=a:1 "
        "-q_eff_lens=60,70 -kv_eff_lens=140",
        format="e4m3fnuz",
    )
    assert (problem.q.shape, problem.v.shape) == ((2, 70, 4, 32), (2, 150, 2, 16))
    assert (problem.q.dtype, problem.out_format.name) == (ml_dtypes.float8_e4m3fnuz, "e4m3fnuz")
    assert (problem.descales, str(problem.mask), problem.out_shape) == ("ph", "t:9,3,2", (2, 4, 70, 16))
    assert (problem.scale, problem.softcap, problem.alibi.shape) == (0.25, 30, (2, 4))
    assert (problem.q_lengths, problem.kv_lengths) == ((60, 70), (140, 140))


def test_group_lengths_are_completed_as_in_ck():
    listed = ck_attention("-mode=1 -b=3 -h=1 -d=16 -s=5,0,7,9 -s_k=8,6 -s_kpad=16")
    assert (listed.q_lengths, listed.kv_lengths, listed.kv_padded_lengths) == (
        (5, 0, 7),
        (8, 6, 6),
        (16,) * 3,
    )
    drawn = ck_attention("-mode=1 -b=5 -h=1 -d=16 -s=40 -s_k=90")
    assert drawn.q_lengths == (40,) * 5
    assert (drawn.kv_lengths[0], sum(drawn.kv_lengths)) == (90, 450)
    assert len(set(drawn.kv_lengths)) > 2


@pytest.mark.parametrize("init", ["", "-init=3"])
@pytest.mark.parametrize(
    "flags",
    ["fp8 -qscale=pt", "fp8bf16 -qscale=ph", "fp8fp32 -qscale=bs -iperm=0", "mxfp8 -qscale=mx -vlayout=c -mode=1",
     "mxfp4 -qscale=mx -vlayout=c -iperm=0"],
)  # fmt: skip
def test_scales_leave_an_output_worth_comparing(flags, init):
    out = lp.truth(ck_attention(f"{SMALL} -prec={flags} {init}")).out
    assert 0.02 < out.std() < 5


@pytest.mark.parametrize(
    "pasted",
    [
        "./bin/tile_example_fmha_fwd -s=9 -mask=b:3,0",
        "$ HIP_VISIBLE_DEVICES=1 build/bin/tile_example_fmha_fwd -s=9 \\\n  -mask='b:3,0' 2>&1 | tee fmha.log",
        "rocprofv3 --kernel-trace -- ./tile_example_fmha_fwd -s=9 \\\r\n -mask=b:3,0 >out.txt  # -s=5",
        "$EXE -s=1 --s=9\N{NO-BREAK SPACE}–mask=b:3,0 -kname=1 "
        "-warmup=0 -repeat=1 -timer=cpu -lse=1 -json=1 -jsonfile=fmha_fwd.json",
        "-s=9 -mask=b:3,0 -p_drop=0.0 -drop_seed=3 -drop_offset=1 -drop_prefs=0 -pack_gqa=0 -rotary_interleaved=0 "
        "-rotary_dim=-1 -s_knew=0 -page_block_size=0 -cache_batch_idx=0 -num_splits=1 -q_eff_lens=",
    ],
)
def test_a_pasted_command_line_means_its_flags(pasted):
    assert str(parse_ck_flags(pasted)) == "-s=9 -mask=b:3,0"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p_drop=0.2 -s_knew=-1 -qscale=kvbs", r"-p_drop=0.2 \(dropout\), -s_knew=-1 .*-qscale=kvbs"),
        (
            "-s_knew=8 -cache_batch_idx=1 -rotary_dim=16",
            "-s_knew.*-cache_batch_idx.*-rotary_dim",
        ),
        ("-num_splits=0 -seed=0", "-num_splits=0.*-seed=0"),
        ("-hk=2", "did you mean '-h_k'"),
        ("-s 128", "-name=value"),
        ("prec=fp8 -s=8", "-name=value"),
        ("-s=1k", "-s must be whole numbers"),
        ("-mode=2", "-mode must be 0 or 1"),
        ("-prec=fp9", "unknown -prec"),
        ("-prec=fp8 -qscale=pt -init=uf", "needs -init=3"),
        ("-prec=mxfp8", "go together"),
        ("-mask=g:1,2", "disagree"),
        ("-h=3 -h_k=2", "multiple"),
        ("-b=60000 -s=60000", "at most 2\\^31"),
        ("-mode=1 -b=60000 -s=60000", "-b ×"),
        ("-mask='b", "closing quotation"),
        ("tile_example_fmha_bwd -s=8", "backward"),
    ],
)
def test_what_cannot_be_honoured_is_named(flags, message):
    with pytest.raises(ValueError, match=message):
        ck_attention(flags)
