"""Times `lpemu check` and `lpemu explain` on a wrong output of real size.

python -m benchmarks.bugs.size [HEADS] [LENGTH]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import lpemu as lp


def timed(*words):
    """The seconds in all, the longest silence, and what was printed."""
    command = [sys.executable, "-u", "-m", "lpemu", *map(str, words)]
    moments, lines = [time.monotonic()], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout:
            moments.append(time.monotonic())
            lines.append(line)
    moments.append(time.monotonic())
    return moments[-1] - moments[0], max(b - a for a, b in itertools.pairwise(moments)), lines


def main(heads=32, length=8192):
    q, k, v = torch.randn(3, 1, heads, length, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    seen[length // 2 : length // 2 + 64, 512:576] = False
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
    with tempfile.TemporaryDirectory() as folder:
        golden, output = Path(folder, "case.safetensors"), Path(folder, "out.pt")
        lp.save(golden, lp.Attention(q, k, v, mask="b"), "ck-gfx1250")
        torch.save(out, output)
        (checking, _, _), (explaining, silence, lines) = (
            timed(x, golden, output, "--no-recipe") for x in ("check", "explain")
        )
    print(*(line for line in lines if not line.startswith("lpemu: ")), sep="")
    print(
        f"check {checking:.0f} s; explain {explaining:.0f} s, {explaining / checking:.2f}×; "
        f"silent for {silence:.1f} s at most"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
