"""Fits Hopper's exp2, log2 and reciprocal instructions anew, holds the package against them, and captures a sample.

    python -m reference.captures.special_functions -o reference/captures

It needs CuPy and nvcc. The exit code is 1 if a bit differs.
"""

import argparse
import functools
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import lpemu as lp
from lpemu.core.outputs import differing
from lpemu.kinds.attention.emulate import cuda_math
from lpemu.targets.exp2 import elementary
from lpemu.targets.exp2_tables import hopper_squares

# The CUDA that computes y from x, and its model.
FUNCTIONS = {
    "ex2": ('asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x))', lambda x: lp.exp2(x, "sm90")),
    "ex2-gradual": (
        'asm("ex2.approx.f32 %0, %1;" : "=f"(y) : "f"(x))',
        lambda x: elementary("hopper_gradual", x),
    ),
    "lg2": ('asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x))', cuda_math.log2),
    "rcp": (
        'asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x))',
        lambda x: elementary("hopper_reciprocal", x),
    ),
    "expf": ("y = expf(x)", cuda_math.exp),
    "logf": ("y = logf(x)", cuda_math.log),
}
FRACTIONS = np.arange(1 << 23, dtype=np.uint32)
_CHUNK = 1 << 26


def scattered(count):
    """Bit patterns from all over float32, and as many values from −160 to 160."""
    words = (np.arange(count // 2, dtype=np.uint64) * 2654435761 % 2**32).astype(np.uint32)
    return np.concatenate([words.view(np.float32), (words * (320 / 2**32) - 160).astype(np.float32)])


@functools.cache
def _kernel(name):
    """Built by nvcc with its defaults, as CuPy's own builds flush subnormals."""
    import cupy

    source = f"""extern "C" __global__ void apply(float* values) {{
        long long index = blockIdx.x * 256LL + threadIdx.x;
        float x = values[index], y;
        {FUNCTIONS[name][0]};
        values[index] = y;
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "apply.cu").write_text(source, encoding="utf-8")
        subprocess.run(["nvcc", "-arch=sm_90", "-cubin", "apply.cu"], cwd=folder, check=True)
        return cupy.RawModule(path=f"{folder}/apply.cubin").get_function("apply")


def on_gpu(name, x):
    """`x` holds a multiple of 256 values."""
    import cupy

    values = cupy.asarray(x)
    _kernel(name)((x.size // 256,), (256,), (values,))
    return values.get()


def fit(results, constant, shift, intervals=64):
    """(c0, c1, c2) for each interval, from truncated results as whole numbers."""
    offsets, squares, rows = np.arange((1 << 23) // intervals), hopper_squares()[:: intervals // 64], []
    inverse = np.linalg.pinv(np.stack([np.ones(offsets.size), offsets, squares], axis=1))
    for interval in results.reshape(intervals, -1):
        _, c1, c2 = np.rint(inverse @ interval).astype(np.int64).tolist()
        # log2(1) is a special case, and truncation only ever lowers a result.
        highest = int((interval - c1 * offsets - c2 * squares)[1:].max())
        rows.append((round((highest - constant) / 2**shift), c1, c2))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder for the sample")
    folder = parser.parse_args().output
    powers = on_gpu("ex2", (FRACTIONS * 2.0**-23).astype(np.float32))
    logs = on_gpu("lg2", (FRACTIONS + (127 << 23)).view(np.float32))
    inverses = on_gpu("rcp", (FRACTIONS + (127 << 23)).view(np.float32))
    print("rcp", fit((inverses * 2.0**39).astype(np.int64), 2023, 13, 128))
    print("exp2", fit(((powers - 1.0) * 2.0**38).astype(np.int64), 6114, 13))
    print("log2", fit((logs * 2.0**38).astype(np.int64), 837, 12))

    wrong = {"ex2, all 2^32 inputs": 0}
    for first in range(0, 1 << 32, _CHUNK):
        x = (np.arange(_CHUNK, dtype=np.uint32) + first).view(np.float32)
        wrong["ex2, all 2^32 inputs"] += int(
            (on_gpu("ex2", x).view(np.int32) != lp.exp2(x).view(np.int32)).sum()
        )
    x = scattered(1 << 24)
    with np.errstate(all="ignore"):
        for name, (_, model) in FUNCTIONS.items():
            wrong[f"{name}, 2^24 inputs"] = int(differing(on_gpu(name, x), model(x)).sum())
    digests = {
        name: hashlib.sha256(table.tobytes()).hexdigest()
        for name, table in (("ex2", powers), ("lg2", logs), ("rcp", inverses))
    }
    sample = {name: on_gpu(name, scattered(1 << 11)) for name in FUNCTIONS}
    np.savez_compressed(folder / "special_functions.npz", **sample, digests=json.dumps(digests))
    print("differing:", wrong)
    return int(any(wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
