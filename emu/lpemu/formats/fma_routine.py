"""The routine of `fma`. It replaces vectors `start` to `stop` of c."""

from lpemu.formats.fma import FmaJob
from lpemu.native.cpu import LANES
from lpemu.native.simd import fma, load_some, store_some


def multiply_add(job: FmaJob, start: int, stop: int) -> None:
    for place in range(start * LANES, stop * LANES, LANES):
        left = job.length - place
        a, b = load_some(job.a, place, left), load_some(job.b, place, left)
        store_some(job.c, place, fma(a, b, load_some(job.c, place, left)), left)
