"""Fuzzes the code objects of lpemu's own kernels on each AMD target, and demands the emulator's bits.

python -m benchmarks.machine_code.shipped [EXAMPLES]
"""

import sys

from lpemu.kernels import AttentionKernel, ConvertKernel, GemmKernel, RopeKernel
from lpemu.testing import Fuzzer


def main(examples="500"):
    passed = True
    for kernel_type in (RopeKernel, ConvertKernel, GemmKernel, AttentionKernel):
        for arch in ("gfx942", "gfx950", "gfx1250"):
            kernel = kernel_type(arch, "isa")
            fuzzer = Fuzzer(kernel, **kernel.comparison(), name=str(kernel))
            print(
                report := fuzzer.run(kernel.limits().problems(), int(examples), shrink_seconds=5), flush=True
            )
            passed &= report.ok
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
