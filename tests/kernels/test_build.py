import subprocess

import numpy as np
import pytest

from lpemu.kernels.build import Edit, build
from lpemu.kernels.errors import BuildError, Unavailable
from lpemu.kernels.runner import Output, launch

SOURCE = '#include "wave.h"\n#include "my parts/own.h"\nKERNEL(answer, 64, int* out) { *out = OWN + EXTRA + 100; }\n'


@pytest.fixture
def source(tmp_path, monkeypatch, compiler):
    compiler("host")
    monkeypatch.setenv("LPEMU_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "my parts").mkdir()
    (tmp_path / "my parts/own.h").write_text("#define OWN 1\n")
    (tmp_path / "my kernel.hip").write_bytes(SOURCE.encode() + "// ±\r\n".encode("latin-1"))
    return tmp_path / "my kernel.hip"


def answer(source, extra=10, **options):
    binary = build(source, defines={"EXTRA": extra}, **options)
    return launch(binary, "answer", 1, 1, [Output((1,), np.int32)])[0].item()


def test_the_cache_follows_headers_macros_and_edits(source, monkeypatch):
    assert answer(source) == 111
    assert answer(source, extra=20) == 121
    assert answer(source, edits=[Edit("+ 100", "+ 200")]) == 211
    (source.parent / "my parts/own.h").write_text("#define OWN 2\n")
    assert answer(source) == 112
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("compiled again"))
    assert answer(source) == 112


@pytest.mark.parametrize("backend", ["amd", "cuda"])
def test_gpu_builds_follow_headers_too(source, compiler, backend):
    compiler(backend)
    before = build(source, backend=backend, defines={"EXTRA": 0}).path.read_bytes()
    (source.parent / "my parts/own.h").write_text("#define OWN 2\n")
    assert build(source, backend=backend, defines={"EXTRA": 0}).path.read_bytes() != before


def test_a_damaged_cache_entry_is_rebuilt(source):
    build(source, defines={"EXTRA": 10}).path.write_bytes(b"cut short")
    assert answer(source) == 111


def test_builds_work_where_the_cache_cannot_be_written(source, monkeypatch):
    monkeypatch.setenv("LPEMU_CACHE_DIR", str(source / "below a file"))
    assert answer(source) == 111


@pytest.mark.parametrize("backend", ["host", "amd"])
def test_a_failed_build_carries_the_compilers_message(source, compiler, backend):
    compiler(backend)
    with pytest.raises(BuildError, match=r"(?s)my kernel\.hip:3.*EXTRA"):
        build(source, backend=backend)
    assert not list((source.parent / "cache" / "kernels").iterdir())


@pytest.mark.parametrize(("backend", "wanted"), [("host", r"g\+\+"), ("amd", "clang-22"), ("cuda", "nvcc")])
def test_a_missing_compiler_is_named(monkeypatch, backend, wanted):
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(Unavailable, match=wanted):
        build("gemm", backend=backend)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gem",), "did you mean 'gemm'"),
        (("gemm", "gfx90a"), "unknown arch 'gfx90a'"),
        (("gemm", "sm90", "host"), "builds for gfx1250, gfx950, gfx942, not for sm90"),
        (("gemm", "gfx950", "rocm"), "unknown back end 'rocm'"),
    ],
)
def test_unknown_names_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments)


@pytest.mark.parametrize("old", ["no such text", "DEVICE"])
def test_an_edit_must_match_one_place(compiler, old):
    compiler("host")
    with pytest.raises(ValueError, match="must match one place"):
        build("gemm", edits=[Edit(old, "")])
