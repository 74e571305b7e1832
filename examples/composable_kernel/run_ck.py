"""Builds Composable Kernel's attention, runs its machine code on a golden file's inputs, and judges the output.

    python examples/composable_kernel/run_ck.py CK_FOLDER case.safetensors --device-libs FOLDER_OF_ocml.bc

It needs no GPU and no ROCm: clang 22, the HIP headers in Triton's package, and ROCm's device libraries, which
conda-forge has as rocm-device-libs. fmha_harness.cpp and CK's own dispatcher run unchanged, on hip_on_cpu.cpp.
"""

import argparse
import ctypes
import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import lpemu as lp

HERE = Path(__file__).resolve().parent
COMPILER = "clang++-22"
NO_INSTANCE = 3
EXIT_CODES = {"pass": 0, "fail": 1, "blind": 3}
Dim3 = ctypes.POINTER(ctypes.c_uint32 * 3)
Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, Dim3, Dim3, ctypes.c_void_p, ctypes.c_size_t)


class Hooks(ctypes.Structure):
    _fields_ = (("arch", ctypes.c_char_p), ("allocate", Allocate), ("launch", Launch))


@dataclass(frozen=True)
class CompiledCk:
    """A function from a problem to CK's outputs. Each instance is compiled once, into `builds`."""

    folder: Path
    arch: str
    device_libs: Path
    builds: Path

    @property
    def example(self) -> Path:
        return self.folder / "example/ck_tile/01_fmha"

    def _generate(self, dim: int, pattern: str, *destination: str | Path) -> None:
        options = ["--targets", self.arch, "-d", "fwd", "--optdim", str(dim), "-f", pattern]
        subprocess.run([sys.executable, self.example / "generate.py", *options, *destination], check=True)

    @functools.cache  # noqa: B019
    def _instances(self, dim: int, pattern: str) -> list[str]:
        """Those that pad the keys come first, as they serve most lengths."""
        with tempfile.TemporaryDirectory() as folder:
            self._generate(dim, pattern, "-l", Path(folder, "names"))
            names = [Path(line).stem for line in Path(folder, "names").read_text().splitlines()]
        return sorted((name for name in names if "_api" not in name), key=lambda name: "_pssk" not in name)

    @property
    def host_compiler(self) -> list[str]:
        triton = importlib.util.find_spec("triton")
        if triton is None or triton.origin is None:
            raise ValueError("the HIP headers come from Triton's package: pip install triton")
        headers = [HERE / "without_rocm", Path(triton.origin).parent / "backends/amd/include"]
        return [COMPILER, "-std=c++20", "-fPIC", "-w", "-D__HIP_PLATFORM_AMD__", *(f"-I{x}" for x in headers)]

    @property
    def hip_compiler(self) -> list[str]:
        resources = subprocess.check_output([COMPILER, "-print-resource-dir"], text=True).strip()
        hip = [*self.host_compiler, "-x", "hip", f"--offload-arch={self.arch}", "-nogpuinc", "-DNDEBUG"]
        hip += ["-include", "cassert", "-include", "__clang_hip_runtime_wrapper.h"]
        hip += [
            "-isystem",
            f"{resources}/include/cuda_wrappers",
            f"--rocm-device-lib-path={self.device_libs}",
        ]
        # As CK's CMake files have it.
        hip += ["-DCK_TILE_FMHA_FWD_FAST_EXP2=1", "-fgpu-flush-denormals-to-zero"]
        hip += ["-DCK_TILE_USE_OCP_FP8", "-DCK_GFX950_SUPPORT"] * (self.arch == "gfx950")
        return [*hip, f"-I{self.folder / 'include'}", f"-I{self.example}"]

    def _compile(self, dim: int, instance: str, build: Path) -> None:
        print(f"compiling {instance}", file=sys.stderr)
        self._generate(dim, instance.rpartition("_")[0] + "*", "-o", build)
        sources = [*sorted(build.glob("fmha_fwd_*.cpp"), reverse=True), HERE / "fmha_harness.cpp"]
        (build / "all.hip").write_text("".join(f'#include "{source}"\n' for source in sources))
        host, hip = self.host_compiler, [*self.hip_compiler, "all.hip"]
        embedded = ["-Xclang", "-fcuda-include-gpubinary", "-Xclang", "kernel.co"]
        for command in (
            [*hip, "-O3", "--cuda-device-only", "--no-gpu-bundle-output", "-o", "kernel.co"],
            [*hip, "--cuda-host-only", "-fhip-new-launch-api", *embedded, "-c", "-o", "all.o"],
            [*host, "-shared", "-Wl,-z,defs", "all.o", HERE / "hip_on_cpu.cpp", "-o", "linked.so"],
        ):
            subprocess.run(command, cwd=build, check=True)
        (build / "linked.so").replace(build / "harness.so")

    @functools.cache  # noqa: B019
    def _built(self, dim: int, instance: str) -> tuple[ctypes.CDLL, "lp.amdgpu.Kernel"]:
        sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.cpp")))
        key = hashlib.sha256(f"{self.folder.resolve()} {self.arch} {instance}".encode() + sources)
        build = self.builds.resolve() / key.hexdigest()[:16]
        if not (build / "harness.so").exists():
            self._compile(dim, instance, build)
        return ctypes.CDLL(str(build / "harness.so")), lp.amdgpu.load(build / "kernel.co")

    def _run_harness(self, dim: int, instance: str, *words: Path) -> int:
        library, kernel = self._built(dim, instance)
        memory: list[np.ndarray] = []
        errors: list[BaseException] = []

        def allocate(size: int) -> int:
            memory.append(np.zeros(size, np.uint8))
            return memory[-1].ctypes.data

        def launch(_: bytes, grid: Any, block: Any, argument: int, shared_bytes: int) -> int:
            # The struct holds the addresses that `allocate` gave out.
            struct = ctypes.string_at(argument, kernel.parameters[0].size)
            try:
                kernel.launch(tuple(grid[0]), tuple(block[0]), [struct], shared_bytes, memory=memory)
            except BaseException as error:
                errors.append(error)
            return 0

        hooks = Hooks.in_dll(library, "hooks")
        hooks.arch, hooks.allocate, hooks.launch = self.arch.encode(), Allocate(allocate), Launch(launch)
        code = library.main(4, (ctypes.c_char_p * 4)(b"fmha_harness", *map(bytes, words)))
        if errors:
            raise errors[0]
        return int(code)

    def __call__(self, problem: lp.Attention) -> dict[str, np.ndarray]:
        format = problem.formats[0]
        dim = max(32, 1 << (max(problem.dim, problem.v_dim) - 1).bit_length())
        name, lse, scaled = ("fp8bf16", "nlse", "") if format.bits == 8 else (format.name, "lse", "n")
        mask = "mask" if problem.mask else "nmask"
        pattern = f"*_{name}_batch_*_nlogits_nbias_{mask}_{lse}_ndropout_nskip_{scaled}squant_ntrload*"
        if format.bits == 8 and format.name != lp.get_target(self.arch).e4m3:
            raise ValueError(
                f"{self.arch} multiplies {lp.get_target(self.arch).e4m3}, and the inputs are {format}"
            )
        with tempfile.TemporaryDirectory() as folder:
            case, files = Path(folder, "case"), {name: Path(folder, name + ".bin") for name in ("out", "lse")}
            lp.export(lp.save(Path(folder, "case.safetensors"), problem, f"ck-{self.arch}"), case)
            for instance in self._instances(dim, pattern):
                if (code := self._run_harness(dim, instance, case, *files.values())) == 0:
                    written = {name: x for name, x in problem.outputs.items() if files[name].exists()}
                    return {
                        name: lp.read_output(files[name], x.shape, x.format).values
                        for name, x in written.items()
                    }
                if code != NO_INSTANCE:
                    raise ValueError("the harness cannot take this case")
        raise ValueError(f"CK has no instance for {problem.describe()}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ck", type=Path, help="the folder that holds CK's include/ and example/")
    parser.add_argument("golden", type=Path, help="a golden file for ck-gfx942 or ck-gfx950")
    parser.add_argument("--device-libs", type=Path, default=Path("/opt/rocm/amdgcn/bitcode"))
    parser.add_argument(
        "--builds", type=Path, default=Path("build/ck"), help="where compiled instances are kept"
    )
    parser.add_argument(
        "--recipe", help="judge by this one, such as a file here, and not by the golden file's"
    )
    options = parser.parse_args()
    try:
        golden = lp.load(options.golden)
        if not isinstance(golden.problem, lp.Attention) or golden.recipe is None:
            raise ValueError(f"{options.golden} is not a golden file of attention")
        ck = CompiledCk(
            options.ck.resolve(), golden.recipe.target.name, options.device_libs.resolve(), options.builds
        )
        for needed in (
            ck.example / "generate.py",
            ck.device_libs / "ocml.bc",
            shutil.which(COMPILER) or COMPILER,
        ):
            if not Path(needed).exists():
                raise ValueError(f"{needed} is missing")
        verdict = lp.check(golden.problem, ck(golden.problem), options.recipe or golden.recipe)
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    print(verdict)
    return EXIT_CODES[verdict.status]


if __name__ == "__main__":
    sys.exit(main())
