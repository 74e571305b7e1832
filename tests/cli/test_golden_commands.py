import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp

SMALL = "--queries 40 --keys 90 --dim 32"


@pytest.fixture
def case(lpemu):
    assert lpemu(f"golden attention {SMALL} --mask b:20,0,4 --sink auto -o case.safetensors").status == 0
    golden = lp.load("case.safetensors")
    np.save("out.npy", golden.out)
    return golden


def test_the_real_sample_passes_itself_and_rejects_faults(lpemu, shared):
    sample = shared("samples/smollm2-layer12.safetensors")
    run = lpemu(
        f"golden attention --recipe ck-gfx1250 --inputs {sample} --quantize bs --mask b:128,0,4 --sink 2.0 -o case"
    )
    assert run.status == 0
    assert "assumed" in run.out
    out = lp.load("case").out
    for gain, status in [(1, 0), (0, 1), (-1, 1), (1.05, 1), (0.72, 1)]:
        for scaled in (out.astype(np.float32) * gain, lp.cast(out.astype(np.float32) * gain, "bf16")):
            np.save("out.npy", scaled)
            assert lpemu("check case out.npy").status == status


def test_options_give_what_python_gives(lpemu):
    line = "--format fp8 --descales ph --heads 6 --kv-heads 2 --mode group --queries 9,4 --keys 20,7"
    line += " --dim 32 --v-dim 16"
    line += " --kv-padded-lengths 24,8 --layout bshd --out-layout bhsd --bias alibi --sink=-1,2,3,4,5,-inf --seed 7"
    assert (
        lpemu(
            f"golden attention --recipe ck-gfx942 {line} --scale 0.5 --softcap 9 --out-format fp32 -o a"
        ).status
        == 0
    )
    problem = lp.random_attention(
        7, format="e4m3fnuz", descales="ph", heads=6, kv_heads=2, mode="group", queries=[9, 4], keys=[20, 7], dim=32,
        v_dim=16, kv_padded_lengths=[24, 8], layout="bshd", out_layout="bhsd", bias="alibi", scale=0.5, softcap=9,
        sink=[-1, 2, 3, 4, 5, -np.inf], out_format="fp32",
    )  # fmt: skip
    assert lp.load("a").digest() == lp.save("b", problem, "ck-gfx942").digest()


def test_the_recipe_decides_what_cks_flags_leave_open(lpemu):
    flags = (
        "--ck './tile_example_fmha_fwd -prec=fp8bf16 -qscale=bs -b=1 -h=1 -s=140 -d=32 -init=3 -num_splits=2'"
    )
    for recipe, format, block in (("ck-gfx1250", "e4m3fn", 32), ("ck-gfx942", "e4m3fnuz", 128)):
        assert lpemu(f"golden attention --recipe {recipe} {flags} --sink 1.5 -o case").status == 0
        golden = lp.load("case")
        assert (golden.problem.formats[0].name, golden.problem.kv_block, golden.recipe.splits) == (
            format,
            block,
            2,
        )
        assert golden.problem.sink.tolist() == [1.5]
        assert golden.origin.startswith("filled as CK does")
    assert lpemu(f"golden attention --recipe torch-flash-sm90 {SMALL} -o case").status == 0
    assert lp.load("case").out.dtype.name == "bfloat16"


