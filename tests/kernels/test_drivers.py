"""The launcher for AMD GPUs, against a stand-in for the HIP runtime. It has not run on AMD hardware."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.kernels import runner
from lpemu.kernels.build import build, find_compiler
from lpemu.kernels.errors import KernelError, Unavailable
from lpemu.kernels.listing import starts_safely
from lpemu.kernels.runner import Output, device_name, device_stepping, launch, worker_for
from lpemu.kinds.attention.shipped import AttentionKernel
from lpemu.kinds.gemm.shipped import GemmKernel
from lpemu.kinds.quantize.shipped import ConvertKernel
from lpemu.probing.capture import load_capture
from lpemu.testing import Fuzzer

# The low byte of a code object's ELF flags, from LLVM's AMDGPU documentation.
GPU_NUMBERS = {"gfx1250": 0x49, "gfx950": 0x4F, "gfx942": 0x4C}
MISBEHAVING = Path(__file__).with_name("misbehaving.hip")
X = np.linspace(-500, 500, 300, dtype=np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory, compiler):
    path = tmp_path_factory.mktemp("runtime") / "libamdhip64.so"
    source = Path(__file__).with_name("hip_stand_in.cpp")
    subprocess.run(
        [*compiler("host"), "-std=c++17", "-shared", "-fPIC", source, "-o", path, "-ldl"], check=True
    )
    return path


def signatures(binary):
    """Each entry's arguments, as the code object declares them to the runtime."""
    notes = subprocess.run(["llvm-readelf-22", "--notes", binary.path], capture_output=True, text=True).stdout
    for kernel in re.split(r"\.args:", notes)[1:]:
        arguments = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(global_buffer|by_value)", kernel)
        threads, name = re.search(r"\.max_flat_workgroup_size: (\d+)\s+\.name: +(\w+)", kernel).groups()
        described = " ".join(f"{size} {int(kind == 'global_buffer')}" for size, kind in arguments)
        yield f"{name} {threads} {len(arguments)} {described}\n"


@pytest.fixture
def stand_in(library, tmp_path, monkeypatch, compiler, require):
    """Makes the stand-in the HIP runtime, as a GPU that runs one source. Gives the log of its calls."""
    compiler("amd")
    require(shutil.which("llvm-readelf-22"), "llvm-readelf-22 is missing (Debian: llvm-22)")

    def stand_in(source, arch, failing="", revision=1, harmless=True):
        if harmless:
            monkeypatch.setattr(runner, "hazard", lambda binary: "")
        monkeypatch.setenv("STAND_IN_ARCH", arch)
        monkeypatch.setenv("STAND_IN_REVISION", str(revision))
        (tmp_path / "signatures").write_text("".join(signatures(build(source, arch, "amd"))))
        monkeypatch.setenv("LPEMU_HIP_RUNTIME", str(library))
        monkeypatch.setenv("STAND_IN_HOST_BUILD", str(build(source, arch, "host").path))
        monkeypatch.setenv("STAND_IN_SIGNATURES", str(tmp_path / "signatures"))
        monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "log"))
        monkeypatch.setenv("STAND_IN_GPU", str(GPU_NUMBERS[arch]))
        monkeypatch.setenv("STAND_IN_FAIL", failing)
        worker_for("amd").stop()
        return tmp_path / "log"

    yield stand_in
    worker_for("amd").stop()


def test_the_calls_of_two_launches(stand_in):
    log = stand_in("convert", "gfx1250")
    kernel = ConvertKernel("gfx1250", "amd")
    for _ in range(2):
        np.testing.assert_array_equal(kernel.encode(X, "e4m3"), lp.encode(X, "e4m3", saturate=True))
    assert device_name("amd") == "Stand-in GPU"
    start = ["Init", "DeviceGet", "DeviceGetName", "SetDevice", "ModuleLoad"]
    each = ["ModuleGetFunction", *["Malloc", "MemcpyHtoD"] * 2, "ModuleLaunchKernel", "DeviceSynchronize"]
    each += ["MemcpyDtoH", "Free"] * 2
    assert log.read_text().split() == [f"hip{call}" for call in start + each * 2]
    assert device_stepping("amd") == "1"


@pytest.mark.parametrize("arch", GPU_NUMBERS)
@pytest.mark.parametrize("kernel_type", [AttentionKernel, GemmKernel])
def test_the_arguments_fit_the_code_objects(stand_in, kernel_type, arch):
    log = stand_in(kernel_type.source, arch)
    kernel = kernel_type(arch, "amd")
    report = Fuzzer(kernel, kernel.recipe, exact=True, failures=log.parent).run(kernel.limits().problems(), 5)
    assert report.ok, str(report)
    calls = log.read_text()
    assert calls.count("hipModuleLaunchKernel") == 5 and calls.count("hipMalloc") == calls.count("hipFree")


