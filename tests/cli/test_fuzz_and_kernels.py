"""`lpemu fuzz` and `lpemu kernels`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.kernels.planted import planted_fault
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.kinds.quantize.shipped import ConvertKernel
from lpemu.testing import Fuzzer

USER_MODULE = Path(__file__).parents[1] / "testing" / "kernels_of_a_user.py"


@pytest.fixture(autouse=True)
def compilers_and_an_empty_folder(require, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    require(shutil.which("c++") and shutil.which("clang-22"), "c++ or clang-22 is missing")


@pytest.mark.parametrize("kernel", ["attention", "gemm", "convert"])
def test_a_shipped_kernel_passes(kernel, capsys):
    assert main(["fuzz", kernel, "--backend", "host", "--arch", "gfx942", "--examples", "6"]) == 0
    assert "gfx942 (host): PASS: 6 cases" in capsys.readouterr().out
    assert not Path("lpemu-failures").exists()


def test_an_injected_fault_and_its_replay_line(capsys):
    assert main(["fuzz", "attention", "--inject", "sink-dropped", "-o", "my failures"]) == 1
    output = capsys.readouterr().out
    assert "suspect sink-dropped" in output
    _, *replay = shlex.split(re.search(r"^replay +(.*)", output, re.MULTILINE)[1])
    assert main(replay) == 1
    assert main([word for word in replay if word not in ("--inject", "sink-dropped")]) == 0


@pytest.mark.parametrize("module", ["mine", "./mine.py"])
def test_a_function(module, capfd):
    shutil.copy(USER_MODULE, "mine.py")
    options = ["--kind", "gemm", "--limit", "max_m=4", "--limit", "max_n=4", "--examples", "8", "--json"]
    assert main(["fuzz", f"{module}:product", *options]) == 0
    assert json.loads(capfd.readouterr().out)["examples"] == 8
    assert main(["fuzz", f"{module}:drops_a_tail", "--shrink-seconds", "0", *options]) == 1
    failure = json.loads(capfd.readouterr().out)["failure"]
    assert failure["suspects"][0] == "k-tail-dropped"
    assert main(shlex.split(failure["replay"])[1:]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fuzz atention", "did you mean 'attention'"),
        ("fuzz attention --inject sink-lost", "unknown fault to inject in attention"),
        ("fuzz attention --arch sm90", "host back end builds for"),
        ("fuzz attention --examples 0", "examples must be from 1"),
        ("fuzz attention --timeout 0", "timeout must be above 0"),
        ("fuzz attention --limit dim=3", "unknown limit 'dim'"),
        ("fuzz attention --replay absent.safetensors", "absent.safetensors"),
        ("fuzz attention --device cuda", "--device does not apply"),
        ("fuzz absent:kernel", "cannot import absent"),
        ("fuzz absent.py:kernel", "is not a Python file"),
        ("fuzz math:kernel", "math has no function 'kernel'"),
        ("fuzz math:sqrt --exact", "needs a recipe"),
        ("fuzz math:sqrt --inject zeros", "--inject does not apply"),
        ("fuzz absent.so", "cannot load the dispatcher library"),
        ("kernels build --arch gfx90a -o out", "unknown arch"),
        ("kernels build absent.hip -o out", "unknown kernel source"),
    ],
)
def test_bad_input_is_one_line(arguments, message, refused):
    assert message in refused(arguments)


def test_build_reports_resources_and_writes_its_files(capsys):
    assert main(["kernels", "build", "attention", "--arch", "gfx950", "-o", "out"]) == 0
    assert re.search(
        r"VGPRs +SGPRs +LDS bytes +spilled.*\nattention +attention( +\d+){5}", capsys.readouterr().out
    )
    assert Path("out/attention-gfx950.hsaco").read_bytes()[:4] == b"\x7fELF"
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in Path("out/attention-gfx950.s").read_text()
    assert lp.get_recipe("out/attention-gfx950.toml") == AttentionKernel("gfx950").recipe


def test_a_failed_build_shows_the_compilers_message(capsys):
    Path("broken.hip").write_text('#include "wave.h"\nKERNEL(k, 64, int* x) { *x = missing; }\n')
    assert main(["kernels", "build", "broken.hip", "-o", "out"]) == 2
    assert re.search(r"broken\.hip:2.*undeclared identifier 'missing'", capsys.readouterr().err)
    assert not Path("out").exists()


def test_the_listing_says_what_this_machine_can_do(capsys):
    assert main(["kernels"]) == 0
    output = capsys.readouterr().out
    assert "late-k-jump" in output and re.search(r"host .*runs on the CPU", output)


def test_a_gemm_function_without_its_kind_gets_a_hint(capfd):
    Path("mine.py").write_text("def product(p):\n    return p.a @ p.b\n")
    assert main(["fuzz", "mine.py:product", "--shrink-seconds", "0"]) == 1
    assert "--kind gemm" in capfd.readouterr().err


def test_the_replay_line_of_a_hang_keeps_the_timeout(capfd):
    Path("mine.py").write_text("import time\ndef hang(p):\n    time.sleep(100)\n")
    options = ["--kind", "gemm", "--timeout", "0.2", "--shrink-seconds", "0", "--json"]
    assert main(["fuzz", "mine.py:hang", *options]) == 1
    failure = json.loads(capfd.readouterr().out)["failure"]
    assert "--timeout 0.2 " in failure["replay"]
    assert main(["fuzz", "rope", "--replay", failure["golden_file"]]) == 2
    assert "is a case for gemm, and rope computes rope" in capfd.readouterr().err


def test_a_wrong_conversion_names_the_input_and_both_codes():
    kernel = ConvertKernel("gfx1250", "host", edits=[planted_fault("convert", "unsaturated")])
    outcome = Fuzzer(kernel).judge(lp.Quantize(np.float32([[1, 2.0**30]]), "e4m3fn", scales="none"))
    assert outcome.kind == "wrong" and "[0, 1] is nan, not 448 (x = 0x1.0000000000000p+30)" in outcome.text


def test_a_byte_that_is_no_code_is_a_failure():
    outcome = Fuzzer(lambda _: np.uint8([[0x5F]])).judge(
        lp.Quantize(np.float32([[100]]), "e2m3", scales="none")
    )
    assert outcome.kind == "error" and "holds 95, but e2m3 has codes 0 to 63" in outcome.text
