"""Encodes all 2^32 float32 patterns and compares the codes with ml_dtypes'. Exits 1 on any difference.

Run `python -m benchmarks.exhaustive [FORMAT ...]`. Codes must be equal, NaNs included, with one exception:
for fp16, which is numpy's own type, numpy keeps part of a NaN's payload, so there any NaN equals any other.
"""

import sys

import numpy as np

import lpemu as lp
from lpemu.formats.arrays import codes_of, dtype_of

FORMATS = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "fp16", "bf16")
PATTERNS, CHUNK = 2**32, 2**20


def differences(name: str) -> int:
    count, offsets = 0, np.arange(CHUNK, dtype=np.uint32)
    for start in range(0, PATTERNS, CHUNK):
        x = (offsets + start).view(np.float32)
        ours = lp.cast(x, name)
        with np.errstate(all="ignore"):
            theirs = x.astype(dtype_of(lp.get_format(name)))
        wrong = np.flatnonzero(codes_of(ours) != codes_of(theirs))
        if name == "fp16":
            wrong = wrong[~(np.isnan(ours[wrong]) & np.isnan(theirs[wrong]))]
        for index in wrong[: max(5 - count, 0)]:
            print(f"  {start + index:08X}: {codes_of(ours)[index]:X}, not {codes_of(theirs)[index]:X}")
        count += wrong.size
    return count


def main(names: list[str]) -> int:
    failed = False
    for name in names or FORMATS:
        count = differences(name)
        print(f"{name}: {count:,} of {PATTERNS:,} patterns differ", flush=True)
        failed |= count > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