def test_guards_travel_to_the_device_and_back(stand_in):
    stand_in(MISBEHAVING, "gfx950")
    with pytest.raises(KernelError, match="4 bytes past the end"):
        launch(build(MISBEHAVING, "gfx950", "amd"), "copy_one", 1, 1, [X, Output((4,), np.float32), 0, 4])


def test_a_device_fault_is_reported_and_the_next_launch_starts_afresh(stand_in, monkeypatch):
    log = stand_in("convert", "gfx942", failing="hipDeviceSynchronize")
    kernel = ConvertKernel("gfx942", "amd")
    with pytest.raises(KernelError, match=r"hipDeviceSynchronize failed with hipErrorLaunchFailure \(719\)"):
        kernel.encode(X, "bf16")
    monkeypatch.setenv("STAND_IN_FAIL", "")
    np.testing.assert_array_equal(kernel.encode(X, "bf16"), lp.encode(X, "bf16"))
    assert log.read_text().count("hipInit") == 2


def test_a_code_object_for_another_gpu_is_explained(stand_in):
    stand_in("convert", "gfx942")
    with pytest.raises(Unavailable, match="Stand-in GPU cannot load convert-gfx1250"):
        ConvertKernel("gfx1250", "amd").encode(X, "bf16")


def test_no_gpu_and_no_runtime_are_explained(stand_in, monkeypatch, tmp_path):
    stand_in("convert", "gfx942", failing="hipInit")
    with pytest.raises(Unavailable, match="no usable GPU: hipInit failed with hipErrorNoDevice"):
        device_name("amd")
    worker_for("amd").stop()
    monkeypatch.setenv("LPEMU_HIP_RUNTIME", str(tmp_path / "absent.so"))
    with pytest.raises(
        Unavailable, match=r"needs an AMD GPU and its runtime, but .*absent\.so.*No such file"
    ):
        device_name("amd")


PROBE = ["probe", "--format", "e4m3", "--fresh", "1", "--capture-only"]


@pytest.mark.parametrize(
    ("arch", "revision", "instructions"),
    [("gfx942", 1, "mfma"), ("gfx1250", 0, "wmma-k64"), ("gfx1250", 1, "wmma")],
)
def test_the_probe_finds_the_gpu_and_keeps_what_it_got(
    stand_in, monkeypatch, capsys, arch, revision, instructions
):
    """The stand-in knows only the probe's own entries, so the last steps, the conversions, fail."""
    monkeypatch.chdir(stand_in("probe", arch, revision=revision).parent)
    command = [word if (word, arch) != ("e4m3", "gfx942") else "e4m3fnuz" for word in PROBE]
    assert main(command) == 2 and "the capture lacks the conversions" in capsys.readouterr().err
    capture = load_capture("probed.capture.npz")
    assert (capture.device.arch, capture.device.instructions) == (arch, instructions)
    assert capture.recordings and capture.exp2 is not None and not capture.conversions


def test_upstream_clangs_code_never_reaches_a_gfx1250(stand_in, monkeypatch, capsys):
    log = stand_in("probe", "gfx1250", harmless=False)
    monkeypatch.chdir(log.parent)
    assert main(PROBE) == 2 and "is not safe on that GPU" in capsys.readouterr().err
    assert "hipModuleLoad" not in log.read_text()


def test_the_entry_sequences_of_llvms_history():
    assert starts_safely(["global_wb", "v_nop", "s_endpgm"])
    assert starts_safely(["s_mov_b64 s[64:65], 0", "v_nop", "global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE"])
    assert not starts_safely(["global_prefetch_b8 v[0:1], off scope:SCOPE_SE", "v_nop"])


@pytest.mark.parametrize("by_pip", [False, True])
def test_rocms_own_runtime_and_compiler_are_found(stand_in, library, monkeypatch, tmp_path, by_pip):
    stand_in("convert", "gfx942")
    root = tmp_path / "site" / "_rocm_sdk_core"
    (root / "lib/llvm/bin").mkdir(parents=True)
    (root / "lib/libamdhip64.so.7").symlink_to(library)
    (root / "lib/llvm/bin/clang").symlink_to(find_compiler("amd")[0])
    monkeypatch.delenv("LPEMU_HIP_RUNTIME")
    if by_pip:
        monkeypatch.syspath_prepend(root.parent)
    else:
        monkeypatch.setenv("ROCM_PATH", str(root))
    assert (
        find_compiler("amd") == (str(root / "lib/llvm/bin/clang"),) and device_name("amd") == "Stand-in GPU"
    )