def test_inputs_may_be_codes_with_descales_or_a_golden_file(lpemu, refused, case):
    names = ("q", "k", "v", "q_descale", "k_descale", "v_descale", "sink")
    np.savez("codes.npz", **{name: getattr(case.problem, name) for name in names}, extra=np.ones(1))
    assert "e4m3fn and e4m3fnuz" in refused("golden attention --inputs codes.npz -o again")
    run = lpemu("golden attention --inputs codes.npz --format e4m3fn --mask b:20,0,4 -o again")
    assert "inputs not used: extra" in run.err
    assert lp.load("again").digest() == case.digest()
    assert lpemu("golden attention --inputs case.safetensors --target sm90-mma -o moved").status == 0
    moved = lp.load("moved")
    assert (moved.problem.mask, moved.recipe.target.name) == (case.problem.mask, "sm90-mma")
    assert moved.problem.v.tobytes() == case.problem.v.tobytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "golden attention --ck '-p_drop=0.1 -s_knew=8' -o x",
            "-p_drop=0.1 (dropout), -s_knew",
        ),
        ("golden attention --ck=-s=8 --mask b -o x", "mask cannot be combined with ck"),
        ("golden attention --inputs case.safetensors --dim 8 -o x", "dim cannot be combined with inputs"),
        ("golden attention --inputs case.safetensors -o ./case.safetensors", "one of the inputs"),
        ("golden attention --inputs out.npy -o x", "no tensor 'q'"),
        ("golden attention --inputs nothing.npz -o x", "No such file"),
        ("golden attention --mask b:1 -o case.safetensors", "mask 'b:1'"),
        ("golden attention --sink high -o x", "--sink must be numbers, or auto"),
        ("golden attention --sink 1,2 -o x", "sink has shape (2,)"),
        ("golden attention --recipe sm90 -o x", "computes gemm"),
        ("golden attention --kv-block 48 -o case.safetensors", "kv_block is 48"),
        ("golden attention -o no/x", "does not exist"),
        ("check out.npy case.safetensors", "golden file out.npy"),
        ("check case.safetensors .", "is a folder"),
        ("check case.safetensors out.npy --pitch 64", "raw bytes"),
        ("check case.safetensors out.npy --exact --no-recipe", "excludes"),
        ("check case.safetensors out.npy --junit x.xml", "a suite"),
        ("check case.safetensors out.npy --report out.npy", "one of the inputs"),
        ("check case.safetensors out.npy --lse out.npy", "out.npy: it has shape"),
        ("check case.safetensors out.npy --criteria mine", "unknown"),
        ("explain case.safetensors out.npy --faults out.npy", "out.npy failed"),
        ("show case.safetensors --trace 1,x", "ROW,HEAD"),
        ("show case.safetensors --trace 40", "row must be from 0 to 39"),
        ("export case.safetensors --store v=e5m2", "v holds values that e5m2 lacks"),
        ("export case.safetensors --column-major w", "unknown tensor 'w'"),
    ],
)
def test_bad_input_gets_one_line(refused, case, line, message):
    assert message in refused(line)


@pytest.mark.parametrize(
    "command", ["show bad", "verify bad", "export bad", "check bad out.npy", "explain bad out.npy"]
)
def test_no_command_uses_a_cut_or_altered_file(refused, case, command):
    data = Path("case.safetensors").read_bytes()
    for content, message in ((data[:-9], "cut short"), (data[:-1] + bytes([data[-1] ^ 1]), "checksum")):
        Path("bad").write_bytes(content)
        assert message in refused(command)


def test_bits_matter_only_when_asked_for_on_an_assumed_target(lpemu, case):
    near = lp.emulate(case.problem, case.recipe.replace(p_exponent="separate", finish="division")).unrounded
    np.save("near.npy", near)
    loose, exact = (
        lpemu("check case.safetensors near.npy --json"),
        lpemu("check case.safetensors near.npy --exact"),
    )
    assert (loose.status, exact.status, lpemu("check case.safetensors out.npy --exact").status) == (0, 1, 0)
    verdict = json.loads(loose.out)
    assert (verdict["status"], verdict["exact"], verdict["evidence"]) == ("pass", False, "assumed")
    assert "judged as they are" in verdict["notes"][0]
    np.save("other.npy", lp.emulate(case.problem, case.recipe.replace(p_scaling="fixed", p_factor=448)).out)
    assert [
        lpemu(f"check case.safetensors other.npy {x}").status for x in ("", "--no-recipe", "--criteria ck")
    ] == [1, 0, 0]


def test_lse_is_judged_from_its_own_file_or_beside_the_output(lpemu, case):
    for lse, status in ((case.lse, 0), (case.lse * np.float32(1.4427), 1)):
        np.savetxt("lse.txt", lse.ravel(), "%g")
        np.savez("both.npz", out=case.out, softmax_lse=lse)
        assert lpemu("check case.safetensors out.npy --lse lse.txt").status == status
        assert lpemu("check case.safetensors both.npz").status == status
    assert "1. lse-base2" in lpemu("explain case.safetensors both.npz").out


