import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.files.golden import make_golden
from lpemu.kinds.gemm.generate import random_gemm

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/exported_case/attention_test.cpp"


def attention(**options):
    return make_golden(lp.random_attention(queries=9, keys=40, dim=32, **options), "ck-gfx1250")


def test_the_manifest_describes_each_file(tmp_path):
    golden = attention(layout="bshd", sink=True, mask="t:3,1")
    lp.export(golden, tmp_path, column_major=["v"], formats={"v_descale": "e8m0"})
    manifest, problem = json.loads((tmp_path / "manifest.json").read_text()), golden.problem
    expected = {"q": problem.q, "k": problem.k, "v": problem.v.transpose(0, 3, 2, 1), "sink": problem.sink}
    expected |= {
        "q_descale": problem.q_descale,
        "k_descale": problem.k_descale,
        "out": golden.out,
        "lse": golden.lse,
    }
    expected["v_descale"] = (problem.v_descale.view(np.uint32) >> 23).astype(np.uint8)
    assert manifest["tensors"].keys() == expected.keys()
    for name, entry in manifest["tensors"].items():
        data = (tmp_path / entry["file"]).read_bytes()
        assert (data, entry["shape"]) == (expected[name].tobytes(), list(expected[name].shape))
        assert entry["sha256"] == hashlib.sha256(data).hexdigest()
    assert [manifest["tensors"][name]["format"] for name in ("q", "v_descale", "out")] == [
        "e4m3fn",
        "e8m0",
        "bf16",
    ]
    assert (manifest["evidence"], manifest["problem"]["mask"]["left"]) == ("assumed", 3)


def test_narrow_codes_are_packed_row_by_row(tmp_path):
    problem = random_gemm(format="e2m3", b_format="e2m1", m=2, n=3, k=128)
    tensors = lp.export(make_golden(problem, "gfx1250"), tmp_path)["tensors"]
    assert [tensors[name]["pitch"] for name in ("a", "b", "a_scales")] == [96, 2, 4]
    first_row = int.from_bytes((tmp_path / "a.bin").read_bytes()[:96], "little")
    assert [first_row >> 6 * n & 63 for n in range(128)] == problem.a.codes[0].tolist()


def test_only_an_earlier_export_is_replaced(tmp_path):
    lp.export(attention(sink=True), tmp_path)
    lp.export(attention(seed=1), tmp_path)
    assert not (tmp_path / "sink.bin").exists()
    (tmp_path / "expected_out.bin").write_bytes(b"a kernel's output")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"out\.bin exists and is not from an export"):
        lp.export(attention(seed=2), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_check_passes_without_a_kernel(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["golden", "attention", "--dim", "32", "-o", "case.safetensors"]) == 0
    assert main(["export", "case.safetensors"]) == 0
    Path("link.bin").symlink_to("case/expected_out.bin")
    shutil.copy("case.safetensors", "copy.safetensors")
    causes = {
        "case/out.bin": "No such file",
        "case/expected_out.bin": "not a kernel's",
        "link.bin": "not a kernel's",
        "case.safetensors": "is a golden file",
        "copy.safetensors": "is a golden file",
    }
    for command in ("check", "explain"):
        for output, cause in causes.items():
            assert main([command, "case.safetensors", output]) == 2
            assert cause in capsys.readouterr().err
    assert main(["check", "case.safetensors", "copy.safetensors", "--tensor", "out"]) == 0


def test_the_cpp_example_loads_a_case_and_passes(require, tmp_path, monkeypatch):
    require(shutil.which("g++"), "g++ is not installed")
    monkeypatch.chdir(tmp_path)
    subprocess.run(
        ["g++", "-std=c++17", "-O1", "-Wall", "-Werror", EXAMPLE, "-o", "attention_test"], check=True
    )
    for options in (["--mask", "b:128,0,4", "--sink", "auto"], ["--mask", "t:5,9", "--v-dim", "16"], []):
        assert main(["golden", "attention", "--dim", "32", *options, "-o", "case.safetensors"]) == 0
        assert main(["export", "case.safetensors"]) == 0
        assert "assumed" in subprocess.check_output(["./attention_test", "case", "kernel_out.bin"], text=True)
        assert main(["check", "case.safetensors", "kernel_out.bin", "--no-recipe"]) == 0
        truth = lp.truth(lp.load("case.safetensors").problem).out
        out = lp.read_output("kernel_out.bin", truth.shape, "bf16").values.astype(np.float64)
        assert np.allclose(out, truth, rtol=2**-8, atol=1e-5)
