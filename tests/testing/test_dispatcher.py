import json
import shutil
import subprocess
from pathlib import Path

import pytest

from lpemu.cli.main import main
from lpemu.testing import DispatcherGemm, Fuzzer

SMALL = {"max_m": 40, "max_n": 40, "max_k": 96}


@pytest.fixture(scope="module")
def built(tmp_path_factory, require):
    require(shutil.which("c++"), "a C++ compiler is missing")
    path = tmp_path_factory.mktemp("dispatcher") / "libgemm.so"
    source = Path(__file__).with_name("dispatcher_stand_in.cpp")
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture
def library(built, monkeypatch):
    def library(types="bf16_rcr", padded="True_True_True", fault=""):
        name = f"gemm_{types}_compv4_cshuffle_intrawave_{padded}_False_128x64x32_2x2x1_16x16x32"
        monkeypatch.setenv("STAND_IN_NAME", name)
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        return built

    return library


def fuzzed(kernel, **options):
    return Fuzzer(kernel, kernel.recipe).run(kernel.limits.replace(**SMALL).problems(), 8, **options)


@pytest.mark.parametrize(
    ("layout", "arch"), [("rcr", "gfx1250"), ("rrr", None), ("ccr", "gfx950"), ("crc", None)]
)
def test_the_layout_comes_from_the_name(library, layout, arch):
    report = fuzzed(DispatcherGemm(library(f"bf16_{layout}"), arch))
    assert report.ok and not report.counts["unsupported"], str(report)


def test_formats_and_sizes_come_from_the_name_and_the_library(library):
    limits = DispatcherGemm(library("fp8_rcr", "False_True_True"), "gfx942").limits
    assert (limits.operands, limits.out_formats) == (("e4m3fnuz",), ("fp16",))
    assert (limits.m_multiple, limits.n_multiple, limits.k_multiple) == (128, 1, 8)
    with pytest.raises(ValueError, match="give its arch"):
        DispatcherGemm(library("fp8_rcr"))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("transposed", "fail", "suspect operand-transposed"),
        ("overrun", "fail", "2 bytes past the end of C"),
        ("crash", "fail", "crashed its process (signal 6"),
        ("error", "fail", "dispatcher_run_gemm returned -1"),
        ("declines", "blind", "does not support M, N, K"),
    ],
)
def test_faults(library, fault, status, message):
    report = fuzzed(DispatcherGemm(library(fault=fault), "gfx1250"), shrink_seconds=0)
    assert report.status == status and message in str(report)


def test_from_the_shell(library, capsys):
    limits = [f"--limit={name}={value}" for name, value in SMALL.items()]
    assert main(["fuzz", str(library()), "--arch", "gfx1250", "--examples", "5", "--json", *limits]) == 0
    assert json.loads(capsys.readouterr().out)["kernel"].startswith("gemm_bf16_rcr")


def test_other_files_are_refused():
    Path("text.so").write_text("no library")
    with pytest.raises(ValueError, match="cannot load the dispatcher library"):
        DispatcherGemm("text.so")
    subprocess.run(["c++", "-shared", "-x", "c++", "/dev/null", "-o", "empty.so"], check=True)
    with pytest.raises(ValueError, match="has no dispatcher_initialize"):
        DispatcherGemm("empty.so")