def test_a_blind_case_is_announced_and_exits_3(lpemu):
    np.savez("zeros.npz", **dict.fromkeys("qkv", np.zeros((1, 1, 8, 32), np.float16)))
    assert "blind" in lpemu("golden attention --inputs zeros.npz -o case").err
    Path("out.bin").write_bytes(bytes(512))
    assert lpemu("check case out.bin").status == 3


def test_explain_names_the_fault_in_every_form(lpemu, case):
    lp.inject(case.problem, case.recipe, "sink-dropped").out.tofile("<b>.bin")
    run = lpemu("explain case.safetensors '<b>.bin' --json --report explained.html")
    assert (run.status, json.loads(run.out)["suspects"][0]["name"]) == (1, "sink-dropped")
    run = lpemu("check case.safetensors '<b>.bin' --report checked.html --json-file verdict.json")
    assert "read as bf16" in run.out
    assert json.loads(Path("verdict.json").read_text())["status"] == "fail"
    for page in (Path("explained.html").read_text(), Path("checked.html").read_text()):
        assert all(text in page for text in ("sink-dropped", "assumed", "&lt;b&gt;.bin"))
        assert "<b>.bin" not in page


def test_show_lists_what_a_case_catches(lpemu, case):
    shown = json.loads(lpemu("show case.safetensors --json").out)
    outcomes = {row["fault"]: row["outcome"] for row in shown["faults"]}
    assert outcomes["sink-dropped"] == "caught"
    assert outcomes["late-k-jump"] != "caught"
    assert (shown["tensors"]["q"]["dtype"], shown["digest"]) == ("F8_E4M3", case.digest())
    assert "late-k-jump" in lpemu("show case.safetensors").out
    assert (
        lpemu("show case.safetensors --trace 3,1").out.strip()
        == str(lp.trace(case.problem, case.recipe, 3, 1)).strip()
    )


def test_text_from_a_file_cannot_drive_the_terminal(lpemu, case):
    lp.save("odd", case.problem, case.recipe.replace(name="[red]\x1b[2J"), origin="\x1b]0;title\x07")
    shown = lpemu("show odd --brief").out
    assert "[red]" in shown
    assert "\x1b" not in shown + lpemu("check odd out.npy").out


def test_verify_and_check_notice_bits_that_this_release_would_not_give(lpemu, case):
    assert lpemu("verify case.safetensors").status == 0
    out = case.out.copy()
    out.view(np.uint16)[1, 2, 3, 4] ^= 1
    Path("older").write_bytes(b"".join(dataclasses.replace(case, expected=lp.Result(out, case.lse)).parts()))
    run = lpemu("verify case.safetensors older")
    assert run.status == 1
    assert "1 of 10,240 in out; out[1, 2, 3, 4]" in run.out
    run = lpemu("check older out.npy --exact")
    assert run.status == 1
    assert "other bits than the golden file" in run.out


def test_a_narrow_paged_cache_has_the_bits_of_its_gathered_twin(lpemu):
    cache = "--cache-format int8 --cache-scales head --page-size 16"
    assert lpemu(f"golden attention --queries 1 --keys 90 --dim 32 {cache} -o case").status == 0
    golden = lp.load("case")
    paged, twin = golden.problem, golden.problem.gathered
    assert (paged.k.dtype, paged.k.shape[2], twin.k_descale.shape[:2]) == (np.int8, 16, (2, 2))
    assert twin.block_table is None
    assert lp.check(paged, lp.emulate(twin, "ck-gfx1250").out, golden.recipe).exact


def test_a_backward_case_with_a_sink_has_four_gradients(lpemu):
    assert lpemu(f"golden attention-backward {SMALL} --mask b --sink auto -o case").status == 0
    assert lp.load("case").problem.outputs.keys() == {"dq", "dk", "dv", "dsink"}


def test_an_automatic_tensor_scale_sends_the_peak_to_the_largest_code_and_scale(lpemu):
    assert lpemu("golden quantize --format e2m1 --scales nvfp4 --tensor-scale auto -o case").status == 0
    problem = lp.load("case").problem
    assert problem.tensor_scale == pytest.approx(np.abs(problem.x.astype(float)).max() / (6 * 448))
    assert lpemu("export case -o raw").status == 0
    assert Path("raw/expected_codes.bin").stat().st_size == problem.x.size // 2
